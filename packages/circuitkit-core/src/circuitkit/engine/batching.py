"""Go through an experiment's rows a batch at a time, in smaller ones if memory runs out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
from torch import Tensor

from circuitkit.data.example import Tokens
from circuitkit.engine.batch import Batch
from circuitkit.engine.runs import Setup
from circuitkit.engine.space import ComponentSpace
from circuitkit.errors import InputError
from circuitkit.models.kernels.memory import OutOfMemory, attempt
from circuitkit.monitor import Monitor

BATCHES_HELD = 2


def output_keys(batch: Batch, run: str) -> list[tuple[Tokens, int]]:
    """Identify each example's `clean` or `corrupted` output by its tokens and how many are read."""
    return [(e.tokens(run == "corrupted"), len(e.targets)) for e in batch.examples]


@attrs.frozen
class BatchCache:
    """What an experiment's earlier batches leave for its later ones."""

    results: dict[tuple[int, ...], dict[str, Any]] = attrs.Factory(dict)
    """By their rows, the `Runs.results` of the first few batches, if those are to be reused."""
    outputs: dict[tuple[Tokens, int], Tensor] = attrs.Factory(dict)
    """By `output_keys`. Saves running the prompts again to say how well the model does."""

    def take_from(self, batch: Batch, reuse: bool) -> None:
        """Keep what a finished batch has computed."""
        if reuse and len(self.results) < BATCHES_HELD:
            self.results[tuple(batch.indices)] = batch.results
        reads = [len(example.targets) for example in batch.examples]
        for run in batch.results.keys() & {"clean", "corrupted"}:
            parts = batch.results[run].hidden.split(reads, 1)
            self.outputs.update(zip(output_keys(batch, run), parts, strict=True))


@attrs.frozen
class Batcher:
    """Makes one experiment's batches."""

    experiment: Setup
    graph: ComponentSpace
    cache: BatchCache
    reuse: bool
    monitor: Monitor

    def batches(self, rows: list[int], stage: str | None, done: int = 0) -> Iterator[Batch]:
        """Yield the batches of `rows`, and report progress as if `done` rows came before them."""
        experiment, count = self.experiment, done + len(rows)
        for indices in experiment.budget.split(rows, experiment.examples, experiment.starts):

            def progress(fraction: float, done: int = done, size: int = len(indices)) -> None:
                if stage:
                    self.monitor.progress(stage, (done + fraction * size) / count)

            progress(0)
            batch = Batch(experiment, self.graph, indices, self.cache.results.get(tuple(indices)))
            batch.progress = progress
            yield batch
            self.cache.take_from(batch, self.reuse)
            progress(1)
            done += len(indices)

    def results[T](
        self, work: Callable[[Batch], T], rows: list[int], stage: str | None, count: int
    ) -> Iterator[tuple[list[int], T]]:
        """Yield (indices, result) for each batch of `rows`, which are the last of `count`."""
        while rows:
            for batch in self.batches(rows, stage, count - len(rows)):
                if isinstance(result := attempt(partial(work, batch)), OutOfMemory):
                    self.make_room(batch, can_split=True)
                    break
                rows = rows[len(batch.indices) :]
                yield batch.indices, result

    def make_room(self, batch: Batch, can_split: bool) -> None:
        """Make the next attempt at `batch` need less memory, or raise if nothing more can."""
        budget, pressure = batch.experiment.budget, batch.model.memory_pressure
        starts = (batch.experiment.starts[index] for index in batch.indices)
        tokens = sum(example.length for example in batch.examples) - sum(starts)
        self.cache.results.clear()
        if budget.tokens >= max(2, tokens) or (can_split and len(batch.indices) > 1):
            pressure.halvings += 1
            self.monitor.note("Memory ran out, so the passes were made smaller.")
        elif not budget.recompute:
            pressure.recompute = True
            self.monitor.note("Memory ran out, so activations are recomputed, which is slower.")
        else:
            raise InputError(
                f"{batch.model.device} has too little memory for {len(batch.indices)} row(s) of "
                f"{tokens:,} tokens in all at {self.graph.level} level. Use shorter prompts, "
                "another device or, if the algorithm has one, a lower pairs_per_step or "
                "sample_size."
            )
