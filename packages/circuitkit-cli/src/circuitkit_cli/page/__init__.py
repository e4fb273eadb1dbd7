"""The HTML report. Users' text goes through the template's escaping, and never to Plotly."""

from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from circuitkit import Circuit, Report, Table
from circuitkit.files import shareable
from circuitkit_cli.display import describe_performance

MAX_EDGES = 1000
"""More than this cannot be told apart in one picture."""
TABLE_ROWS, TABLE_COLUMNS = 24, 40

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)


def _table_data(circuit: Circuit, table: Table) -> dict[str, Any]:
    """Its strongest rows, and of those the strongest columns in their own order."""
    rows = table.values.abs().amax(1).argsort(descending=True, stable=True)[:TABLE_ROWS]
    strength = table.values[rows].abs().amax(0)
    columns = strength.argsort(descending=True, stable=True)[:TABLE_COLUMNS].sort().values
    if len(strength) > 8:
        columns = columns[strength[columns] > 0]
    return {
        "rows": [table.rows[i] for i in rows] if table.rows else circuit.graph.names(rows),
        "columns": [table.columns[i] for i in columns],
        "values": table.values[rows][:, columns].tolist(),
    }


def _plot_data(circuit: Circuit, report: Report | None) -> dict[str, Any]:
    graph = circuit.graph
    columns = zip(
        graph.sources,
        graph.per_node(circuit.values).tolist(),
        graph.per_node(circuit.mask.long()).tolist(),
        graph.source_of.bincount().tolist(),
        # Neurons of opposite sign would cancel, and hide their node.
        graph.per_node(circuit.values.abs() if circuit.level == "neuron" else circuit.values)
        .abs()
        .tolist(),
        strict=True,
    )
    unscored = (
        set(graph.source_of[list(circuit.unscored)].tolist()) if graph.level != "edge" else ()
    )
    nodes = [
        {
            "name": name,
            "score": None if i in unscored else score,
            "kept": kept,
            "parts": parts,
            "size": size,
        }
        for i, (name, score, kept, parts, size) in enumerate(columns)
    ]
    edges = None
    if graph.level == "edge":
        order = circuit.ranking().argsort(descending=True, stable=True)
        order = order[(circuit.mask[order]) | (circuit.values[order] != 0)][:MAX_EDGES]
        edges = list(
            zip(
                graph.names(order),
                circuit.values[order].tolist(),
                circuit.mask[order].tolist(),
                strict=True,
            )
        )
    return {
        "layers": graph.shape.layers,
        "heads": graph.shape.heads,
        "noun": graph.noun,
        "nodes": nodes,
        "edges": edges,
        "kept": int(circuit.mask.sum()),
        "tables": [_table_data(circuit, table) for table in circuit.tables],
        "curve": report and report.get("curve"),
    }


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, str(shareable(value))


def render(circuit: Circuit, report: Report | None) -> str:
    origin = circuit.provenance
    is_own_model = report and not report.get("model_difference")
    performance = report["performance"] if report and is_own_model else origin.performance
    settings = origin.config | {
        "rows in discovery": len(origin.lines) or None,
        "precision used": origin.precision,
        "model fingerprint": origin.model_fingerprint,
        "data fingerprint": origin.data_fingerprint,
        "evaluation": report
        and {key: report[key] for key in ("model", "task", "precision")} | report["settings"],
        "version": origin.versions,
    }
    return _TEMPLATES.get_template("page.html").render(
        circuit=circuit,
        model=shareable(circuit.model_name) or (report and report["model"]),
        report=report,
        performance=performance and describe_performance(performance),
        problem=report["undefined"] if report else performance.get("problem"),
        examples=report["examples"] if report else origin.examples,
        notes=list(dict.fromkeys([*origin.notes, *(report["notes"] if report else ())])),
        settings=list(_flattened(settings)),
        data=_plot_data(circuit, report),
        plotly=get_plotlyjs(),
    )
