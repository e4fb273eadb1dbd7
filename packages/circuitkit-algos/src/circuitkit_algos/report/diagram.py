"""Place a circuit's boxes and route its arrows around them, with Graphviz.

Only sizes and numbers go to Graphviz. The page and the figures draw the result, text and all.
Lengths are in points, from the top left.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

import attrs
import pygraphviz

from circuitkit_algos.report.view import Edge, View

Point = tuple[float, float]
POINTS_PER_INCH = 72
LETTER, BOLD_LETTER, CHIP_HEIGHT, GAP, TITLE_HEIGHT = 6.8, 7.4, 22, 4, 20
CHIPS_ACROSS, MOST_CHIPS = 5, 30
SIZES = (10, 20, 50, 100, 200, 500)
"""The smaller pictures that are offered beside the whole one."""
CROWDED = 150
QUICK_LAYOUT = {"nslimit": 0.5, "mclimit": 0.1, "splines": "polyline"}
"""For a picture with more arrows than that."""
LEAST_ARROW = 0.03
"""Between groups, an arrow is drawn if it has this share of the strongest one's score."""


@attrs.define
class Box:
    """A node, or a group of them. `x` and `y` are its centre."""

    label: str
    width: float
    height: float
    role: str | None = None
    members: list["Box"] = attrs.Factory(list)
    x: float = 0
    y: float = 0
    id: str | None = None
    """A node's whole name."""

    @classmethod
    def of_node(cls, name: str, role: str | None = None) -> "Box":
        """Return one that fits a node's name."""
        label = name.replace("blocks.", "").replace("hook_", "")
        return cls(label, LETTER * max(5, len(label)) + 10, CHIP_HEIGHT, role, id=name)


@attrs.define
class Arrow:
    """An edge, or the sum of those between two groups."""

    source: str
    target: str
    score: float
    port: str = ""
    count: int = 1
    points: list[Point] = attrs.Factory(list)
    """A start, and then three points for each cubic Bézier piece."""
    tip: Point = (0, 0)


@attrs.frozen
class Diagram:
    """One picture."""

    title: str
    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float


def _route(arrow: Arrow, spline: str, height: float) -> None:
    """Read Graphviz's spline, in which `e,x,y` or `s,x,y` is the tip at its end or its start."""
    tip, *points = (part.split(",") for part in spline.split())
    arrow.tip, *arrow.points = (
        (round(float(x), 1), round(height - float(y), 1)) for *_, x, y in (tip, *points)
    )
    if tip[0] == "s":
        arrow.points.reverse()


def _laid_out(title: str, rows: Sequence[list[Box]], arrows: list[Arrow], ranked: bool) -> Diagram:
    """`rows` go from the bottom up. Unless they are `ranked`, they only say which way is up."""
    is_crowded = len(arrows) > CROWDED
    effort = QUICK_LAYOUT if is_crowded else {"nslimit": 2, "mclimit": 0.5}
    graph = pygraphviz.AGraph(
        directed=True, strict=False, rankdir="BT", ranksep=0.3 if ranked else 0.5, **effort
    )
    graph.graph_attr.update(nodesep=0.25 if not ranked else 0.045 if is_crowded else 0.08)
    graph.node_attr.update(shape="box", fixedsize=True, label="")
    graph.edge_attr.update(arrowsize=0.6)
    boxes = [box for row in rows for box in row]
    number = {box.label: index for index, box in enumerate(boxes)}
    for index, box in enumerate(boxes):
        # The margin keeps arrows that pass from touching it.
        width, height = ((size + GAP) / POINTS_PER_INCH for size in (box.width, box.height))
        graph.add_node(index, width=width, height=height)
    if ranked:
        for index, row in enumerate(rows):
            graph.add_node(f"row {index}", width=0, height=0)
            graph.add_subgraph([f"row {index}", *(number[box.label] for box in row)], rank="same")
        for lower, upper in itertools.pairwise(range(len(rows))):
            graph.add_edge(f"row {lower}", f"row {upper}", style="invis")
    largest, ends = max((abs(arrow.score) for arrow in arrows), default=0) or 1, []
    for key, arrow in enumerate(arrows):
        first, second = number[arrow.source], number[arrow.target]
        ends.append((min(first, second), max(first, second), str(key)))
        weight = 1 + round(9 * abs(arrow.score) / largest)  # a strong arrow is kept straighter
        graph.add_edge(*ends[-1], weight=weight, dir="forward" if first < second else "back")
    graph.layout("dot")
    width, height = map(float, graph.graph_attr["bb"].split(",")[2:])
    for index, box in enumerate(boxes):
        x, y = map(float, graph.get_node(index).attr["pos"].split(","))
        box.x, box.y = x, height - y
        for member in box.members:
            member.x, member.y = member.x + box.x, member.y + box.y
    for arrow, edge in zip(arrows, ends, strict=True):
        _route(arrow, graph.get_edge(*edge).attr["pos"], height)
    return Diagram(title, boxes, arrows, width, height)


