"""Discover, evaluate, apply and export on one load of the model."""

import contextlib
import os
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs

from circuitkit.applying import Job, Outcome
from circuitkit.circuit import Circuit
from circuitkit.config.discovery import ConfigLike, Discovery, ModelConfig
from circuitkit.config.document import Document, checked, plain
from circuitkit.config.evaluation import EvaluationPlan, plan_evaluation
from circuitkit.config.pipeline import (
    NEEDS_ONE_DEVICE,
    ExportSection,
    PipelinePlan,
    Step,
    read_application,
    read_discovery_stage,
    read_export,
    read_page,
    read_pipeline,
)
from circuitkit.engine.model import Model
from circuitkit.engine.products import own_modes
from circuitkit.engine.twin import is_spread
from circuitkit.errors import InputError
from circuitkit.evaluating import judge, task_for
from circuitkit.files import json_bytes, read_json, write_files
from circuitkit.folders import replacing
from circuitkit.hookspecs import Exporter
from circuitkit.inputs import inputs_key
from circuitkit.loading import check_fit, load_model, model_config_for
from circuitkit.monitor import Monitor
from circuitkit.naming import set_aside
from circuitkit.plugins import registry
from circuitkit.processes import first_process_only
from circuitkit.rendering import write_page
from circuitkit.report import Report
from circuitkit.stages import REUSING, Ledger, find_or_reuse
from circuitkit.storage import load_circuit
from circuitkit.tasks import TaskLike, get_task

RECORD = "circuitkit.json"


