"""The steps of an evaluation: draw unseen rows, run the pillars, and gather their findings."""

import random
from typing import Any

import attrs

from circuitkit.config.conversion import to_plain
from circuitkit.data.sample import Draw
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readiness import make_ready
from circuitkit.models.kernels.products import default_torch_modes, dtype_name
from circuitkit.models.model import Model
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Pillar
from circuitkit.plugins.registry import registry
from circuitkit.processes import processes
from circuitkit.storage.files import shareable
from circuitkit.storage.keys import content_key, digest
from circuitkit.workflow.circuit import Circuit, task_for
from circuitkit.workflow.evaluation import FEWEST_ROWS, Evaluation
from circuitkit.workflow.loading import check_fit, model_difference
from circuitkit.workflow.measurements import Measurements
from circuitkit.workflow.performance import measure_performance
from circuitkit.workflow.plans.evaluation import EvaluationPlan, check_pillars, obstacle
from circuitkit.workflow.report import Report
from circuitkit.workflow.rows import metric_of, needs_spans, unseen_rows
from circuitkit.workflow.uncertainty import Estimate, block_ends

MOST_ROWS = 256


def set_up_evaluation(
    circuit: Circuit, plan: EvaluationPlan, model: Model, monitor: Monitor
) -> Evaluation:
    """Check that the circuit fits the model, choose the rows, and settle the precision."""
    settings, origin = plan.settings, circuit.provenance
    task = task_for(circuit, plan.task)
    task = attrs.evolve(task, metric=settings.metric or task.metric)
    check_pillars(plan, task, origin.repeatable)
    check_fit(circuit, model, settings.allow_other_weights)
    for note in (*plan.notes, *(() if origin.repeatable else origin.notes)):
        monitor.note(note)
    if not circuit.graph.per_node(circuit.mask.float())[0]:
        monitor.note("The circuit does not keep `input`, so nothing of the prompt reaches it.")
    draw = Draw(
        settings.n_examples or MOST_ROWS,
        settings.seed,
        exclude=frozenset(origin.row_keys),
        needs_spans=needs_spans(circuit.graph),
    )
    sample, held_out = unseen_rows(task, model, draw, monitor)
    ends = [len(sample.rows)]
    if settings.n_examples is None and len(sample.rows) > FEWEST_ROWS:
        # In a random order, any first rows are a fair sample.
        order = random.Random(settings.seed).sample(range(len(sample.rows)), len(sample.rows))
        sample, ends = sample.at(order), block_ends(len(order))
    experiment = Experiment(
        model,
        sample.examples,
        metric_of(task),
        intervention=origin.found_with.intervention,
        batch_size=settings.batch_size,
        seed=settings.seed,
        reuse=True,
        monitor=monitor,
    ).at(circuit.graph)
    experiment = experiment.but(intervention=experiment.judging)
    if not experiment.paired:
        monitor.note(
            f"With no corrupted prompts, faithfulness uses {experiment.intervention} ablation."
        )
    if processes().count > 1:
        pillars = to_plain([(pillar.name, options) for pillar, options in plan.pillars])
        inputs = circuit.fingerprint, sample.fingerprint, task.metric, settings.seed, pillars
        processes().check_same(repr((model.fingerprint, model.precision, inputs)))
    make_ready(experiment)
    measured = Measurements(experiment, ends)
    whole = Evaluation(circuit, task, sample, experiment, held_out=held_out, measured=measured)
    return whole.with_enough_rows()


def _findings(evaluation: Evaluation, plan: EvaluationPlan, has_signal: bool) -> dict[str, Any]:
    """The pillars' part of a report. The keys of a pillar that does not run are null."""
    monitor, repeatable = evaluation.experiment.monitor, evaluation.circuit.provenance.repeatable
    results: dict[str, Any] = dict.fromkeys(key for p in registry().all(Pillar) for key in p.keys)
    intervals, lines, meanings = {}, {}, {}
    for pillar, options in plan.pillars:
        if fault := obstacle(pillar, evaluation.task, repeatable):
            monitor.note(f"{fault}, so it is left out.")
        elif pillar.needs_signal and not has_signal:
            lines[pillar.name.capitalize()] = "undefined: there is no effect to explain"
        else:
            stage = f"Evaluating {pillar.name}"
            finding = pillar.load()(attrs.evolve(evaluation, stage=stage), options)
            monitor.progress(stage, 1)
            for label, line in finding.lines.items():
                lines[label], meanings[label] = (line, "") if isinstance(line, str) else line
            for key, value in finding.values.items():
                results[key] = value.value if isinstance(value, Estimate) else value
                if isinstance(value, Estimate):
                    intervals[key] = [value.low, value.high]
    return results | {"intervals": intervals, "findings": lines, "meanings": meanings}


@default_torch_modes()
def run_pillars(circuit: Circuit, plan: EvaluationPlan, model: Model, monitor: Monitor) -> Report:
    """Run a checked plan on a loaded model."""
    evaluation = set_up_evaluation(circuit, plan, model, monitor)
    task, sample, settings = evaluation.task, evaluation.sample, plan.settings
    performance = measure_performance(evaluation.experiment, task.metric, sample)
    problem = performance.problem
    if not problem and not evaluation.experiment.paired and (gap := evaluation.missing_effect):
        monitor.note(problem := f"Faithfulness is undefined: with everything ablated, {gap}.")
    chosen = to_plain(
        {"seed": settings.seed, "pillars": {p.name: keys for p, keys in plan.pillars}}
    )
    asked = circuit.fingerprint, to_plain(task), task.metric, settings.n_examples, chosen
    results = _findings(evaluation, plan, has_signal=not problem) | {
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
    return Report(circuit, to_plain(results))
