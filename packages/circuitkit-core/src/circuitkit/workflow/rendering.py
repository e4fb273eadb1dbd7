"""Reach a renderer plugin, to write a page or show one in a notebook."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circuitkit.graph.scored import ScoredGraph
from circuitkit.plugins import defaults
from circuitkit.plugins.offers import Renderer
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import write_files


def find_renderer(path: Path) -> Renderer:
    """Return the renderer for a file's suffix."""
    return registry().find(Renderer, path.suffix.removeprefix(".").lower())


def write_page(path: Path, circuit: ScoredGraph, report: Mapping[str, Any] | None) -> None:
    """Write a circuit and its report, in the format that the path's suffix names."""
    write_files({path: find_renderer(path).load()(circuit, report).encode()})


def inline_page(circuit: ScoredGraph, report: Mapping[str, Any] | None) -> str:
    """Return the page in a frame, so that its styles and scripts stay out of the notebook's."""
    page = html.escape(registry().find(Renderer, defaults.RENDERER).load()(circuit, report))
    frame = 'sandbox="allow-scripts allow-downloads" width="100%" height="900" frameborder="0"'
    return f'<iframe {frame} srcdoc="{page}"></iframe>'
