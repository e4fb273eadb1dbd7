"""Any level's components, each divided by position (Haklay et al., 2025).

`A9.9@end` is that head's output at the tokens of one position. The level itself needs no more code:
its scores can already be kept apart by group of tokens, and its masks can differ by group.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circuitkit.config.names import pattern_of
from circuitkit.engine.masking.masks import Masks
from circuitkit.engine.runs import Runs
from circuitkit.engine.space import ComponentSpace, GradientSum
from circuitkit.errors import InputError
from circuitkit.graph.graph import Positions
from circuitkit.models.model import Model
from circuitkit.models.parts.sites import Value
from circuitkit.models.walk import Groups, Probe, Values, Walk
from circuitkit.plugins.offers import Scope

MOST_COMPONENTS = 2**26


class _ByPosition(GradientSum):
    def __init__(self, whole: GradientSum, runs: Runs, positions: Positions) -> None:
        self.whole, self.runs, self.positions = whole, runs, positions

    @property
    def is_full(self) -> bool:  # type: ignore[override]
        return self.whole.is_full

    def probe(self, edit: Callable[[int, Value], Value], first_layer: int) -> Probe:
        return self.whole.probe(edit, first_layer)

    def add(self, probe: Any, gradients: Sequence[Tensor], copy: int) -> None:
        self.whole.add(probe, gradients, copy)

    def multiply(self, delta: Values, groups: Groups | None) -> Tensor:
        self.whole.on_corrupted = self.on_corrupted
        position_of, count = self.runs.by_position(self.positions, self.on_corrupted)
        if groups is None:
            return self.whole.multiply(delta, (position_of, count)).flatten()
        both = groups[0] * count + position_of, groups[1] * count
        return self.whole.multiply(delta, both).reshape(groups[1], -1)


class PositionedSpace(ComponentSpace):
    """The components of `whole` at the first position, then at the second, and so on."""

    positions: Positions

    def __init__(self, whole: ComponentSpace, positions: Positions) -> None:
        super().__init__(whole.shape, whole.level, whole.options)
        self.whole, self.positions, self.count = whole, positions, len(positions.names)
        self.noun, self.shape_keys = f"{whole.noun} by position", whole.shape_keys
        self.lists_scores, self.records_neurons = whole.lists_scores, whole.records_neurons
        self.is_sparse, self.tells_nodes_apart = whole.is_sparse, whole.tells_nodes_apart
        if self.size > MOST_COMPONENTS:
            raise InputError(
                f"{whole.size:,} {whole.noun} at {self.count} positions are over the limit of "
                f"{MOST_COMPONENTS:,} components; use fewer spans, or the node level"
            )

    def by_position(self, values: Tensor) -> Tensor:
        """Turn [..., component] values into [..., position, whole component]."""
        return values.unflatten(-1, (self.count, -1))

    @property
    def size(self) -> int:
        """How many components there are."""
        return self.count * self.whole.size

    @cached_property
    def node_of(self) -> Tensor:
        """[component] The node that each lies in or leaves."""
        return self.whole.node_of.repeat(self.count)

    def names_at(self, indices: Tensor) -> list[str]:
        """Name components like `A9.9@end`."""
        names = self.whole.names_at(indices % self.whole.size)
        places = (indices // self.whole.size).tolist()
        return [f"{name}@{self.positions.names[p]}" for name, p in zip(names, places, strict=True)]

    def named(self, name: str) -> Tensor:
        """Return the indices that a typed name stands for. With no `@`, it is at every position."""
        component, _, position = name.partition("@")
        pattern, names = pattern_of(position.strip() or "*"), self.positions.names
        places = torch.tensor([bool(pattern.fullmatch(own.lower())) for own in names]).nonzero()
        if not len(places):
            raise InputError(f"There is no position '{position}'; choose from: {', '.join(names)}")
        return (places * self.whole.size + self.whole.named(component.strip())).flatten()

    def per_node(self, values: Tensor) -> Tensor:
        """Sum [component] values into [node] ones."""
        return self.whole.per_node(self.by_position(values).sum(0))

    def from_nodes(self, values: Tensor) -> Tensor:
        """Give each component the value of its node."""
        return self.whole.from_nodes(values).repeat(self.count)

    def kinds(self, scope: Scope) -> list[Tensor]:
        """Return the level's own kinds, at every position."""
        return [kind.repeat(self.count) for kind in self.whole.kinds(scope)]

    def without_dead_ends(self, kept: Tensor) -> Tensor:
        """Drop from a [component] mask what cannot affect the logits."""
        return self.whole.without_dead_ends_by_position(self.by_position(kept)).flatten()

    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return the level's own sum, with its scores kept apart by position."""
        return _ByPosition(self.whole.gradient_sum(runs, frozen_norms), runs, self.positions)

    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the level's own walk, with a mask for each position."""
        group_of, _ = runs.by_position(self.positions)
        if masks.values.shape[1] > 1:
            group_of = masks.token_groups * self.count + group_of
        values = self.by_position(masks.values).flatten(1, 2)
        return self.whole.masking(runs, Masks(values, group_of, masks.purpose))

    def check_rows(self, experiment: Any) -> None:
        """Make the level's own check."""
        self.whole.check_rows(experiment.but(positions=None))

    def floats_per_token(self) -> int:
        """Return the level's own estimate."""
        return self.whole.floats_per_token()

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the level's own sizes, at every position."""
        return self.whole.weight_sizes(model).repeat(self.count)
