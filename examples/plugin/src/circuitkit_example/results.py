"""A pillar and a report format."""

from circuitkit import Circuit, Estimate, Evaluation, Finding, Report


def strongest_half(evaluation: Evaluation, options: object) -> Finding:
    masks = evaluation.top(evaluation.circuit.values.abs(), [evaluation.size_at(0.5)])
    score = Estimate.of(evaluation.faithfulness(masks)[0])
    return Finding({"half_score": score}, {"The strongest half": str(score)})


def as_text(circuit: Circuit, report: Report | None) -> str:
    return "\n".join([*circuit.kept, repr(report) if report else ""])
