"""A level as the engine sees it: how its components are scored, and how they are masked."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from circuitkit.engine.masking.masks import Masks
from circuitkit.engine.runs import Runs
from circuitkit.errors import InputError
from circuitkit.graph.graph import Graph
from circuitkit.models.model import Model
from circuitkit.models.walk import Activations, Edit, Groups, Probe, Walk


class GradientSum(abc.ABC):
    """Collects the metric's gradient over several passes, and multiplies it by Δ once."""

    is_full = False
    """Whether it must be multiplied out before it can take another pass."""

    @abc.abstractmethod
    def probe(self, edit: Edit, first_layer: int) -> Probe:
        """Return the walk for one pass, which notes the tensors to differentiate at."""

    @abc.abstractmethod
    def add(self, probe: Any, gradients: Sequence[Tensor], copy: int) -> None:
        """Add one copy's gradients, which are in the order of `probe.taps`."""

    @abc.abstractmethod
    def multiply(self, delta: Activations, groups: Groups | None) -> Tensor:
        """Return ⟨Δ, the summed gradient⟩ as [component] or, with `groups`, [group, component]."""


class ComponentSpace(Graph):
    """A level: its components' names, from `Graph`, and the two things that the engine asks of it.

    Most levels can subclass `UnitSpace`, which has all of this already.
    """

    records_neurons: ClassVar[bool] = False
    """Whether an MLP's site holds its hidden units, and not its output."""

    @abc.abstractmethod
    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return an empty sum. `frozen_norms` says that norms' scales count as constants."""

    @abc.abstractmethod
    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the walk that runs these examples under the masks."""

    def total(self, values: Activations, groups: Groups | None = None) -> Tensor:
        """Sum each site's [token, width] values into [component] or [group, component]."""
        raise InputError(f"The {self.noun} of the level '{self.level}' have no values of their own")

    def floats_per_token(self) -> int:
        """Estimate what a differentiated pass and two recorded ones hold for a token in a layer."""
        shape = self.shape
        return 16 * shape.d_model + (6 if self.records_neurons else 3) * shape.d_mlp

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the [component] root mean square of the weights that write it to the stream."""
        squares = [model.twin.get_input_embeddings().weight.square().mean()[None]]
        for block in model.blocks:
            squares.append(block.head_weights().square().mean((1, 2)))
            squares.append(block.w_down.matrix().square().mean()[None])
        return self.from_nodes(torch.cat(squares).cpu()).sqrt()
