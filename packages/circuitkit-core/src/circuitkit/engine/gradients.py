"""Take a metric's gradient at a point, and turn it into scores."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.edge_scores import EdgeGradients
from circuitkit.engine.overrides import Overrides
from circuitkit.engine.unit_scores import Groups, UnitGradients
from circuitkit.engine.walk import Edit

if TYPE_CHECKING:
    from circuitkit.engine.batch import Batch


@attrs.frozen
class Point:
    """Where to take a gradient. By default, on the clean run."""

    alpha: float = 1.0
    """Moves `site` from its clean value (1) towards its ablation value (0)."""
    site: int = 0
    """0 is `input`; 1 + 2l is the heads of layer l, and 2 + 2l its MLP. The pass starts at its
    layer, and what comes before that scores zero."""
    edit: Edit | None = attrs.field(default=None, kw_only=True)
    overrides: Overrides | None = attrs.field(default=None, kw_only=True)
    corrupted: bool = attrs.field(default=False, kw_only=True)
    """Run the corrupted prompts, at their own lengths, in place of the clean ones."""

    @property
    def first_layer(self) -> int:
        return max(0, self.site - 1) // 2


def _accumulator(batch: "Batch", point: Point) -> Any:
    if batch.graph.level != "edge":
        return UnitGradients(batch.graph, batch.model.blocks)
    frozen = bool(point.overrides and point.overrides.freezes_norms)
    return EdgeGradients(batch.graph, batch.model.blocks, frozen)


class Differentiable:
    """A forward pass at one point, which can be differentiated more than once."""

    def __init__(self, batch: "Batch", point: Point) -> None:
        if point == Point(alpha=0) and batch.lined_up:
            point = Point(corrupted=True)
        self.batch, self.point = batch, point
        towards = None if point.alpha == 1 else batch.ablated[point.site]
        restart = batch.clean_streams[2 * point.first_layer][None] if point.first_layer else None

        def edit(site: int, value: Tensor) -> Tensor:
            value = restart if site == 0 and restart is not None else value
            if towards is not None and site == point.site:
                value = torch.lerp(towards, value, point.alpha)
            value = point.edit(site, value) if point.edit else value
            return value.detach().requires_grad_() if site == 0 else value

        self.probe = _accumulator(batch, point).probe(edit, point.first_layer)
        with torch.enable_grad():
            batch.walk(self.probe, overrides=point.overrides, corrupted=point.corrupted)
            # A gradient at either end of the path records that end's run as it goes.
            if point == Point(corrupted=point.corrupted):
                batch.remember(self.probe, point.corrupted)
            self.objective = batch.metric(batch.at_reads(self.probe.output, point.corrupted)).sum()

    def delta(self) -> list[Tensor]:
        """Δ at this pass's tokens."""
        delta, partners = self.batch.delta, self.batch.partners
        if not self.point.corrupted or partners is None:
            return delta
        tokens = self.probe.output.shape[1]
        return [
            site.new_zeros(tokens, site.shape[1]).index_add_(0, partners, site) for site in delta
        ]

    def gradients(self, taps: Sequence[Tensor], again: bool) -> list[Tensor]:
        found = torch.autograd.grad(
            self.objective, taps, retain_graph=again, materialize_grads=True
        )
        return [gradient[0] for gradient in found]

    def attribution(self, groups: Groups | None = None) -> Tensor:
        """One more backward pass: [component] sums, or [group, component]."""
        sums = _accumulator(self.batch, self.point)
        sums.add(self.probe, self.gradients(self.probe.taps, again=True))
        return sums.multiply(self.delta(), groups)


def attribute(
    batch: "Batch",
    points: Sequence[Point],
    groups: Groups | None,
    progress: Callable[[float], None],
) -> Tensor:
    """Gradients are summed over like points, and multiplied by Δ once."""
    scores: Any = 0
    sums = None
    for done, (point, following) in enumerate(zip(points, [*points[1:], None], strict=True), 1):
        run = Differentiable(batch, point)
        sums = sums or _accumulator(batch, point)
        sums.add(run.probe, run.gradients(run.probe.taps, again=False))
        like = following and all(
            getattr(following, key) == getattr(point, key)
            for key in ("site", "overrides", "corrupted")
        )
        if sums.full or not like:
            scores, sums = scores + sums.multiply(run.delta(), groups), None
        del run  # its activations would otherwise outlive the next pass's
        progress(done / len(points))
    return scores / len(points)
