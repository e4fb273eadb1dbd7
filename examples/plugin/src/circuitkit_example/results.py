"""A pillar, a report format and an application."""

from circuitkit import Circuit, Estimate, Evaluation, Finding, Job, Outcome, Report
from circuitkit_example import BoostOptions


def strongest_half(evaluation: Evaluation, options: object) -> Finding:
    masks = evaluation.top(evaluation.circuit.values.abs(), [evaluation.size_at(0.5)])
    score = Estimate.of(evaluation.faithfulness(masks)[0])
    return Finding({"half_score": score}, {"The strongest half": str(score)})


def as_text(circuit: Circuit, report: Report | None) -> str:
    return "\n".join([*circuit.kept, repr(report) if report else ""])


def boost(job: Job, options: BoostOptions) -> Outcome:
    """Scale up what the most helpful MLP writes."""
    scores = job.circuit.node_scores
    block = max(job.model.blocks, key=lambda block: scores[f"MLP {block.index}"])
    changed = job.changed({block.w_down: (block.w_down.source * options.factor, None)})
    return Outcome(
        model=changed, lines={"Boosted": f"MLP {block.index}"}, effects=job.effects(changed)
    )
