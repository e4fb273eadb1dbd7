"""Discover, evaluate, apply and export on one load of the model, reusing what has not changed."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs

from circuitkit import (
    Circuit,
    Discovery,
    InputError,
    Job,
    Model,
    Monitor,
    Outcome,
    Report,
    Workbench,
    get_task,
    load_circuit,
)
from circuitkit.config.document import Document, from_keywords, resolve
from circuitkit.config.sections import ConfigLike, ModelConfig
from circuitkit.plugins import defaults
from circuitkit.processes import first_process_only, processes
from circuitkit.storage.cache import Cache
from circuitkit.storage.files import check_writable, read_json
from circuitkit.storage.keys import inputs_key
from circuitkit.storage.naming import set_aside, write_beside_earlier
from circuitkit.storage.native import files_of
from circuitkit.workflow.circuit import task_for
from circuitkit.workflow.loading import load_model, model_config_for, name_and_stock
from circuitkit.workflow.plans.evaluation import EvaluationPlan, plan_evaluation
from circuitkit.workflow.plans.flat import MODEL_KEYS, request_from_call
from circuitkit.workflow.plans.tasks import TaskLike
from circuitkit.workflow.rendering import find_renderer, write_page
from circuitkit.workflow.report import describe_performance
from circuitkit.workflow.workbench import RECORD, REUSING
from circuitkit_algos.explanation.api import explain_in
from circuitkit_algos.explanation.result import Explanation
from circuitkit_algos.options import NODES_EXPLAINED, Explain
from circuitkit_algos.pipeline.changes import Changes
from circuitkit_algos.pipeline.file import (
    OUTPUT_DIR,
    PipelinePlan,
    Step,
    read_application,
    read_export,
    read_page,
    read_pipeline,
)
from circuitkit_algos.pipeline.sections import CustomData, ExportSection, custom_task
from circuitkit_algos.setting import Setting

REPORT = "faithfulness_report.json"


class Pipeline:
    """A chain of stages on one model and task, which writes its results under `output_dir`.

    Each stage takes the keys of its section in a pipeline file, and returns the pipeline. `model`
    is a name, or a loaded transformers model, which is never changed. `model_name` is the same.
    """

    def __init__(
        self,
        model: Any = None,
        task: TaskLike | None = None,
        *,
        model_name: Any = None,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        precision: str | None = None,
        device: str | None = None,
        device_map: str | Mapping[str, Any] | None = None,
        output_dir: str | os.PathLike[str] = OUTPUT_DIR,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        monitor: Monitor | None = None,
    ) -> None:
        if (model is None) == (model_name is None):
            raise InputError("Pipeline takes one model, as `model=` or as `model_name=`")
        name, self._stock = name_and_stock(model_name if model is None else model)
        self._tokenizer = tokenizer
        self._config = from_keywords(
            ModelConfig,
            name=name,
            revision=revision,
            adapter=adapter and str(adapter),
            precision=precision,
            device=device,
            device_map=device_map,
            trust_remote_code=trust_remote_code,
        )
        self.task = None if task is None else get_task(task)
        self.output_dir, self.monitor = Path(output_dir), monitor or Monitor()
        self.report: Report | None = None
        self.outcomes: list[Outcome] = []
        """What each application did, and then the export."""
        self.written: list[Path] = []
        self._loaded: Workbench | None = None
        self._is_lent = self._stock is not None
        self._model_state: tuple[Any, ...] = ()
        self._circuit: Circuit | None = None
        self._explanation: Explanation | None = None
        self._allow_other_weights = False
        self._changes = Changes()

    @classmethod
    def from_artifact(
        cls,
        artifact_path: Circuit | str | os.PathLike[str],
        model: Any = None,
        task: TaskLike | None = None,
        *,
        model_name: Any = None,
        precision: str | None = None,
        tokenizer: Any = None,
        allow_other_weights: bool = False,
        **settings: Any,
    ) -> Self:
        """Start from a circuit or its file, by default with its own model and task."""
        model, circuit = model_name if model is None else model, artifact_path
        if not isinstance(circuit, Circuit):
            of_model = {key: settings.get(key) for key in MODEL_KEYS}
            circuit = load_circuit(circuit, model, task=task, tokenizer=tokenizer, **of_model)
        model, tokenizer = circuit.model_or(model, tokenizer)
        which = {key: settings.pop(key, None) for key in ("revision", "adapter")}
        config = model_config_for(circuit, model, precision=precision, **which)
        pipeline = cls(
            config.name if model is None else model,
            task_for(circuit, None if task is None else get_task(task)),
            precision=config.precision,
            tokenizer=tokenizer,
            revision=config.revision,
            adapter=config.adapter,
            **settings,
        )
        pipeline._circuit, pipeline._allow_other_weights = circuit, allow_other_weights
        return pipeline

    @classmethod
    def from_custom_data(
        cls,
        model_name: Any,
        data_path: str | os.PathLike[str],
        clean_prompt: str,
        clean_answer: str,
        corrupt_prompt: str | None = None,
        corrupt_answer: str | None = None,
        task_name: str | None = None,
        **settings: Any,
    ) -> Self:
        """Start from a data file, and a template with `{column}` names for each part of a row."""
        custom = from_keywords(
            CustomData,
            path=data_path,
            clean_prompt=clean_prompt,
            clean_answer=clean_answer,
            corrupt_prompt=corrupt_prompt,
            corrupt_answer=corrupt_answer,
            task_name=task_name,
        )
        return cls(model_name, custom_task(custom, resolve(Path(), custom.path)), **settings)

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
        request, settings = plan.discovery, attrs.asdict(plan.discovery.model)
        folder = request.output_path.parent
        pipeline = cls(
            settings.pop("name"), request.task, output_dir=folder, monitor=monitor, **settings
        )
        for application, options in plan.applications:
            application.run_check(pipeline._bench.model, options)
        pipeline._discover(request)
        if plan.evaluation:
            pipeline._evaluate(plan.evaluation)
        if plan.page:
            pipeline._visualize(plan.page)
        pipeline._apply_and_export(plan.applications, plan.export)
        if plan.page and plan.applications:  # it was written before, in case one of them failed
            pipeline._visualize(plan.page)
        return pipeline

    @property
    def circuit(self) -> Circuit:
        """The circuit that was discovered or given."""
        if self._circuit is None:
            raise InputError("There is no circuit yet; call discover() first")
        return self._circuit

    @property
    def artifact_path(self) -> Path | None:
        """The circuit's file."""
        return self.circuit.artifact_path

    @property
    def model(self) -> Any:
        """The transformers model as it was loaded."""
        return self._lend().model.given

    @property
    def engine(self) -> Model:
        """The model as the applications so far left it, ready for an `Experiment`."""
        if self._changes.model:
            return self._changes.lent(self._job(self._bench))
        (model := self._lend().model).reset()
        return model

    @property
    def pruned_model(self) -> Any:
        """A copy of the transformers model as the applications left it, or None."""
        return self._changes.model and self.engine.stock

    def discover(self, algorithm: Any = defaults.ALGORITHM, **settings: Any) -> Self:
        """Find the circuit. `settings` are those of `circuitkit.discover`, less the model's."""
        task = settings.pop("task", self.task)
        request = request_from_call(
            "discover()", self._config, task, algorithm=algorithm, **settings
        )
        request = request.in_folder(resolve(Path(), str(self.output_dir)))
        check_writable(request.output_path)
        self._discover(request)
        return self

    def evaluate(self, pillars: Sequence[str] | str | None = None, **settings: Any) -> Self:
        """Judge the circuit on the original model, and keep the result as `report`."""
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
        """Remove the weakest components from the weights, and repair the rest."""
        return self.apply("prune", sparsity=sparsity, scope=scope, **options)

    def heal(self, pruned: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """Distil the original model into the changed one, or into the checkpoint `pruned`."""
        if pruned is None:
            return self.apply("heal", **options)
        config = attrs.evolve(self._config, name=str(pruned), revision=None, adapter=None)
        loaded = load_model(config, self.monitor)
        if loaded.tokenizer.get_vocab() != self._bench.model.tokenizer.get_vocab():
            raise InputError(f"{pruned} has another vocabulary than {self._config.name}")
        earlier = self.outcomes, self._changes
        self._changes = Changes.of_checkpoint(Path(pruned), loaded)
        self.outcomes = list(self._changes.applied)
        try:
            return self.apply("heal", **options)
        except BaseException:
            self.outcomes, self._changes = earlier
            raise

    def quantize(
        self, bits: int | None = None, high_fraction: float | None = None, **options: Any
    ) -> Self:
        """Round the weights, with more bits for some layers."""
        return self.apply("quantize", bits=bits, high_fraction=high_fraction, **options)

    def selective_finetune(
        self, top_fraction: float | None = None, scope: str | None = None, **options: Any
    ) -> Self:
        """Train the circuit's strongest parts, and no others, on the task's rows."""
        return self.apply("selective_finetune", top_fraction=top_fraction, scope=scope, **options)

    def steer(self, source: Any = None, target: Any = None, **options: Any) -> Self:
        """Push the circuit's heads from one set of texts to another. Each is a file or a list."""
        for side, texts in (("source", source), ("target", target)):
            if isinstance(texts, str | os.PathLike):
                options[side] = texts
            elif texts is not None:
                options[f"{side}_texts"] = list(texts)
        return self.apply("steer", **options)

    def benchmark(
        self, tasks: Sequence[str] | str, limit: int | None = None, **options: Any
    ) -> Self:
        """Run lm-evaluation-harness on the original model and the changed one."""
        return self.apply("benchmark", tasks=tasks, limit=limit, **options)

    def check_export(self, path: str | os.PathLike[str], **settings: Any) -> ExportSection:
        """Refuse now what `export` would refuse after the work."""
        document = Document({"export": settings | {"path": path}}, "export()")
        own_files = files_of(self._circuit) if self._circuit is not None else []
        export = read_export(document, self._config.name, *own_files)
        document.finish()
        assert export
        return export

    def export(self, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Write the model as the applications left it, as a checkpoint in the folder `path`."""
        self._export(self.check_export(path, **settings))
        return self

    def visualize(self, mode: str = "graph", output: str | os.PathLike[str] | None = None) -> Self:
        """Write the report page, by default under `output_dir`."""
        document = Document({"visualize": {"mode": mode, "output": output}}, "visualize()")
        page = read_page(document, self.output_dir)
        document.finish()
        assert page
        self._visualize(page)
        return self

    def summary(self) -> Self:
        """Print what the stages so far have found and written. `str(pipeline)` is that text."""
        print(self)
        return self

    def __repr__(self) -> str:
        task = self.task.name if self.task else "no task"
        return f"<Pipeline: {self._config.name}, {task}>"

    def __str__(self) -> str:
        lines = [repr(self).strip("<>"), "No circuit yet"]
        if self._circuit is not None:
            strongest = (f"{name} {score:+.3g}" for name, score in self._circuit.top(5).items())
            lines[1:] = [repr(self._circuit).strip("<>"), f"Strongest: {', '.join(strongest)}"]
            if performance := self._circuit.provenance.performance:
                lines.append(describe_performance(performance))
        lines += [repr(self.report)] if self.report else []
        for outcome in self.outcomes:
            lines += [f"{label}: {text}" for label, text in outcome.lines.items()]
            lines += [
                f"{name}: {before} before, {after} after" for name, before, after in outcome.table()
            ]
        return "\n".join(lines + [f"Wrote {path}" for path in dict.fromkeys(self.written)])

    @property
    def _bench(self) -> Workbench:
        """Loaded when first needed, and anew if the user has edited the model since."""
        if self._loaded is None:
            self._loaded = Workbench(self._config, self.monitor, self._stock, self._tokenizer)
        elif self._is_lent and (model := self._loaded.model).state() != self._model_state:
            config = attrs.evolve(self._config, adapter=None)  # the given model has it
            self._loaded = Workbench(config, self.monitor, model.given, model.tokenizer)
            self._explanation = None
        else:
            return self._loaded
        self._model_state = self._loaded.model.state() if self._is_lent else ()
        return self._loaded

    def _lend(self) -> Workbench:
        """From now on the user can edit the weights, so each stage has to look at them."""
        bench = self._bench
        if not self._is_lent:
            self._is_lent, self._model_state = True, bench.model.state()
        return bench

    def _key(self, bench: Workbench, *inputs: Any) -> str | None:
        circuit = self.circuit
        own = self._config, circuit.fingerprint, circuit.selection
        return inputs_key(bench.model, circuit.provenance.found_with.seed, own, inputs)

    def _is_current(self, stage: str, key: str | None, files: list[Path]) -> bool:
        if current := processes().all(Cache(self.output_dir).holds(stage, key, files)):
            self.monitor.show(REUSING.format(stage))
        return current

    def _discover(self, request: Discovery) -> None:
        self.task, self.report, self._explanation = request.task, None, None
        self.outcomes, self._changes = [], Changes()
        self._circuit = self._bench.circuit(request, "discovery")
        self.written += files_of(self._circuit)[:1]
        self._set_aside_old_report()

    @first_process_only
    def _set_aside_old_report(self) -> None:
        report = self.output_dir / REPORT
        with contextlib.suppress(InputError, LookupError, TypeError):
            if read_json(report)["circuit"] != self.circuit.fingerprint:
                set_aside(report.with_suffix(""), [report, report.with_suffix(".html")])

    def _evaluate(self, plan: EvaluationPlan) -> None:
        bench, path = self._bench, self.output_dir / REPORT
        plan = attrs.evolve(plan, task=plan.task or self.task)
        key = self._key(bench, plan.settings, plan.pillars, plan.task)
        if self._is_current("evaluation", key, [path]):
            self.report = Report.load(path, self.circuit)
        else:
            self.report = bench.evaluate(self.circuit, plan)
            self.report.save_over_earlier(path)
            Cache(self.output_dir).record("evaluation", key, [path])
        self.written.append(path)

    def _visualize(self, page: Path) -> None:
        extras = find_renderer(page).extras
        if "explanation" in extras and self._explanation is None:
            setting = Setting(self._bench, self.circuit, self.task)
            try:
                self._explanation = explain_in(setting, Explain(top=NODES_EXPLAINED))
            except InputError as error:
                self.monitor.note(f"There is no explanation. {error}")
        known = {"explanation": self._explanation, "outcomes": self.outcomes}
        write_page(page, self.circuit, self.report, **{k: known[k] for k in known.keys() & extras})
        self.written += [page] * (page not in self.written)

    def _job(self, bench: Workbench) -> Job:
        job = bench.job(self.circuit, self.task, self._allow_other_weights)
        return self._changes.continued(job, may_be_edited=self._is_lent)

    @first_process_only
    def _apply(self, step: Step) -> None:
        bench = self._bench
        outcome = bench.apply(self._job(bench), *step)
        if outcome.files:
            self.written += write_beside_earlier(self.output_dir, outcome.files)
        self._changes.add(outcome)
        self.outcomes.append(self._changes.applied[-1])

    @first_process_only
    def _export(self, export: ExportSection) -> None:
        if self._changes.model is None:
            raise InputError(
                "There is nothing to export: no application, such as prune, has changed the model"
            )
        bench, applied = self._bench, self._changes.applied
        self.outcomes.append(bench.export(self._job(bench), applied, export.folder, export.format))
        self.written.append(export.folder)

    @first_process_only
    def _apply_and_export(self, steps: list[Step], export: ExportSection | None) -> None:
        """Applications leave no file but the export, so they are reused only together with it."""
        # One that only measures, as a benchmark does, may read data that no key covers.
        is_keyed = export and all(application.edits != "nothing" for application, _ in steps)
        key = self._key(self._bench, self.task, steps, export) if is_keyed else None
        if export and self._is_current("export", key, sorted(export.folder.glob("[!.]*"))):
            self.outcomes = [Outcome(**record) for record in read_json(export.folder / RECORD)]
            self.written.append(export.folder)
            return
        for step in steps:
            self._apply(step)
        if export:
            self._export(export)
            Cache(self.output_dir).record("export", key, sorted(export.folder.glob("[!.]*")))
