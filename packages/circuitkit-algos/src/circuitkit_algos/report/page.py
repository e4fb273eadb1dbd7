"""The page that explores one circuit, or two side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from circuitkit import Circuit, InputError, Monitor, Outcome, Report, Table
from circuitkit.config.conversion import to_plain
from circuitkit.storage.files import shareable
from circuitkit.workflow.report import describe_performance
from circuitkit_algos.difference import diff
from circuitkit_algos.explanation.result import Explanation
from circuitkit_algos.report import diagram
from circuitkit_algos.report.finding import finding, mechanism
from circuitkit_algos.report.template import filled
from circuitkit_algos.report.view import MOST_EDGES, View

MOST_LISTED_EDGES, MOST_COMPONENTS = 20_000, 200
TABLE_ROWS, TABLE_COLUMNS = 24, 40
FIRST_SIZE = 400


def _table(circuit: Circuit, table: Table) -> dict[str, Any]:
    """Its strongest rows, and of those the strongest columns in their own order."""
    rows = table.values.abs().amax(1).argsort(descending=True, stable=True)[:TABLE_ROWS]
    strength = table.values[rows].abs().amax(0)
    columns = strength.argsort(descending=True, stable=True)[:TABLE_COLUMNS].sort().values
    if len(strength) > 8:
        columns = columns[strength[columns] > 0]
    return {
        "title": table.title,
        "rows": [table.rows[i] for i in rows] if table.rows else circuit.graph.names(rows),
        "columns": [table.columns[i] for i in columns],
        "values": table.values[rows][:, columns].tolist(),
    }


def _components(view: View) -> list[dict[str, Any]]:
    """The strongest that are kept, at a level which the picture of nodes cannot show."""
    circuit, graph = view.drawn, view.drawn.graph
    if view.has_edges or graph.level == "node":
        return []
    order = circuit.kept_indices()[:MOST_COMPONENTS]
    columns = graph.names(order), circuit.values[order].tolist(), graph.node_of[order].tolist()
    return [
        {"name": name, "score": score, "node": None if view.features else graph.nodes.names[node]}
        for name, score, node in zip(*columns, strict=True)
    ]


def _data(view: View) -> dict[str, Any]:
    """What the page's scripts draw."""
    counts, explanation = diagram.sizes(view, MOST_EDGES), view.explanation
    return {
        "noun": view.drawn.graph.noun,
        "hasScores": view.circuit.has_scores,
        "limit": view.colour_limit,
        "nodes": view.nodes,
        "edges": [[e.source, e.target, e.port, e.score] for e in view.edges(MOST_LISTED_EDGES)],
        "byNode": [diagram.by_node(view, count) for count in counts],
        "firstSize": max(0, sum(count <= FIRST_SIZE for count in counts) - 1),
        "byRole": diagram.by_role(view) if view.groups else None,
        "groups": view.groups,
        "colours": view.role_colours,
        "components": _components(view),
        "tables": [_table(view.drawn, table) for table in view.drawn.tables],
        "curve": view.report and view.report.get("curve"),
        "own": {
            "share": view.size / view.circuit.graph.size,
            "size": view.size,
            "faithfulness": view.faithfulness,
        },
        "explanation": explanation
        and {key: explanation[key] for key in ("nodes", "roles", "examples", "logit_lens")},
    }


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, str(shareable(value))


def _text(view: View) -> dict[str, Any]:
    """What the template writes."""
    origin, report, explanation = view.circuit.provenance, view.report, view.explanation
    is_own_model = report and not report.get("model_difference")
    performance = report["performance"] if report and is_own_model else origin.performance
    settings = origin.config | {
        "rows in discovery": len(origin.lines) or None,
        "precision used": origin.precision,
        "model fingerprint": origin.model_fingerprint,
        "data fingerprint": origin.data_fingerprint,
        "evaluation": report
        and {key: report[key] for key in ("model", "task", "precision")} | report["settings"],
        "explanation": explanation
        and {key: explanation[key] for key in ("model", "task", "precision", "num_examples")},
        "version": origin.versions,
    }
    notes = (note for each in (report, explanation) if each for note in each["notes"])
    return {
        "view": view,
        "finding": finding(view),
        "mechanism": mechanism(view),
        "performance": performance and describe_performance(performance),
        "problem": report["undefined"] if report else performance.get("problem"),
        "examples": report["examples"] if report else origin.examples,
        "notes": list(dict.fromkeys([*origin.notes, *notes])),
        "settings": list(_flattened(settings)),
    }


def _view_of(other: Any) -> View:
    if isinstance(other, View):
        return other
    if isinstance(other, Circuit):
        return View(other)
    if isinstance(other, Report):
        return View(other.circuit, other)
    if isinstance(other, Explanation):
        return View(other.circuit, None, other)
    raise InputError("`beside` takes a circuit, or its report or explanation")


def render(
    circuit: Circuit,
    report: Report | None,
    explanation: Explanation | None = None,
    beside: View | Circuit | Report | Explanation | None = None,
    outcomes: Sequence[Outcome] = (),
) -> str:
    """Return the whole page. `outcomes` are what was done with the circuit."""
    views, difference = [View(circuit, report, explanation)], None
    if beside is not None:
        views.append(_view_of(beside))
        other = views[1].circuit
        if circuit.graph.nodes.names == other.graph.nodes.names:
            difference = diff(circuit, other, evaluate=False, monitor=Monitor(quiet=True)).lines
    return filled(
        "circuit.html",
        parts=list(map(_text, views)),
        difference=difference,
        outcomes=outcomes,
        data=to_plain(list(map(_data, views))),
    )
