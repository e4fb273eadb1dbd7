"""A level as the engine sees it: how its components are scored, and how they are masked."""

import abc
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.masking.masks import Masks
from circuitkit.engine.runs import Runs
from circuitkit.errors import InputError
from circuitkit.graph.graph import Graph
from circuitkit.models.model import Model
from circuitkit.models.parts.sites import Site, Value
from circuitkit.models.walk import Activations, Groups, Probe, Values, Walk


class GradientSum(abc.ABC):
    """Collects the metric's gradient over several passes, and multiplies it by Δ once."""

    is_full = False
    """Whether it must be multiplied out before it can take another pass."""
    on_corrupted = False
    """Set by the engine if the passes are of the corrupted prompts, at their own lengths."""

    @abc.abstractmethod
    def probe(self, edit: Callable[[int, Value], Value], first_layer: int) -> Probe:
        """Return the walk for one pass, which notes the tensors to differentiate at."""

    @abc.abstractmethod
    def add(self, probe: Any, gradients: Sequence[Tensor], copy: int) -> None:
        """Add one copy's gradients, which are in the order of `probe.taps`."""

    @abc.abstractmethod
    def multiply(self, delta: Values, groups: Groups | None) -> Tensor:
        """Return ⟨Δ, the summed gradient⟩ as [component] or, with `groups`, [group, component]."""


@attrs.frozen
class Scalar:
    """A component that writes one number times one direction, as a neuron does."""

    values: Tensor
    """[token] That number on the clean run."""
    direction: Tensor
    """[d_model]"""
    site: Site | None = None
    """The site whose post-norm and multiplier come between it and the stream."""


class ComponentSpace(Graph):
    """A level: its components' names, from `Graph`, and the two things that the engine asks of it.

    Most levels can subclass `UnitSpace`, which has all of this already.
    """

    records_neurons: bool = False
    """Whether an MLP's site holds its hidden units, and not its output."""
    has_scalars: bool = False
    """Whether `scalar` gives any."""

    @abc.abstractmethod
    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return an empty sum. `frozen_norms` says that norms' scales count as constants."""

    @abc.abstractmethod
    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the walk that runs these examples under the masks."""

    def total(self, values: Activations, groups: Groups | None = None) -> Tensor:
        """Sum each site's [token, width] values into [component] or [group, component]."""
        raise InputError(f"The {self.noun} of the level '{self.level}' have no values of their own")

    def scalar(self, runs: Runs, index: int) -> Scalar | None:
        """Return a component as a `Scalar`, if it is one. `explain` then describes it."""
        return None

    def check_rows(self, experiment: Any) -> None:
        """Raise `InputError` if the components do not suit an `Experiment`'s rows."""

    def floats_per_token(self) -> int:
        """Estimate what a differentiated pass and two recorded ones hold for a token in a layer."""
        shape = self.shape
        hidden = (6 if self.records_neurons else 3) * shape.d_mlp
        # A token goes to at most about eight experts, and a recurrence keeps more than attention.
        routed = 8 * min(8, max(layer.experts for layer in shape.by_layer)) * shape.d_model
        return 16 * max(shape.d_model, shape.heads * shape.d_head) + hidden + routed

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the [component] root mean square of the weights that write it to the stream."""
        squares = [w.square().mean() for w in chain([model.embedding], model.weights_by_node())]
        return self.from_nodes(torch.stack(squares).cpu()).sqrt()
