"""The `faithful` selector: the smallest circuit that does the task as the model does.

1. Rank all components together by magnitude. A *size* keeps that many of the strongest.
2. Go down from the whole graph, in smaller steps as faithfulness leaves 1, until a size is outside
   the tolerance. So the sizes tried above the one that is chosen are all faithful too.
3. Bisect between that size and the last faithful one.

Most sizes are clearly inside or outside on a few rows, so rows are added only until that is
settled. The size that is chosen is measured on them all.
"""

import math

import torch
from torch import Tensor

from circuitkit import Circuit, Experiment, InputError
from circuitkit.builtin import DEFAULT_SPARSITY, Sparsity
from circuitkit.graph.selectors import by_sparsity
from circuitkit.workflow.uncertainty import block_ends, mean_and_margin
from circuitkit_algos.options import Faithful

STAGE = "Choosing the size"
FALLING_BACK = ", so the weakest "
"""In the outcome of a selection that is not by faithfulness after all."""
STANDARD_ERRORS = 2.5
EXACT_UP_TO, RESOLUTION = 100, 0.05
"""A larger size is located to within this share of itself."""


class _Sizes:
    """The circuit of each size, and its faithfulness on more and more of the rows."""

    def __init__(self, circuit: Circuit, experiment: Experiment, tolerance: float) -> None:
        self.circuit, self.tolerance = circuit, tolerance
        graph = circuit.graph
        self.inputs = ~graph.in_scope("both")
        # What is kept or dropped regardless takes no place in the ranking.
        is_free = circuit.completed(~self.inputs) & ~circuit.completed(self.inputs) & ~self.inputs
        ranking = circuit.ranking().masked_fill(~is_free, -torch.inf)
        self.ranks = ranking.argsort(descending=True, stable=True).argsort()
        self.most = int(is_free.sum())

        judged, count = experiment.but(intervention=experiment.judging), len(experiment.examples)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(experiment.seed))
        blocks = order.tensor_split(block_ends(count)[:-1])
        self.blocks = [judged.on_rows(rows.tolist()).but(reuse=True) for rows in blocks]
        self.full = experiment.metric_on("clean")[order]
        if experiment.paired:
            empty = experiment.metric_on("corrupted")[order]
        else:
            empty = torch.cat([self._run(b, torch.zeros_like(self.inputs)) for b in self.blocks])
        self.gaps = self.full - empty
        self._measured: dict[bytes, list[Tensor]] = {}

    @staticmethod
    def _run(block: Experiment, mask: Tensor) -> Tensor:
        return block.per_example(lambda batch: batch.measure(mask[None]))[0]

    def mask(self, size: int) -> Tensor:
        """Return the [component] circuit of this size."""
        kept = self.circuit.completed((self.ranks < size) | self.inputs)
        return self.circuit.graph.without_dead_ends(kept)

    def error(self, size: int, on_all_rows: bool = False) -> float:
        """Return faithfulness less 1, on enough rows to say whether that is within tolerance."""
        if (mask := self.mask(size)).all():
            return 0.0
        parts = self._measured.setdefault(mask.numpy().tobytes(), [])
        while len(parts) < len(self.blocks) and (on_all_rows or not self._is_settled(parts)):
            parts.append(self._run(self.blocks[len(parts)], mask))
        return self._estimate(parts)[0]

    def _estimate(self, parts: list[Tensor]) -> tuple[float, float]:
        """The error, and a margin for what the rows that have not run may change.

        Circuits of like sizes err on the same rows. So these rows are compared with the whole
        model, or with a circuit that has run on them all, whichever leaves less doubt.
        """
        values, gap = torch.cat(parts).double(), float(self.gaps.mean())
        rows, count = len(values), len(self.gaps)
        if rows == count:
            return float((values - self.full).mean()) / gap, 0.0
        finished = (each for each in self._measured.values() if len(each) == len(self.blocks))
        known = torch.stack([self.full, *map(torch.cat, finished)]).double()
        changes = values - known[:, :rows]
        nearest = changes.std(1).argmin()
        error = (known[nearest] - self.full).mean() + changes[nearest].mean()
        spread = changes[nearest].std() * math.sqrt(1 / rows - 1 / count)
        return float(error) / gap, STANDARD_ERRORS * float(spread) / gap

    def _is_settled(self, parts: list[Tensor]) -> bool:
        if not parts:
            return False
        error, margin = self._estimate(parts)
        return abs(abs(error) - self.tolerance) > margin

    def is_faithful(self, size: int, on_all_rows: bool = False) -> bool:
        """Say whether the circuit of this size is within the tolerance."""
        return abs(self.error(size, on_all_rows)) <= self.tolerance + 1e-6


