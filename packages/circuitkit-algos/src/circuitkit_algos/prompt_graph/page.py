"""A prompt's graph as a page, with tokens along one axis and layers along the other."""

import heapq
from typing import Any

from circuitkit.config.conversion import to_plain
from circuitkit_algos.prompt_graph.result import GraphNode, PrunedGraph
from circuitkit_algos.report.template import filled

SIZES = (25, 50, 100, 200, 400)
EDGES_PER_NODE, LISTED_EDGES = 3, 20_000
MARK, STEP, ROW, GAP, LEFT, BOTTOM, LETTER = 13, 17, 25, 16, 46, 80, 7


def _arrow(source: dict[str, Any], target: dict[str, Any], weight: float) -> dict[str, Any]:
    (x0, y0), (x1, y1) = (
        (source["x"], source["y"] - MARK / 2),
        (target["x"], target["y"] + MARK / 2),
    )
    middle, bow = (y0 + y1) / 2, min(30, (y0 - y1) / 8) * (abs(x1 - x0) < STEP) * (y0 - y1 > ROW)
    points = [(x0, y0), (x0 + bow, middle), (x1 + bow, middle), (x1, y1 + 4)]
    return {
        "source": source["id"],
        "target": target["id"],
        "score": weight,
        "points": points,
        "tip": (x1, y1),
    }


def _diagram(graph: PrunedGraph, count: int) -> dict[str, Any]:
    """The most influential units and errors, with the tokens that they read and the logits."""
    units, errors = ([n for n in graph.nodes.values() if n.kind == k] for k in ("unit", "error"))
    names = {node.name for node in (*units[:count], *errors[: count // 8], *graph.logits)}
    into = (e for e in graph.edges if e[1] in names and (e[0] in names or e[0].startswith("token")))
    edges = heapq.nlargest(EDGES_PER_NODE * count, into, lambda e: abs(e[2]) * graph.worth[e[1]])
    nodes = [graph.nodes[name] for name in names | {source for source, _, _ in edges}]
    cells: dict[tuple[int, int], list[GraphNode]] = {}
    for node in sorted(nodes, key=lambda node: -node.influence):
        cells.setdefault((node.position, node.layer), []).append(node)
    layers = sorted({layer for _, layer in cells}, reverse=True)
    positions = sorted({position for position, _ in cells})
    if len(graph.tokens) <= 40:
        positions = list(range(len(graph.tokens)))

    def width_of(node: GraphNode) -> float:
        return LETTER * len(repr(node.label)) + 8 if node.kind == "logit" else MARK

    boxes, notes, left = {}, [], float(LEFT)
    for position in positions:
        widths = {
            layer: sum(width_of(node) + STEP - MARK for node in cells.get((position, layer), []))
            for layer in layers
        }
        centre = left + (width := max(STEP, *widths.values())) / 2
        for row, layer in enumerate(layers):
            x = centre - widths[layer] / 2
            for node in cells.get((position, layer), []):
                own = width_of(node)
                label = repr(node.label) if node.kind == "logit" else ""
                place = {
                    "x": x + own / 2,
                    "y": ROW * (row + 0.5),
                    "width": own,
                    "height": MARK + 4 * bool(label),
                }
                boxes[node.name] = {"id": node.name, "label": label, "kind": node.kind, **place}
                x += own + STEP - MARK
        text = graph.tokens[position].replace("\n", "↵")[:14]
        notes.append({"x": centre, "y": ROW * len(layers) + 6, "text": text, "angle": -50})
        left += width + GAP
    last = graph.logits[0].layer
    for row, layer in enumerate(layers):
        text = {-1: "token", last: "logit"}.get(layer, f"L{layer}")
        notes.append({"x": LEFT / 2 - 6, "y": ROW * (row + 0.5), "text": text})
    return {
        "title": f"The {min(count, len(units)):,} most influential of {len(units):,} {graph.noun}s",
        "boxes": list(boxes.values()),
        "arrows": [
            _arrow(boxes[source], boxes[target], weight) for source, target, weight in edges
        ],
        "notes": notes,
        "width": left,
        "height": ROW * len(layers) + BOTTOM,
    }


def render(graph: PrunedGraph, lines: dict[str, str], check: dict[str, Any] | None) -> str:
    """Return the whole page."""
    inner = sum(node.kind == "unit" for node in graph.nodes.values())
    counts = [size for size, smaller in zip(SIZES, (0, *SIZES), strict=False) if smaller <= inner]
    listed = heapq.nlargest(LISTED_EDGES, graph.edges, lambda e: abs(e[2]) * graph.worth[e[1]])
    data = {
        "noun": graph.noun,
        "tokens": graph.tokens,
        "nodes": graph.nodes,
        "edges": listed,
        "groups": graph.groups,
        "diagrams": [_diagram(graph, count) for count in counts],
        "checked": check["each"] if check else {},
    }
    return filled("prompt.html", graph=graph, lines=lines, data=to_plain(data))
