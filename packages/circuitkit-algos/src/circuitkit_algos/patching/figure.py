"""Patching's tables as heatmaps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from circuitkit_algos.canvas import contents, heatmap, new_figure, styled
from circuitkit_algos.patching.tables import PatchTable

MOST_ROWS = 30


def _by_layer_and_head(axes: Axes, table: PatchTable) -> None:
    heads = 1 + max(label.head or 0 for label in table.labels)
    has_others = any(label.head is None for label in table.labels)
    layers = sorted({label.layer for label in table.labels})
    values = np.zeros((len(layers), heads + has_others))
    is_filled = np.zeros_like(values, bool)
    for label, effect in zip(table.labels, table.effect[:, 0].tolist(), strict=True):
        cell = layers.index(label.layer), heads if label.head is None else label.head
        values[cell], is_filled[cell] = values[cell] + effect, True
    rows = ["input" if layer < 0 else str(layer) for layer in layers]
    columns = [*map(str, range(heads)), *["MLP"] * has_others]
    heatmap(axes, np.where(is_filled, values, np.nan), rows, columns, table.unit)
    axes.set(xlabel="head", ylabel="layer")


def _draw(axes: Axes, table: PatchTable) -> None:
    has_heads, title = any(label.head is not None for label in table.labels), ""
    if has_heads and len(table.positions) == 1:
        _by_layer_and_head(axes, table)
    else:
        rows = np.arange(len(table.labels))
        if has_heads and len(rows) > MOST_ROWS:
            rows = np.sort(table.effect.abs().amax(1).topk(MOST_ROWS).indices.numpy())
            title = f"\nthe {MOST_ROWS} strongest rows of {len(table.labels):,}"
        names = [table.labels[row].name for row in rows]
        heatmap(axes, table.effect[rows.tolist()], names, table.positions, table.unit)
        axes.set(xlabel="position")
    axes.set_title(f"{table.site}, {table.direction}{title}", wrap=True)


@styled()
def patching_figure(tables: Sequence[PatchTable], suffix: str) -> bytes:
    """Return a file with a panel for each table."""
    across = min(2, len(tables))
    down = -(-len(tables) // across)
    width = max(5, 2.5 + 0.16 * min(48, len(tables[0].positions)))
    figure = new_figure(width * across, 5.2 * down)
    for index, table in enumerate(tables, 1):
        _draw(figure.add_subplot(down, across, index), table)
    return contents(figure, suffix)
