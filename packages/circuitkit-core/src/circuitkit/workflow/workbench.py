"""One loaded model, and the jobs that can be run on it.

The functions in `api.py` are written on this, and so are pipelines and the commands.
"""

from pathlib import Path
from typing import Any

import attrs

from circuitkit.config.conversion import to_plain
from circuitkit.config.sections import ModelConfig
from circuitkit.data.sample import Draw, Sample
from circuitkit.data.task import Task
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readiness import make_ready
from circuitkit.errors import InputError
from circuitkit.models.kernels.memory import LEFTOVERS
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.models.model import Model
from circuitkit.models.sources.loading import load_config
from circuitkit.models.twin import is_spread
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Application, Exporter
from circuitkit.plugins.registry import registry
from circuitkit.processes import processes
from circuitkit.storage.cache import Cache
from circuitkit.storage.files import json_bytes, write_files
from circuitkit.storage.folders import replacing
from circuitkit.storage.keys import inputs_key
from circuitkit.storage.naming import existing
from circuitkit.storage.native import files_of
from circuitkit.workflow.application import Job, Outcome
from circuitkit.workflow.circuit import Circuit, LiveInputs, load_circuit, save_result, task_for
from circuitkit.workflow.discovery import discovery_experiment, discovery_rows, find_circuit
from circuitkit.workflow.evaluation import Evaluation
from circuitkit.workflow.loading import check_fit, load_model, model_config_for, name_and_stock
from circuitkit.workflow.performance import Performance, measure_performance
from circuitkit.workflow.plans.discovery import Discovery
from circuitkit.workflow.plans.evaluation import EvaluationPlan, plan_evaluation
from circuitkit.workflow.report import Report
from circuitkit.workflow.rows import draw_rows, metric_of
from circuitkit.workflow.run_pillars import run_pillars, set_up_evaluation

REUSING = "Reusing the earlier {}, whose inputs have not changed."
NEEDS_PLAIN_WEIGHTS = (
    "an edit to activations is in no weight, so neither an export nor a change of weights can "
    "follow it"
)

NEEDS_ONE_DEVICE = "Weights can be changed only on one device: drop device_map, or use device: cpu"

RECORD = "circuitkit.json"
"""In an export's folder: all that was done and measured."""


