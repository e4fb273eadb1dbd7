"""Take the metric's gradient at some points, and turn it into scores.

Attribution patching scores a component by ⟨Δ, gradient⟩, where Δ is its clean output minus its
ablation value. For each point:

1. Run forward, with one site moved part of the way towards its ablation value.
2. Differentiate the metric at the tensors that the level's probe has noted.
3. Add those gradients to a running sum.

The product with Δ is linear in the gradient, so it is taken once, on the sum.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.runs import Runs
from circuitkit.engine.space import ComponentSpace, GradientSum
from circuitkit.errors import InputError
from circuitkit.graph.nodes import INPUT_SITE, entering_site, layer_of
from circuitkit.models.overrides import Overrides
from circuitkit.models.parts.routed import mixed
from circuitkit.models.parts.sites import Value
from circuitkit.models.walk import Edit, Groups, Values, on_values


@attrs.frozen
class Point:
    """Where to take a gradient. By default, on the clean run."""

    alpha: float | tuple[float, ...] = 1.0
    """Moves `site` from its clean value (1) towards its ablation value (0). A tuple has one for
    each of the batch's examples."""
    site: int = 0
    """0 is `input`; 1 + 2l is the heads of layer l, and 2 + 2l its MLP. The pass may start at
    its layer, so the scores of what comes before that mean nothing."""
    edit: Edit | None = attrs.field(default=None, kw_only=True)
    overrides: Overrides | None = attrs.field(default=None, kw_only=True)
    corrupted: bool = attrs.field(default=False, kw_only=True)
    """Run the corrupted prompts, at their own lengths, in place of the clean ones."""


def _empty_sum(runs: Runs, space: ComponentSpace, point: Point) -> GradientSum:
    sums = space.gradient_sum(runs, bool(point.overrides and point.overrides.freezes_norms))
    sums.on_corrupted = point.corrupted
    return sums


class Differentiable:
    """A forward pass at a point, which can be differentiated more than once.

    Further points, which differ only in `alpha`, run beside it as copies.
    """

    def __init__(self, runs: Runs, space: ComponentSpace, point: Point, *beside: Point) -> None:
        if point == Point(alpha=0) and runs.lined_up:
            point = Point(corrupted=True)  # the same pass, and one that is needed anyway
        self.runs, self.space, self.point = runs, space, point
        self.first_layer = max(0, layer_of(point.site)) if runs.model.can("stream") else 0
        edit = self._edit([each.alpha for each in (point, *beside)])
        self.probe = _empty_sum(runs, space, point).probe(edit, self.first_layer)
        with torch.enable_grad():
            runs.walk(self.probe, 1 + len(beside), point.overrides, point.corrupted)
            # A gradient at either end of the path records that end's run as it goes.
            if point == Point(corrupted=point.corrupted):
                runs.remember(self.probe, point.corrupted)
            self.objective = runs.metric(runs.at_reads(self.probe.output, point.corrupted)).sum()

    def _edit(self, alphas: list[Any]) -> Callable[[int, Value], Value]:
        """The edit that puts each copy at its point. All that it reads is computed here, first."""
        runs, point = self.runs, self.point
        ablated = None if alphas == [1] else runs.replacements[point.site]
        rows = len(runs.examples)
        by_row = [alpha if isinstance(alpha, tuple) else (alpha,) * rows for alpha in alphas]
        weights = torch.tensor(by_row, dtype=torch.float, device=runs.model.device)
        weights = weights[:, runs.plan.packing.prompt_of, None]
        late_start = None
        if self.first_layer:
            late_start = runs.clean_streams[entering_site(self.first_layer)]

        def edit(site: int, value: Value) -> Value:
            if site == INPUT_SITE and late_start is not None:
                value = late_start.expand(len(alphas), -1, -1)
            if site == point.site and ablated is not None:
                value = mixed(ablated, value, weights)
            if point.edit:
                value = on_values(point.edit)(site, value)
            return value.detach().requires_grad_() if site == INPUT_SITE else value

        return edit

    def delta(self) -> Values:
        """Return Δ at this pass's tokens, which may be the corrupted prompts' own."""
        changes, partners = self.runs.changes, self.runs.partners
        if not self.point.corrupted or partners is None:
            return changes
        tokens = self.probe.output.shape[1]

        def moved(_: int, change: Tensor) -> Tensor:
            return change.new_zeros(tokens, change.shape[1]).index_add_(0, partners, change)

        return [on_values(moved)(site, change) for site, change in enumerate(changes)]

    def gradients(self, again: bool) -> Sequence[Tensor]:
        """Return the gradient at each of the probe's taps. `again` keeps the pass for another."""
        if not self.objective.requires_grad:
            raise InputError(
                "The metric has no gradient. Compute it from the readout in torch, without "
                "detach, item or a comparison"
            )
        taps = self.probe.taps
        return torch.autograd.grad(self.objective, taps, retain_graph=again, materialize_grads=True)

    def attribution(self, groups: Groups | None = None) -> Tensor:
        """Make one more backward pass, and return [component] sums or [group, component]."""
        sums = _empty_sum(self.runs, self.space, self.point)
        sums.add(self.probe, self.gradients(again=True), copy=0)
        return sums.multiply(self.delta(), groups)


def _can_stack(point: Point) -> bool:
    is_between = isinstance(point.alpha, tuple) or 0 < point.alpha < 1
    return is_between and not (point.edit or point.overrides)


def _stacks(points: Iterable[Point], most: int) -> list[list[Point]]:
    """The points of each pass. A small batch would leave the products short of rows."""
    stacks: list[list[Point]] = []
    for is_plain, run in groupby(points, _can_stack):
        members, size = list(run), most if is_plain else 1
        stacks += [members[start : start + size] for start in range(0, len(members), size)]
    return stacks


def attribute(
    runs: Runs,
    space: ComponentSpace,
    points: Sequence[Point],
    groups: Groups | None,
    progress: Callable[[float], None],
) -> Tensor:
    """Return ⟨Δ, the mean gradient over `points`⟩. Like points share one sum."""
    scores: Any = 0
    done = 0
    for _, like in groupby(points, attrgetter("site", "overrides", "corrupted")):
        stacks, sums = _stacks(like, runs.copies), None
        for stack in stacks:
            run = Differentiable(runs, space, *stack)
            gradients = run.gradients(again=False)
            for copy, point in enumerate(stack):
                sums = sums or _empty_sum(runs, space, point)
                sums.add(run.probe, gradients, copy)
                is_last = stack is stacks[-1] and copy == len(stack) - 1
                if sums.is_full or is_last:
                    scores, sums = scores + sums.multiply(run.delta(), groups), None
            del run, gradients  # they would otherwise outlive the next pass's allocations
            done += len(stack)
            progress(done / len(points))
    return scores / len(points)
