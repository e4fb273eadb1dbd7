"""The parts that every model is made of, whatever level its circuits are found at.

A *node* is the embedding (`input`), one head, one MLP or one routed expert. A *site* is a place
where the engine reads and writes activations: the embedding, all the heads of one layer, or its
MLP and experts. Both are numbered in forward order. A layer that lacks a part has an empty site.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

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


@attrs.frozen(kw_only=True)
class Layer:
    """The sizes of one layer."""

    heads: int
    d_head: int
    d_mlp: int
    """Zero if it has no hidden units of its own, as with a mixture of experts."""
    own_inputs: bool = True
    """Whether each head has a query, a key and a value that are projections of the stream."""
    mlp: bool = True
    """Whether it has an MLP node. Beside routed experts, that is the shared one."""
    experts: int = 0


def _as_layers(layers: Iterable[Layer | dict[str, Any]]) -> tuple[Layer, ...]:
    return tuple(layer if isinstance(layer, Layer) else Layer(**layer) for layer in layers)


@attrs.frozen
class Shape:
    """The sizes of a model. Where its layers differ, `heads`, `d_head` and `d_mlp` are the most."""

    layers: int
    heads: int
    d_model: int
    d_head: int
    d_mlp: int
    parallel: bool
    """Whether a block's MLP reads the stream from before the block's heads, as in GPT-NeoX."""
    irregular: tuple[Layer, ...] = attrs.field(default=(), converter=_as_layers)
    """Every layer's sizes, unless each has the same attention heads and one plain MLP."""
    d_input: int = 0
    """The width of `input`, if that is the model's token embeddings and not its first stream."""

    @classmethod
    def of(cls, layers: Sequence[Layer], d_model: int, parallel: bool, d_input: int) -> "Shape":
        """Return the shape of a model with these layers."""
        heads, d_head, d_mlp = (
            max(getattr(layer, key) for layer in layers) for key in ("heads", "d_head", "d_mlp")
        )
        shape = cls(len(layers), heads, d_model, d_head, d_mlp, parallel, (), d_input)
        return shape if shape.by_layer == tuple(layers) else attrs.evolve(shape, irregular=layers)

    @property
    def by_layer(self) -> tuple[Layer, ...]:
        """Every layer's sizes."""
        plain = Layer(heads=self.heads, d_head=self.d_head, d_mlp=self.d_mlp)
        return self.irregular or (plain,) * self.layers

    @property
    def is_grid(self) -> bool:
        """Whether every layer has the same heads, and one MLP."""
        kinds = {(x.heads, x.d_head, x.experts, x.mlp) for x in self.irregular}
        return kinds <= {(self.heads, self.d_head, 0, True)}

    @property
    def node_count(self) -> int:
        """How many nodes there are. It is cheap, whatever sizes a file claims."""
        own = sum(layer.heads + layer.experts + layer.mlp for layer in self.irregular)
        return 1 + (own or self.layers * (self.heads + 1))

    @property
    def is_sound(self) -> bool:
        """Whether sizes that a file gives can be a model's."""
        counts = [
            self.heads,
            *(n for layer in self.irregular for n in (layer.heads, layer.experts)),
        ]
        is_whole = len(self.irregular) in (0, self.layers) and min(counts) >= 0
        return is_whole and 0 < self.layers < self.node_count < MOST_NODES


@attrs.frozen
class Nodes:
    """A model's nodes: `input`, then each layer's heads, its experts and its MLP."""

    shape: Shape

    @cached_property
    def names(self) -> list[str]:
        """Each node's name, such as `A9.6`, `E3.17` or `MLP 3`."""
        names = ["input"]
        for index, layer in enumerate(self.shape.by_layer):
            names += [f"A{index}.{head}" for head in range(layer.heads)]
            names += [f"E{index}.{expert}" for expert in range(layer.experts)]
            names += [f"MLP {index}"] * layer.mlp
        return names

    def __len__(self) -> int:
        return self.shape.node_count

    @cached_property
    def per_site(self) -> list[int]:
        """How many nodes each site has."""
        layers = self.shape.by_layer
        return [1, *(n for layer in layers for n in (layer.heads, layer.experts + layer.mlp))]

    def widths(self, neurons: bool) -> Tensor:
        """Return [node] the width of each one's value. `neurons` means an MLP's hidden units."""
        shape = self.shape
        widths = [shape.d_input or shape.d_model]
        for layer in shape.by_layer:
            widths += [layer.d_head] * layer.heads + [shape.d_model] * layer.experts
            widths += [layer.d_mlp if neurons else shape.d_model] * layer.mlp
        return torch.tensor(widths)

    @cached_property
    def site(self) -> Tensor:
        """[node] The site that each node is at."""
        return torch.repeat_interleave(torch.tensor(self.per_site))

    @cached_property
    def place_in_site(self) -> list[int]:
        """Each node's number among those of its site, such as a head's in its layer."""
        return [place for count in self.per_site for place in range(count)]

    @cached_property
    def layer(self) -> Tensor:
        """[node] The layer that each node is in. That of `input` is -1."""
        return torch.tensor([layer_of(site) for site in self.site.tolist()])

    @cached_property
    def is_head(self) -> Tensor:
        """[node] True for the heads."""
        return torch.tensor([holds_heads(site) for site in self.site.tolist()])

    @cached_property
    def is_mlp(self) -> Tensor:
        """[node] True for the MLPs and the experts."""
        return ~self.is_head & (self.site != INPUT_SITE)
