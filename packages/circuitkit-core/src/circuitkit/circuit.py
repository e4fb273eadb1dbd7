"""A scored graph and the part of it that is kept."""

import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import attrs
import torch
from torch import Tensor

from circuitkit.config.discovery import PruningConfig
from circuitkit.config.document import checked
from circuitkit.errors import InputError
from circuitkit.graph import Graph
from circuitkit.hookspecs import Scope
from circuitkit.rendering import inline_page, write_page

if TYPE_CHECKING:
    from circuitkit.tracing import CircuitModel

Rule = Literal["sparsity", "top", "top-signed", "algorithm", "imported"]
"""What made a selection: `select`, `keep_top`, the algorithm itself, or another tool."""


@attrs.frozen(kw_only=True)
class Provenance:
    """What a circuit was found on. Imported circuits know little of it."""

    model: str
    task: str
    algorithm: str
    config: dict[str, Any] = attrs.Factory(dict)
    """The resolved discovery config."""
    posing: dict[str, Any] = attrs.Factory(dict)
    """The task's settings that decide a prompt's tokens, and its metric."""
    precision: str | None = None
    """The one that was really used."""
    model_fingerprint: str | None = None
    model_settings: dict[str, Any] = attrs.Factory(dict)
    """The model's config, and the modules that had hooks."""
    data_fingerprint: str | None = None
    lines: list[int] = attrs.Factory(list)
    """Where the rows used are in the data."""
    row_keys: list[str] = attrs.Factory(list)
    """Hashes of their prompts."""
    examples: list[dict[str, Any]] = attrs.Factory(list)
    """A few of them as tokens."""
    performance: dict[str, Any] = attrs.Factory(dict)
    notes: list[str] = attrs.Factory(list)
    versions: dict[str, str] = attrs.Factory(dict)

    @property
    def repeatable(self) -> bool:
        """Whether `config` says how to find the circuit again, which it does not for one that was
        imported or transferred."""
        return "algorithm" in self.config.get("discovery", {})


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
class Circuit:
    graph: Graph
    values: Tensor
    """[component] Signed scores, in the graph's order. Positive means that it helps the metric."""
    mask: Tensor
    """[component] True for what is kept."""
    pruning: PruningConfig
    provenance: Provenance
    unscored: tuple[int, ...] = ()
    """Components that an imported file gave no score. They are always kept, and never counted."""
    priority: Tensor | None = None
    """[component] What to select by, where scores cannot be compared across the graph."""
    rule: Rule = "sparsity"
    own_mask: Tensor | None = None
    """[component] The algorithm's own circuit, if it made one."""
    tables: tuple[Table, ...] = ()
    artifact_path: Path | None = None

    def ranking(self, signed: bool = False) -> Tensor:
        """[component] Larger is kept sooner."""
        if self.priority is not None:
            return self.priority
        return self.values if signed else self.values.abs()

    @property
    def fingerprint(self) -> str:
        """Changes with the scores, the selection or the model."""
        parts = (
            self.values.numpy().tobytes(),
            self.mask.numpy().tobytes(),
            self.model_name.encode(),
            b"" if self.priority is None else self.priority.numpy().tobytes(),
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    @property
    def level(self) -> str:
        return "neuron" if self.graph.level == "coordinate" else self.graph.level

    @property
    def model_name(self) -> str:
        return self.provenance.model

    @property
    def task(self) -> str:
        return self.provenance.task

    @property
    def algorithm(self) -> str:
        return self.provenance.algorithm

    @property
    def scores(self) -> dict[str, float]:
        """Every component's signed score, by name."""
        return dict(zip(self.graph.names(), self.values.tolist(), strict=True))

    @property
    def node_scores(self) -> dict[str, float]:
        """Every node's signed score: the sum over its neurons or outgoing edges at those levels."""
        return dict(zip(self.graph.sources, self.graph.per_node(self.values).tolist(), strict=True))

    @property
    def kept(self) -> list[str]:
        """The components in the circuit, strongest first."""
        order = self._strongest_first()
        return self.graph.names(order[self.mask[order]])

    @property
    def pruned(self) -> list[str]:
        """The components removed, weakest first."""
        return self.graph.names(self.pruned_indices())

    def pruned_indices(self) -> Tensor:
        order = self._strongest_first().flip(0)
        return order[~self.mask[order]]

    @property
    def dead_ends(self) -> list[str]:
        """Kept edges on no path from `input` to `logits`. Evaluation leaves them out."""
        return self.graph.names(self.mask & ~self.graph.without_dead_ends(self.mask))

    def _strongest_first(self) -> Tensor:
        return self.ranking(self.rule == "top-signed").argsort(stable=True).flip(0)

    def top(self, k: int = 10) -> dict[str, float]:
        """The `k` components with the largest magnitudes, and their signed scores."""
        order = self.ranking().argsort(stable=True).flip(0)[:k]
        return dict(zip(self.graph.names(order), self.values[order].tolist(), strict=True))

    def top_nodes(self, k: int = 10) -> dict[str, float]:
        """The same for heads and MLPs, at any level."""
        _, *nodes = self.node_scores.items()
        return dict(sorted(nodes, key=lambda item: -abs(item[1]))[:k])

    def select(self, sparsity: float, scope: Scope | None = None) -> "Circuit":
        """The same scores, with another fraction removed."""
        pruning = checked(
            PruningConfig, target_sparsity=sparsity, scope=scope or self.pruning.scope
        )
        mask = self.graph.select(self.ranking(), pruning.sparsity, pruning.scope)
        mask[list(self.unscored)] = True
        return attrs.evolve(self, mask=mask, pruning=pruning, rule="sparsity", artifact_path=None)

    def pruned_as(self, pruning: PruningConfig) -> "Circuit":
        """As a config's `pruning` section asks."""
        if pruning.target_sparsity is not None or self.own_mask is None:
            return self.select(pruning.sparsity, pruning.scope)
        mask = self.own_mask
        if pruning.scope != "both":
            mask = mask | ~self.graph.in_scope(pruning.scope)
        return attrs.evolve(self, mask=mask, pruning=pruning, rule="algorithm", artifact_path=None)

    def rescored(self, scores: Scores) -> "Circuit":
        """Other scores for the same graph, selected by the same rule."""
        other = attrs.evolve(
            self, values=scores.values, priority=scores.priority, own_mask=scores.kept
        )
        if self.rule in ("sparsity", "algorithm"):
            return other.pruned_as(self.pruning)
        return other.keep_top(int(self.mask.sum()) - len(self.unscored), self.rule == "top-signed")

    @property
    def selection(self) -> str:
        """The rule that made `mask`, in words."""
        return {
            "sparsity": f"sparsity {self.pruning.sparsity:g}, scope {self.pruning.scope}",
            "top": "the strongest by magnitude",
            "top-signed": "the highest by signed score",
            "algorithm": f"{self.algorithm}'s own selection",
            "imported": "as in its file",
        }[self.rule]

    def keep_top(self, count: int, signed: bool = False) -> "Circuit":
        """The `count` strongest components of any kind, as MIB's curve selects them."""
        ranking = self.ranking(signed).clone()
        ranking[list(self.unscored)] = torch.inf
        mask = ranking.argsort(descending=True, stable=True).argsort() < count + len(self.unscored)
        pruning = PruningConfig(target_sparsity=round(1 - float(mask.float().mean()), 4))
        rule: Rule = "top-signed" if signed else "top"
        return attrs.evolve(self, mask=mask, pruning=pruning, rule=rule, artifact_path=None)

    def save(self, path: str | os.PathLike[str]) -> "Circuit":
        """Write the `.pt` file and, beside it, `<stem>_scores.json`."""
        from circuitkit.storage import save_circuit

        if Path(path).suffix != ".pt":
            raise InputError(f"A circuit's file name must end in .pt; got '{path}'")
        save_circuit(self, Path(path))
        return attrs.evolve(self, artifact_path=Path(path))

    def attach(self, model: Any = None, tokenizer: Any = None) -> "CircuitModel":
        """The model under this circuit. `model` is a name or a model; by default, its own."""
        from circuitkit.tracing import CircuitModel

        return CircuitModel(self, model, tokenizer)

    @cached_property
    def _attached(self) -> "CircuitModel":
        return self.attach()

    def trace(self, prompt: str, corrupted_prompt: str | None = None, **settings: Any) -> Any:
        """An nnsight trace of the circuit's own model under it; see `CircuitModel.trace`."""
        return self._attached.trace(prompt, corrupted_prompt, **settings)

    def plot(self, output_path: str | os.PathLike[str]) -> None:
        """Write the report page, without an evaluation."""
        write_page(Path(output_path), self, None)

    def _repr_html_(self) -> str:
        return inline_page(self, None)

    def __repr__(self) -> str:
        kept = (
            f"{int(torch.count_nonzero(self.mask)):,} of {self.graph.size:,} {self.graph.noun} kept"
        )
        return f"<Circuit: {self.algorithm} on {self.model_name}, {self.task}; {kept}>"
