"""The components of a model at each level: their order, names and wiring.

Scores and masks are flat vectors with one entry for each component, so that no level needs a
Python object for each edge or neuron.
"""

import math
from fractions import Fraction
from functools import cached_property
from typing import Literal

import attrs
import torch
from torch import Tensor

from circuitkit.hookspecs import Scope

Granularity = Literal["node", "neuron", "coordinate", "edge"]
"""`coordinate` is the neuron level under `mlp_hook: mlp_out`."""


@attrs.frozen
class Shape:
    """The sizes of a model."""

    layers: int
    heads: int
    d_model: int
    d_head: int
    d_mlp: int
    parallel: bool


def share(fraction: float, count: int) -> int:
    """⌊fraction · count⌋ for the fraction as typed: 0.29 of 100 is 29, not 28."""
    return math.floor(Fraction(str(fraction)) * count)


@attrs.frozen
class Graph:
    """Components in forward order.

    Sources are `input`, then each layer's heads and its MLP. A *site* is `input`, all the heads
    of a layer, or an MLP. Nodes and neurons are ordered by source; edges by destination, then by
    source.
    """

    shape: Shape
    level: Granularity

    @cached_property
    def sources(self) -> list[str]:
        names = ["input"]
        for layer in range(self.shape.layers):
            names += [f"A{layer}.{head}" for head in range(self.shape.heads)] + [f"MLP {layer}"]
        return names

    @cached_property
    def destinations(self) -> list[str]:
        heads, names = range(self.shape.heads), []
        for layer in range(self.shape.layers):
            names += [f"A{layer}.{head}<{part}>" for part in "qkv" for head in heads]
            names.append(f"MLP {layer}")
        return [*names, "logits"]

    @cached_property
    def is_head(self) -> Tensor:
        """[source]"""
        return torch.tensor([name.startswith("A") for name in self.sources])

    @cached_property
    def is_mlp(self) -> Tensor:
        """[source]"""
        return torch.tensor([name.startswith("M") for name in self.sources])

    @property
    def site_sizes(self) -> list[int]:
        """How many sources each site has."""
        return [1, *[self.shape.heads, 1] * self.shape.layers]

    @cached_property
    def site_of_source(self) -> Tensor:
        """[source]"""
        return torch.repeat_interleave(torch.tensor(self.site_sizes))

    @cached_property
    def fan_in(self) -> list[tuple[int, int]]:
        """(destinations, sources that they read) for each layer's heads, its MLP, and logits."""
        heads, groups = self.shape.heads, []
        for layer in range(self.shape.layers):
            earlier = 1 + layer * (heads + 1)
            groups += [(3 * heads, earlier), (1, earlier + (0 if self.shape.parallel else heads))]
        return [*groups, (1, len(self.sources))]

    @cached_property
    def wiring(self) -> Tensor:
        """[destination, source] Which edges exist."""
        counts, reach = torch.tensor(self.fan_in).T
        return torch.arange(len(self.sources)) < reach.repeat_interleave(counts)[:, None]

    @cached_property
    def node_of_destination(self) -> Tensor:
        """[destination] The node that it feeds, as a source index; `logits` comes after all."""
        index = {name: i for i, name in enumerate([*self.sources, "logits"])}
        return torch.tensor([index[name.partition("<")[0]] for name in self.destinations])

    @cached_property
    def widths(self) -> Tensor:
        """[source] How many components each source has, below edge level."""
        widths = torch.ones(len(self.sources), dtype=torch.long)
        if self.level == "neuron":
            widths[self.is_head], widths[self.is_mlp] = self.shape.d_head, self.shape.d_mlp
        return widths * self.shape.d_model if self.level == "coordinate" else widths

    @cached_property
    def source_of(self) -> Tensor:
        """[component] The source that it belongs to or, for an edge, leaves."""
        if self.level == "edge":
            return self.wiring.nonzero()[:, 1]
        return torch.repeat_interleave(self.widths)

    @cached_property
    def destination_of(self) -> Tensor:
        """[edge]"""
        return torch.repeat_interleave(self.wiring.sum(1))

    @cached_property
    def group_sizes(self) -> list[int]:
        """Components in each site or, at edge level, in each group of `fan_in`."""
        if self.level == "edge":
            return [destinations * sources for destinations, sources in self.fan_in]
        sites = self.widths.split(self.site_sizes)
        return [int(site.sum()) for site in sites]

    @property
    def size(self) -> int:
        return sum(self.group_sizes)

    @property
    def noun(self) -> str:
        return f"{self.level}s"

    def names(self, chosen: Tensor | None = None) -> list[str]:
        """Names of the components that `chosen` indexes or masks; by default, of all."""
        index = torch.arange(self.size) if chosen is None else torch.arange(self.size)[chosen]
        source = self.source_of[index]
        sources = [self.sources[i] for i in source.tolist()]
        if self.level == "edge":
            ends = [self.destinations[i] for i in self.destination_of[index].tolist()]
            return [f"{start}->{end}" for start, end in zip(sources, ends, strict=True)]
        units = (index - (self.widths.cumsum(0) - self.widths)[source]).tolist()
        divided = (self.widths[source] > 1).tolist()
        return [
            f"{name}[{unit}]" if many else name
            for name, unit, many in zip(sources, units, divided, strict=True)
        ]

    def per_node(self, values: Tensor) -> Tensor:
        """[component] -> [source] Sum over a node's neurons or its outgoing edges."""
        return values.new_zeros(len(self.sources)).index_add(0, self.source_of, values)

    def matrix(self, values: Tensor) -> Tensor:
        """[edge] -> [destination, source], with zeros where there is no edge."""
        return values.new_zeros(self.wiring.shape).masked_scatter(self.wiring, values)

    def select(self, ranking: Tensor, sparsity: float, scope: Scope) -> Tensor:
        """[component] What stays when `sparsity` of each kind in scope goes, lowest first."""
        kept = torch.ones(self.size, dtype=torch.bool)
        for kind in self.kinds(scope):
            members = kind.nonzero()[:, 0]
            weakest = ranking[members].argsort(stable=True)
            kept[members[weakest[: share(sparsity, len(members))]]] = False
        return kept

    def kinds(self, scope: Scope) -> list[Tensor]:
        """A [component] mask for each kind that is ranked on its own."""
        heads, mlps = self.is_head[self.source_of], self.is_mlp[self.source_of]
        if scope == "both":
            return [torch.ones_like(heads)] if self.level == "edge" else [heads, mlps]
        return [heads if scope == "heads" else mlps]

    def in_scope(self, scope: Scope) -> Tensor:
        """[component] What may be removed."""
        return torch.stack(self.kinds(scope)).any(0)

    def reaching_logits(self, kept: Tensor) -> Tensor:
        """[edge] -> [source + 1] The nodes with a kept path to `logits`, which comes last."""
        edges = self.matrix(kept)
        live = torch.zeros(len(self.sources) + 1, dtype=torch.bool)
        live[-1] = True
        for rows, nodes in reversed(self._by_group(edges)):
            live[:-1] |= rows[live[nodes]].any(0)
        return live

    def without_dead_ends(self, kept: Tensor) -> Tensor:
        """[component] Drop the edges that lie on no kept path from `input` to `logits`."""
        if self.level != "edge":
            return kept
        edges = self.matrix(kept)
        fed = torch.zeros(len(self.sources) + 1, dtype=torch.bool)
        fed[0] = True
        for rows, nodes in self._by_group(edges):
            fed[nodes[(rows & fed[:-1]).any(1)]] = True
        useful = self.reaching_logits(kept)[self.node_of_destination]
        return (edges & fed[:-1] & useful[:, None])[self.wiring]

    def _by_group(self, edges: Tensor) -> list[tuple[Tensor, Tensor]]:
        counts = [destinations for destinations, _ in self.fan_in]
        return list(zip(edges.split(counts), self.node_of_destination.split(counts), strict=True))
