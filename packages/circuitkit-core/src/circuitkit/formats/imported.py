"""What every imported circuit goes through."""

from pathlib import Path

import torch
from torch import Tensor

from circuitkit.circuit import Circuit, Provenance
from circuitkit.config.discovery import PruningConfig
from circuitkit.graph import Granularity, Graph, Shape

MAX_COMPONENTS = 2**28


def bounded_graph(
    layers: int, heads: int, d_model: int, parallel: bool, level: Granularity
) -> Graph:
    """Sizes that the file does not give are 0."""
    nodes = layers * (heads + 1)
    each = {"edge": 2 * nodes, "coordinate": d_model}.get(level, 1)
    if min(layers, heads, each) < 1 or nodes > 2**20 or nodes * each > MAX_COMPONENTS:
        raise ValueError(f"{layers} layers of {heads} heads is not a size that can be read")
    return Graph(Shape(layers, heads, d_model, 0, 0, parallel), level)


def imported(
    graph: Graph, values: Tensor, kept: Tensor, provenance: Provenance, path: Path
) -> Circuit:
    """A NaN score means what it does in MIB: always kept, and not counted."""
    if not values.shape == kept.shape == (graph.size,):
        raise ValueError("its scores do not fit the model that it describes")
    unscored = values.isnan()
    if values.isinf().any() or unscored.all():
        raise ValueError("its scores are infinite or absent")
    kept = kept.bool() | unscored
    provenance.notes.append(f"Imported from {path.name}.")
    return Circuit(
        graph=graph,
        values=torch.where(unscored, 0, values).float(),
        mask=kept,
        pruning=PruningConfig(target_sparsity=round(1 - float(kept.float().mean()), 4)),
        rule="imported",
        provenance=provenance,
        unscored=tuple(unscored.nonzero()[:, 0].tolist()),
    )
