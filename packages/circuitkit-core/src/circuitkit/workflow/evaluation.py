"""What a pillar is given, and what it returns."""

import bisect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.data.sample import Draw, Sample, independent_groups
from circuitkit.data.task import Task
from circuitkit.engine.batch import Batch
from circuitkit.engine.checks import check_experiment
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readout import divergence
from circuitkit.errors import InputError
from circuitkit.graph.selectors import floor_fraction
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Intervention
from circuitkit.workflow.circuit import Circuit
from circuitkit.workflow.measurements import Measurements
from circuitkit.workflow.performance import missing_effect
from circuitkit.workflow.rows import draw_rows, metric_of, needs_spans
from circuitkit.workflow.uncertainty import interval, resampled_means, widening

MARGIN = 0.1
"""`rough_faithfulness` adds rows until its interval is this narrow to either side."""
OWN_MARGIN = 0.03
"""The same for the circuit's own faithfulness, which decides how many rows there are at all."""
FEWEST_ROWS = 64
EARLY_WIDENING = 1.25
"""Rows that stop early have tended to show too little spread, and this makes up for that."""


def within(resampled: Tensor, margin: float | Tensor) -> Tensor:
    """Say whether each interval of [..., 1 + resample] values is within a margin to either side.

    For a value above 1, the margin is a share of it.
    """
    low, high = interval(resampled)
    return (high - low) / 2 <= margin * resampled[..., 0].abs().clamp(min=1)


@attrs.frozen
class Finding:
    """What a pillar found."""

    values: dict[str, Any]
    """Keys for the JSON report. An `Estimate` is stored as its value, and under `intervals`."""
    lines: Mapping[str, str | tuple[str, str]]
    """Labelled results for people. Each may come with its meaning, and which way is good."""


