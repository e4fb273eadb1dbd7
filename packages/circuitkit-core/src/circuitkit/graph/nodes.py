"""The parts that every model is made of, whatever level its circuits are found at.

A *node* is the embedding (`input`), one attention head or one MLP. A *site* is a place where the
engine reads and writes activations: the embedding, all the heads of one layer, or one MLP. Both
are numbered in forward order.
"""

from functools import cached_property

import attrs
import torch
from torch import Tensor

INPUT_SITE = 0
MOST_NODES = 2**20
"""A file that describes a larger model is refused."""


def heads_site(layer: int) -> int:
    """Return the number of the site that holds a layer's heads."""
    return 1 + 2 * layer


def mlp_site(layer: int) -> int:
    """Return the number of the site that holds a layer's MLP."""
    return 2 + 2 * layer


def entering_site(layer: int) -> int:
    """Return the last site before a layer. The stream after it is what the layer reads."""
    return heads_site(layer) - 1


def layer_of(site: int) -> int:
    """Return the layer that a site is in. That of `input` is -1."""
    return (site - 1) // 2


def holds_heads(site: int) -> bool:
    """Say whether a site is a layer's heads."""
    return site == heads_site(layer_of(site))


@attrs.frozen
class Shape:
    """The sizes of a model."""

    layers: int
    heads: int
    d_model: int
    d_head: int
    d_mlp: int
    parallel: bool
    """Whether a block's MLP reads the stream from before the block's heads, as in GPT-NeoX."""


@attrs.frozen
class Nodes:
    """A model's nodes: `input`, then each layer's heads and its MLP."""

    shape: Shape

    @cached_property
    def names(self) -> list[str]:
        """Each node's name, such as `A9.6` or `MLP 3`."""
        names = ["input"]
        for layer in range(self.shape.layers):
            names += [f"A{layer}.{head}" for head in range(self.shape.heads)] + [f"MLP {layer}"]
        return names

    def __len__(self) -> int:
        return sum(self.per_site)

    @property
    def per_site(self) -> list[int]:
        """How many nodes each site has."""
        return [1, *[self.shape.heads, 1] * self.shape.layers]

    @cached_property
    def site(self) -> Tensor:
        """[node] The site that each node is at."""
        return torch.repeat_interleave(torch.tensor(self.per_site))

    @cached_property
    def layer(self) -> Tensor:
        """[node] The layer that each node is in. That of `input` is -1."""
        return torch.tensor([layer_of(site) for site in self.site.tolist()])

    @cached_property
    def is_head(self) -> Tensor:
        """[node] True for the attention heads."""
        return torch.tensor([holds_heads(site) for site in self.site.tolist()])

    @cached_property
    def is_mlp(self) -> Tensor:
        """[node] True for the MLPs."""
        return ~self.is_head & (self.site != INPUT_SITE)
