"""The components of a model at one level: their order, their names, and the nodes they lie in.

Scores and masks are flat vectors with one entry for each component, so that no level needs a
Python object for each edge or neuron.
"""

import abc
import pkgutil
from functools import cached_property
from typing import Any, Literal

import attrs
import torch
from torch import Tensor

from circuitkit.builtin import BY_POSITION
from circuitkit.config.document import from_keywords
from circuitkit.config.names import Names, pattern_of, spelled_out, split_names
from circuitkit.errors import InputError
from circuitkit.graph.nodes import Nodes, Shape
from circuitkit.plugins.offers import Level, Scope
from circuitkit.plugins.registry import registry


@attrs.frozen
class Positions:
    """The places in a prompt that components are divided by. Every token is at exactly one."""

    by: Literal["spans", "differences", "tokens", "tokens from the end"]
    names: tuple[str, ...]


class Graph(abc.ABC):
    """The half of a component space that needs no model. Every component lies in some nodes."""

    noun: str = "components"
    """What its components are called, in the plural."""
    lists_scores: bool = True
    """Whether `_scores.json` names every component's score. If not, it has their sums by node."""
    tells_nodes_apart: bool = True
    """False if some components stand for several nodes, which then share their scores equally."""
    is_sparse: bool = False
    """Whether most components are never active. Those that score zero are then not listed, and
    random circuits are drawn from the others."""
    shape_keys: tuple[str, ...] = ("layers", "heads", "d_model", "d_head", "d_mlp")
    """The sizes in which a model must agree with `shape` for a circuit to fit it."""
    positions: Positions | None = None
    """Set if each component is at one position."""

    def __init__(self, shape: Shape, level: str, options: Any) -> None:
        self.shape, self.level, self.options = shape, level, options
        self.nodes = Nodes(shape)

    def __eq__(self, other: object) -> bool:
        keys = "shape", "level", "options", "positions"
        return isinstance(other, Graph) and all(getattr(self, k) == getattr(other, k) for k in keys)

    def __hash__(self) -> int:
        return hash((self.shape, self.level))

    def lines_up_with(self, other: "Graph") -> bool:
        """Say whether both have the same components. An imported shape may lack its widths."""
        keys = "level", "options", "positions", "size"
        is_alike = all(getattr(self, key) == getattr(other, key) for key in keys)
        return is_alike and self.nodes.names == other.nodes.names

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many components there are."""

    @property
    @abc.abstractmethod
    def node_of(self) -> Tensor:
        """[component] The node that each lies in or leaves. For one of several, the first."""

    @abc.abstractmethod
    def names_at(self, indices: Tensor) -> list[str]:
        """Return the names of the components with these indices."""

    def names(self, chosen: Tensor | None = None) -> list[str]:
        """Return the names of the components that `chosen` indexes or masks; by default, of all."""
        indices = torch.arange(self.size)
        return self.names_at(indices if chosen is None else indices[chosen])

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {name.lower(): index for index, name in enumerate(self.names())}

    def named(self, name: str) -> Tensor:
        """Return the indices that one typed name stands for. A node's stands for all in it."""
        pattern = pattern_of(name)
        nodes = [bool(pattern.fullmatch(node.lower())) for node in self.nodes.names]
        if any(nodes):
            return self.from_nodes(torch.tensor(nodes).float()).nonzero()[:, 0]
        if "*" not in name and (index := self._index_of.get(spelled_out(name))) is not None:
            return torch.tensor([index])
        found = [index for own, index in self._index_of.items() if pattern.fullmatch(own)]
        return torch.tensor(found, dtype=torch.long)

    def find(self, names: Names) -> Tensor:
        """Return the [component] mask of what these names stand for, or refuse an unknown one."""
        mask = torch.zeros(self.size, dtype=torch.bool)
        for name in split_names(names):
            if not len(indices := self.named(name)):
                first, last = self.names(torch.tensor([min(1, self.size - 1), self.size - 1]))
                raise InputError(
                    f"There is no '{name[:80]}' among this model's {self.noun}, which have names "
                    f"from '{first}' to '{last}'"
                    + "; only a circuit by position has an @"
                    * ("@" in name and not self.positions)
                )
            mask[indices] = True
        return mask

    def per_node(self, values: Tensor) -> Tensor:
        """Sum [component] values into [node] ones."""
        return values.new_zeros(len(self.nodes)).index_add(0, self.node_of, values)

    def from_nodes(self, values: Tensor) -> Tensor:
        """Give each component the value of its node, from [node] values."""
        return values[self.node_of]

    def kinds(self, scope: Scope) -> list[Tensor]:
        """Return a [component] mask for each kind in scope. A sparsity applies to each on its own.

        The kinds are what lies in heads, what lies in MLPs, and what spans both.
        """
        in_heads = self.from_nodes(self.nodes.is_head.float()) > 0
        in_mlps = self.from_nodes(self.nodes.is_mlp.float()) > 0
        heads, mlps, mixed = in_heads & ~in_mlps, in_mlps & ~in_heads, in_heads & in_mlps
        return {"heads": [heads], "mlp": [mlps], "both": [heads, mlps, mixed]}[scope]

    def in_scope(self, scope: Scope) -> Tensor:
        """Return the [component] mask of what may be removed."""
        return torch.stack(self.kinds(scope)).any(0)

    def without_dead_ends(self, kept: Tensor) -> Tensor:
        """Drop from a [component] mask what cannot affect the logits. By default, nothing is."""
        return kept

    def without_dead_ends_by_position(self, kept: Tensor) -> Tensor:
        """Do the same for a [position, component] mask."""
        return kept & self.without_dead_ends(kept.any(0))


def graph_at(
    level: str, shape: Shape, options: Any = None, positions: Positions | None = None
) -> Any:
    """Return the `ComponentSpace` of a level. `options` is its options class, a dict or None."""
    offer = registry().find(Level, level)
    if not isinstance(options, offer.options):
        options = from_keywords(offer.options, **options or {})
    graph = offer.load()(shape, offer.name, options)
    return pkgutil.resolve_name(BY_POSITION)(graph, positions) if positions else graph
