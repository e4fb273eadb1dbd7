"""Say in a sentence or two what was found."""

from circuitkit_algos.report.view import View

NAMED = 3


def _share(value: float) -> str:
    return f"{100 * value:.2g}%" if 0 < value < 0.1 else f"{value:.0%}"


def finding(view: View) -> str:
    """Return the circuit's size and, if it was evaluated, how much of the task it does."""
    graph, report = view.circuit.graph, dict(view.report or {})
    task = report.get("task") or view.circuit.task
    size = f"{view.size:,} of {graph.size:,} {graph.noun} ({_share(view.size / graph.size)})"
    if (score := view.faithfulness) is None:
        subject = f"This circuit for {task}" if task else "This circuit"
        why = "there is no effect to explain" if report.get("undefined") else "it was not measured"
        return f"{subject} keeps {size}. Its faithfulness is unknown: {why}."
    text = f"{size} give {score:z.0%} of {report['model']}'s effect on {task}"
    if baselines := report.get("baseline_comparison"):
        text += f", where random circuits of that size give {baselines['random']['value']:z.0%}"
    return f"{text}."


def mechanism(view: View) -> str:
    """Return the roles that its nodes play, in forward order, or nothing if they play none."""
    parts = [
        f"{group.label} ({', '.join(group.members[:NAMED])}{', …' * (len(group.members) > NAMED)})"
        for group in view.groups
        if group.role
    ]
    members = [name for group in view.groups for name in group.members]
    tested = sum(name in view.explanation.nodes for name in members) if view.explanation else 0
    whose = "it has" if tested == len(members) else f"its {tested} explained nodes include"
    return f"From first to last, {whose} {'; '.join(parts)}." if parts else ""
