"""The model as a pipeline's applications have left it.

It shares the weights that did not change with the original. So a user is only ever given a copy,
and an edit to either is looked for before the next stage.
"""

import copy
from pathlib import Path
from typing import Any, Self

import attrs

from circuitkit import InputError, Job, Model, Outcome
from circuitkit.storage.files import read_json
from circuitkit.storage.tensor_file import restoring
from circuitkit.workflow.workbench import RECORD


@attrs.define
class Changes:
    """What has been applied, and the model that came of it. Only the latest is held."""

    applied: list[Outcome] = attrs.Factory(list)
    model: Model | None = None
    teacher: Model | None = None
    """The latest that was changed for its own sake, as by fine-tuning."""
    _state: tuple[Any, ...] = ()
    _copy: Model | None = None
    _copy_state: tuple[Any, ...] = ()

    @classmethod
    def of_checkpoint(cls, folder: Path, model: Model) -> Self:
        """Start from a checkpoint. If it is one of ours, the next will say all that was done."""
        records = []
        if (path := folder / RECORD).is_file():
            with restoring(path):
                records = [Outcome(**each) for each in read_json(path)]
        applied = [own for own in records if "application" in own.values]
        return cls(applied, model, state=model.state())

    def add(self, outcome: Outcome) -> None:
        """Go on from an application's outcome."""
        self.applied.append(attrs.evolve(outcome, model=None))
        if outcome.model:
            self.model, self._state, self._copy = outcome.model, outcome.model.state(), None
            self.teacher = outcome.model if outcome.is_aim else self.teacher

    def continued(self, job: Job, may_be_edited: bool) -> Job:
        """Return a job on the original model, as one on the changed model."""
        if self._copy and (state := self._copy.state()) != self._copy_state:
            self.model = job.wrap(copy.deepcopy(self._copy.stock))
            self._copy, self._copy_state = job.wrap(self._copy.stock), state
            self._state = self.model.state()
        if self.model and may_be_edited and self.model.state() != self._state:
            raise InputError(
                "The model was edited in place after it was changed here, and the two share "
                "weights. Start a new Pipeline."
            )
        model, teacher = self.model or job.model, self.teacher or job.teacher
        return attrs.evolve(job, model=model, teacher=teacher, earlier=tuple(self.applied))

    def lent(self, job: Job) -> Model:
        """Return the model with weights of its own. Edits to it count from the next stage on."""
        if self._copy is None:
            self._copy = job.wrap(copy.deepcopy(job.model.stock))
            self._copy_state = self._copy.state()
        return self._copy