def by_node(view: View, count: int) -> Diagram:
    """Draw the strongest edges or, at any other level, nodes. Each site has a row."""
    edges, total, noun = view.edges(count), len(view.kept_nodes), "nodes"
    names = view.drawable[:count]
    if view.features:
        total, noun = len(view.drawn), "components"
    if view.has_edges:
        names = list(dict.fromkeys(end for edge in edges for end in (edge.source, edge.target)))
        total, noun = len(view.drawn), "edges"
    names.sort(key=lambda name: (view.depth(name), view.role_of(name) or "", len(name), name))
    rows = [
        [Box.of_node(name, view.role_of(name)) for name in row]
        for _, row in itertools.groupby(names, view.depth)
    ]
    arrows = [Arrow(edge.source, edge.target, edge.score, edge.port) for edge in edges]
    title = f"All {total:,}" if count >= total else f"The {count:,} strongest of {total:,}"
    return _laid_out(f"{title} {noun}", rows, arrows, ranked=True)


def sizes(view: View, most: int) -> list[int]:
    """Return the counts that the page can draw, which rise by like factors."""
    whole = min(most, len(view.drawn) if view.has_edges else len(view.drawable))
    return [size for size in SIZES if 1.25 * size < whole] + [whole]


def _group_box(label: str, names: list[str], role: str | None) -> Box:
    chips = [Box.of_node(name, role) for name in names[:MOST_CHIPS]]
    label = label[0].upper() + label[1:].replace("blocks.", "").replace("hook_", "")
    label += f" ({len(chips)} of {len(names)})" * (len(names) > len(chips))
    step, across = max(chip.width for chip in chips) + GAP, min(len(chips), CHIPS_ACROSS)
    height = TITLE_HEIGHT + -(-len(chips) // across) * (CHIP_HEIGHT + GAP) + GAP
    for index, chip in enumerate(chips):
        row, column = divmod(index, across)
        chip.x = (column - (across - 1) / 2) * step
        chip.y = TITLE_HEIGHT + (row + 0.5) * (CHIP_HEIGHT + GAP) - height / 2
    return Box(label, max(across * step, BOLD_LETTER * len(label)) + 2 * GAP, height, role, chips)


def _between_groups(edges: list[Edge], box_of: dict[str, str]) -> list[Arrow]:
    sums: dict[tuple[str, str], float] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for edge in edges:
        source, target = box_of.get(edge.source), box_of.get(edge.target)
        if source and target and source != target:
            sums[source, target] = sums.get((source, target), 0) + edge.score
            counts[source, target] += 1
    least = LEAST_ARROW * max(map(abs, sums.values()), default=0)
    strongest_at: dict[
        tuple[str, str], tuple[str, str]
    ] = {}  # so that no box is left with no arrow
    for pair in sorted(sums, key=lambda pair: abs(sums[pair])):
        strongest_at |= {("from", pair[0]): pair, ("to", pair[1]): pair}
    return [
        Arrow(*pair, score, count=counts[pair])
        for pair, score in sums.items()
        if abs(score) >= least or pair in strongest_at.values()
    ]


def by_role(view: View) -> Diagram:
    """Draw the whole circuit as its groups, with the edges between them summed."""
    boxes = [_group_box(group.label, group.members, group.role) for group in view.groups]
    box_of = {name: name for name in ("input", "logits")}
    for group, box in zip(view.groups, boxes, strict=True):
        box_of |= dict.fromkeys(group.members, box.label)
    arrows = _between_groups(view.edges(len(view.drawn)), box_of)
    middle = (
        [[box] for box in boxes] if arrows else [boxes[i : i + 2] for i in range(0, len(boxes), 2)]
    )
    rows = [[Box.of_node("input")], *middle, [Box.of_node("logits")]]
    title = f"All {len(view.kept_nodes):,} nodes, by role"
    if view.features:
        title = f"The {len(view.features):,} strongest of {len(view.drawn):,} components, by role"
    return _laid_out(title, rows, arrows, ranked=not arrows)
