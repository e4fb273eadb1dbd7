"""What a pillar is given, and what it returns."""

import bisect
from collections.abc import Iterator, Mapping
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
from circuitkit.workflow.performance import missing_effect
from circuitkit.workflow.rows import draw_rows, metric_of, needs_spans
from circuitkit.workflow.uncertainty import resampled_means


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
    _measured: dict[tuple[str, bytes], Tensor] = attrs.field(factory=dict, alias="measured")

    @cached_property
    def mask(self) -> Tensor:
        """[component] The circuit without its dead ends."""
        return self.circuit.graph.without_dead_ends(self.circuit.mask)

    def _end(self, name: str) -> Tensor:
        key = name, b""
        if key not in self._measured:
            self._measured[key] = self.experiment.metric_on(name)
        return self._measured[key]

    @property
    def full(self) -> Tensor:
        """[example] The whole model's metric."""
        return self._end("clean")

    @property
    def empty(self) -> Tensor:
        """[example] The metric on the corrupted prompts or, without any, with all ablated."""
        if self.experiment.paired:
            return self._end("corrupted")
        return self.measure(torch.zeros_like(self.mask)[None])[0]

    @torch.no_grad()
    def measure(self, masks: Tensor, intervention: Intervention | None = None) -> Tensor:
        """Return the [mask, example] metric under boolean [mask, component] masks, run once."""
        experiment = self.experiment
        if intervention not in (None, experiment.intervention):
            experiment = experiment.but(intervention=intervention, reuse=False)
        keys = [(experiment.intervention, mask.numpy().tobytes()) for mask in masks]
        new = {}
        for key, mask in zip(keys, masks, strict=True):
            if mask.all():
                self._measured[key] = self.full
            elif experiment.intervention == "patching" and not mask.any():
                self._measured[key] = self.empty
            elif key not in self._measured:
                new[key] = mask
        if new:
            stack = torch.stack(list(new.values()))
            values = experiment.per_example(lambda batch: batch.measure(stack), self.stage)
            if not values.isfinite().all():
                raise InputError("The metric is not finite under a circuit; evaluate in float32")
            self._measured.update(zip(new, values, strict=True))
        return torch.stack([self._measured[key] for key in keys])

    @torch.no_grad()
    def distances(self, mask: Tensor) -> Tensor:
        """Return [2, example] for a mask: the KL from the model, and whether top tokens agree.

        Both are means over an example's scored positions.
        """
        experiment, is_empty = self.experiment, self.experiment.paired and not mask.any()

        def values(batch: Batch) -> Tensor:
            hidden = experiment.output(batch, "corrupted") if is_empty else batch.masked(mask[None])
            wanted = batch.readout(experiment.output(batch, "clean")).logits()
            logits = batch.readout(hidden).logits()
            agrees = (logits.argmax(-1) == wanted.argmax(-1)).float()
            by_read = torch.cat([divergence(wanted, logits), agrees, torch.ones_like(agrees)])
            sums = batch.targets.per_example(by_read)
            return torch.cat([batch.metric(hidden), sums[:2] / sums[2]])

        found = experiment.per_example(values, self.stage)
        if found[0].isfinite().all():  # the same pass gives the metric
            self._measured.setdefault((experiment.intervention, mask.numpy().tobytes()), found[0])
        return found[1:]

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
        sample = self.sample.where(chosen.tolist())
        measured = {key: values[chosen] for key, values in self._measured.items()}
        return attrs.evolve(
            self,
            sample=sample,
            experiment=self.experiment.on_rows(chosen.nonzero()[:, 0].tolist()),
            measured=measured,
        )

    @cached_property
    def missing_effect(self) -> str | None:
        """Why there is no effect to explain on these rows, or None."""
        return missing_effect(self.experiment, self.sample, self.full - self.empty)

    @property
    def has_signal(self) -> bool:
        """Whether there is an effect to explain on these rows."""
        return self.missing_effect is None
