"""The operations that algorithms are written in: differentiate, and run under a mask."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from circuitkit.engine.attribution.points import Differentiable, Point, attribute
from circuitkit.engine.masking.masks import Masks, Purpose
from circuitkit.engine.runs import Runs, Setup
from circuitkit.engine.space import ComponentSpace
from circuitkit.models.walk import Activations, Groups, Walk


class Batch(Runs):
    """Some of an experiment's examples, at its level.

    From `Runs` it has the recorded and the edited passes. Every result has one entry for each
    component, so an algorithm that is written in these operations works at any level.
    """

    def __init__(
        self,
        experiment: Setup,
        graph: ComponentSpace,
        indices: Sequence[int],
        results: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(experiment, indices, graph.records_neurons, results)
        self.graph = graph
        self.progress: Callable[[float], None] = lambda fraction: None
        """Is told how far the work on this batch has got."""

    def steps[T](self, items: Sequence[T]) -> Iterator[T]:
        """Go through `items`, and show progress by them in place of by each operation."""
        report, self.progress = self.progress, lambda fraction: None
        for done, item in enumerate(items, 1):
            yield item
            report(done / len(items))

    def total(self, values: Activations) -> Tensor:
        """Sum each site's [token, width] values into [component] ones. Edges have no such sum."""
        return self.graph.total(values)

    def attribution(self, points: Sequence[Point], groups: Groups | None = None) -> Tensor:
        """Return ⟨Δ, the metric's mean gradient over `points`⟩, summed over the examples.

        The result is [component] or, with `groups`, [group, component].
        """
        return attribute(self, self.graph, points, groups, self.progress)

    def differentiable(self, point: Point) -> Differentiable:
        """Make a forward pass at a point, for a method that needs several backward ones."""
        return Differentiable(self, self.graph, point)

    def masking(self, values: Tensor, purpose: Purpose) -> Walk:
        """Return the walk that applies [copy, 1 or example, component] masks."""
        return self.graph.masking(self, Masks(values.float(), self.plan.packing.prompt_of, purpose))

    def masked(self, masks: Tensor, trains: bool = False) -> Tensor:
        """Run under each mask, stacking as many in a pass as fit.

        Args:
            masks: [mask, component] or [mask, example, component]. 1 keeps a component and 0
                ablates it. Gradients flow to masks that require them.
            trains: no gradient is wanted for a value of just 0 or 1, so its work may be skipped.

        Returns:
            [mask, read, d_model], for `metric` or `readout`.
        """
        masks = masks[:, None] if masks.ndim == 2 else masks
        purpose: Purpose = "measure"
        if masks.requires_grad and torch.is_grad_enabled():
            purpose = "train" if trains else "differentiate"
        stacks, hidden = masks.split(self.copies), []
        for done, stack in enumerate(stacks, 1):
            walk = self.masking(stack, purpose)
            hidden.append(self.walk(walk, len(stack)))
            del walk  # its buffers would otherwise outlive the next pass's allocation
            self.progress(done / len(stacks))
        return torch.cat(hidden)

    def measure(self, masks: Tensor, trains: bool = False) -> Tensor:
        """Return the [mask, example] metric under each mask."""
        step = max(1, self.experiment.budget.reads // len(self.targets.example))
        return torch.cat([self.metric(part) for part in self.masked(masks, trains).split(step)])