def _next_smaller(sizes: _Sizes, size: int) -> int:
    if size <= 64 or abs(sizes.error(size)) > sizes.tolerance / 2:
        return size * 3 // 4
    return size // (4 if size > 4096 else 2)


def _smallest(sizes: _Sizes, experiment: Experiment) -> int | None:
    """The smallest size, or None if not even the largest is faithful."""
    faithful, too_small = [sizes.most], -1
    while faithful[-1] and sizes.is_faithful(last := faithful[-1]):
        experiment.monitor.progress(STAGE, 0.7 * (1 - math.log1p(last) / math.log1p(sizes.most)))
        if not sizes.is_faithful(size := _next_smaller(sizes, last)):
            too_small = size
            break
        faithful.append(size)
    while faithful:
        resolution = 1 if faithful[-1] <= EXACT_UP_TO else RESOLUTION * faithful[-1]
        if too_small >= 0 and faithful[-1] - too_small > resolution:
            if sizes.is_faithful(size := (too_small + faithful[-1]) // 2):
                faithful.append(size)
            else:
                too_small = size
        elif sizes.is_faithful(faithful[-1], on_all_rows=True):
            break
        else:
            too_small = faithful.pop()
    experiment.monitor.progress(STAGE, 1)
    return faithful[-1] if faithful else None


def _why_undefined(circuit: Circuit, sizes: _Sizes, experiment: Experiment) -> str | None:
    if circuit.provenance.performance.get("problem"):
        return "there is no effect to explain"
    gap, margin = mean_and_margin(sizes.gaps, range(len(sizes.gaps)))
    if not gap > (1e-6 if experiment.paired or margin == math.inf else max(margin, 1e-6)):
        return "ablating everything does not clearly lower the metric"
    return None


@torch.no_grad()
def smallest_size(circuit: Circuit, experiment: Experiment, faithfulness: float) -> int | None:
    """Return how many of the strongest components are this faithful, if any number is."""
    sizes = _Sizes(circuit, experiment, 1 - faithfulness)
    return None if _why_undefined(circuit, sizes, experiment) else _smallest(sizes, experiment)


@torch.no_grad()
def faithful(
    circuit: Circuit, options: Faithful, experiment: Experiment | None
) -> tuple[Tensor, str]:
    """Keep the fewest of the strongest components that are faithful on discovery's rows."""
    if experiment is None:
        raise InputError("Selecting by faithfulness runs the model; use `select(faithfulness=...)`")
    sizes, monitor = _Sizes(circuit, experiment, 1 - options.faithfulness), experiment.monitor
    if why := _why_undefined(circuit, sizes, experiment):
        problem = f"faithfulness is undefined, as {why}"
    else:
        size = _smallest(sizes, experiment)
        if size is not None and not sizes.mask(size).all():
            rows = f"the {len(experiment.examples):,} rows that it was chosen on"
            return sizes.mask(size), f"{1 + sizes.error(size):.3f} on {rows}"
        problem = f"no part of the model is within {sizes.tolerance:.2g} of faithfulness 1"
    outcome = f"{problem}{FALLING_BACK}{DEFAULT_SPARSITY:.0%} are removed instead"
    monitor.note(f"No smallest faithful circuit was found: {outcome}.")
    return by_sparsity(circuit, Sparsity(), None), outcome
