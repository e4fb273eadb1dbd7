"""Judge a circuit: choose rows that discovery did not see, and run the pillars on them."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from circuitkit.circuit import Circuit
from circuitkit.config.discovery import ConfigLike, Discovery, read_discovery
from circuitkit.config.document import plain
from circuitkit.config.evaluation import EvaluationPlan, check_pillars, obstacle, plan_evaluation
from circuitkit.data.preparing import AllRowsSeen, prepare
from circuitkit.data.sample import Sample
from circuitkit.data.task import Task
from circuitkit.engine.checks import make_ready
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.model import Model
from circuitkit.engine.products import dtype_name, own_modes
from circuitkit.errors import InputError
from circuitkit.evaluation import Evaluation
from circuitkit.files import check_writable, shareable
from circuitkit.hookspecs import Metric, Pillar
from circuitkit.inputs import content_key, digest
from circuitkit.loading import check_fit, load_for, model_difference
from circuitkit.monitor import Monitor
from circuitkit.naming import holding
from circuitkit.performance import measure_performance
from circuitkit.plugins import registry
from circuitkit.processes import processes
from circuitkit.report import Report, default_report_path
from circuitkit.storage import files_of, load_circuit, result_path
from circuitkit.tasks import TaskLike, get_task
from circuitkit.uncertainty import Estimate


def task_for(circuit: Circuit, task: Task | None) -> Task:
    """`task` or else the circuit's own, posed as it was in discovery unless it says otherwise."""
    found = circuit.provenance.config.get("discovery", {})
    own = task is None
    if task is None:
        if not (name := found.get("task") or circuit.task):
            raise InputError("This circuit does not say which task it is for; give one with --task")
        try:
            task = get_task(name)
        except InputError as error:
            raise InputError(
                f"The circuit's own task cannot be used, so give one with --task. {error}"
            ) from None
    if own:  # its file may have been edited since
        return attrs.evolve(task, **circuit.provenance.posing)
    if found and task.chat_template_mode == "auto":
        return attrs.evolve(task, chat_template_mode=found["chat_template_mode"])
    return task


def unseen_rows(
    seen: Collection[str], task: Task, model: Model, count: int, seed: int, monitor: Monitor
) -> tuple[Sample, bool | None]:
    """Rows to judge on, and whether discovery saw none of them (None if that is not known)."""
    task = attrs.evolve(task, rows=task.test_rows or task.rows)
    seen = frozenset(seen)
    if not seen:
        monitor.note("This circuit does not record its rows, so they may be among those evaluated.")
    try:
        return prepare(task, model, count, monitor, seed=seed, exclude=seen), bool(seen) or None
    except AllRowsSeen as error:
        monitor.note(
            f"{error}, so there are no unseen rows and these figures are optimistic. Add a "
            "test_source to the task file, or discover on fewer rows."
        )
        return prepare(task, model, count, monitor, seed=seed), False


def set_up_evaluation(
    circuit: Circuit,
    plan: EvaluationPlan,
    model: Model,
    monitor: Monitor,
    request: Discovery | None = None,
) -> Evaluation:
    """Choose the rows and settle the precision. `request` is what found the circuit, if at hand."""
    settings, config = plan.settings, circuit.provenance.config
    task = task_for(circuit, plan.task or (request.task if request else None))
    task = attrs.evolve(task, metric=settings.metric or task.metric)
    check_pillars(plan, task, circuit.provenance.repeatable)
    check_fit(circuit, model, settings.allow_other_weights)
    for note in (*plan.notes, *(() if circuit.provenance.repeatable else circuit.provenance.notes)):
        monitor.note(note)
    sample, held_out = unseen_rows(
        circuit.provenance.row_keys, task, model, settings.n_examples, settings.seed, monitor
    )
    experiment = Experiment(
        model,
        sample.examples,
        registry().find(Metric, task.metric).load(),
        level=circuit.graph.level,
        batch_size=settings.batch_size,
        seed=settings.seed,
        reuse=True,
        monitor=monitor,
    )
    if not experiment.paired:
        own = config.get("discovery", {}).get("intervention", "patching")
        experiment = experiment.but(intervention="mean" if own == "patching" else own)
        monitor.note(
            f"With no corrupted prompts, faithfulness uses {experiment.intervention} ablation."
        )
    inputs = circuit.fingerprint, sample.fingerprint, task.metric, settings.seed
    if processes().count > 1:
        pillars = plain([(pillar.name, options) for pillar, options in plan.pillars])
        processes().check_same(repr((model.fingerprint, model.precision, inputs, pillars)))
    make_ready(experiment)
    return Evaluation(
        circuit,
        task,
        sample,
        experiment,
        lambda: request or attrs.evolve(read_discovery(config), task=task_for(circuit, None)),
        held_out=held_out,
    )


