"""The model and the task that `explain`, `patch` and `generate` work on."""

import os
from typing import Any

import attrs

from circuitkit import (
    Circuit,
    Experiment,
    InputError,
    Monitor,
    Task,
    Workbench,
    get_task,
    load_circuit,
)
from circuitkit.config.document import from_keywords
from circuitkit.config.sections import ModelConfig
from circuitkit.data.sample import Draw, Sample
from circuitkit.engine.readiness import make_ready
from circuitkit.workflow.circuit import task_for
from circuitkit.workflow.loading import check_fit, name_and_stock
from circuitkit.workflow.plans.flat import MODEL_KEYS
from circuitkit.workflow.plans.tasks import TaskLike
from circuitkit.workflow.rows import draw_rows, metric_of, unseen_rows

CircuitLike = Circuit | str | os.PathLike[str]


def take_model_keys(settings: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Move the keys that say how the model is loaded out of a call's settings."""
    keys = *MODEL_KEYS, "allow_other_weights"
    return defaults | {key: value for key in keys if (value := settings.pop(key, None)) is not None}


@attrs.frozen
class Setting:
    """A loaded model, and the circuit and the task that were given with it, if any were."""

    bench: Workbench
    circuit: Circuit | None
    given_task: Task | None

    @classmethod
    def load(
        cls,
        circuit: CircuitLike | None,
        model: Any,
        task: TaskLike | None,
        tokenizer: Any,
        monitor: Monitor | None,
        allow_other_weights: bool = False,
        **settings: Any,
    ) -> "Setting":
        """Load `model`, which by default is the circuit's own."""
        given_task = None if task is None else get_task(task)
        if circuit is None:
            if model is None:
                raise InputError("Give a circuit, or a model with `model=`")
            name, stock = name_and_stock(model)
            config = from_keywords(ModelConfig, name=name, **settings)
            return cls(Workbench(config, monitor, stock, tokenizer), None, given_task)
        if not isinstance(circuit, Circuit):
            circuit = load_circuit(circuit, model, task=task, tokenizer=tokenizer, **settings)
        bench = Workbench.for_circuit(circuit, model, tokenizer, monitor, **settings)
        check_fit(circuit, bench.model, allow_other_weights)
        return cls(bench, circuit, given_task)

    @property
    def task(self) -> Task:
        """The task that was given, or else the circuit's own."""
        if self.circuit is not None:
            return task_for(self.circuit, self.given_task)
        if self.given_task is None:
            raise InputError("This needs a task's rows; give one with `task=`")
        return self.given_task

    def experiment(self, count: int, seed: int) -> tuple[Experiment, Sample]:
        """Return a node-level experiment, on rows with spans that the circuit has not seen."""
        model, monitor, task = self.bench.model, self.bench.monitor, self.task
        model.reset()
        draw, intervention = Draw(count, seed, needs_spans=True), "patching"
        if self.circuit is None:
            sample = draw_rows(task, model, draw, monitor)
        else:
            origin = self.circuit.provenance
            draw = attrs.evolve(draw, exclude=frozenset(origin.row_keys))
            sample, _ = unseen_rows(task, model, draw, monitor)
            intervention = origin.found_with.intervention
        experiment = Experiment(model, sample.examples, metric_of(task), seed=seed, monitor=monitor)
        experiment = experiment.but(intervention=experiment.but(intervention=intervention).judging)
        make_ready(experiment)
        return experiment, sample
