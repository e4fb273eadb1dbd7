"""A circuit format: a line of JSON that describes the graph, then a line for each component."""

import json
from pathlib import Path

import attrs
import torch

from circuitkit import Circuit, Provenance, Shape, StoredFile, graph_at, write_files

MARK = "# circuit "


def write(circuit: Circuit, path: Path) -> None:
    """Write the circuit as a table."""
    graph = circuit.graph
    header = {
        "level": graph.level,
        "options": attrs.asdict(graph.options),
        "shape": attrs.asdict(graph.shape),
    }
    rows = zip(graph.names(), circuit.values.tolist(), circuit.mask.tolist(), strict=True)
    lines = [MARK + json.dumps(header), *(f"{n}\t{score!r}\t{kept:d}" for n, score, kept in rows)]
    write_files({path: "\n".join(lines).encode()})


def read(file: StoredFile) -> Circuit | None:
    """Read a table that `write` wrote. Return None for any other."""
    first, *lines = file.path.read_text(encoding="utf-8-sig").splitlines()
    if not first.startswith(MARK):
        return None  # another format may know it
    header = json.loads(first.removeprefix(MARK))
    graph = graph_at(header["level"], Shape(**header["shape"]), header["options"])
    cells = {name: rest for name, *rest in (line.split("\t") for line in lines)}
    rows = [cells[name] for name in graph.names()]
    mask = torch.tensor([kept == "1" for _, kept in rows])
    return Circuit(
        graph=graph,
        values=torch.tensor([float(score) for score, _ in rows]),
        mask=mask,
        own_mask=mask,
        provenance=Provenance(model="", task="", algorithm="imported"),
    )
