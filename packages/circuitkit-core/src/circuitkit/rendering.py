"""Reach a renderer plugin, to write a page or show one in a notebook."""

import html
from pathlib import Path
from typing import TYPE_CHECKING

from circuitkit.files import write_files
from circuitkit.hookspecs import Renderer
from circuitkit.plugins import registry

if TYPE_CHECKING:
    from circuitkit.circuit import Circuit
    from circuitkit.report import Report


def find_renderer(path: Path) -> Renderer:
    return registry().find(Renderer, path.suffix.removeprefix(".").lower())


def write_page(path: Path, circuit: "Circuit", report: "Report | None") -> None:
    write_files({path: find_renderer(path).load()(circuit, report).encode()})


def inline_page(circuit: "Circuit", report: "Report | None") -> str:
    """In a frame, so that the page's styles and scripts stay out of the notebook's."""
    page = html.escape(registry().find(Renderer, "html").load()(circuit, report))
    frame = 'sandbox="allow-scripts allow-downloads" width="100%" height="900" frameborder="0"'
    return f'<iframe {frame} srcdoc="{page}"></iframe>'
