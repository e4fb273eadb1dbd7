"""The metric under each mask, on as many of an experiment's first rows as have been asked for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from circuitkit.engine.batch import Batch
from circuitkit.engine.experiment import Experiment
from circuitkit.errors import InputError
from circuitkit.plugins.offers import Intervention

Key = tuple[str, bytes]


class Measurements:
    """Runs the rows in blocks, each of which keeps its clean and corrupted runs for every mask."""

    def __init__(self, experiment: Experiment, ends: Sequence[int] = ()) -> None:
        """`ends` are where the blocks end. By default there is one block."""
        self.experiment, self.ends = experiment, list(ends) or [len(experiment.examples)]
        self._blocks: dict[str, list[Experiment]] = {}
        self._values: dict[Key, Tensor] = {}
        """Each on the rows of some first blocks."""
        self._beside: dict[tuple[int, bytes], Tensor] = {}

    def _blocks_under(self, intervention: Intervention) -> list[Experiment]:
        if intervention not in self._blocks:
            whole, bounds = self.experiment, pairwise([0, *self.ends])
            if intervention != whole.intervention:
                whole = whole.but(intervention=intervention, reuse=False)
            self._blocks[intervention] = (
                [whole.on_rows(range(*own)) for own in bounds] if self.ends[1:] else [whole]
            )
        return self._blocks[intervention][: len(self.ends)]

    def first(self, rows: int) -> "Measurements":
        """Return those of the blocks up to this end. What either measures, both have."""
        experiment = self.experiment.on_rows(range(rows))
        part = Measurements(experiment, self.ends[: self.ends.index(rows) + 1])
        own = experiment.intervention
        part._blocks, part._values = {own: self._blocks_under(own)}, self._values
        part._beside = self._beside
        return part

    def where(self, chosen: Tensor) -> "Measurements":
        """Return those of the rows that an [example] mask chooses."""
        part, rows = (
            Measurements(self.experiment.on_rows(chosen.nonzero()[:, 0].tolist())),
            len(chosen),
        )
        part._values = {
            k: own[:rows][chosen] for k, own in self._values.items() if len(own) >= rows
        }
        return part

    def _extend(
        self,
        keys: Sequence[Key],
        intervention: Intervention,
        rows: int,
        run: Callable[[Experiment, list[int]], Tensor],
    ) -> Tensor:
        """`run` gives a block's [key, example] values, for the keys with these numbers."""
        numbers = {key: number for number, key in enumerate(keys)}
        for block, end in zip(self._blocks_under(intervention), self.ends, strict=True):
            due = [key for key in numbers if len(self._values.get(key, ())) < end <= rows]
            if not due:
                continue
            for key, own in zip(due, run(block, [numbers[key] for key in due]), strict=True):
                self._values[key] = torch.cat([self._values.get(key, own[:0]), own])
        return torch.stack([self._values[key][:rows] for key in keys])

    def unmasked(self, name: str) -> Tensor:
        """Return the [example] metric of the `clean` or the `corrupted` run."""
        own = self.experiment.intervention
        values = self._extend(
            [(name, b"")], own, self.ends[-1], lambda b, _: b.metric_on(name)[None]
        )
        for block in self._blocks_under(own):
            self.experiment.cache.outputs.update(block.cache.outputs)
        return values[0]

    def masked(self, masks: Tensor, intervention: Intervention, rows: int, stage: str) -> Tensor:
        """Return the [mask, example] metric on the first `rows`, which is the end of a block."""

        def run(block: Experiment, numbers: list[int]) -> Tensor:
            values = block.per_example(lambda batch: batch.measure(masks[numbers]), stage)
            if not values.isfinite().all():
                raise InputError("The metric is not finite under a circuit; evaluate in float32")
            return values

        keys = [(intervention, mask.numpy().tobytes()) for mask in masks]
        for key, mask in zip(keys, masks, strict=True):
            if mask.all() or (intervention == "patching" and not mask.any()):
                self._values[key] = self.unmasked("clean" if mask.all() else "corrupted")
        return self._extend(keys, intervention, rows, run)

    def beside_metric(
        self, mask: Tensor, values: Callable[[Experiment, Batch], Tensor], stage: str
    ) -> Tensor:
        """Return [value, example] from `values(block, batch)`, after its first row.

        That row is the mask's metric, which is kept.
        """
        own, parts = self.experiment.intervention, []
        for number, block in enumerate(self._blocks_under(own)):
            if (key := (number, mask.numpy().tobytes())) not in self._beside:
                self._beside[key] = block.per_example(partial(values, block), stage)
            parts.append(self._beside[key])
        found = torch.cat(parts, 1)
        if found[0].isfinite().all():
            self._values[own, mask.numpy().tobytes()] = found[0]
        return found[1:]
