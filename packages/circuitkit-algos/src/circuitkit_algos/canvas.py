"""What every figure shares: its style, its colours, and how it becomes a file."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a token may hold a dollar sign
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # text stays text, which journals ask for
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MOST_TICKS, LONGEST_LABEL = 48, 40


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw in our style meanwhile, and leave the caller's as it was."""
    with mpl.rc_context(STYLE):
        yield


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of this many inches, which pyplot knows nothing of."""
    return Figure((width, height), layout="constrained")


def contents(figure: Figure, suffix: str) -> bytes:
    """Return a figure's file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.removeprefix("."), dpi=200, bbox_inches="tight")
    return buffer.getvalue()


def printable(text: str) -> str:
    """Return a label with no control characters, which an SVG file may not hold."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return shown if len(shown) <= LONGEST_LABEL else f"{shown[: LONGEST_LABEL - 1]}…"


def heatmap(
    axes: Axes,
    values: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    legend: str,
    limit: float | None = None,
    is_signed: bool = True,
) -> None:
    """Draw [row, column] values as vector cells, from the bottom up. NaN is left blank."""
    values = np.ma.masked_invalid(np.asarray(values, float))
    limit = limit or float(np.abs(values).max()) or 1
    colours = "RdBu" if is_signed else "Oranges"
    mesh = axes.pcolormesh(values, cmap=colours, vmin=-limit * is_signed, vmax=limit)
    for axis, labels in ((axes.yaxis, rows), (axes.xaxis, columns)):
        shown = range(0, len(labels), -(-len(labels) // MOST_TICKS))
        axis.set_ticks([index + 0.5 for index in shown], [printable(labels[i]) for i in shown])
    if max(map(len, columns)) > 3:
        axes.tick_params("x", labelrotation=90)
    bar: Any = axes.figure.colorbar(mesh, ax=axes, label=legend)
    bar.solids.set(rasterized=False, edgecolor="face")
