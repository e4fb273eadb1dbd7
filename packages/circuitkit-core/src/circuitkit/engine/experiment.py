"""A model, some examples, a metric and a way to ablate: all that an algorithm is given."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.checkpoint import Checkpoint
from circuitkit.data.example import Example
from circuitkit.engine.batch import Batch
from circuitkit.engine.budget import Budget
from circuitkit.engine.constants import Constants
from circuitkit.engine.model import Model
from circuitkit.engine.readout import MetricFunction
from circuitkit.errors import InputError
from circuitkit.graph import Granularity, Graph
from circuitkit.hookspecs import Intervention
from circuitkit.monitor import Monitor

BATCHES_HELD = 2


@attrs.frozen(eq=False)
class Experiment:
    model: Model
    examples: Sequence[Example]
    metric: MetricFunction
    level: Granularity = "node"
    intervention: Intervention = "patching"
    batch_size: int | None = None
    seed: int = 0
    everywhere: bool = False
    """Compute every position of every layer, for methods that read more than the answer."""
    reuse: bool = False
    """Hold on to the first few batches' runs, for code that goes over the examples many times."""
    monitor: Monitor = attrs.Factory(Monitor)
    checkpoint: Checkpoint = attrs.Factory(Checkpoint)
    _outputs: dict[str, dict[int, Tensor]] = attrs.field(init=False, factory=dict)
    _held: dict[int, dict[str, Any]] = attrs.field(init=False, factory=dict)

    def but(self, **changes: object) -> "Experiment":
        """The same experiment with some settings changed."""
        return attrs.evolve(self, **changes)  # type: ignore[arg-type]

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.model.shape, self.level)

    @cached_property
    def budget(self) -> Budget:
        return Budget.of(self.model, self.graph, self.batch_size)

    @property
    def paired(self) -> bool:
        return self.examples[0].corrupted is not None

    @cached_property
    def starts(self) -> list[int]:
        """For each example, how many first tokens no intervention can change."""
        skips = self.intervention == "patching" and not self.everywhere
        return [example.shared_start if skips else 0 for example in self.examples]

    @cached_property
    def constants(self) -> Constants:
        neurons = self.level == "neuron"
        if self.intervention == "zero":
            return Constants.zeros(self.model, neurons)
        if self.intervention == "mean-positional" and len({e.clean for e in self.examples}) == 1:
            raise InputError("mean-positional needs two or more different prompts; use more rows")
        longest = max(len(example.clean) for example in self.examples)
        batches = self.but(everywhere=True).batches("Taking means")
        return Constants.means(
            self.model, neurons, batches, 1 if self.intervention == "mean" else longest
        )

    def batch(self, indices: Sequence[int]) -> Batch:
        """These examples in one pass, for an algorithm that draws its own samples."""
        return Batch(self, indices)

    def batches(self, stage: str | None = None) -> Iterator[Batch]:
        """Every example once. `batch.indices` says which, since they are regrouped by length."""
        done = 0
        for number, indices in enumerate(self.budget.split(self.examples, self.starts)):

            def progress(fraction: float, done: int = done, size: int = len(indices)) -> None:
                if stage:
                    self.monitor.progress(stage, (done + fraction * size) / len(self.examples))

            progress(0)
            batch = Batch(self, indices, progress)
            vars(batch).update(self._held.get(number, {}))
            yield batch
            if self.reuse and number < BATCHES_HELD:
                self._held[number] = batch.finished_work()
            self._keep_outputs(batch)
            progress(1)
            done += len(indices)

    def mean(self, total: Callable[[Batch], Tensor], stage: str = "Scoring") -> Tensor:
        """The mean over examples, from each batch's sum. It resumes, so call it once in a run."""
        done, summed = self.checkpoint.load((set(), torch.zeros(())))
        for batch in self.batches(stage):
            if not done.issuperset(batch.indices):
                if done.intersection(batch.indices):  # the batches are no longer those of then
                    batch = self.batch([index for index in batch.indices if index not in done])
                done, summed = done.union(batch.indices), summed + total(batch).cpu()
                self.checkpoint.save((done, summed))
        return summed / len(self.examples)

    def per_example(self, values: Callable[[Batch], Tensor], stage: str | None = None) -> Tensor:
        """Each batch's [..., example] values, joined on the CPU in the examples' order."""
        order, parts = [], []
        for batch in self.batches(stage):
            order += batch.indices
            parts.append(values(batch).cpu())
        return torch.cat(parts, -1)[..., torch.tensor(order).argsort()]

    def _keep_outputs(self, batch: Batch) -> None:
        """Saves running the prompts again just to say how well the model does the task."""
        for name in ("clean", "corrupted"):
            if batch.has_run(name):
                parts = getattr(batch, name).hidden.split(
                    [len(e.targets) for e in batch.examples], 1
                )
                self._outputs.setdefault(name, {}).update(zip(batch.indices, parts, strict=True))

    def output(self, batch: Batch, name: str) -> Tensor:
        """[1, read, d_model] of the `clean` or `corrupted` run, from an earlier pass if any."""
        kept = self._outputs.get(name, {})
        if all(index in kept for index in batch.indices):
            return torch.cat([kept[index] for index in batch.indices], 1)
        return getattr(batch, name).hidden
