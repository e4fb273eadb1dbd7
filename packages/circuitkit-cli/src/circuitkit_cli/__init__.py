"""The `circuitkit` command. Commands import torch only once their input has been checked."""

from circuitkit import Renderer, hookimpl


@hookimpl
def circuitkit_renderers() -> list[Renderer]:
    return [Renderer("html", "circuitkit_cli.page:render", summary="One page that works offline")]
