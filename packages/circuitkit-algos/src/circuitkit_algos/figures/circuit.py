"""The figures of a circuit, its evaluation and its explanation."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from circuitkit import Circuit, InputError, Report
from circuitkit.errors import suggest
from circuitkit_algos.canvas import contents, heatmap, new_figure, styled
from circuitkit_algos.explanation.result import Explanation
from circuitkit_algos.figures.diagram import diagram_figure
from circuitkit_algos.report import diagram
from circuitkit_algos.report.view import HELPS, MOST_EDGES, NEUTRAL, View

MOST_HEADS = 30
RANKINGS = {
    "absolute": ("strongest first", "#1b9e77"),
    "signed": ("most helpful first", HELPS),
    "random": ("at random", NEUTRAL),
}


def _explanation(view: View) -> Explanation:
    if view.explanation is None:
        raise InputError("This figure needs the circuit's explanation, from `explain`")
    return view.explanation


def _graph(view: View) -> Figure:
    return diagram_figure(diagram.by_node(view, MOST_EDGES), view)


def _roles(view: View) -> Figure:
    _explanation(view)
    return diagram_figure(diagram.by_role(view), view)


def _heatmap(view: View) -> Figure:
    nodes, shape = view.drawn.graph.nodes, view.drawn.graph.shape
    experts = max(layer.experts for layer in shape.by_layer)
    columns = [*map(str, range(shape.heads)), *(f"E{i}" for i in range(experts)), "MLP"]
    values = np.full((shape.layers, len(columns)), np.nan)
    for name, place in zip(nodes.names[1:], nodes.place_in_site[1:], strict=True):
        column = {"A": place, "E": shape.heads + place, "M": -1}[name[0]]
        node = view.nodes[name]
        values[node["layer"], column] = (
            bool(node["kept"]) if node["score"] is None else node["score"]
        )
    figure = new_figure(min(14, 2 + 0.25 * len(columns)), min(12, 1.2 + 0.25 * shape.layers))
    axes, layers = figure.add_subplot(), list(map(str, range(shape.layers)))
    heatmap(axes, values, layers, columns, "score, on the heads' scale", view.colour_limit)
    axes.set(xlabel="head", ylabel="layer")
    return figure


def _curve(view: View) -> Figure:
    if not (view.report and (curve := view.report.get("curve"))):
        raise InputError("This figure needs an evaluation with the pillar `curve`")
    figure = new_figure(5, 3.4)
    axes, shares = figure.add_subplot(), [100 * share for share in curve["fractions"]]
    for key, (label, colour) in RANKINGS.items():
        if own := curve[key]:
            axes.plot(shares, own["faithfulness"], "o-", ms=3, color=colour, label=label)
            low, high = (np.array(own[end], float) for end in ("low", "high"))
            axes.fill_between(shares, low, high, color=colour, alpha=0.2, lw=0)
    if view.faithfulness is not None and view.size:
        share = 100 * view.size / view.circuit.graph.size
        axes.plot(share, view.faithfulness, "*", ms=13, color="#e08a00", label="this circuit")
    axes.axhline(1, color=NEUTRAL, ls=":", lw=1)
    axes.set(xscale="log", xlabel=f"share of {view.circuit.graph.noun} kept", ylabel="faithfulness")
    axes.set_xticks(shares, [f"{share:g}%" for share in shares])
    axes.minorticks_off()
    axes.legend()
    return figure


def _lens(view: View) -> Figure:
    if not (lens := _explanation(view)["logit_lens"]):
        raise InputError("This model has no logit lens")
    figure = new_figure(5, 4)
    upper, lower = figure.subplots(2, sharex=True)
    layers = range(-1, len(lens) - 1)
    for axes, key in ((upper, "lead"), (lower, "probability")):
        axes.plot(layers, [each[key] for each in lens], "o-", ms=3, color=HELPS)
        axes.axhline(0, color=NEUTRAL, ls=":", lw=1)
        axes.set_ylabel(f"answer's {key}")
    shown = layers[:: -(-len(layers) // 14)]
    lower.set_xticks(shown, ["input" if layer < 0 else str(layer) for layer in shown])
    lower.set_xlabel("after layer")
    return figure


def _attention(view: View) -> Figure:
    explanation = _explanation(view)
    heads = [name for name, entry in explanation.nodes.items() if entry.get("attention")]
    if not (heads := sorted(heads[:MOST_HEADS], key=view.depth)):
        raise InputError("The explanation has no head with an attention pattern")
    entries, places = [explanation.nodes[name] for name in heads], explanation["places"]
    values = [[entry["attention"].get(place, 0) for place in places] for entry in entries]
    rows = [f"{name} from {entry['acts_at']}" for name, entry in zip(heads, entries, strict=True)]
    figure = new_figure(3 + 0.28 * len(places), 1.6 + 0.18 * len(heads))
    heatmap(figure.add_subplot(), values, rows, places, "attention", 1, is_signed=False)
    return figure


FIGURES: dict[str, Callable[[View], Figure]] = {
    "graph": _graph,
    "roles": _roles,
    "heatmap": _heatmap,
    "curve": _curve,
    "lens": _lens,
    "attention": _attention,
}


@styled()
def _render(
    suffix: str,
    circuit: Circuit,
    report: Report | None,
    explanation: Explanation | None = None,
    figure: str = "graph",
) -> bytes:
    if figure not in FIGURES:
        raise InputError(f"There is no figure '{figure}'; {suggest(str(figure), FIGURES)}")
    return contents(FIGURES[figure](View(circuit, report, explanation)), suffix)


svg, pdf, png = (partial(_render, suffix) for suffix in ("svg", "pdf", "png"))
