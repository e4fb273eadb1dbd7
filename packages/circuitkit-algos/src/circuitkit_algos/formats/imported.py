"""What every imported circuit goes through."""

from pathlib import Path

import torch
from torch import Tensor

from circuitkit import Circuit, Graph, Provenance, Shape
from circuitkit.graph.nodes import MOST_NODES

MAX_COMPONENTS = 2**28


def bounded_shape(layers: int, heads: int, d_model: int = 0, parallel: bool = False) -> Shape:
    """Return the shape that a file describes, with 0 for the sizes that it does not give."""
    nodes = layers * (heads + 1)
    if min(layers, heads) < 1 or nodes > MOST_NODES or nodes * max(nodes, d_model) > MAX_COMPONENTS:
        raise ValueError(f"{layers} layers of {heads} heads is not a size that can be read")
    return Shape(layers, heads, d_model, 0, 0, parallel)


def imported(
    graph: Graph, values: Tensor, kept: Tensor, provenance: Provenance, path: Path
) -> Circuit:
    """Make a circuit of another tool's scores. As in MIB, NaN is always kept and not counted."""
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
        own_mask=kept,
        provenance=provenance,
        unscored=tuple(unscored.nonzero()[:, 0].tolist()),
    )
