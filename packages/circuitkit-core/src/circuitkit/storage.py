"""The stored circuit: a `.pt` file of tensors and plain values, and a JSON file for people."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import attrs
import cattrs
import torch
from torch import Tensor

from circuitkit.circuit import Circuit, Provenance, Rule, Table
from circuitkit.config.discovery import Discovery, PruningConfig, ask_the_same
from circuitkit.config.document import plain
from circuitkit.errors import InputError
from circuitkit.files import json_bytes, read_json, shareable, write_files
from circuitkit.formats import mib, peer
from circuitkit.formats.tensor_file import check_version, read_tensors, restoring, tensor_bytes
from circuitkit.graph import Granularity, Graph, Shape
from circuitkit.naming import existing, holding, own_name, set_aside
from circuitkit.processes import first_process_only, processes

FORMAT_VERSION = 2
NAMED_AT_ONCE = 2**14


def scores_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}_scores.json")


def files_of(circuit: Circuit) -> list[Path]:
    return (
        [circuit.artifact_path, scores_path(circuit.artifact_path)] if circuit.artifact_path else []
    )


def _members(indices: Tensor, contents: Callable[[Tensor], Any]) -> Iterator[bytes]:
    """What goes between the brackets of one long JSON list or object."""
    for number, part in enumerate(indices.split(NAMED_AT_ONCE)):
        text = json.dumps(contents(part), separators=(",\n  ", ": "))
        yield f"{',' * bool(number)}\n  {text[1:-1]}".encode()


def summary(circuit: Circuit) -> Iterator[bytes]:
    """`<stem>_scores.json`, a piece at a time, since it may name millions of components."""
    graph, nodes = circuit.graph, circuit.node_scores
    head = {
        "task": circuit.task,
        "model": shareable(circuit.model_name),
        "algorithm": circuit.algorithm,
        "level": circuit.level,
        "selection": circuit.selection,
        "num_examples": len(circuit.provenance.lines),
        "performance": circuit.provenance.performance,
        "notes": circuit.provenance.notes,
        "node_scores": {name: abs(score) for name, score in nodes.items() if name != "input"},
    }
    values = circuit.values
    if graph.level != "edge":
        graph, values = attrs.evolve(graph, level="node"), graph.per_node(values)
    yield json_bytes(head).removesuffix(b"\n}\n") + b',\n "scores": {'
    yield from _members(
        torch.arange(graph.size),
        lambda part: dict(zip(graph.names(part), values[part].tolist(), strict=True)),
    )
    yield b'\n },\n "pruned": ['
    yield from _members(circuit.pruned_indices(), circuit.graph.names)
    yield b"\n ]\n}\n"


def _is_alike(first: Circuit, second: Circuit) -> bool:
    """Whether they differ by no more than two runs on a GPU do."""
    rounding = 1e-4 * float(first.values.abs().max())
    return (
        first.graph == second.graph
        and torch.equal(first.mask, second.mask)
        and torch.allclose(first.values, second.values, rtol=0, atol=rounding)
    )


@first_process_only
def save_circuit(circuit: Circuit, path: Path, keep_earlier: bool = False) -> None:
    """The reports of a circuit that it replaces are set aside, as that circuit is on request."""
    earlier, stem = None, path.with_suffix("")
    with contextlib.suppress(InputError):
        earlier = load_circuit(path)
    reports = []
    if earlier is None or earlier.fingerprint != circuit.fingerprint:
        for suffix in (".json", ".html"):
            reports += existing(path.with_suffix(suffix), r"_report(_earlier)?(_[\da-f]+)?")
    if keep_earlier and earlier and not _is_alike(earlier, circuit):
        set_aside(stem, [*files_of(earlier), *reports])
    _write(circuit, path)
    set_aside(stem, reports)


def _is_answer_to(request: Discovery, circuit: Circuit) -> bool:
    return circuit.provenance.repeatable and ask_the_same(
        circuit.provenance.config, request.resolved()
    )


def save_result(request: Discovery, circuit: Circuit) -> Circuit:
    """Write a request's circuit. By default, other settings or weights get a name of their own.

    The same request takes the same name again. If its data or a plugin has changed meanwhile, the
    earlier circuit is set aside.
    """

    def is_same_request(path: Path) -> bool:
        stored = load_circuit(path)
        ours, theirs = circuit.provenance, stored.provenance
        return _is_answer_to(request, stored) and ours.model_fingerprint == theirs.model_fingerprint

    path = request.output_path
    if not request.is_named:
        path = own_name(path, is_same_request)
    processes().all(True)  # each has chosen before the first one writes
    save_circuit(circuit, path, keep_earlier=not request.is_named)
    return attrs.evolve(circuit, artifact_path=path)


def result_path(request: Discovery) -> Path:
    """Where `save_result` last wrote this request's circuit."""
    path = request.output_path
    if request.is_named:
        return path
    found = holding(path, lambda file: _is_answer_to(request, load_circuit(file)))
    if not found:
        raise InputError(f"No circuit like {path} was found with this config; discover it first")
    return found[0]


def _write(circuit: Circuit, path: Path) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "shape": plain(circuit.graph.shape),
        "level": circuit.graph.level,
        "scores": circuit.values,
        "kept": circuit.mask,
        "unscored": list(circuit.unscored),
        "priority": circuit.priority,
        "rule": circuit.rule,
        "own_mask": circuit.own_mask,
        "tables": [attrs.asdict(table, recurse=False) for table in circuit.tables],
        "pruning": plain(circuit.pruning),
        "provenance": plain(circuit.provenance),
    }
    write_files({scores_path(path): summary(circuit), path: tensor_bytes(stored)})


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
        priority=None if stored["priority"] is None else stored["priority"].view_as(values),
        rule=cattrs.structure(stored["rule"], Rule),  # type: ignore[arg-type]
        own_mask=None if stored["own_mask"] is None else stored["own_mask"].view_as(mask).bool(),
        tables=tuple(Table(**table) for table in stored["tables"]),
        unscored=tuple(range(graph.size)[index] for index in stored["unscored"]),
        pruning=cattrs.structure(stored["pruning"], PruningConfig),
        provenance=cattrs.structure(stored["provenance"], Provenance),
    )


def _read_native(stored: dict[str, Any], path: Path) -> Circuit:
    check_version(stored, FORMAT_VERSION, path)
    if stored["format_version"] == 1:
        stored = stored | {"rule": "sparsity", "own_mask": None}
    return _restore(stored)


def load_circuit(circuit_path: str | os.PathLike[str]) -> Circuit:
    """Open a circuit of ours, of MIB's or of the other CircuitKit's. No code in it is ever run."""
    path = Path(circuit_path)
    stored = read_json(path) if path.suffix.lower() in (".json", ".gz") else read_tensors(path)
    keys = stored.keys() if isinstance(stored, dict) else ()
    if "pruned" in keys and path.name.endswith("_scores.json"):  # only a summary of our own file
        return load_circuit(path.with_name(path.name.removesuffix("_scores.json") + ".pt"))
    if "kind" in keys:
        raise InputError(f"{path} holds no circuit; its kind is '{stored['kind']}'")
    readers = {"format_version": _read_native, "cfg": mib.read, "node_scores": peer.read}
    reader = next((reader for key, reader in readers.items() if key in keys), None)
    if reader is None:
        raise InputError(
            f"{path} is not a circuit. Give a .pt file that `circuitkit discover` wrote, MIB's "
            "importances.json or .pt, or the other CircuitKit's _scores.json."
        )
    with restoring(path):
        return attrs.evolve(reader(stored, path), artifact_path=path)
