"""A selector, a pillar, a report format and two applications."""

from torch import Tensor

from circuitkit import Circuit, Estimate, Evaluation, Finding, Job, Outcome, Report
from circuitkit_example import AboveOptions, BoostOptions


def above(circuit: Circuit, options: AboveOptions, experiment: object) -> Tensor:
    """Keep every component whose score is larger in magnitude than a threshold."""
    return circuit.values.abs() > options.above


def strongest_half(evaluation: Evaluation, options: object) -> Finding:
    """Measure the faithfulness of the strongest half of the graph."""
    masks = evaluation.top(evaluation.circuit.values.abs(), [evaluation.size_at(0.5)])
    score = Estimate.of(evaluation.faithfulness(masks)[0])
    return Finding({"half_score": score}, {"The strongest half": str(score)})


def as_text(circuit: Circuit, report: Report | None) -> str:
    """List the circuit's components, and then the report's findings."""
    return "\n".join([*circuit.kept, repr(report) if report else ""])


def boost(job: Job, options: BoostOptions) -> Outcome:
    """Scale up what the most helpful MLP writes."""
    scores = job.circuit.node_scores
    block = max(job.model.blocks, key=lambda block: scores[f"MLP {block.index}"])
    changed = job.changed({block.w_down: (block.w_down.source * options.factor, None)})
    return Outcome(
        model=changed, lines={"Boosted": f"MLP {block.index}"}, effects=job.effects(changed)
    )


def silence(job: Job, options: object) -> Outcome:
    """Zero the last MLP's hidden units in every pass. No weight changes."""
    last = job.model.blocks[-1]
    edited = job.edited(lambda site, value: 0 * value if site == last.mlp_site else value)
    return Outcome(
        model=edited, lines={"Silenced": f"MLP {last.index}"}, effects=job.effects(edited)
    )
