"""The same circuit on other prompts: varied ones, or another task's."""

from typing import Any

import attrs

from circuitkit import Context, Estimate, Evaluation, Finding, Row, Strategy, Task
from circuitkit.data.corrupting import Corrupter
from circuitkit.data.spans import locate
from circuitkit.errors import Unusable
from circuitkit.workflow.rows import needs_spans
from circuitkit_algos.options import Generalization, Robustness

LEAST_EFFECT = 0.05
"""A varied row counts if the model's effect on it is over this share of its usual effect."""


def _compare(own: Evaluation, other: Evaluation, has_signal: bool) -> tuple[dict[str, Any], str]:
    """Faithfulness there, and the circuit's raw metric there against here."""
    here, there = (float(e.measure(e.mask[None]).mean()) for e in (own, other))
    comparable = own.task.metric == other.task.metric
    faithfulness = Estimate.of(other.faithfulness(other.mask[None])[0]) if has_signal else None
    values = {
        "rows": len(other.sample.rows),
        "faithfulness": faithfulness,
        "model_metric": float(other.full.mean()),
        "circuit_metric": there,
        "difference": there - here if comparable else None,
        "ratio": there / here if comparable and here > 0 and there >= 0 else None,
    }
    text = (
        f"{faithfulness or 'undefined'} on {values['rows']:,} rows; {other.task.metric} {there:.3f}"
    )
    return values, f"{text}, the model's {values['model_metric']:.3f}"


def _has_its_spans(row: Row) -> bool:
    try:
        return bool(locate(row.spans, row.prompt))
    except Unusable:
        return False


def _varied(evaluation: Evaluation, strategy: Strategy) -> Task | None:
    """The rows with both prompts changed by a strategy, or None if it can change none."""
    experiment, rows = evaluation.experiment, evaluation.sample.rows
    corrupter = Corrupter(strategy, Context(experiment.model.tokenizer, experiment.seed, rows))
    corrupter.read_ahead(rows)
    changed = [varied for row in rows if (varied := corrupter.vary(row))]
    if needs_spans(experiment.graph):
        changed = list(filter(_has_its_spans, changed))
    if not changed:
        return None
    return attrs.evolve(
        evaluation.task,
        rows=lambda _: changed,
        test_rows=None,
        paired=experiment.paired,
        corruption=None,
    )


def robustness(evaluation: Evaluation, options: Robustness) -> Finding:
    """Measure faithfulness on variants of the rows whose answers still hold."""
    results: dict[str, Any] = {}
    lines = {}
    for strategy in options.strategies():
        name, label = strategy.name, f"Faithfulness under {strategy.name}"
        results[name], lines[label] = None, "not measured: it leaves no row with a valid answer"
        if (task := _varied(evaluation, strategy)) is None:
            continue
        varied = evaluation.on(task, f"Evaluating {name}")
        # A change can make the answer false, and the model then loses or reverses its effect.
        holds = (
            varied.full - varied.empty > LEAST_EFFECT * (evaluation.full - evaluation.empty).mean()
        )
        if holds.any():
            # The rows that hold were picked for their effect, so all are tested for one.
            kept = varied.where(holds)
            results[name], lines[label] = _compare(evaluation, kept, varied.has_signal)
            results[name]["rows_dropped"] = dropped = int((~holds).sum())
            lines[label] += f"; {dropped} dropped" * bool(dropped)
    meaning = "Faithfulness on prompts that were varied in this way. Nearer 1 is better."
    return Finding({"robustness": results}, {k: (text, meaning) for k, text in lines.items()})


def generalization(evaluation: Evaluation, options: Generalization) -> Finding:
    """Measure faithfulness on another task."""
    if (task := options.target_task) is None:
        return Finding({}, {"Generalization": "not measured: set target_task"})
    other = evaluation.on(task, evaluation.stage)
    values, text = _compare(evaluation, other, other.has_signal)
    line = text, "Near 1 means that the same circuit does this task too."
    return Finding(
        {"generalization": {"task": task.name, **values}}, {f"Faithfulness on {task.name}": line}
    )
