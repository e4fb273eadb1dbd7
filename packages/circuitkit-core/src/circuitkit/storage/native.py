"""The native format: a `.pt` file of tensors and plain values, and a JSON file for people."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch
from torch import Tensor

from circuitkit.config.conversion import to_plain
from circuitkit.config.selection import Selection
from circuitkit.errors import InputError
from circuitkit.graph.graph import Positions, graph_at
from circuitkit.graph.nodes import Shape
from circuitkit.graph.provenance import Provenance
from circuitkit.graph.scored import ScoredGraph, Table
from circuitkit.processes import first_process_only
from circuitkit.storage.files import json_bytes, shareable, write_files
from circuitkit.storage.formats import StoredFile, read_circuit
from circuitkit.storage.naming import existing, set_aside
from circuitkit.storage.tensor_file import check_version, tensor_bytes

FORMAT_VERSION = 2
NAMED_AT_ONCE = 2**14
MOST_LISTED, STRONGEST_LISTED = 250_000, 10_000
"""A longer list is left out of `_scores.json`, unless it is asked for."""


def scores_path(path: Path) -> Path:
    """Return where the readable scores of a circuit's file are."""
    return path.with_name(f"{path.stem}_scores.json")


def files_of(circuit: ScoredGraph) -> list[Path]:
    """Return the files that hold a circuit, if it has been saved."""
    return (
        [circuit.artifact_path, scores_path(circuit.artifact_path)] if circuit.artifact_path else []
    )


def _members(indices: Tensor, contents: Callable[[Tensor], Any]) -> Iterator[bytes]:
    """What goes between the brackets of one long JSON list or object."""
    for number, part in enumerate(indices.split(NAMED_AT_ONCE)):
        text = json.dumps(contents(part), separators=(",\n  ", ": "))
        yield f"{',' * bool(number)}\n  {text[1:-1]}".encode()


def _summary(circuit: ScoredGraph, most: float) -> Iterator[bytes]:
    """`<stem>_scores.json`, a piece at a time, since it may name millions of components."""
    nodes = circuit.node_scores
    head = {
        "task": circuit.task,
        "model": shareable(circuit.model_name),
        "algorithm": circuit.algorithm,
        "level": circuit.level,
        "positions": circuit.graph.positions and circuit.graph.positions.names,
        "selection": shareable(circuit.selection.as_section()),
        "num_examples": len(circuit.provenance.lines),
        "performance": circuit.provenance.performance,
        "notes": circuit.provenance.notes,
        "node_scores": {name: abs(score) for name, score in nodes.items() if name != "input"},
    }
    graph, values = circuit.graph, circuit.values
    if not graph.lists_scores:
        graph, values = graph_at("node", graph.shape), graph.per_node(values)
    listed, pruned = torch.arange(graph.size), circuit.pruned_indices()
    if graph.is_sparse:
        listed, pruned = listed[values != 0], pruned[values[pruned] != 0]

    def scores(part: Tensor) -> dict[str, float]:
        return dict(zip(graph.names(part), values[part].tolist(), strict=True))

    members: dict[str, tuple[Tensor, Callable[[Tensor], Any]]] = {
        "scores": (listed, scores),
        "kept": (circuit.kept_indices(), circuit.graph.names),
        "pruned": (pruned, circuit.graph.names),
    }
    if len(listed) > most:
        members["strongest"] = values.abs().topk(STRONGEST_LISTED).indices, scores
    yield json_bytes(head).removesuffix(b"\n}\n")
    for key, (indices, contents) in members.items():
        if len(indices) > most:
            yield f',\n "{key}": null'.encode()
            continue
        opening, closing = "{}" if contents is scores else "[]"
        yield f',\n "{key}": {opening}'.encode()
        yield from _members(indices, contents)
        yield f"\n {closing}".encode()
    yield b"\n}\n"


def write_scores(circuit: ScoredGraph, path: Path) -> None:
    """Write what `_scores.json` holds, with every component named, however many there are."""
    if path.suffix != ".json":
        raise InputError(f"The scores' file name must end in .json; got '{path}'")
    write_files({path: _summary(circuit, math.inf)})


