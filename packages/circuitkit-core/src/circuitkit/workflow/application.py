"""What an application or an exporter is given, and what it returns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.data.sample import Draw, Sample
from circuitkit.data.task import Task
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.proving import proved_model
from circuitkit.engine.readiness import make_ready
from circuitkit.models.kernels.products import Projection
from circuitkit.models.model import Model
from circuitkit.models.twin import replace_weights, sharing_copy
from circuitkit.models.walk import Edit
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Metric
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import shareable
from circuitkit.workflow.circuit import Circuit
from circuitkit.workflow.performance import measure_performance
from circuitkit.workflow.rows import draw_rows, metric_of, unseen_rows

ROWS = 128


@attrs.frozen(kw_only=True)
class Outcome:
    """What an application or an exporter did."""

    model: Model | None = None
    """The changed model, which later applications and the export start from."""
    lines: dict[str, str] = attrs.Factory(dict)
    """Labelled statements for people."""
    effects: dict[str, tuple[float, float]] = attrs.Factory(dict)
    """Measurements before and after."""
    values: dict[str, Any] = attrs.Factory(dict)
    """Details for the JSON record."""
    for_export: dict[str, Any] = attrs.Factory(dict)
    """What an exporter may use and no record holds, such as the grids of rounded weights."""
    files: dict[str, bytes] = attrs.Factory(dict)
    """By name, what a pipeline is to write in its `output_dir`."""
    is_aim: bool = False
    """Whether its model's new behaviour is wanted, so that healing must not undo it."""

    @property
    def title(self) -> str:
        """The application's name, as a heading."""
        return self.values.get("application", "checkpoint").replace("_", " ").capitalize()

    def record(self) -> dict[str, Any]:
        """Return what the export's JSON record holds of it."""
        return {key: getattr(self, key) for key in ("lines", "effects", "values", "is_aim")}

    def table(self) -> list[tuple[str, str, str]]:
        """Return `effects` as (measure, before, after) text."""

        def shown(value: float) -> str:
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"

        return [
            (name, shown(before), shown(after)) for name, (before, after) in self.effects.items()
        ]


@attrs.frozen(eq=False)
class Job:
    """What an application or an exporter is given: a circuit, its task, and the model so far.

    An application builds a new model with `changed`, `edited` or `wrap`, measures it with
    `effects`, and returns both in an `Outcome`. It never changes `model` itself.
    """

    circuit: Circuit
    task: Task
    original: Model
    model: Model
    """`original` as the earlier applications left it."""
    monitor: Monitor
    teacher: Model = attrs.field(
        default=attrs.Factory(lambda self: self.original, takes_self=True), kw_only=True
    )
    """What `model` should behave like: `original`, or the latest whose outcome `is_aim`."""
    earlier: Sequence[Outcome] = attrs.field(default=(), kw_only=True)
    """What those applications did."""
    rows: int | None = attrs.field(default=None, kw_only=True)
    """How many `fitting_rows` are drawn. By default, as many as discovery had."""

    @property
    def model_name(self) -> str:
        """The model's name with no local folders in it, fit to publish."""
        return shareable(self.original.name)

    @property
    def is_changed(self) -> bool:
        """Whether an earlier application has changed the model."""
        return self.model is not self.original

    @property
    def seed(self) -> int:
        """The seed of the circuit's discovery."""
        return self.circuit.provenance.found_with.seed

    @cached_property
    def fitting_rows(self) -> Sample:
        """The rows that an application may learn from. On the circuit's own task, discovery's."""
        data = self.circuit.provenance.found_with.data_params
        draw = Draw(self.rows or data.num_examples, self.seed, data.shuffle)
        sample = draw_rows(self.task, self.original, draw, self.monitor)
        make_ready(self._experiment(self.model, sample))
        return sample

    @property
    def experiment(self) -> Experiment:
        """The node-level experiment on `model` and `fitting_rows`."""
        return self._experiment(self.model, self.fitting_rows)

    @cached_property
    def _judging_rows(self) -> tuple[Sample, bool | None]:
        seen = frozenset([*self.circuit.provenance.row_keys, *self.fitting_rows.keys])
        draw = Draw(ROWS, self.seed, exclude=seen)
        return unseen_rows(self.task, self.original, draw, self.monitor)

    def _experiment(self, model: Model, sample: Sample) -> Experiment:
        return Experiment(model, sample.examples, metric_of(self.task), monitor=self.monitor)

    def effects(self, changed: Model) -> dict[str, tuple[float, float]]:
        """Measure the task's metric and accuracy before and after, on unseen rows if any."""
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
        """Make another transformers model of this type ready for the engine."""
        like = self.model
        model = proved_model(like.name, stock, like.tokenizer, like.family, like.device, like)
        model.set_precision(like.precision, like=like)
        return model

    @torch.no_grad()
    def changed(self, weights: Mapping[Projection, tuple[Tensor, Tensor | None]]) -> Model:
        """Return the model with new [out, in] weights, and biases that are not None.

        It takes those tensors over, and shares all its other weights with `model`.
        """
        stock = sharing_copy(self.model.stock)
        replace_weights(self.model.twin, stock, weights)
        return self.wrap(stock)

    def edited(self, edit: Edit) -> Model:
        """Return the model with `edit(site, value)` applied in every pass, its own `generate` too.

        Site 0 is the stream that enters the first block. A layer's two sites are its heads before
        W_O, and its MLP's hidden units. A mixture of experts has none, and is left alone. A value
        is [..., width], and the edit must treat all tokens alike. The weights are shared with
        `model`, which is not changed.
        """
        stock, blocks = sharing_copy(self.model.stock), self.model.blocks
        readers = {0: self.model.layout.blocks[0].whole.path}
        for part in (sublayer for block in blocks for sublayer in block.sublayers):
            if part.layout.out:
                readers[part.site.number] = part.layout.out
        for site, path in readers.items():
            stock.get_submodule(path).register_forward_pre_hook(
                lambda _, inputs, site=site: (edit(site, inputs[0]), *inputs[1:])
            )
        return self.wrap(stock)
