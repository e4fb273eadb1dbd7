"""Reach a renderer plugin, to write a page or show one in a notebook."""

import html
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError
from circuitkit.graph.scored import ScoredGraph
from circuitkit.plugins import defaults
from circuitkit.plugins.offers import Renderer
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import write_files


def find_renderer(path: Path, extras: Iterable[str] = ()) -> Renderer:
    """Return the renderer for a file's suffix, which must take these keywords."""
    renderer = registry().find(Renderer, path.suffix.removeprefix(".").lower())
    if unknown := [key for key in extras if key not in renderer.extras]:
        raise InputError(f"A {path.suffix} file cannot be given `{unknown[0]}=`")
    return renderer


def write_page(
    path: Path, circuit: ScoredGraph, report: Mapping[str, Any] | None, **extras: Any
) -> None:
    """Write a circuit and its report, in the format that the path's suffix names."""
    extras = {key: value for key, value in extras.items() if value is not None}
    contents = find_renderer(path, extras).load()(circuit, report, **extras)
    write_files({path: contents.encode() if isinstance(contents, str) else contents})


def framed(page: str) -> str:
    """Return a page in a frame, so that its styles and scripts stay out of a notebook's."""
    frame = 'sandbox="allow-scripts allow-downloads" width="100%" height="900" frameborder="0"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def inline_page(circuit: ScoredGraph, report: Mapping[str, Any] | None, **extras: Any) -> str:
    """Return a circuit's page for a notebook."""
    return framed(registry().find(Renderer, defaults.RENDERER).load()(circuit, report, **extras))