@own_modes()
def judge(
    circuit: Circuit,
    plan: EvaluationPlan,
    model: Model,
    monitor: Monitor,
    request: Discovery | None = None,
) -> Report:
    """Run a checked plan on a loaded model."""
    evaluation = set_up_evaluation(circuit, plan, model, monitor, request)
    task, sample, settings = evaluation.task, evaluation.sample, plan.settings
    performance = measure_performance(evaluation.experiment, task.metric, sample)
    problem = performance.problem
    if not problem and not evaluation.experiment.paired and (gap := evaluation.missing_effect):
        monitor.note(problem := f"Faithfulness is undefined: with everything ablated, {gap}.")
    results: dict[str, Any] = dict.fromkeys(key for p in registry().all(Pillar) for key in p.keys)
    intervals, findings = {}, {}
    for pillar, options in plan.pillars:
        if fault := obstacle(pillar, task, circuit.provenance.repeatable):
            monitor.note(f"{fault}, so it is left out.")
        elif problem and pillar.needs_signal:
            findings[pillar.name.capitalize()] = "undefined: there is no effect to explain"
        else:
            stage = f"Evaluating {pillar.name}"
            finding = pillar.load()(attrs.evolve(evaluation, stage=stage), options)
            monitor.progress(stage, 1)
            findings |= finding.lines
            for key, value in finding.values.items():
                results[key] = value.value if isinstance(value, Estimate) else value
                if isinstance(value, Estimate):
                    intervals[key] = [value.low, value.high]
    chosen = plain({"seed": settings.seed, "pillars": {p.name: keys for p, keys in plan.pillars}})
    asked = circuit.fingerprint, plain(task), task.metric, settings.n_examples, chosen
    results |= {
        "intervals": intervals,
        "findings": findings,
        "undefined": problem,
        "held_out": evaluation.held_out,
        "circuit": circuit.fingerprint,
        "request": digest([asked, model.fingerprint, model.settings, str(model.asked_precision)]),
        "inputs": content_key([task, list(chosen["pillars"])]),
        "model": shareable(model.name),
        "model_difference": model_difference(circuit, model),
        "task": task.name,
        "level": circuit.level,
        "precision": dtype_name(model.precision),
        "num_examples": len(sample.rows),
        "lines": [row.line for row in sample.rows],
        "size": {
            "all": circuit.graph.size,
            "asked": int(circuit.mask.sum()),
            "kept": int(evaluation.mask.sum()),
        },
        "performance": performance,
        "settings": shareable(chosen),
        "examples": sample.shown(),
        "notes": monitor.notes,
    }
    return Report(circuit, plain(results))


def is_outdated(report: Report) -> bool:
    """Whether the circuit's own task, with today's data and plugins, is not what it judged."""
    try:
        task = task_for(report.circuit, None)
    except InputError:
        spec = report.circuit.provenance.config.get("discovery", {}).get("task")
        if isinstance(spec, Mapping) or (spec and Path(spec).is_file()):
            return True  # it is here, but its data no longer fits it
        # The task is not on this machine, so only its name can be compared.
        return report.circuit.task not in ("", report["task"])
    return report.get("inputs") != content_key([task, list(report["settings"]["pillars"])])


def stored_report(circuit: Circuit) -> Report | None:
    """The fullest evaluation beside the circuit that is of its own model and task, and current."""

    def is_current(path: Path) -> bool:
        report = Report.load(path, circuit)
        return not report["model_difference"] and not is_outdated(report)

    reports = [
        Report.load(path, circuit) for path in holding(default_report_path(circuit), is_current)
    ]
    return max(
        reports, key=lambda r: (len(r["settings"]["pillars"]), r["num_examples"]), default=None
    )


def evaluate_circuit(
    circuit: Circuit | ConfigLike,
    pruned_artifact_path: str | os.PathLike[str] | None = None,
    *,
    task: TaskLike | None = None,
    pillars: Sequence[str] | str | None = None,
    num_examples: int | str | None = None,
    model: Any = None,
    tokenizer: Any = None,
    precision: str | None = None,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    report_path: str | os.PathLike[str] | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Report:
    """Say how faithful a circuit is.

    Args:
        circuit: a `Circuit`, its file, or the discovery config that wrote it.
        pruned_artifact_path: with a config, the circuit's file if it is not at `output_path`.
        task: by default the circuit's own, on rows that discovery did not see.
        pillars: by default the quick ones.
        model: a name or a loaded model; by default the circuit's own.
        report_path: where to write the report too, if anywhere.
        options: `seed`, `metric`, `batch_size`, `allow_other_weights`, and the pillars' own.
    """
    plan = plan_evaluation(
        **{"n_examples": num_examples, "task": task, "pillars": pillars} | options
    )
    from_config = not isinstance(circuit, Circuit) and (
        isinstance(circuit, Mapping) or Path(circuit).suffix in (".yaml", ".yml")
    )
    if pruned_artifact_path and not from_config:
        raise InputError("The second argument goes with a config; give a task as task=...")
    if not isinstance(circuit, Circuit):
        if from_config:
            request = read_discovery(circuit)
            plan = attrs.evolve(plan, task=plan.task or request.task)
            model, circuit = (
                model or request.model.name,
                pruned_artifact_path or result_path(request),
            )
        circuit = load_circuit(str(circuit))
    plan = attrs.evolve(plan, task=task_for(circuit, plan.task))
    check_pillars(plan, task_for(circuit, plan.task), circuit.provenance.repeatable)
    if report_path:
        check_writable(Path(report_path), spare=files_of(circuit), suffixes=(".json", ".html"))
    monitor = monitor or Monitor()
    loaded = load_for(
        circuit,
        monitor,
        model,
        tokenizer,
        precision=precision,
        device=device,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
    )
    report = judge(circuit, plan, loaded, monitor)
    if report_path:
        report.save(report_path)
    return report
