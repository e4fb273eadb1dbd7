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
    def first_layer(self) -> int:
        """The first layer that differs from the clean run."""
        if not self.lean:
            return 0
        changed = (self.values != 1).flatten(0, 1).any(0).cpu().split(self.graph.group_sizes)
        group = next((i for i, part in enumerate(changed) if part.any()), len(changed))
        # Below edge level the first group is `input`, which comes before layer 0.
        layer = max(0, group - (self.graph.level != "edge")) // 2
        return min(layer, self.graph.shape.layers - 1)
