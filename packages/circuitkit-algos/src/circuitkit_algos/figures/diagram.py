"""A circuit's diagram as a figure, with its legend."""

import math

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, PathPatch, Polygon
from matplotlib.path import Path

from circuitkit_algos.report.diagram import POINTS_PER_INCH, Arrow, Box, Diagram
from circuitkit_algos.report.view import HELPS, NEUTRAL, OPPOSES, View

DASHES = {"q": "--", "k": ":"}
MARGIN = 4


def _pale(colour: str, strength: float) -> tuple[float, float, float]:
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(colour))
    return red, green, blue


def _draw_arrow(axes: Axes, arrow: Arrow, largest: float) -> None:
    colour, width = (
        OPPOSES if arrow.score < 0 else HELPS,
        0.5 + 4 * (abs(arrow.score) / largest) ** 0.5,
    )
    curve = Path(arrow.points, [Path.MOVETO, *[Path.CURVE4] * (len(arrow.points) - 1)])
    style = DASHES.get(arrow.port, "-")
    axes.add_artist(PathPatch(curve, fill=False, color=colour, lw=width, ls=style, alpha=0.65))
    (x, y), (tip_x, tip_y) = arrow.points[-1], arrow.tip
    half = (2 + 0.6 * width) / (math.dist((x, y), arrow.tip) or 1)
    dx, dy = (y - tip_y) * half, (tip_x - x) * half
    axes.add_artist(Polygon([arrow.tip, (x + dx, y + dy), (x - dx, y - dy)], color=colour, lw=0))


def _draw_box(axes: Axes, box: Box, view: View) -> None:
    colour, strength = view.role_colours.get(box.role or "", NEUTRAL), 0.1 if box.members else 0.3
    if not view.groups and (score := view.nodes.get(box.label, {}).get("score")):
        colour = OPPOSES if score < 0 else HELPS
        strength = 0.7 * min(1, abs(score) / view.colour_limit) ** 0.6
    left, top = box.x - box.width / 2, box.y - box.height / 2
    shape = "round,pad=0,rounding_size=5"
    fill = _pale(colour, strength)
    axes.add_artist(FancyBboxPatch((left, top), box.width, box.height, shape, fc=fill, ec=colour))
    y, weight = (top + 11, "bold") if box.members else (box.y, "normal")
    axes.text(box.x, y, box.label, ha="center", va="center", size=9.5, weight=weight)
    for member in box.members:
        _draw_box(axes, member, view)


def _legend(diagram: Diagram, view: View) -> list[Line2D | Patch]:
    signs = (("helps the answer", HELPS), ("opposes it", OPPOSES))
    handles: list[Line2D | Patch] = []
    if diagram.arrows and view.circuit.has_scores:
        handles += [Line2D([], [], color=colour, lw=3, label=text) for text, colour in signs]
    elif not view.groups and view.circuit.has_scores:
        handles += [Patch(color=_pale(colour, 0.6), label=text) for text, colour in signs]
    if any(arrow.port for arrow in diagram.arrows):
        ports = (("into a query", "--"), ("into a key", ":"), ("into a value, MLP or logits", "-"))
        handles += [Line2D([], [], color="black", ls=style, label=text) for text, style in ports]
    drawn = {box.role for box in diagram.boxes if not box.members}
    return handles + [
        Patch(fc=_pale(colour, 0.3), ec=colour, label=role.replace("_", " "))
        for role, colour in view.role_colours.items()
        if role in drawn
    ]


def diagram_figure(diagram: Diagram, view: View) -> Figure:
    """Draw it at one point for each of its own, so that every label fits its box."""
    width, height = diagram.width + 2 * MARGIN, diagram.height + 2 * MARGIN
    figure = Figure((width / POINTS_PER_INCH, height / POINTS_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-MARGIN, width - MARGIN), ylim=(height - MARGIN, -MARGIN), title=diagram.title)
    axes.set_axis_off()
    largest = max((abs(arrow.score) for arrow in diagram.arrows), default=0) or 1
    for arrow in reversed(diagram.arrows):
        _draw_arrow(axes, arrow, largest)
    for box in diagram.boxes:
        _draw_box(axes, box, view)
    if handles := _legend(diagram, view):
        axes.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3)
    return figure
