"""The stored circuit: a `.pt` file of tensors and plain values, and a JSON file for people."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any, get_args

import attrs
import cattrs
import torch

from circuitkit.circuit import Circuit, Provenance
from circuitkit.config.discovery import PruningConfig
from circuitkit.config.document import plain
from circuitkit.errors import InputError, first_line
from circuitkit.files import json_bytes, write_files
from circuitkit.graph import Granularity, Graph, Shape

FORMAT_VERSION = 1


def scores_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}_scores.json")


def summary(circuit: Circuit) -> dict[str, Any]:
    """The contents of `<stem>_scores.json`."""
    nodes = circuit.node_scores
    return {
        "task": circuit.task,
        "model": circuit.model_name,
        "algorithm": circuit.algorithm,
        "level": circuit.level,
        "num_examples": len(circuit.provenance.lines),
        "performance": circuit.provenance.performance,
        "notes": circuit.provenance.notes,
        "node_scores": {name: abs(score) for name, score in nodes.items() if name != "input"},
        "scores": circuit.scores if circuit.level == "edge" else nodes,
        "pruned": circuit.pruned,
    }


def save_circuit(circuit: Circuit, path: Path) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "shape": plain(circuit.graph.shape),
        "level": circuit.graph.level,
        "scores": circuit.values,
        "kept": circuit.mask,
        "pruning": plain(circuit.pruning),
        "provenance": plain(circuit.provenance),
    }
    buffer = io.BytesIO()
    torch.save(stored, buffer)
    write_files({scores_path(path): json_bytes(summary(circuit)), path: buffer.getvalue()})


def read_tensors(path: Path) -> Any:
    """A `.pt` file's contents, provided that they are whole and only tensors and plain values."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not compare checksums
        if not damaged:
            return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except Exception:  # damage shows up as nearly any exception
        pass
    raise InputError(
        f"{path} is damaged, or is not a .pt file of tensors and plain values. "
        "Copy it again, or rerun the command that wrote it."
    )


def _restore(stored: dict[str, Any]) -> Circuit:
    shape, values, mask = cattrs.structure(stored["shape"], Shape), stored["scores"], stored["kept"]
    if stored["level"] not in get_args(Granularity):
        raise ValueError(f"its level is '{stored['level']}'")
    graph = Graph(shape, stored["level"])
    # The count of nodes is compared first: it is cheap whatever sizes the file claims.
    if not 0 < shape.layers * shape.heads < len(values) or not values.shape == mask.shape == (
        graph.size,
    ):
        raise ValueError("its scores do not fit its model's shape")
    if not values.isfinite().all():
        raise ValueError("some scores are not finite")
    return Circuit(
        graph=graph,
        values=values.float(),
        mask=mask.bool(),
        pruning=cattrs.structure(stored["pruning"], PruningConfig),
        provenance=cattrs.structure(stored["provenance"], Provenance),
    )


def load_circuit(circuit_path: str | os.PathLike[str]) -> Circuit:
    """Open a stored circuit. No code in the file is ever run."""
    path = Path(circuit_path)
    stored = read_tensors(path)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a circuit: it has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this CircuitKit reads up to "
            f"{FORMAT_VERSION}. Upgrade CircuitKit to open it."
        )
    try:
        return attrs.evolve(_restore(stored), artifact_path=path)
    except (AttributeError, KeyError, TypeError, ValueError, cattrs.BaseValidationError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}); run discovery again") from error
