"""Announces what this plugin offers. It imports no torch, so that listing plugins stays quick."""

import attrs

from circuitkit import (
    Algorithm,
    Application,
    Command,
    Corruption,
    Family,
    Format,
    Level,
    Metric,
    NamedTask,
    Pillar,
    Renderer,
    Selector,
    Source,
    at_least,
    hookimpl,
)


@attrs.frozen
class NormOptions:
    """The options of `example-norm`."""

    power: float = attrs.field(default=2.0, validator=at_least(1))


@attrs.frozen
class LinesOptions:
    """The options of `example-lines`."""

    path: str


@attrs.frozen
class SwapOptions:
    """The options of `example-swap`."""

    words: tuple[str, ...] = ("France", "Italy", "Spain")


@attrs.frozen
class BoostOptions:
    """The options of `example-boost`."""

    factor: float = 1.5


@attrs.frozen
class AboveOptions:
    """The options of `example-above`."""

    above: float = attrs.field(validator=at_least(0))


@hookimpl
def circuitkit_interface() -> int:
    """Say which version of the interface this plugin needs."""
    return 2  # the first version that has levels, selectors, formats and commands


@hookimpl
def circuitkit_levels() -> list[Level]:
    """Offer this plugin's levels."""
    return [Level("example-layer", "circuitkit_example.layers:Layers", summary="Whole layers")]


@hookimpl
def circuitkit_selectors() -> list[Selector]:
    """Offer this plugin's selectors."""
    return [Selector("example-above", "circuitkit_example.results:above", options=AboveOptions)]


@hookimpl
def circuitkit_formats() -> list[Format]:
    """Offer this plugin's formats."""
    home = "circuitkit_example.score_table"
    return [Format("example-table", f"{home}:read", suffixes=(".tsv",), writer=f"{home}:write")]


@hookimpl
def circuitkit_commands() -> list[Command]:
    """Offer this plugin's commands."""
    target = "circuitkit_example.command:count"
    return [Command("example-count", target, summary="Count a circuit's components")]


@hookimpl
def circuitkit_algorithms() -> list[Algorithm]:
    """Offer this plugin's algorithms."""
    return [
        Algorithm(
            "example-norm",
            "circuitkit_example.tensors:change_norm",
            summary="How far each component's output moves when it is ablated",
            options=NormOptions,
            levels=("node", "neuron", "example-layer"),
        )
    ]


@hookimpl
def circuitkit_metrics() -> list[Metric]:
    """Offer this plugin's metrics."""
    return [Metric("example-logit", "circuitkit_example.tensors:answer_logit", reads="answer")]


@hookimpl
def circuitkit_sources() -> list[Source]:
    """Offer this plugin's sources."""
    return [Source("example-lines", "circuitkit_example.text:read_lines", options=LinesOptions)]


@hookimpl
def circuitkit_corruptions() -> list[Corruption]:
    """Offer this plugin's corruption strategies."""
    return [Corruption("example-swap", "circuitkit_example.text:SwapWord", options=SwapOptions)]


@hookimpl
def circuitkit_tasks() -> list[NamedTask]:
    """Offer this plugin's tasks."""
    return [
        NamedTask("example_task", "circuitkit_example.text:NEXT_DAY"),
        NamedTask("example_file_task", "circuitkit_example.text:OPPOSITES"),
    ]


@hookimpl
def circuitkit_families() -> list[Family]:
    """Offer this plugin's families."""
    return [Family("starcoder2", summary="StarCoder2", mlp_out="mlp.c_proj")]


@hookimpl
def circuitkit_pillars() -> list[Pillar]:
    """Offer this plugin's pillars."""
    return [
        Pillar("example-top", "circuitkit_example.results:strongest_half", keys=("half_score",))
    ]


@hookimpl
def circuitkit_renderers() -> list[Renderer]:
    """Offer this plugin's renderers."""
    return [Renderer("txt", "circuitkit_example.results:as_text")]


@hookimpl
def circuitkit_applications() -> list[Application]:
    """Offer this plugin's applications."""
    home = "circuitkit_example.results"
    return [
        Application("example-boost", f"{home}:boost", options=BoostOptions),
        Application("example-silence", f"{home}:silence", edits="activations"),
    ]
