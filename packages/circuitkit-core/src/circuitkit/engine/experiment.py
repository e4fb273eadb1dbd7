"""A model, some examples, a metric and a way to ablate: all that an algorithm is given."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.config.selection import Selection
from circuitkit.data.example import Example
from circuitkit.engine.batch import Batch
from circuitkit.engine.batching import BatchCache, Batcher, output_keys
from circuitkit.engine.budget import Budget
from circuitkit.engine.checkpoint import Checkpoint
from circuitkit.engine.constants import Constants
from circuitkit.engine.readout import MetricFunction
from circuitkit.engine.space import ComponentSpace
from circuitkit.errors import InputError
from circuitkit.graph.graph import Graph, Positions, graph_at
from circuitkit.models.kernels.memory import OutOfMemory, attempt
from circuitkit.models.model import Model
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Intervention
from circuitkit.processes import processes


@attrs.frozen(eq=False)
class Experiment:
    """A model, some examples, a metric and a way to ablate.

    An algorithm is given one. It writes a function of a `Batch`, and passes that to `mean`, `total`
    or `per_example`, which size the batches, show progress and share the rows between processes.
    """

    model: Model
    examples: Sequence[Example]
    metric: MetricFunction
    level: str = "node"
    intervention: Intervention = "patching"
    level_options: Any = attrs.field(default=None, kw_only=True)
    positions: Positions | None = attrs.field(default=None, kw_only=True)
    batch_size: int | None = None
    seed: int = 0
    everywhere: bool = False
    """Compute every position of every layer, for methods that read more than the answer."""
    skips_starts: bool = attrs.field(default=False, kw_only=True)
    """Under `everywhere`, still leave out the starts that patching cannot change."""
    reuse: bool = False
    """Hold on to the first few batches' runs, for code that goes over the examples many times."""
    selection: Selection = attrs.field(factory=Selection, kw_only=True)
    """What will be kept of the scores, for an algorithm that aims at that."""
    monitor: Monitor = attrs.Factory(Monitor)
    checkpoint: Checkpoint = attrs.Factory(Checkpoint)
    part_of: "Experiment | None" = attrs.field(default=None, kw_only=True)
    """The experiment that `on_rows` took its examples from."""
    cache: BatchCache = attrs.field(init=False, factory=BatchCache)

    def but(self, **changes: object) -> "Experiment":
        """Return the same experiment with some settings changed."""
        return attrs.evolve(self, **changes)  # type: ignore[arg-type]

    def at(self, graph: Graph) -> "Experiment":
        """Return the same experiment on the components of a circuit's graph."""
        return self.but(level=graph.level, level_options=graph.options, positions=graph.positions)

    @property
    def judging(self) -> Intervention:
        """What faithfulness is measured under: patching, unless there are no corrupted prompts."""
        if self.paired:
            return "patching"
        return "mean" if self.intervention == "patching" else self.intervention

    @cached_property
    def graph(self) -> ComponentSpace:
        """The components of the model at this level."""
        return graph_at(self.level, self.model.shape, self.level_options, self.positions)

    @cached_property
    def _estimate(self) -> Budget:
        floats = self.graph.floats_per_token()
        return Budget.of(self.model, floats, self.batch_size, max(self.live_tokens))

    @property
    def budget(self) -> Budget:
        """How much goes into one pass. It shrinks if memory runs out."""
        return self._estimate.under(self.model.memory_pressure)

    @property
    def paired(self) -> bool:
        """Whether the examples have corrupted prompts."""
        return self.examples[0].corrupted is not None

    @cached_property
    def starts(self) -> list[int]:
        """For each example, how many first tokens no intervention can change."""
        skips = self.intervention == "patching" and (self.skips_starts or not self.everywhere)
        skips &= self.model.arrangement != "plain"
        return [example.shared_start if skips else 0 for example in self.examples]

    @cached_property
    def live_tokens(self) -> list[int]:
        """For each example, how many tokens come after its start."""
        return [e.length - start for e, start in zip(self.examples, self.starts, strict=True)]

    def on_rows(self, indices: Sequence[int]) -> "Experiment":
        """Return the experiment on some of its examples. Means are still those of them all."""
        return self.but(examples=[self.examples[index] for index in indices], part_of=self)

    @cached_property
    def constants(self) -> Constants:
        """The ablation values of a `zero` or a `mean` intervention."""
        if self.part_of and self.part_of.intervention == self.intervention:
            return self.part_of.constants
        neurons = self.graph.records_neurons
        if self.intervention == "zero":
            return Constants.zeros(self.model, neurons)
        if self.intervention == "mean-positional" and len({e.clean for e in self.examples}) == 1:
            raise InputError("mean-positional needs two or more different prompts; use more rows")
        longest = max(len(example.clean) for example in self.examples)
        batches = self.but(everywhere=True).batches("Taking means")
        runs = ((batch.plan.packing.positions, batch.clean.values) for batch in batches)
        rows = 1 if self.intervention == "mean" else longest
        return Constants.means(self.model, neurons, runs, rows)

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return these examples as one batch, for an algorithm that draws its own samples."""
        return Batch(self, self.graph, indices)

    @property
    def _batcher(self) -> Batcher:
        return Batcher(self, self.graph, self.cache, self.reuse, self.monitor)

    @cached_property
    def _order(self) -> list[int]:
        """Like lengths go together, to keep attention tiles or padded rows full."""
        rows = range(len(self.examples))
        is_packed = self.model.arrangement == "packed"
        lengths = self.live_tokens if is_packed else [example.length for example in self.examples]
        return sorted(rows, key=lambda row: (lengths[row], self.examples[row].clean))

    def batches(self, stage: str | None = None) -> Iterator[Batch]:
        """Yield every example once. They are regrouped by length, so see `batch.indices`."""
        return self._batcher.batches(self._order, stage)

    def patiently[T](self, work: Callable[[], T], batch: Batch) -> T:
        """Do `work` on a batch that cannot be split, with less memory if that runs out."""
        while isinstance(result := attempt(work), OutOfMemory):
            self._batcher.make_room(batch, can_split=False)
        return result

    @property
    def _is_shared_out(self) -> bool:
        return len(self.examples) >= processes().count

    @property
    def own_rows(self) -> list[int]:
        """This process's share of the examples, by index."""
        shared = processes()
        return self._order[shared.rank :: shared.count] if self._is_shared_out else self._order

    def every[T](
        self, work: Callable[[Batch], T], stage: str | None = None
    ) -> Iterator[tuple[list[int], T]]:
        """Yield (indices, result) for all the examples, in every process."""
        return self._batcher.results(work, self._order, stage, len(self.examples))

    def share[T](
        self, work: Callable[[Batch], T], stage: str | None = None, skip: Collection[int] = ()
    ) -> Iterator[tuple[list[int], T]]:
        """Yield (indices, result) for this process's share of the examples, to be `joined`."""
        due = [index for index in self.own_rows if index not in skip]
        return self._batcher.results(work, due, stage, len(self.own_rows))

    def joined(self, sums: Tensor) -> Tensor:
        """Turn sums over this process's examples into sums over all of them."""
        return processes().sum(sums) if self._is_shared_out else self.agreed(sums)

    def agreed(self, values: Tensor) -> Tensor:
        """Return the first process's copy of what each has computed, so that all go on alike."""
        return processes().first(values)

    def total(self, total: Callable[[Batch], Tensor], stage: str | None = None) -> Tensor:
        """Return the sum of each batch's sum, on the CPU."""
        return self.joined(
            sum((part.cpu() for _, part in self.share(total, stage)), torch.zeros(()))
        )

    def mean(self, total: Callable[[Batch], Tensor], stage: str = "Scoring") -> Tensor:
        """Return the mean over examples, from each batch's sum.

        It resumes an interrupted run, so call it only once in an algorithm.
        """
        done, summed = self.checkpoint.load((set(), torch.zeros(())))
        for indices, part in self.share(total, stage, skip=done):
            done.update(indices)
            summed = summed + part.cpu()
            self.checkpoint.save((done, summed))
        return self.joined(summed) / len(self.examples)

    def per_example(self, values: Callable[[Batch], Tensor], stage: str | None = None) -> Tensor:
        """Join each batch's [..., example] values on the CPU, in the examples' order."""
        order, parts = [], []
        for indices, part in self.share(values, stage):
            order += indices
            parts.append(part.cpu())
        own = torch.cat(parts, -1)
        whole = own.new_zeros(*own.shape[:-1], len(self.examples))
        return self.joined(whole.index_copy(-1, torch.tensor(order), own))

    def output(self, batch: Batch, name: str) -> Tensor:
        """Return the [1, read, d_model] of the `clean` or `corrupted` run, made only once."""
        kept, keys = self.cache.outputs, output_keys(batch, name)
        if all(key in kept for key in keys):
            return torch.cat([kept[key] for key in keys], 1)
        return getattr(batch, name).hidden

    def metric_on(self, name: str) -> Tensor:
        """Return the [example] metric of the `clean` or `corrupted` run."""
        return self.per_example(lambda batch: batch.metric(self.output(batch, name)))[0]