@attrs.frozen(eq=False)
class Evaluation:
    """What a pillar is given: a circuit, and the rows that it is judged on.

    `measure` runs any masks, and `faithfulness` turns them into ratios with bootstrap resamples,
    from which `Estimate.of` makes a value with an interval.
    """

    circuit: Circuit
    task: Task
    sample: Sample
    experiment: Experiment
    stage: str = "Evaluating"
    held_out: bool | None = True
    """Whether discovery saw none of the rows; None if that is not known."""
    _measured: Measurements = attrs.field(
        default=attrs.Factory(lambda self: Measurements(self.experiment), takes_self=True),
        alias="measured",
    )

    @cached_property
    def mask(self) -> Tensor:
        """[component] The circuit without its dead ends."""
        return self.circuit.graph.without_dead_ends(self.circuit.mask)

    @property
    def full(self) -> Tensor:
        """[example] The whole model's metric."""
        return self._measured.unmasked("clean")

    @property
    def empty(self) -> Tensor:
        """[example] The metric on the corrupted prompts or, without any, with all ablated."""
        if self.experiment.paired:
            return self._measured.unmasked("corrupted")
        return self.measure(torch.zeros_like(self.mask)[None])[0]

    @torch.no_grad()
    def measure(self, masks: Tensor, intervention: Intervention | None = None) -> Tensor:
        """Return the [mask, example] metric under boolean [mask, component] masks, run once."""
        intervention, rows = intervention or self.experiment.intervention, len(self.sample.rows)
        return self._measured.masked(masks, intervention, rows, self.stage)

    @torch.no_grad()
    def distances(self, mask: Tensor) -> Tensor:
        """Return [2, example] for a mask: the KL from the model, and whether top tokens agree.

        Both are means over an example's scored positions.
        """
        is_empty = self.experiment.paired and not mask.any()

        def values(experiment: Experiment, batch: Batch) -> Tensor:
            hidden = experiment.output(batch, "corrupted") if is_empty else batch.masked(mask[None])
            wanted = batch.readout(experiment.output(batch, "clean")).logits()
            logits = batch.readout(hidden).logits()
            agrees = (logits.argmax(-1) == wanted.argmax(-1)).float()
            by_read = torch.cat([divergence(wanted, logits), agrees, torch.ones_like(agrees)])
            sums = batch.targets.per_example(by_read)
            return torch.cat([batch.metric(hidden), sums[:2] / sums[2]])

        return self._measured.beside_metric(mask, values, self.stage)

    def row_error(self, masks: Tensor) -> Tensor:
        """Return the [mask, 1 + resample] mean of |circuit − full|, over that of full − empty."""
        errors = (self.measure(masks) - self.full).abs()
        return self.resampled_means(errors) / self.resampled_means(self.full - self.empty)

    def resampled_means(self, values: Tensor) -> Tensor:
        """Turn [..., example] values into [..., 1 + resample]: the mean, then its resamples.

        Every call draws the same resamples, so ratios and differences of them are paired.
        """
        return resampled_means(
            values, independent_groups(self.sample.examples), self.experiment.seed
        )

    def faithfulness(self, masks: Tensor, intervention: Intervention | None = None) -> Tensor:
        """Return the [mask, 1 + resample] ratio of means, (circuit − empty) / (full − empty)."""
        effects = self.measure(masks, intervention) - self.empty
        return self.resampled_means(effects) / self.resampled_means(self.full - self.empty)

    @torch.no_grad()
    def rough_faithfulness(
        self,
        masks: Tensor,
        intervention: Intervention | None = None,
        is_open: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `faithfulness` from as few rows as settle it, and how many each [mask] took.

        `is_open` takes the values so far, and says which [mask] needs more rows. By default those
        do that are not `within(MARGIN)`. If the count of rows was asked for, all are used.
        """
        intervention, gaps = intervention or self.experiment.intervention, self.full - self.empty
        groups, ends = independent_groups(self.sample.examples), self._measured.ends
        found, used = self.resampled_means(torch.zeros(len(masks), len(gaps))), torch.tensor(0)
        is_due = torch.ones(len(masks), dtype=torch.bool)
        for rows in ends:
            values = self._measured.masked(masks[is_due], intervention, rows, self.stage)
            # Every size is resampled with the same draws, so differences stay paired.
            terms = torch.cat([values - self.empty[:rows], gaps[None, :rows]])
            means = self.resampled_means(torch.nn.functional.pad(terms, (0, len(gaps) - rows)))
            ratios = means[:-1] / means[-1]
            if rows < ends[-1]:
                factor = widening(len(set(groups[:rows]))) / widening(len(set(groups)))
                ratios = ratios[:, :1] + EARLY_WIDENING * factor * (ratios - ratios[:, :1])
            found[is_due], used = ratios, torch.where(is_due, rows, used)
            is_due &= is_open(found) if is_open else ~within(found, MARGIN)
            if not is_due.any():
                break
        return found, used

    def with_enough_rows(self) -> "Evaluation":
        """Return it on the fewest rows that show an effect and settle its faithfulness."""
        for rows in (rows for rows in self._measured.ends[:-1] if rows >= FEWEST_ROWS):
            measured, sample = self._measured.first(rows), self.sample.at(range(rows))
            part = attrs.evolve(
                self, sample=sample, experiment=measured.experiment, measured=measured
            )
            part.distances(self.mask)  # which the report wants of the same pass
            if within(part.faithfulness(self.mask[None]), OWN_MARGIN).all() and part.has_signal:
                return part
        return self

    @cached_property
    def scored(self) -> Tensor:
        """[component] False for what an imported file left unscored, which is always kept."""
        scored = torch.ones_like(self.mask)
        scored[list(self.circuit.unscored)] = False
        return scored

    @cached_property
    def selectable(self) -> Tensor:
        """[component] False for what is always kept: `input`, and all outside the pruning scope."""
        return self.circuit.graph.in_scope(self.circuit.selection.scope) & self.scored

    def size_at(self, fraction: float) -> int:
        """Return how many components are this fraction of the scored ones."""
        return floor_fraction(fraction, int(self.scored.sum()))

    def top(self, scores: Tensor, sizes: list[int]) -> Tensor:
        """Return the [size, component] highest-scoring circuit of each size, without dead ends.

        Ties go to the earlier component.
        """
        order = scores.masked_fill(~self.scored, -torch.inf).argsort(descending=True, stable=True)
        ranks, graph = order.argsort(), self.circuit.graph
        return torch.stack([graph.without_dead_ends((ranks < n) | ~self.scored) for n in sizes])

    def same_size(self, scores: Tensor) -> Tensor:
        """Return the highest-scoring [component] mask with as many of each kind as this one.

        Edges are added until as many remain without dead ends: a few random ones hardly connect.
        """
        graph, mask = self.circuit.graph, self.circuit.mask.clone()
        for kind in graph.kinds(self.circuit.selection.scope):
            members = (kind & self.scored).nonzero()[:, 0]
            ranks = scores[members].argsort(descending=True, stable=True).argsort()

            def live(count: int, members: Tensor = members, ranks: Tensor = ranks) -> int:
                mask[members] = ranks < count
                return int(graph.without_dead_ends(mask)[members].sum())

            count = wanted = int(self.mask[members].sum())
            if live(count) < wanted:
                count = bisect.bisect_left(range(len(members)), wanted, lo=count, key=live)
            mask[members] = ranks < count
        return graph.without_dead_ends(mask)

    def random_scores(self, count: int) -> Iterator[Tensor]:
        """Yield `count` random rankings, which are the same for the same seed."""
        draws = torch.Generator().manual_seed(self.experiment.seed)
        size = len(self.mask)
        first = size * (self.circuit.values != 0) if self.circuit.graph.is_sparse else 0
        return (torch.randperm(size, generator=draws).double() + first for _ in range(count))

    def on(self, task: Task, stage: str) -> "Evaluation":
        """Return the same circuit on as many rows of another task, none seen by discovery."""
        quiet, own = Monitor(quiet=True), self.experiment
        task = attrs.evolve(task, rows=task.test_rows or task.rows)
        seen = frozenset(self.circuit.provenance.row_keys)
        draw = Draw(len(own.examples), own.seed, exclude=seen, needs_spans=needs_spans(own.graph))
        sample = draw_rows(task, own.model, draw, quiet)
        for note in quiet.notes if task.name != self.task.name else ():
            if note not in own.monitor.notes:
                own.monitor.note(f"For {task.name}: {note}")
        experiment = own.but(examples=sample.examples, metric=metric_of(task), part_of=None)
        if not experiment.paired and own.intervention == "patching":
            raise InputError(f"The task '{task.name}' has no corrupted prompts to patch from")
        check_experiment(experiment)
        return Evaluation(self.circuit, task, sample, experiment, stage)

    def where(self, chosen: Tensor) -> "Evaluation":
        """Return the same evaluation on only the rows that an [example] mask chooses."""
        sample, measured = self.sample.where(chosen.tolist()), self._measured.where(chosen)
        return attrs.evolve(self, sample=sample, experiment=measured.experiment, measured=measured)

    @cached_property
    def missing_effect(self) -> str | None:
        """Why there is no effect to explain on these rows, or None."""
        return missing_effect(self.experiment, self.sample, self.full - self.empty)

    @property
    def has_signal(self) -> bool:
        """Whether there is an effect to explain on these rows."""
        return self.missing_effect is None
