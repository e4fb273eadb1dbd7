"""Go through an experiment's rows a batch at a time, in smaller ones if memory runs out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from circuitkit.data.example import Tokens
from circuitkit.engine.batch import Batch
from circuitkit.engine.memory import OutOfMemory, attempt
from circuitkit.errors import InputError

if TYPE_CHECKING:
    from circuitkit.engine.experiment import Experiment

T = TypeVar("T")
BATCHES_HELD = 2


def output_keys(batch: Batch, name: str) -> list[tuple[Tokens, int]]:
    """For each example's `clean` or `corrupted` run: its tokens, and how many of them are read."""
    return [(e.tokens(name == "corrupted"), len(e.targets)) for e in batch.examples]


class Kept:
    """What an experiment's earlier batches leave for its later ones."""

    def __init__(self) -> None:
        self.work: dict[tuple[int, ...], dict[str, Any]] = {}
        """Under `reuse`, the runs of the first few batches, by their rows."""
        self.outputs: dict[tuple[Tokens, int], Tensor] = {}
        """By `output_keys`. Saves running the prompts again to say how well the model does."""

    def take_from(self, batch: Batch) -> None:
        key = tuple(batch.indices)
        if batch.experiment.reuse and (key in self.work or len(self.work) < BATCHES_HELD):
            self.work[key] = batch.finished_work()
        for name in ("clean", "corrupted"):
            if batch.has_run(name):
                parts = getattr(batch, name).hidden.split(
                    [len(e.targets) for e in batch.examples], 1
                )
                self.outputs.update(zip(output_keys(batch, name), parts, strict=True))


def batches(
    experiment: "Experiment", rows: list[int], stage: str | None, done: int = 0
) -> Iterator[Batch]:
    """`done` rows came before these."""
    count = done + len(rows)
    for indices in experiment.budget.split(rows, experiment.examples, experiment.starts):

        def progress(fraction: float, done: int = done, size: int = len(indices)) -> None:
            if stage:
                experiment.monitor.progress(stage, (done + fraction * size) / count)

        progress(0)
        batch = Batch(experiment, indices, progress)
        vars(batch).update(experiment.kept.work.get(tuple(indices), {}))
        yield batch
        experiment.kept.take_from(batch)
        progress(1)
        done += len(indices)


def make_room(batch: Batch, can_split: bool) -> None:
    """After running out of memory on `batch`."""
    experiment, strain = batch.experiment, batch.model.strain
    tokens = sum(experiment.live_tokens[index] for index in batch.indices)
    experiment.kept.work.clear()
    if experiment.budget.tokens >= max(2, tokens) or (can_split and len(batch.indices) > 1):
        strain.halvings += 1
        experiment.monitor.note("Memory ran out, so the passes were made smaller.")
    elif not experiment.budget.recompute:
        strain.recompute = True
        experiment.monitor.note("Memory ran out, so activations are recomputed, which is slower.")
    else:
        raise InputError(
            f"{batch.model.device} has too little memory for {len(batch.indices)} row(s) of "
            f"{tokens:,} tokens in all at {experiment.level} level. Use shorter prompts, another "
            "device or, if the algorithm has one, a lower pairs_per_step or sample_size."
        )


def results(
    experiment: "Experiment",
    work: Callable[[Batch], T],
    rows: list[int],
    stage: str | None,
    count: int,
) -> Iterator[tuple[list[int], T]]:
    """(indices, result) for each batch of `rows`, which are the last of `count`."""
    while rows:
        for batch in batches(experiment, rows, stage, count - len(rows)):
            if isinstance(result := attempt(partial(work, batch)), OutOfMemory):
                make_room(batch, can_split=True)
                break
            rows = rows[len(batch.indices) :]
            yield batch.indices, result
