"""Forward passes over one batch of examples, and the activations that they leave.

The examples' tokens are packed end to end with no padding. Under patching, the start that a clean
and a corrupted prompt share is run once, for its keys and values alone: no component differs
there, so those tokens are not among the batch's.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from circuitkit.data.example import Example, Tokens
from circuitkit.data.positions import positions_in
from circuitkit.engine.budget import Budget
from circuitkit.engine.constants import Constants
from circuitkit.engine.readout import MetricFunction, Readout, Targets
from circuitkit.errors import InputError
from circuitkit.graph.graph import Positions
from circuitkit.models.kernels.attention import AttentionPlan, Past
from circuitkit.models.kernels.packing import Packing, Span, share_starts, whole_starts
from circuitkit.models.kernels.padding import Rows
from circuitkit.models.model import Model
from circuitkit.models.overrides import Overrides
from circuitkit.models.parts.routed import dense
from circuitkit.models.walk import Activations, Edit, Groups, Recording, Values, Walk, on_values
from circuitkit.plugins.offers import Intervention


class Setup(Protocol):
    """What a batch needs to know of its `Experiment`, which describes each of these."""

    @property
    def model(self) -> Model: ...  # noqa: D102
    @property
    def examples(self) -> Sequence[Example]: ...  # noqa: D102
    @property
    def metric(self) -> MetricFunction: ...  # noqa: D102
    @property
    def intervention(self) -> Intervention: ...  # noqa: D102
    @property
    def everywhere(self) -> bool: ...  # noqa: D102
    @property
    def starts(self) -> list[int]: ...  # noqa: D102
    @property
    def budget(self) -> Budget: ...  # noqa: D102
    @property
    def constants(self) -> Constants: ...  # noqa: D102


@attrs.frozen
class Run:
    """What one unedited forward pass recorded."""

    values: Values
    hidden: Tensor
    """[1, read, d_model] after the final norm."""
    output: Tensor
    """[1, token, d_model] The same at every token, which is right only under `everywhere`."""

    @property
    def activations(self) -> Activations:
        """Each site's [token, width] value."""
        return list(map(dense, self.values))


