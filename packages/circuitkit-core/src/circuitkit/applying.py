"""What an application or an exporter is given, and what it returns."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from circuitkit.circuit import Circuit
from circuitkit.data.preparing import prepare
from circuitkit.data.sample import Sample
from circuitkit.data.task import Task
from circuitkit.engine.checks import check_family, make_ready
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.model import Model
from circuitkit.engine.products import Projection
from circuitkit.evaluating import unseen_rows
from circuitkit.files import shareable
from circuitkit.hookspecs import Metric
from circuitkit.monitor import Monitor
from circuitkit.performance import measure_performance
from circuitkit.plugins import registry

ROWS = 128


@attrs.frozen(kw_only=True)
class Outcome:
    model: Model | None = None
    """The changed model, which later applications and the export start from."""
    lines: dict[str, str] = attrs.Factory(dict)
    """Labelled statements for people."""
    effects: dict[str, tuple[float, float]] = attrs.Factory(dict)
    """Measurements before and after."""
    values: dict[str, Any] = attrs.Factory(dict)
    """Details for the JSON record."""

    def record(self) -> dict[str, Any]:
        return {"lines": self.lines, "effects": self.effects, "values": self.values}

    def table(self) -> list[tuple[str, str, str]]:
        """`effects` as (measure, before, after) text."""

        def shown(value: float) -> str:
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"

        return [
            (name, shown(before), shown(after)) for name, (before, after) in self.effects.items()
        ]


@attrs.frozen(eq=False)
class Job:
    circuit: Circuit
    task: Task
    original: Model
    model: Model
    """`original` as the earlier applications left it."""
    monitor: Monitor

    @property
    def model_name(self) -> str:
        """With no local folders in it."""
        return shareable(self.original.name)

    @property
    def seed(self) -> int:
        return self.circuit.provenance.config.get("discovery", {}).get("seed", 0)

    @cached_property
    def fitting_rows(self) -> Sample:
        """Rows that an application may learn from: on the circuit's own task, discovery's."""
        data = self.circuit.provenance.config.get("discovery", {}).get("data_params", {})
        count, shuffle = data.get("num_examples", ROWS), data.get("shuffle", True)
        sample = prepare(
            self.task, self.original, count, self.monitor, seed=self.seed, shuffle=shuffle
        )
        make_ready(self._experiment(self.model, sample))
        return sample

    @cached_property
    def _judging_rows(self) -> tuple[Sample, bool | None]:
        seen = [*self.circuit.provenance.row_keys, *self.fitting_rows.keys]
        return unseen_rows(seen, self.task, self.original, ROWS, self.seed, self.monitor)

    def _experiment(self, model: Model, sample: Sample) -> Experiment:
        metric = registry().find(Metric, self.task.metric).load()
        return Experiment(model, sample.examples, metric, monitor=self.monitor)

    def effects(self, changed: Model) -> dict[str, tuple[float, float]]:
        """The task's metric and accuracy before and after a change, on unseen rows if any."""
        sample, unseen = self._judging_rows
        rows = f"{len(sample.rows)} {'unseen' if unseen else 'seen'} rows"
        quiet = Monitor(quiet=True)
        before, after = (
            measure_performance(
                self._experiment(model, sample).but(monitor=quiet), self.task.metric, sample
            )
            for model in (self.model, changed)
        )
        effects = {"Answer on top": (before.top_1, after.top_1)}
        if before.accuracy is not None and after.accuracy is not None:
            effects = {"Accuracy (answer beats foil)": (before.accuracy, after.accuracy)} | effects
        # A divergence from the model's own clean run is zero for any model.
        if not registry().find(Metric, self.task.metric).flat_at_clean:
            effects = {self.task.metric: (before.clean, after.clean)} | effects
        return {f"{name}, {rows}": values for name, values in effects.items()}

    def wrap(self, stock: Any) -> Model:
        """Another transformers model of this family, ready for the engine."""
        like = self.model
        model = Model(like.name, stock, like.tokenizer, like.family, like.device)
        check_family(model)
        model.set_precision(like.precision)
        return model

    @torch.no_grad()
    def changed(self, weights: Mapping[Projection, tuple[Tensor, Tensor | None]]) -> Model:
        """A copy of the model with new [out, in] weights, and biases where they are not None."""
        stock = copy.deepcopy(self.model.stock).eval()
        for name, projection in self.model.twin.named_modules():
            if projection in weights:
                (weight, bias), module = weights[projection], stock.get_submodule(name)
                module.weight.copy_(weight.T if isinstance(module, Conv1D) else weight)
                if bias is not None:
                    module.bias.copy_(bias)
        return self.wrap(stock)
