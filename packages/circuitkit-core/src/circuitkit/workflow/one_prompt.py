"""An experiment on one typed prompt, for traces and for generating text."""

from collections.abc import Iterable, Mapping
from typing import Any

from circuitkit.config.sections import DataParams
from circuitkit.data.example import Example, Target
from circuitkit.data.sample import Draw
from circuitkit.data.spans import as_spans
from circuitkit.data.task import Task
from circuitkit.engine.checks import check_experiment
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readout import Readout
from circuitkit.errors import InputError, Unusable
from circuitkit.graph.graph import Graph
from circuitkit.models.model import Model
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Preparer
from circuitkit.plugins.registry import registry
from circuitkit.workflow.rows import draw_rows

ANY_ANSWER = (Target((0,), ()),)


def _encoder(model: Model, prompt_format: Mapping[str, object]) -> Any:
    task = Task(name="prompt", rows=lambda _: (), **prompt_format)  # type: ignore[arg-type]
    return registry().find(Preparer, task.preparer).encoder_for(task, model)


def prompt_examples(
    model: Model, prompt_format: Mapping[str, object], prompts: Iterable[str]
) -> list[Example]:
    """Pose prompts as a task with these keys would. Their answers are arbitrary."""
    encoder = _encoder(model, prompt_format)
    try:
        return [Example(encoder.tokens(prompt), None, ANY_ANSWER) for prompt in prompts]
    except Unusable as fault:
        raise InputError(f"Cannot run {fault}") from None


def prompt_example(
    model: Model,
    prompt_format: Mapping[str, object],
    prompt: str,
    corrupted_prompt: str | None = None,
    spans: Mapping[str, str] | None = None,
) -> Example:
    """Pose a prompt as a task with these keys would. Its answer is arbitrary."""
    if not isinstance(prompt, str) or not isinstance(corrupted_prompt, str | None):
        raise InputError("Give one prompt, as text")
    encoder = _encoder(model, prompt_format)
    try:
        clean = encoder.tokens(prompt)
        corrupted = None if corrupted_prompt is None else encoder.tokens(corrupted_prompt)
        named = encoder.spans(prompt, as_spans(spans)) if spans else ()
    except Unusable as fault:
        raise InputError(f"Cannot run {fault}") from None
    return Example(clean, corrupted, ANY_ANSWER, named)


def means_experiment(model: Model, graph: Graph, task: Task, monitor: Monitor) -> Experiment:
    """Return the experiment whose `constants` are the means over some of a task's prompts."""
    sample = draw_rows(task, model, Draw(DataParams().num_examples), monitor)
    experiment = Experiment(model, sample.examples, Readout.right, monitor=monitor)
    return experiment.at(graph).but(intervention="mean")


def prompt_experiment(
    model: Model, graph: Graph, example: Example, means: Experiment | None = None
) -> Experiment:
    """Return the checked experiment. It patches, or else takes `means`, or else zeros."""
    constant = "mean" if means else "zero"
    experiment = Experiment(
        model,
        [example],
        Readout.right,
        intervention=constant if example.corrupted is None else "patching",  # type: ignore[arg-type]
        everywhere=True,
        part_of=means,
    ).at(graph)
    check_experiment(experiment)
    return experiment