def _write(circuit: ScoredGraph, path: Path) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "shape": to_plain(circuit.graph.shape),
        "level": circuit.level,
        "level_options": to_plain(circuit.graph.options),
        "positions": to_plain(circuit.graph.positions),
        "scores": circuit.values,
        "kept": circuit.mask,
        "selection": to_plain(circuit.selection),
        "own_mask": circuit.own_mask,
        "unscored": list(circuit.unscored),
        "priority": circuit.priority,
        "tables": [attrs.asdict(table, recurse=False) for table in circuit.tables],
        "provenance": to_plain(circuit.provenance),
    }
    write_files({scores_path(path): _summary(circuit, MOST_LISTED), path: tensor_bytes(stored)})


def _is_alike(first: ScoredGraph, second: ScoredGraph) -> bool:
    """Whether they differ by no more than two runs on a GPU do."""
    rounding = 1e-4 * float(first.values.abs().max())
    return (
        first.graph == second.graph
        and torch.equal(first.mask, second.mask)
        and torch.allclose(first.values, second.values, rtol=0, atol=rounding)
    )


@first_process_only
def save_circuit(circuit: ScoredGraph, path: Path, keep_earlier: bool = False) -> None:
    """Write a circuit's two files, and set aside the reports of a circuit that it replaces.

    With `keep_earlier`, that circuit is set aside too.
    """
    if path.suffix != ".pt":
        raise InputError(f"A circuit's file name must end in .pt; got '{path}'")
    earlier, stem = None, path.with_suffix("")
    with contextlib.suppress(InputError):
        earlier = read_circuit(path)
    reports = []
    if earlier is None or earlier.fingerprint != circuit.fingerprint:
        for suffix in (".json", ".html"):
            reports += existing(path.with_suffix(suffix), r"_report(_earlier)?(_[\da-f]+)?")
    if keep_earlier and earlier is not None and not _is_alike(earlier, circuit):
        set_aside(stem, [*files_of(earlier), *reports])
    _write(circuit, path)
    set_aside(stem, reports)


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had fixed levels, and recorded every selection as a sparsity."""
    pruning, provenance = stored["pruning"], dict(stored["provenance"])
    provenance["prompt_format"] = provenance.pop("posing")
    is_coordinates = stored["level"] == "coordinate"
    return stored | {
        "level": "neuron" if is_coordinates else stored["level"],
        "level_options": {"mlp_hook": "mlp_out"} if is_coordinates else {},
        "selection": {
            "selector": "sparsity",
            "options": {"target_sparsity": pruning["target_sparsity"]},
            "scope": pruning["scope"],
        },
        "own_mask": None,
        "provenance": provenance,
    }


def _restore(stored: dict[str, Any]) -> ScoredGraph:
    shape, values, mask = cattrs.structure(stored["shape"], Shape), stored["scores"], stored["kept"]
    # The count of nodes is checked first: that is cheap, whatever sizes the file claims.
    if not shape.is_sound:
        raise ValueError("its model's shape is not one that can be read")
    positions = stored.get("positions") and cattrs.structure(stored["positions"], Positions)
    graph = graph_at(stored["level"], shape, stored["level_options"], positions)
    if not values.shape == mask.shape == (graph.size,):
        raise ValueError("its scores do not fit its model's shape")
    if not values.isfinite().all():
        raise ValueError("some scores are not finite")
    priority, own_mask = stored["priority"], stored["own_mask"]
    return ScoredGraph(
        graph=graph,
        values=values.float(),
        mask=mask.bool(),
        selection=cattrs.structure(stored["selection"], Selection),
        own_mask=None if own_mask is None else own_mask.view_as(mask).bool(),
        priority=None if priority is None else priority.view_as(values),
        tables=tuple(Table(**table) for table in stored["tables"]),
        unscored=tuple(range(graph.size)[index] for index in stored["unscored"]),
        provenance=cattrs.structure(stored["provenance"], Provenance),
    )


def read(file: StoredFile) -> ScoredGraph | None:
    """Read a `.pt` file of any version so far. Its `_scores.json` leads to it too."""
    path = file.path
    if file.has("pruned") and path.name.endswith("_scores.json"):
        return read_circuit(path.with_name(path.name.removesuffix("_scores.json") + ".pt"))
    if file.has("kind"):
        raise InputError(f"{path} holds no circuit; its kind is '{file.contents['kind']}'")
    if not file.has("format_version"):
        return None
    stored = file.contents
    check_version(stored, FORMAT_VERSION, path)
    return _restore(_from_version_1(stored) if stored["format_version"] == 1 else stored)
