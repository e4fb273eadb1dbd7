"""Ablation values that do not come from a corrupted prompt: zeros and means."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from circuitkit.models.model import Model
from circuitkit.models.walk import Activations


@attrs.frozen
class Constants:
    """An ablation value for each site, and perhaps for each position."""

    model: Model
    tables: list[Tensor]
    """For each site, [position, width], or [1, width] when all positions share a value."""

    @classmethod
    def zeros(cls, model: Model, neurons: bool, rows: int = 1) -> "Constants":
        """Return zeros. `neurons` says that an MLP's site holds its hidden units."""
        shape = model.shape
        layer = [shape.heads * shape.d_head, shape.d_mlp if neurons else shape.d_model]
        widths = [shape.d_model, *layer * shape.layers]
        return cls(model, [torch.zeros(rows, width, device=model.device) for width in widths])

    @classmethod
    def means(
        cls, model: Model, neurons: bool, runs: Iterable[tuple[Tensor, Activations]], rows: int
    ) -> "Constants":
        """Average over the clean prompts' tokens: together if `rows` is 1, else by position."""
        sums = cls.zeros(model, neurons, rows).tables
        counts = torch.zeros(rows, device=model.device)
        for positions, (first, *rest) in runs:
            row = positions.clamp(max=rows - 1)
            counts += row.bincount(minlength=rows)
            values = [first - model.position_embedding(positions), *rest]
            for total, value in zip(sums, values, strict=True):
                total.index_add_(0, row, value)
        return cls(model, [total / counts[:, None] for total in sums])

    def at(self, positions: Tensor) -> Activations:
        """Return each site's [token, width] values for tokens at these positions."""
        first, *rest = (
            table.expand(len(positions), -1) if len(table) == 1 else table[positions]
            for table in self.tables
        )
        # A learned position embedding belongs to no node, so it is never zeroed or averaged.
        return [first + self.model.position_embedding(positions), *rest]
