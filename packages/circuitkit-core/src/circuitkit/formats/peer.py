"""The other CircuitKit's `_scores.json`: magnitudes for heads and MLPs, and no selection."""

import re
from pathlib import Path
from typing import Any

import torch

from circuitkit.circuit import Circuit, Provenance
from circuitkit.config.discovery import DEFAULT_SPARSITY
from circuitkit.errors import InputError
from circuitkit.formats.imported import bounded_graph, imported


def read(stored: dict[str, Any], path: Path) -> Circuit:
    if stored.get("level", "node") != "node":
        raise InputError(f"{path}: only node-level scores of the other CircuitKit can be read")
    scores = stored["node_scores"]
    heads = [
        tuple(map(int, match.groups()))
        for name in scores
        if (match := re.fullmatch(r"A(\d+)\.(\d+)", name))
    ]
    if not heads:
        raise ValueError("node_scores names no head, such as A9.6")
    layers, width = (max(column) + 1 for column in zip(*heads, strict=True))
    graph = bounded_graph(layers, width, d_model=0, parallel=False, level="node")
    values = torch.tensor([torch.nan, *(float(scores[name]) for name in graph.sources[1:])])
    provenance = Provenance(
        model=str(stored.get("model") or ""),
        task=str(stored.get("task") or ""),
        algorithm=str(stored.get("algorithm") or stored.get("algo") or "unknown"),
        notes=[
            "These scores have no signs, so CPR ranks by magnitude too. `input` is always kept."
        ],
    )
    circuit = imported(graph, values, torch.ones(graph.size), provenance, path)
    return circuit.select(DEFAULT_SPARSITY)
