"""The results of patching, as labelled tables."""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Estimate, InputError
from circuitkit_algos.patching.grids import Label

SHARE = "share of the gap"
COLUMNS = "site direction component layer head position effect low high unit metric".split()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class PatchTable:
    """The effects of patching at one site, in one direction. Tensors are [row, position]."""

    site: str
    """For paths, `path to` and the receivers."""
    direction: str
    labels: list[Label]
    positions: list[str]
    effect: Tensor
    """What noising takes from the metric, or denoising gives back to it."""
    low: Tensor
    high: Tensor
    """The ends of the effect's 95% interval over rows."""
    unit: str
    """`share of the gap` between the clean and the corrupted run, or else the metric's name."""
    metric: Tensor
    """The metric's mean under the patch."""

    @property
    def rows(self) -> list[str]:
        """What each row patches."""
        return [label.name for label in self.labels]

    def _estimate(self, row: int, column: int) -> Estimate:
        return Estimate(*(float(part[row, column]) for part in (self.effect, self.low, self.high)))

    def at(self, component: str, position: str | None = None) -> Estimate:
        """Return one cell. A table with one column needs no position."""
        position = self.positions[0] if position is None and len(self.positions) == 1 else position
        if component not in self.rows or position not in self.positions:
            raise InputError(
                f"There is no cell ({component}, {position}); rows are named like "
                f"'{self.rows[0]}', and the positions are {', '.join(self.positions)}"
            )
        return self._estimate(self.rows.index(component), self.positions.index(position))

    def strongest(self, count: int = 10) -> list[tuple[str, str, Estimate]]:
        """Return the component, position and effect of the cells that are furthest from zero."""
        order = self.effect.abs().flatten().argsort(descending=True, stable=True)[:count]
        rows, columns = (part.tolist() for part in torch.unravel_index(order, self.effect.shape))
        return [
            (self.labels[row].name, self.positions[column], self._estimate(row, column))
            for row, column in zip(rows, columns, strict=True)
        ]

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield a dict for each cell."""
        figures = torch.stack([self.effect, self.low, self.high, self.metric], -1).tolist()
        for label, row in zip(self.labels, figures, strict=True):
            for position, cell in zip(self.positions, row, strict=True):
                effect, low, high, metric = (None if math.isnan(x) else x + 0.0 for x in cell)
                place = self.site, self.direction, label.name, label.layer, label.head, position
                yield dict(
                    zip(COLUMNS, (*place, effect, low, high, self.unit, metric), strict=True)
                )

    def __repr__(self) -> str:
        cells = (f"  {name} at {place}: {effect}" for name, place, effect in self.strongest())
        return "\n".join([f"{self.site}, {self.direction}, as a {self.unit}", *cells])
