"""What a graph asks of its units, be they neurons or features."""

import abc
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from circuitkit import Walk
from circuitkit_algos.prompt_graph.frozen import FrozenRun

FIRST_POSITION = 1
"""Units and errors at the first token are left out. They are huge, and alike in every prompt."""


@attrs.frozen
class Nodes:
    """Some units, each at one position, in the order of their layers and then their positions."""

    layers: Tensor
    positions: Tensor
    indices: Tensor
    activations: Tensor

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, chosen: Tensor) -> "Nodes":
        return Nodes(*(column[chosen] for column in attrs.astuple(self, recurse=False)))

    @classmethod
    def joined(cls, parts: list["Nodes"]) -> "Nodes":
        """Put several layers' end to end."""
        columns = zip(*(attrs.astuple(part, recurse=False) for part in parts), strict=True)
        return cls(*map(torch.cat, map(list, columns)))

    def by_layer(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each layer that has any, and which they are."""
        for layer in self.layers.unique().tolist():
            yield layer, (self.layers == layer).nonzero()[:, 0]


class Units(abc.ABC):
    """The units of all a model's MLPs, on one prompt."""

    noun: str
    is_sparse = False
    """Whether few are active. They may then also write at later layers than their own."""

    def __init__(self, run: FrozenRun) -> None:
        self.run = run

    @abc.abstractmethod
    def active(self, layer: int) -> Nodes:
        """Return a layer's that are not zero."""

    @abc.abstractmethod
    def inputs(self, layer: int, nodes: Nodes) -> Tensor:
        """Return the [node, d_model] gradient of each one's activation at the stream it reads."""

    @abc.abstractmethod
    def outputs(self, layer: int, nodes: Nodes) -> Iterator[tuple[int, Tensor]]:
        """Yield each layer whose MLP's output they are part of, and their [node, d_model] parts."""

    @abc.abstractmethod
    def explained(self, layer: int) -> Tensor:
        """Return the [position, d_model] part of an MLP's output that is no node's: its biases."""

    @abc.abstractmethod
    def through(self, layer: int, after: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        """Take gradients through all of a layer's units.

        Args:
            after: by layer, the [position, target, d_model] gradient at its MLP's output.

        Returns:
            The [node, target] effects of its `active` ones, and the gradient at the stream read.
        """

    def skipped(self, layer: int, gradients: Tensor) -> Tensor | None:
        """Return what a gradient at an MLP's output adds at its input by a linear path, if any."""
        return None

    @abc.abstractmethod
    def scaling(self, nodes: Nodes, factors: Tensor, first_token: int) -> Walk:
        """Return a walk from `first_token` on that multiplies them by [copy, node] factors."""
