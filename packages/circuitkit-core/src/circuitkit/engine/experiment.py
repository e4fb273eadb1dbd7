"""A model, some examples, a metric and a way to ablate: all that an algorithm is given."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import attrs
import torch
from torch import Tensor

from circuitkit.checkpoint import Checkpoint
from circuitkit.data.example import Example
from circuitkit.engine import batching
from circuitkit.engine.batch import Batch
from circuitkit.engine.budget import Budget
from circuitkit.engine.constants import Constants
from circuitkit.engine.memory import OutOfMemory, attempt
from circuitkit.engine.model import Model
from circuitkit.engine.readout import MetricFunction
from circuitkit.errors import InputError
from circuitkit.graph import Granularity, Graph
from circuitkit.hookspecs import Intervention
from circuitkit.monitor import Monitor
from circuitkit.processes import processes

T = TypeVar("T")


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
    kept: batching.Kept = attrs.field(init=False, factory=batching.Kept)

    def but(self, **changes: object) -> "Experiment":
        """The same experiment with some settings changed."""
        return attrs.evolve(self, **changes)  # type: ignore[arg-type]

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.model.shape, self.level)

    @cached_property
    def _estimate(self) -> Budget:
        return Budget.of(self.model, self.graph, self.batch_size, max(self.live_tokens))

    @property
    def budget(self) -> Budget:
        return self._estimate.under(self.model.strain)

    @property
    def paired(self) -> bool:
        return self.examples[0].corrupted is not None

    @cached_property
    def starts(self) -> list[int]:
        """For each example, how many first tokens no intervention can change."""
        skips = self.intervention == "patching" and not self.everywhere
        return [example.shared_start if skips else 0 for example in self.examples]

    @cached_property
    def live_tokens(self) -> list[int]:
        """For each example, how many come after its start."""
        return [e.length - start for e, start in zip(self.examples, self.starts, strict=True)]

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

    @cached_property
    def _order(self) -> list[int]:
        """Like lengths go together, to keep attention tiles full."""
        rows = range(len(self.examples))
        return sorted(rows, key=lambda row: (self.live_tokens[row], self.examples[row].clean))

    def batches(self, stage: str | None = None) -> Iterator[Batch]:
        """Every example once. `batch.indices` says which, since they are regrouped by length."""
        return batching.batches(self, self._order, stage)

    def patiently(self, work: Callable[[], T], batch: Batch) -> T:
        """`work` on a batch that cannot be split, tried again with less memory if that runs out."""
        while isinstance(result := attempt(work), OutOfMemory):
            batching.make_room(batch, can_split=False)
        return result

    @property
    def _is_shared_out(self) -> bool:
        return len(self.examples) >= processes().count

    def every(self, work: Callable[[Batch], T]) -> Iterator[tuple[list[int], T]]:
        """(indices, result) for all the examples, in every process."""
        return batching.results(self, work, self._order, None, len(self.examples))

    def share(
        self, work: Callable[[Batch], T], stage: str | None = None, skip: Collection[int] = ()
    ) -> Iterator[tuple[list[int], T]]:
        """(indices, result) for this process's share of the examples, to be `joined`."""
        shared = processes()
        own = self._order[shared.rank :: shared.count] if self._is_shared_out else self._order
        return batching.results(
            self, work, [index for index in own if index not in skip], stage, len(own)
        )

    def joined(self, sums: Tensor) -> Tensor:
        """Sums over this process's examples -> over all of them."""
        return processes().sum(sums) if self._is_shared_out else self.agreed(sums)

    def agreed(self, values: Tensor) -> Tensor:
        """The first process's copy of what each has computed whole, so that all go on alike."""
        return processes().first(values)

    def total(self, total: Callable[[Batch], Tensor], stage: str | None = None) -> Tensor:
        """The sum of each batch's sum, on the CPU."""
        return self.joined(
            sum((part.cpu() for _, part in self.share(total, stage)), torch.zeros(()))
        )

    def mean(self, total: Callable[[Batch], Tensor], stage: str = "Scoring") -> Tensor:
        """The mean over examples, from each batch's sum. It resumes, so call it once in a run."""
        done, summed = self.checkpoint.load((set(), torch.zeros(())))
        for indices, part in self.share(total, stage, skip=done):
            done.update(indices)
            summed = summed + part.cpu()
            self.checkpoint.save((done, summed))
        return self.joined(summed) / len(self.examples)

    def per_example(self, values: Callable[[Batch], Tensor], stage: str | None = None) -> Tensor:
        """Each batch's [..., example] values, joined on the CPU in the examples' order."""
        order, parts = [], []
        for indices, part in self.share(values, stage):
            order += indices
            parts.append(part.cpu())
        own = torch.cat(parts, -1)
        whole = own.new_zeros(*own.shape[:-1], len(self.examples))
        return self.joined(whole.index_copy(-1, torch.tensor(order), own))

    def output(self, batch: Batch, name: str) -> Tensor:
        """[1, read, d_model] of the `clean` or `corrupted` run, from an earlier pass if any."""
        kept, keys = self.kept.outputs, batching.output_keys(batch, name)
        if all(key in kept for key in keys):
            return torch.cat([kept[key] for key in keys], 1)
        return getattr(batch, name).hidden