class Pipeline:
    """Each stage takes the keys of its section in a pipeline file, and returns the pipeline.

    `model` is a name, or a loaded transformers model, which is never changed.
    """

    def __init__(
        self,
        model: Any,
        task: TaskLike | None = None,
        *,
        precision: str | None = None,
        device: str | None = None,
        device_map: str | Mapping[str, Any] | None = None,
        output_dir: str | os.PathLike[str] = "./pipeline_output",
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        monitor: Monitor | None = None,
    ) -> None:
        self._stock = None if isinstance(model, str | os.PathLike) else model
        name = str(model) if self._stock is None else getattr(model, "name_or_path", "") or "model"
        self._config = checked(
            ModelConfig,
            name=name,
            precision=precision,
            device=device,
            device_map=device_map,
            trust_remote_code=trust_remote_code,
        )
        self._tokenizer = tokenizer
        self._ready: Model | None = None
        self._state: tuple[Any, ...] = ()
        self._request: Discovery | None = None
        self._allow_other_weights = False
        self.task = None if task is None else get_task(task)
        self.output_dir, self.monitor = Path(output_dir), monitor or Monitor()
        self.report: Report | None = None
        self.outcomes: list[Outcome] = []
        """What each application did, and then the export."""
        self.written: list[Path] = []
        self._circuit: Circuit | None = None
        self._applied: list[Outcome] = []

    @classmethod
    def from_artifact(
        cls,
        artifact_path: Circuit | str | os.PathLike[str],
        model: Any = None,
        task: TaskLike | None = None,
        *,
        precision: str | None = None,
        allow_other_weights: bool = False,
        **settings: Any,
    ) -> Self:
        """Start from a stored circuit, by default with its own model and task."""
        circuit = (
            artifact_path if isinstance(artifact_path, Circuit) else load_circuit(artifact_path)
        )
        config = model_config_for(circuit, model, precision=precision)
        own_task = task_for(circuit, None if task is None else get_task(task))
        pipeline = cls(
            config.name if model is None else model,
            own_task,
            precision=config.precision,
            **settings,
        )
        pipeline._circuit, pipeline._allow_other_weights = circuit, allow_other_weights
        return pipeline

    @classmethod
    def run(
        cls,
        source: ConfigLike | PipelinePlan,
        overrides: Mapping[str, Any] | None = None,
        *,
        monitor: Monitor | None = None,
    ) -> Self:
        """Run a pipeline file, after checking all of it."""
        plan = source if isinstance(source, PipelinePlan) else read_pipeline(source, overrides)
        request = plan.discovery
        settings = attrs.asdict(request.model)
        pipeline = cls(
            settings.pop("name"),
            request.task,
            output_dir=request.output_path.parent,
            monitor=monitor,
            **settings,
        )
        for application, options in plan.applications:
            if application.check:
                pkgutil.resolve_name(application.check)(pipeline._loaded, options)
        pipeline._discover(request)
        if plan.evaluation:
            pipeline._evaluate(plan.evaluation)
        if plan.page:
            pipeline._visualize(plan.page)
        pipeline._finish(plan.applications, plan.export)
        return pipeline

    @property
    def _loaded(self) -> Model:
        """Made anew if the user has edited the model since the last stage."""
        if self._ready is None or self._ready.state() != self._state:
            self._ready = load_model(self._config, self.monitor, self._stock, self._tokenizer)
            self._stock, self._tokenizer = self._ready.stock, self._ready.tokenizer
            self._state = self._ready.state()
        return self._ready

    @property
    def _model(self) -> Model:
        """Each stage settles its own precision, so that none depends on which ran before it."""
        self._loaded.reset()
        return self._loaded

    @property
    def circuit(self) -> Circuit:
        if self._circuit is None:
            raise InputError("There is no circuit yet; call discover() first")
        return self._circuit

    @property
    def artifact_path(self) -> Path | None:
        return self.circuit.artifact_path

    @property
    def model(self) -> Any:
        """The transformers model as it was loaded."""
        return self._loaded.stock

    @property
    def engine(self) -> Model:
        """The model as the applications so far left it, ready for an `Experiment`."""
        return next((o.model for o in reversed(self._applied) if o.model), None) or self._model

    @property
    def pruned_model(self) -> Any:
        """The transformers model as the applications left it, or None."""
        return next((o.model.stock for o in reversed(self._applied) if o.model), None)

    def discover(self, algorithm: str = "eap-ig", **settings: Any) -> Self:
        values = plain(self._config) | {
            "model": self._config.name,
            "task": self.task,
            "output_dir": str(self.output_dir),
        }
        document = Document(
            values | {"discovery": settings | {"algorithm": algorithm}}, "discover()"
        )
        request = read_discovery_stage(document)
        document.finish()
        assert request
        self._discover(request)
        return self

    def evaluate(self, pillars: Sequence[str] | str | None = None, **settings: Any) -> Self:
        settings = {"allow_other_weights": self._allow_other_weights} | settings
        self._evaluate(plan_evaluation(pillars=pillars, **settings))
        return self

    def apply(self, application: str, /, **options: Any) -> Self:
        """Run an application on the model as the earlier ones left it."""
        document = Document({}, f"{application}()")
        step = read_application(document, options | {"type": application})
        document.finish()
        assert step
        self._apply(step)
        return self

    def prune(
        self, sparsity: float | None = None, scope: str | None = None, **options: Any
    ) -> Self:
        return self.apply("prune", sparsity=sparsity, scope=scope, **options)

    def check_export(self, path: str | os.PathLike[str], **settings: Any) -> ExportSection:
        """Refuse now what `export` would refuse after the work."""
        document = Document({"export": settings | {"path": path}}, "The export")
        export = read_export(document, self._config.name, *self._own_files())
        document.finish()
        assert export
        return export

    def export(self, path: str | os.PathLike[str], **settings: Any) -> Self:
        self._export(self.check_export(path, **settings))
        return self

    def visualize(self, mode: str = "graph", output: str | os.PathLike[str] | None = None) -> Self:
        document = Document({"visualize": {"mode": mode, "output": output}}, "visualize()")
        page = read_page(document, self.output_dir)
        document.finish()
        assert page
        self._visualize(page)
        return self

    def _own_files(self) -> list[Path]:
        return [self.artifact_path] if self._circuit and self.artifact_path else []

    def _key(self, *inputs: Any) -> str:
        seed = self._request.settings.seed if self._request else 0
        return inputs_key(self._loaded, seed, self._config, *inputs)

    def _is_current(self, stage: str, key: str, files: list[Path]) -> bool:
        if current := Ledger(self.output_dir).is_current(stage, key, files):
            self.monitor.show(REUSING.format(stage))
        return current

    def _discover(self, request: Discovery) -> None:
        self._request, self.task = request, request.task
        self.report, self.outcomes, self._applied = None, [], []
        self._circuit = find_or_reuse(request, self._loaded, self.monitor, "discovery")
        self.written += self._own_files()
        self._set_aside_old_report()

    @first_process_only
    def _set_aside_old_report(self) -> None:
        report = self.output_dir / "faithfulness_report.json"
        with contextlib.suppress(InputError, LookupError, TypeError):
            if read_json(report)["circuit"] != self.circuit.fingerprint:
                set_aside(report.with_suffix(""), [report, report.with_suffix(".html")])

    def _evaluate(self, plan: EvaluationPlan) -> None:
        path, circuit = self.output_dir / "faithfulness_report.json", self.circuit
        plan = attrs.evolve(plan, task=plan.task or self.task)
        key = self._key(
            circuit.fingerprint, circuit.pruning, plan.settings, plan.pillars, plan.task
        )
        if self._is_current("evaluation", key, [path]):
            self.report = Report.load(path, circuit)
        else:
            self.report = judge(circuit, plan, self._model, self.monitor, self._request)
            self.report.save_over_earlier(path)
            Ledger(self.output_dir).record("evaluation", key, [path])
        self.written.append(path)

    def _visualize(self, page: Path) -> None:
        write_page(page, self.circuit, self.report)
        self.written.append(page)

    def _job(self) -> Job:
        if is_spread(self._loaded.stock):
            raise InputError(NEEDS_ONE_DEVICE)
        check_fit(self.circuit, self._loaded, self._allow_other_weights)
        return Job(
            self.circuit,
            task_for(self.circuit, self.task),
            self._loaded,
            self.engine,
            self.monitor,
        )

    @first_process_only
    @own_modes()
    def _apply(self, step: Step) -> None:
        application, options = step
        outcome = application.load()(self._job(), options)
        values = {"application": application.name, **outcome.values}
        if outcome.model:  # only the latest copy of the model is held
            self._applied = [attrs.evolve(earlier, model=None) for earlier in self._applied]
        self._applied.append(attrs.evolve(outcome, values=values))
        self.outcomes.append(attrs.evolve(self._applied[-1], model=None))

    @first_process_only
    @own_modes()
    def _export(self, export: ExportSection) -> None:
        if self.pruned_model is None:
            raise InputError(
                "There is nothing to export: no application, such as prune, has changed the model"
            )
        exporter = registry().find(Exporter, export.format).load()
        with replacing(export.folder, [Path(self._config.name), *self._own_files()]) as draft:
            outcome = exporter(self._job(), self._applied, draft)
            records = [step.record() for step in (*self._applied, outcome)]
            write_files({draft / RECORD: json_bytes(plain(records))})
        self.outcomes.append(outcome)
        self.written.append(export.folder)

    @first_process_only
    def _finish(self, steps: list[Step], export: ExportSection | None) -> None:
        """Applications leave no file but the export, so they are reused together with it."""
        if export is None:
            for step in steps:
                self._apply(step)
            return
        key = self._key(self.circuit.fingerprint, self.circuit.pruning, self.task, steps, export)
        if self._is_current("export", key, sorted(export.folder.glob("[!.]*"))):
            self.outcomes = [Outcome(**record) for record in read_json(export.folder / RECORD)]
            self.written.append(export.folder)
            return
        self._finish(steps, None)
        self._export(export)
        Ledger(self.output_dir).record("export", key, sorted(export.folder.glob("[!.]*")))