class Runs:
    """Some examples, packed. Each pass is made when it is first needed, and then kept."""

    def __init__(
        self,
        experiment: Setup,
        indices: Sequence[int],
        records_neurons: bool,
        results: dict[str, Any] | None = None,
    ) -> None:
        self.experiment, self.model, self.indices = experiment, experiment.model, list(indices)
        self.examples = [experiment.examples[index] for index in indices]
        self.targets = Targets.of(self.examples, self.model.device)
        self.records_neurons = records_neurons
        """Whether an MLP's site holds its hidden units, and not its output."""
        self.results = {} if results is None else results
        """What `cached` has computed. A later batch of the same examples can start from it."""
        self._starts = [experiment.starts[index] for index in indices]

    def cached[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the result stored under `name`, computing it the first time."""
        if name not in self.results:
            self.results[name] = compute()
        return self.results[name]

    def _run_shared_starts(self) -> tuple[Past, list[list[int]]]:
        starts = [e.clean[:start] for e, start in zip(self.examples, self._starts, strict=True)]
        return self._run_starts(starts)

    def _run_starts(self, starts: list[Tokens]) -> tuple[Past, list[list[int]]]:
        """Their keys and values, and for each example where its start's tokens are among them."""
        is_packed = self.model.arrangement == "packed"
        spans, paths = share_starts(starts) if is_packed else whole_starts(starts)
        past: Past = {}
        if spans:
            plan = self._lay_out(spans, [span.tokens for span in spans], past)
            with torch.no_grad():
                self.model.run(Walk(), attrs.evolve(plan, fills_past=True))
        return past, paths

    def _lay_out(self, spans: list[Span], prompts: list[Tokens], past: Past) -> AttentionPlan:
        device, rows = self.model.device, None
        if self.model.arrangement != "packed":
            rows = Rows(prompts, [span.context for span in spans], device)
        return AttentionPlan(Packing(spans, device), past, rows=rows)

    def _plan(self, corrupted: bool) -> AttentionPlan:
        def lay_out() -> AttentionPlan:
            past, paths = self.cached("shared starts", self._run_shared_starts)
            prompts = [example.tokens(corrupted) for example in self.examples]
            spans = [
                Span(prompt[len(path) :], path, len(example.targets))
                for example, prompt, path in zip(self.examples, prompts, paths, strict=True)
            ]
            return self._lay_out(spans, prompts, past)

        return self.cached("corrupted plan" if corrupted else "clean plan", lay_out)

    @property
    def plan(self) -> AttentionPlan:
        """The clean prompts' layout. `plan.packing` has each token's id, position and example."""
        return self._plan(corrupted=False)

    def from_tokens(self, firsts: Sequence[int]) -> tuple["Runs", Tensor]:
        """Return the clean prompts from a later token of each on, for edits that begin there.

        The second result says which of this batch's tokens they are. They can run no corrupted
        prompt, so take ablation values from this batch.
        """
        later, packing = (
            Runs(self.experiment, self.indices, self.records_neurons),
            self.plan.packing,
        )
        if self.model.arrangement != "plain":
            later._starts = [
                max(start, min(first, len(example.clean) - len(example.targets)))
                for start, first, example in zip(self._starts, firsts, self.examples, strict=True)
            ]
        starts = packing.positions.new_tensor(later._starts)
        tokens = (packing.positions >= starts[packing.prompt_of]).nonzero()[:, 0]
        if later._starts == self._starts:
            return self, tokens
        prompts = [example.clean for example in self.examples]
        past, paths = self.cached("whole prompts", lambda: self._run_starts(prompts))
        paths = [path[:start] for path, start in zip(paths, later._starts, strict=True)]
        values = [value[tokens] for value in self.clean.values]
        later.results["shared starts"] = past, paths
        later.results["clean"] = Run(values, self.clean.hidden, self.clean.output[:, tokens])
        if self.model.can("stream"):
            later.results["clean streams"] = [stream[tokens] for stream in self.clean_streams]
        return later, tokens

    @property
    def by_example(self) -> Groups:
        """The tokens grouped by example, for scores that are kept apart for each."""
        return self.plan.packing.prompt_of, len(self.examples)

    def at_tokens(self, values: Iterable[Sequence[int]]) -> Tensor:
        """Take a number for each token of each clean prompt, and return the batch's [token]."""
        rows = zip(values, self._starts, strict=True)
        own = [value for row, start in rows for value in row[start:]]
        return torch.tensor(own, device=self.model.device)

    def by_position(self, positions: Positions, corrupted: bool = False) -> Groups:
        """Return the tokens grouped by position. A corrupted token has that of its clean one."""
        places = (positions_in(positions, example) for example in self.examples)
        position_of = self.cached(repr(positions), lambda: self.at_tokens(places))
        if corrupted and self.partners is not None:
            own = position_of.new_zeros(len(self._plan(corrupted).packing.tokens))
            position_of = own.scatter_reduce(0, self.partners, position_of, "amax")
        return position_of, len(positions.names)

    @property
    def copies(self) -> int:
        """How many variants of this batch fit in one pass."""
        packing, rows = self.plan.packing, self.plan.rows
        tokens = (rows or packing).tokens.numel()
        return self.experiment.budget.copies(tokens, len(packing.reads), len(self.examples))

    def walk(
        self,
        walk: Walk,
        copies: int = 1,
        overrides: Overrides | None = None,
        corrupted: bool = False,
    ) -> Tensor:
        """Run the prompts with a walk alongside, and return [copy, read, d_model]."""
        recompute = self.experiment.budget.recompute and torch.is_grad_enabled()
        plan = attrs.evolve(self._plan(corrupted), recompute=recompute)
        return self.model.run(walk, plan, copies, self.experiment.everywhere, overrides)

    def at_reads(self, output: Tensor, corrupted: bool = False) -> Tensor:
        """Pick from [copy, token, d_model] the tokens that the metric reads."""
        return output.index_select(1, self._plan(corrupted).packing.reads)

    def edited(
        self,
        edit: Edit | None,
        *,
        overrides: Overrides | None = None,
        copies: int = 1,
        first_layer: int = 0,
        corrupted: bool = False,
    ) -> Tensor:
        """Run with `edit` applied at every site, and return [copy, token, d_model] after the norm.

        What the edit returns for site 0 is the stream that enters `first_layer`.
        """
        if first_layer:
            self.model.require("stream", "passes that start at a later layer")
        walk = Recording(self.records_neurons, edit and on_values(edit), first_layer)
        self.walk(walk, copies, overrides, corrupted)
        return walk.output

    def embedded(self) -> Tensor:
        """Return the clean run's [1, token, width] `input`."""
        skipped = len(self.model.blocks) if self.model.can("stream") else 0
        walk = Recording(self.records_neurons, first_layer=skipped)
        self.walk(walk)
        return walk.visited[0]

    def remember(self, walk: Recording, corrupted: bool) -> Run:
        """Keep an unedited pass as the `clean` or the `corrupted` run, unless that is known."""
        output = walk.output.detach()
        run = Run(walk.values(len(self.model.blocks)), self.at_reads(output, corrupted), output)
        return self.results.setdefault("corrupted" if corrupted else "clean", run)

    @torch.no_grad()
    def _record(self, corrupted: bool) -> Run:
        walk = Recording(self.records_neurons)
        self.walk(walk, corrupted=corrupted)
        return self.remember(walk, corrupted)

    @property
    def clean(self) -> Run:
        """The clean prompts' run."""
        return self.cached("clean", lambda: self._record(corrupted=False))

    @property
    def corrupted(self) -> Run:
        """The corrupted prompts' run, at their own lengths."""
        return self.cached("corrupted", lambda: self._record(corrupted=True))

    def _align(self) -> Tensor | None:
        if not any(example.is_unequal for example in self.examples):
            return None
        partners, first_token = [], 0
        for example, start in zip(self.examples, self._starts, strict=True):
            partners += [first_token + position - start for position in example.alignment[start:]]
            first_token += len(example.tokens(corrupted=True)) - start
        return torch.tensor(partners, device=self.model.device)

    @property
    def partners(self) -> Tensor | None:
        """[token] The corrupted token that stands in for each clean one; None if they line up."""
        return self.cached("partners", self._align)

    @property
    def lined_up(self) -> bool:
        """Whether the ablation values are the corrupted run's, token for token."""
        return self.experiment.intervention == "patching" and self.partners is None

    def _ablation_values(self) -> Values:
        if self.experiment.intervention != "patching":
            return self.experiment.constants.at(self.plan.packing.positions)
        values, partners = self.corrupted.values, self.partners
        return values if partners is None else [site[partners] for site in values]

    @property
    def replacements(self) -> Values:
        """`ablated`, as the engine holds it."""
        return self.cached("ablated", self._ablation_values)

    @property
    def changes(self) -> Values:
        """`delta`, as the engine holds it."""
        return [c - a for c, a in zip(self.clean.values, self.replacements, strict=True)]

    @property
    def ablated(self) -> Activations:
        """What each site is replaced by, at the clean prompts' tokens."""
        return list(map(dense, self.replacements))

    @property
    def delta(self) -> Activations:
        """Δ: each site's clean value minus its ablation value."""
        return list(map(dense, self.changes))

    @property
    def clean_streams(self) -> list[Tensor]:
        """The [token, d_model] residual stream after each site, on the clean run."""
        self.model.require("stream", "methods that read the residual stream")
        return self.cached(
            "clean streams", lambda: self.model.streams(self.clean.values, self.records_neurons)
        )

    def readout(self, hidden: Tensor) -> Readout:
        """Return what a metric sees of [copy, read, d_model] outputs."""
        return Readout(hidden, self.targets, self.model.unembedding, lambda: self.clean.hidden)

    def metric(self, hidden: Tensor) -> Tensor:
        """Turn [copy, read, d_model] outputs into the task's metric, as [copy, example]."""
        values = self.experiment.metric(self.readout(hidden))
        if getattr(values, "shape", None) != hidden.shape[:2]:
            raise InputError(
                f"A metric must return a [copy, read] tensor, here {tuple(hidden.shape[:2])}, as "
                f"`readout.right()` does; it returned {getattr(values, 'shape', type(values))}"
            )
        return self.targets.per_example(values)
