"""The built-in sources, metrics and tasks. This module lists them without importing torch."""

from circuitkit import Metric, NamedTask, Source, hookimpl
from circuitkit_tasks.sources.hub import HubOptions
from circuitkit_tasks.sources.text_file import FileOptions


@hookimpl
def circuitkit_sources() -> list[Source]:
    home = "circuitkit_tasks.sources"
    return [
        Source(
            "csv", f"{home}.csv_file:read", options=FileOptions, summary="A table with a header"
        ),
        Source(
            "jsonl",
            f"{home}.jsonl_file:read",
            options=FileOptions,
            summary="A JSON object on each line",
        ),
        Source(
            "hf",
            f"{home}.hub:read",
            options=HubOptions,
            summary="A Hugging Face data set or its folder",
        ),
    ]


@hookimpl
def circuitkit_metrics() -> list[Metric]:
    home = "circuitkit_tasks.metrics"
    return [
        Metric("logit_diff", f"{home}:logit_diff", summary="The answer's logit minus the foil's"),
        Metric(
            "prob_diff", f"{home}:prob_diff", summary="The answer's probability minus the foil's"
        ),
        Metric(
            "logprob",
            f"{home}:logprob",
            summary="The whole answer's log-probability",
            reads="answer",
        ),
        Metric(
            "kl",
            f"{home}:negative_kl",
            summary="Minus the KL divergence from the clean run",
            reads="answer",
            flat_at_clean=True,
        ),
        Metric(
            "accuracy",
            f"{home}:accuracy",
            summary="Whether the answer beats the foil",
            differentiable=False,
        ),
    ]


@hookimpl
def circuitkit_tasks() -> list[NamedTask]:
    home = "circuitkit_tasks.generated"
    return [NamedTask("ioi", f"{home}.ioi:IOI", summary="Indirect object identification")]
