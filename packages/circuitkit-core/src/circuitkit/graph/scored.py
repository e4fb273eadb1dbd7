"""Scores for a graph's components, and the part of the graph that is kept."""

import hashlib
from pathlib import Path
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from circuitkit.builtin import DEFAULT_SPARSITY, Sparsity
from circuitkit.config.conversion import to_plain
from circuitkit.config.document import Document, from_keywords
from circuitkit.config.selection import Selection, read_selection
from circuitkit.errors import InputError
from circuitkit.graph.graph import Graph
from circuitkit.graph.provenance import Provenance
from circuitkit.plugins.offers import Scope, Selector
from circuitkit.plugins.registry import name_of, registry


@attrs.frozen(eq=False)
class Table:
    """Finer scores than the circuit's own, stored with it and shown in its report."""

    title: str
    columns: list[str]
    values: Tensor
    """[row, column]"""
    rows: list[str] | None = None
    """By default, the graph's components."""


@attrs.frozen(eq=False)
class Scores:
    """What an algorithm returns when a tensor is not enough."""

    values: Tensor
    tables: tuple[Table, ...] = ()
    priority: Tensor | None = None
    """[component] What to select by in place of the scores' magnitudes. Larger is kept sooner."""
    kept: Tensor | None = None
    """[component] The algorithm's own circuit, which stands unless the user gives a sparsity."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ScoredGraph:
    """All of a `Circuit` that needs no model and no file."""

    graph: Graph
    values: Tensor
    """[component] Signed scores, in the graph's order. Positive means that it helps the metric."""
    mask: Tensor
    """[component] True for what is kept."""
    provenance: Provenance
    selection: Selection = attrs.Factory(lambda: Selection("own"))
    """The rule that made `mask`."""
    own_mask: Tensor | None = None
    """[component] The selection that came with the scores, from an algorithm or a file."""
    unscored: tuple[int, ...] = ()
    """Components that an imported file gave no score. They are always kept, and never counted."""
    priority: Tensor | None = None
    """[component] What to select by, where scores cannot be compared across the graph."""
    tables: tuple[Table, ...] = ()
    artifact_path: Path | None = None
    """The file that holds this very circuit, if any does."""

    @property
    def level(self) -> str:
        """The level that it was found at, such as `node` or `edge`."""
        return self.graph.level

    @property
    def model_name(self) -> str:
        """The hub id or folder of the model that it was found on."""
        return self.provenance.model

    @property
    def task(self) -> str:
        """The name of the task that it was found on."""
        return self.provenance.task

    @property
    def algorithm(self) -> str:
        """The name of the algorithm that scored it."""
        return self.provenance.algorithm

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the scores, the selection or the model's name."""
        parts = (
            self.values.numpy().tobytes(),
            self.mask.numpy().tobytes(),
            self.model_name.encode(),
            b"" if self.priority is None else self.priority.numpy().tobytes(),
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    @property
    def scores(self) -> dict[str, float]:
        """Every component's signed score, by name."""
        return dict(zip(self.graph.names(), self.values.tolist(), strict=True))

    @property
    def node_scores(self) -> dict[str, float]:
        """Every node's signed score, summed over its neurons or outgoing edges at those levels."""
        totals = self.graph.per_node(self.values).tolist()
        return dict(zip(self.graph.nodes.names, totals, strict=True))

    def ranking(self, signed: bool = False) -> Tensor:
        """Return [component] values by which a larger one is kept sooner."""
        if self.priority is not None:
            return self.priority
        return self.values if signed else self.values.abs()

    def _weakest_first(self) -> Tensor:
        return self.ranking(self.selection.options.get("signed", False)).argsort(stable=True)

    @property
    def kept(self) -> list[str]:
        """The components in the circuit, strongest first."""
        order = self._weakest_first().flip(0)
        return self.graph.names(order[self.mask[order]])

    @property
    def pruned(self) -> list[str]:
        """The components removed, weakest first."""
        return self.graph.names(self.pruned_indices())

    def pruned_indices(self) -> Tensor:
        """Return the indices of the components removed, weakest first."""
        order = self._weakest_first()
        return order[~self.mask[order]]

    @property
    def dead_ends(self) -> list[str]:
        """Kept edges on no path from `input` to `logits`. Evaluation leaves them out."""
        return self.graph.names(self.mask & ~self.graph.without_dead_ends(self.mask))

    def top(self, k: int = 10) -> dict[str, float]:
        """Return the `k` components with the largest magnitudes, and their signed scores."""
        order = self.ranking().argsort(stable=True).flip(0)[:k]
        return dict(zip(self.graph.names(order), self.values[order].tolist(), strict=True))

    def top_nodes(self, k: int = 10) -> dict[str, float]:
        """Return the `k` heads and MLPs with the largest magnitudes, at any level."""
        _, *nodes = self.node_scores.items()
        return dict(sorted(nodes, key=lambda item: -abs(item[1]))[:k])

    @property
    def selectable(self) -> Tensor:
        """[component] False for what no selector may remove: the unscored, and all out of scope."""
        free = torch.ones(self.graph.size, dtype=torch.bool)
        if self.selection.scope != "both":
            free = self.graph.in_scope(self.selection.scope)
        free[list(self.unscored)] = False
        return free

    @property
    def sparsity(self) -> float:
        """The sparsity that it was selected at, or the default one if another rule selected it."""
        return self.selection.options.get("target_sparsity", DEFAULT_SPARSITY)

    def select(self, sparsity: float, scope: Scope | None = None) -> Self:
        """Return the same scores with another fraction removed."""
        return self.select_by("sparsity", scope, target_sparsity=sparsity)

    def keep_top(self, count: int, signed: bool = False) -> Self:
        """Return the circuit of the `count` strongest components, of any kind within its scope."""
        return self.select_by("top", top=count, signed=signed)

    def select_by(self, selector: Any, scope: Scope | None = None, **options: Any) -> Self:
        """Return the same scores as a selector chooses from them. It is a name or a `Selector`."""
        document = Document({}, "select()")
        section = options | {
            "selector": name_of(Selector, selector),
            "scope": scope or self.selection.scope,
        }
        selection = read_selection(document, section)
        document.finish()
        assert selection
        return self.selected(selection)

    def selected(self, selection: Selection, experiment: object = None) -> Self:
        """Return the same scores under a checked selection. `experiment` goes to its selector."""
        if selection.selector is None and self.own_mask is not None:
            selection = attrs.evolve(selection, selector="own")
        elif selection.selector is None:
            selection = Selection("sparsity", to_plain(Sparsity()), selection.scope)
        offer = registry().find(Selector, str(selection.selector))
        candidate = attrs.evolve(self, selection=selection, artifact_path=None)
        options: Any = from_keywords(offer.options, **selection.options)
        mask = torch.as_tensor(offer.load()(candidate, options, experiment)).cpu()
        if mask.dtype != torch.bool or mask.shape != (self.graph.size,):
            raise InputError(
                f"The selector '{offer.name}' must return {self.graph.size:,} booleans, one for "
                f"each component; it returned {mask.dtype} of shape {tuple(mask.shape)}"
            )
        return attrs.evolve(candidate, mask=mask | ~candidate.selectable)

    def rescored(self, scores: Scores, experiment: object = None) -> Self:
        """Return other scores for the same graph, selected by the same rule."""
        other = attrs.evolve(
            self, values=scores.values, priority=scores.priority, own_mask=scores.kept
        )
        return other.selected(self.selection, experiment)

    def __repr__(self) -> str:
        kept = f"{int(self.mask.count_nonzero()):,} of {self.graph.size:,} {self.graph.noun} kept"
        return f"<Circuit: {self.algorithm} on {self.model_name}, {self.task}; {kept}>"
