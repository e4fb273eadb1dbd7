"""Announces what this plugin offers. It imports no torch, so that listing plugins stays quick."""

import attrs

from circuitkit import (
    Algorithm,
    Application,
    Corruption,
    Family,
    Metric,
    NamedTask,
    Pillar,
    Renderer,
    Source,
    at_least,
    hookimpl,
)


@attrs.frozen
class NormOptions:
    power: float = attrs.field(default=2.0, validator=at_least(1))


@attrs.frozen
class LinesOptions:
    path: str


@attrs.frozen
class SwapOptions:
    words: tuple[str, ...] = ("France", "Italy", "Spain")


@attrs.frozen
class BoostOptions:
    factor: float = 1.5


@hookimpl
def circuitkit_algorithms() -> list[Algorithm]:
    return [
        Algorithm(
            "example-norm",
            "circuitkit_example.tensors:change_norm",
            summary="How far each component's output moves when it is ablated",
            options=NormOptions,
            levels=("node", "neuron"),
        )
    ]


@hookimpl
def circuitkit_metrics() -> list[Metric]:
    return [Metric("example-logit", "circuitkit_example.tensors:answer_logit", reads="answer")]


@hookimpl
def circuitkit_sources() -> list[Source]:
    return [Source("example-lines", "circuitkit_example.text:read_lines", options=LinesOptions)]


@hookimpl
def circuitkit_corruptions() -> list[Corruption]:
    return [Corruption("example-swap", "circuitkit_example.text:SwapWord", options=SwapOptions)]


@hookimpl
def circuitkit_tasks() -> list[NamedTask]:
    return [
        NamedTask("example_task", "circuitkit_example.text:NEXT_DAY"),
        NamedTask("example_file_task", "circuitkit_example.text:OPPOSITES"),
    ]


@hookimpl
def circuitkit_families() -> list[Family]:
    return [Family("starcoder2", summary="StarCoder2", mlp_out="mlp.c_proj")]


@hookimpl
def circuitkit_pillars() -> list[Pillar]:
    return [
        Pillar("example-top", "circuitkit_example.results:strongest_half", keys=("half_score",))
    ]


@hookimpl
def circuitkit_renderers() -> list[Renderer]:
    return [Renderer("txt", "circuitkit_example.results:as_text")]


@hookimpl
def circuitkit_applications() -> list[Application]:
    return [Application("example-boost", "circuitkit_example.results:boost", options=BoostOptions)]
