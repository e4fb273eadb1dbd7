"""Which edges a model has, and which of them lie on a path from `input` to `logits`.

An edge runs from a *source*, which is a node's output, to a *destination*: the input of one head's
query, key or value, of an MLP, or of the logits. A destination reads every source before it.
Edges are ordered by destination, and then by source.
"""

from functools import cached_property

import attrs
import torch
from torch import Tensor

from circuitkit import Graph
from circuitkit.plugins.offers import Scope


@attrs.frozen
class DestinationGroup:
    """Destinations that read the same stream: a layer's heads, its MLP, or the logits."""

    destinations: int
    sources: int
    """They read the first this many nodes."""


def layer_of_group(group: int) -> int:
    """Return the layer that a group of destinations is in. The logits come after the last."""
    return group // 2


def heads_group(layer: int) -> int:
    """Return the place in `EdgeGraph.groups` of a layer's queries, keys and values."""
    return 2 * layer


def mlp_group(layer: int) -> int:
    """Return the place in `EdgeGraph.groups` of a layer's MLP."""
    return 2 * layer + 1


class EdgeGraph(Graph):
    """The edges' names and connections."""

    noun = "edges"
    shape_keys = (*Graph.shape_keys, "parallel")

    @cached_property
    def destinations(self) -> list[str]:
        """Each destination's name, such as `A9.6<q>`, `MLP 3` or `logits`."""
        heads, names = range(self.shape.heads), []
        for layer in range(self.shape.layers):
            names += [f"A{layer}.{head}<{part}>" for part in "qkv" for head in heads]
            names.append(f"MLP {layer}")
        return [*names, "logits"]

    @cached_property
    def groups(self) -> list[DestinationGroup]:
        """The groups in forward order: each layer's heads, then its MLP, and last the logits."""
        heads, groups = self.shape.heads, []
        for layer in range(self.shape.layers):
            earlier = 1 + layer * (heads + 1)
            groups.append(DestinationGroup(3 * heads, earlier))
            groups.append(DestinationGroup(1, earlier if self.shape.parallel else earlier + heads))
        return [*groups, DestinationGroup(1, len(self.nodes))]

    @cached_property
    def edges_per_group(self) -> list[int]:
        """How many edges end in each group."""
        return [group.destinations * group.sources for group in self.groups]

    @cached_property
    def destinations_per_group(self) -> list[int]:
        """How many destinations each group has."""
        return [group.destinations for group in self.groups]

    @property
    def size(self) -> int:
        """How many edges there are."""
        return sum(self.edges_per_group)

    @cached_property
    def wiring(self) -> Tensor:
        """[destination, source] True where there is an edge."""
        reach = torch.tensor([group.sources for group in self.groups])
        reach = reach.repeat_interleave(torch.tensor(self.destinations_per_group))
        return torch.arange(len(self.nodes)) < reach[:, None]

    @cached_property
    def node_of(self) -> Tensor:
        """[edge] The source that each leaves."""
        return self.wiring.nonzero()[:, 1]

    @cached_property
    def destination_of(self) -> Tensor:
        """[edge] The destination that each enters."""
        return torch.repeat_interleave(self.wiring.sum(1))

    @cached_property
    def node_of_destination(self) -> Tensor:
        """[destination] The node that each feeds. `logits` is numbered after all the nodes."""
        index = {name: i for i, name in enumerate([*self.nodes.names, "logits"])}
        return torch.tensor([index[name.partition("<")[0]] for name in self.destinations])

    def names_at(self, indices: Tensor) -> list[str]:
        """Name edges like `A9.6->A10.7<q>`."""
        sources, ends = self.node_of[indices].tolist(), self.destination_of[indices].tolist()
        return [
            f"{self.nodes.names[source]}->{self.destinations[end]}"
            for source, end in zip(sources, ends, strict=True)
        ]

    def matrix(self, values: Tensor) -> Tensor:
        """Lay [edge] values out as [destination, source], with zeros where there is no edge."""
        return values.new_zeros(self.wiring.shape).masked_scatter(self.wiring, values)

    def kinds(self, scope: Scope) -> list[Tensor]:
        """Treat all edges as one kind. A narrower scope means those that leave heads, or MLPs."""
        if scope == "both":
            return [torch.ones(self.size, dtype=torch.bool)]
        return super().kinds(scope)

    def _by_group(self, edges: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each group's rows of a [destination, source] matrix, and the nodes that they feed."""
        sizes = self.destinations_per_group
        return list(zip(edges.split(sizes), self.node_of_destination.split(sizes), strict=True))

    def reaching_logits(self, kept: Tensor) -> Tensor:
        """Mark the nodes with a path of kept edges to `logits`, which is the extra last entry."""
        reaches = torch.zeros(len(self.nodes) + 1, dtype=torch.bool)
        reaches[-1] = True
        for rows, nodes in reversed(self._by_group(self.matrix(kept))):
            reaches[:-1] |= rows[reaches[nodes]].any(0)
        return reaches

    def without_dead_ends(self, kept: Tensor) -> Tensor:
        """Drop the edges that lie on no kept path from `input` to `logits`."""
        edges = self.matrix(kept)
        is_fed = torch.zeros(len(self.nodes) + 1, dtype=torch.bool)
        is_fed[0] = True
        for rows, nodes in self._by_group(edges):
            has_fed_source = (rows & is_fed[:-1]).any(1)
            is_fed[nodes[has_fed_source]] = True
        is_useful = self.reaching_logits(kept)[self.node_of_destination]
        return (edges & is_fed[:-1] & is_useful[:, None])[self.wiring]