class Workbench:
    """Loads a model once, for requests from `read_discovery`.

    `stock` and `tokenizer` are used in place of the named ones when given, and are not changed.
    Each job settles its own precision, so that none depends on which ran before it.
    """

    def __init__(
        self,
        config: ModelConfig,
        monitor: Monitor | None = None,
        stock: Any = None,
        tokenizer: Any = None,
    ) -> None:
        self.monitor, self._given = monitor or Monitor(), (stock, tokenizer)
        self.model = load_model(config, self.monitor, stock, tokenizer)

    @classmethod
    def for_circuit(
        cls,
        circuit: Circuit,
        model: Any = None,
        tokenizer: Any = None,
        monitor: Monitor | None = None,
        **settings: Any,
    ) -> "Workbench":
        """Load a circuit's own model, or else `model`. `settings` are a `model` section's keys."""
        model, tokenizer = circuit.model_or(model, tokenizer)
        config = model_config_for(circuit, model, **settings)
        return cls(config, monitor, name_and_stock(model)[1], tokenizer)

    @staticmethod
    def check(config: ModelConfig) -> None:
        """Refuse now a model that is absent or not supported, without loading its weights."""
        load_config(config)

    def _fresh_model(self) -> Model:
        self.model.reset()
        return self.model

    @default_torch_modes()
    def check_data(self, task: Task, count: int, seed: int = 0) -> tuple[Sample, Performance]:
        """Return the rows that a discovery would use, and how well the model does on them."""
        model = self._fresh_model()
        sample = draw_rows(task, model, Draw(count, seed, thorough=True), self.monitor)
        experiment = Experiment(model, sample.examples, metric_of(task), monitor=self.monitor)
        make_ready(experiment)
        return sample, measure_performance(experiment, task.metric, sample)

    def rows(self, request: Discovery) -> Sample:
        """Return the rows that the request's algorithm is given."""
        return discovery_rows(request, self._fresh_model(), self.monitor)

    def experiment(self, request: Discovery) -> Experiment:
        """Return what the request's algorithm is given."""
        examples = self.rows(request).examples
        experiment = discovery_experiment(request, self.model, examples, self.monitor)
        make_ready(experiment)
        return experiment

    def discover(self, request: Discovery, write: bool = False) -> Circuit:
        """Find a circuit. With `write` it goes to the request's output, and the run can resume."""
        circuit = find_circuit(request, self._fresh_model(), self.monitor, resumable=write)
        circuit = attrs.evolve(circuit, live=LiveInputs(request, request.task, *self._given))
        return save_result(request, circuit) if write else circuit

    def circuit(self, request: Discovery, label: str | None = None) -> Circuit:
        """Find a circuit and write it. Stored scores are reused if their inputs are the same."""
        settings = attrs.evolve(request.settings, task=None, batch_size=None)
        options = request.score_options
        key = inputs_key(self.model, settings.seed, request.model, options, settings, request.task)
        cache, path = Cache(request.output_path.parent), request.output_path
        stored = [file for file in existing(path) if cache.holds(file.name, key, [file])]
        if processes().all(bool(stored)):
            self.monitor.show(REUSING.format(label or path.stem))
            circuit = save_result(request, self._selected_anew(load_circuit(stored[0]), request))
        else:
            circuit = self.discover(request, write=True)
        assert circuit.artifact_path
        cache.record(circuit.artifact_path.name, key, [circuit.artifact_path])
        return circuit

    def _selected_anew(self, circuit: Circuit, request: Discovery) -> Circuit:
        """Stored scores serve any selection."""
        is_same = circuit.provenance.config["pruning"] == request.selection.as_section()
        provenance = attrs.evolve(circuit.provenance, config=request.resolved())
        live = LiveInputs(request, request.task, *self._given)
        circuit = attrs.evolve(circuit, provenance=provenance, live=live)
        return circuit if is_same else circuit.selected(request.selection, self.experiment(request))

    def evaluation(self, circuit: Circuit, **settings: Any) -> Evaluation:
        """Return what a pillar would be given. `settings` are those of `evaluate_circuit`."""
        plan = plan_evaluation(**settings)
        return set_up_evaluation(circuit, plan, self._fresh_model(), self.monitor)

    def evaluate(self, circuit: Circuit, plan: EvaluationPlan | None = None) -> Report:
        """Say how faithful a circuit is, by default with the quick pillars."""
        return run_pillars(circuit, plan or plan_evaluation(), self._fresh_model(), self.monitor)

    def job(
        self,
        circuit: Circuit,
        task: Task | None = None,
        allow_other_weights: bool = False,
    ) -> Job:
        """Return what an application is given."""
        if is_spread(self.model.stock):
            raise InputError(NEEDS_ONE_DEVICE)
        check_fit(circuit, self.model, allow_other_weights)
        LEFTOVERS.free()
        return Job(circuit, task_for(circuit, task), self.model, self._fresh_model(), self.monitor)

    @staticmethod
    def _require_plain_weights(job: Job) -> None:
        if job.model.settings["hooks"] != job.original.settings["hooks"]:
            raise InputError(NEEDS_PLAIN_WEIGHTS.capitalize())

    @default_torch_modes()
    def apply(self, job: Job, application: Application, options: Any) -> Outcome:
        """Run an application."""
        if application.edits == "weights":
            self._require_plain_weights(job)
        application.run_check(job.model, options)
        outcome = application.load()(job, options)
        return attrs.evolve(outcome, values={"application": application.name, **outcome.values})

    @default_torch_modes()
    def export(self, job: Job, applied: list[Outcome], folder: Path, format: str) -> Outcome:
        """Write the job's model as a checkpoint, whole or not at all."""
        self._require_plain_weights(job)
        exporter = registry().find(Exporter, format).load()
        inputs = [Path(self.model.name), *files_of(job.circuit)]
        with replacing(folder, inputs) as draft:
            outcome = exporter(job, applied, draft)
            records = [step.record() for step in (*applied, outcome)]
            write_files({draft / RECORD: json_bytes(to_plain(records))})
        return outcome
