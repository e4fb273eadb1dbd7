"""The components of a model at one level: their order, their names, and the nodes they lie in.

Scores and masks are flat vectors with one entry for each component, so that no level needs a
Python object for each edge or neuron.
"""

import abc
from typing import Any, ClassVar

import torch
from torch import Tensor

from circuitkit.config.document import from_keywords
from circuitkit.graph.nodes import Nodes, Shape
from circuitkit.plugins.offers import Level, Scope
from circuitkit.plugins.registry import registry


class Graph(abc.ABC):
    """The half of a component space that needs no model. Every component lies in some nodes."""

    noun: ClassVar[str] = "components"
    """What its components are called, in the plural."""
    lists_scores: ClassVar[bool] = True
    """Whether `_scores.json` names every component's score. If not, it has their sums by node."""
    shape_keys: ClassVar[tuple[str, ...]] = ("layers", "heads", "d_model", "d_head", "d_mlp")
    """The sizes in which a model must agree with `shape` for a circuit to fit it."""

    def __init__(self, shape: Shape, level: str, options: Any) -> None:
        self.shape, self.level, self.options = shape, level, options
        self.nodes = Nodes(shape)

    def __eq__(self, other: object) -> bool:
        identity = self.shape, self.level, self.options
        return isinstance(other, Graph) and identity == (other.shape, other.level, other.options)

    def __hash__(self) -> int:
        return hash((self.shape, self.level))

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


def graph_at(level: str, shape: Shape, options: Any = None) -> Any:
    """Return the `ComponentSpace` of a level. `options` is its options class, a dict or None."""
    offer = registry().find(Level, level)
    if not isinstance(options, offer.options):
        options = from_keywords(offer.options, **options or {})
    return offer.load()(shape, offer.name, options)
