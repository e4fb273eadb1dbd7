"""Masks as a pass needs them, and what can be skipped under them."""

from functools import cached_property

import attrs
import torch
from torch import Tensor

from circuitkit.graph import Graph


@attrs.frozen
class Masks:
    """1 keeps a component, 0 ablates it, and a value in between mixes the two."""

    graph: Graph
    values: Tensor
    """[copy, 1 or example, component]"""
    example_of: Tensor
    """[token]"""
    lean: bool
    """Whether to skip work that cannot reach the logits. Off when gradients are wanted."""

    @cached_property
    def groups(self) -> tuple[Tensor, ...]:
        """`values` on the model's device, split by `Graph.group_sizes`."""
        return self.values.to(self.example_of.device).split(self.graph.group_sizes, -1)

    @cached_property
    def used(self) -> Tensor:
        """[component] on the CPU: whether any mask keeps any of it."""
        if not self.lean:
            return torch.ones(self.graph.size, dtype=torch.bool)
        return (self.values != 0).flatten(0, 1).any(0).cpu()

    @cached_property
    def changed(self) -> Tensor:
        """[component] on the CPU: whether any mask ablates any of it."""
        return (self.values != 1).flatten(0, 1).any(0).cpu() if self.lean else self.used

    @cached_property
    def first_layer(self) -> int:
        """The first layer that differs from the clean run."""
        changed = self.changed.split(self.graph.group_sizes)
        group = next((i for i, part in enumerate(changed) if part.any()), len(changed))
        # Below edge level the first group is `input`, which comes before layer 0.
        layer = max(0, group - (self.graph.level != "edge")) // 2
        return min(layer, self.graph.shape.layers - 1)

    @cached_property
    def reaching_logits(self) -> Tensor:
        """[source + 1] At edge level, the nodes that must be computed."""
        return self.graph.reaching_logits(self.used)

    @cached_property
    def mostly_kept(self) -> bool:
        """Whether it is less work to correct the live stream for the dropped edges."""
        if not self.lean:
            return True
        first = self.first_layer * (3 * self.graph.shape.heads + 1)
        altered = self.graph.matrix(self.changed).any(1).sum()
        return bool(
            2 * altered < self.reaching_logits[self.graph.node_of_destination[first:]].sum()
        )
