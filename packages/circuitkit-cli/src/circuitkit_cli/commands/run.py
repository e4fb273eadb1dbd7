"""`run`, and the commands of single applications. All drive a `Pipeline`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import rich_click as click

from circuitkit.workflow.plans.flat import MODEL_KEYS
from circuitkit_algos.pipeline.file import read_pipeline
from circuitkit_cli.display import monitored, say, show_circuit, show_lines, show_report, table
from circuitkit_cli.flags import model_flags, parse_settings

if TYPE_CHECKING:
    from circuitkit_algos.pipeline.stages import Pipeline


def _show_outcomes(pipeline: "Pipeline") -> None:
    for outcome in pipeline.outcomes:
        say()
        show_lines(outcome.lines)
        if outcome.effects:
            table(["", "Before", "After"], outcome.table(), numbers=["Before", "After"])
    say("\n" + "\n".join(f"Wrote {path}" for path in pipeline.written))


@click.command()
@click.argument("pipeline_file", metavar="PIPELINE.yaml")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a key, such as discovery.level=edge.",
)
def run(pipeline_file: str, settings: tuple[str, ...]) -> None:
    """Run a pipeline: discover, evaluate, prune and export. A rerun reuses what is unchanged."""
    plan = read_pipeline(pipeline_file, parse_settings(settings))
    with monitored() as monitor:
        from circuitkit_algos.pipeline.stages import Pipeline

        pipeline = Pipeline.run(plan, monitor=monitor)
    show_circuit(pipeline.circuit)
    if pipeline.report:
        say()
        show_report(pipeline.report)
    _show_outcomes(pipeline)


def _application_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of every command that applies a circuit and writes a checkpoint."""
    flags = (
        click.option("-o", "--output", required=True, metavar="FOLDER", help="For the checkpoint."),
        click.option("--text", metavar="FILE", help="General text to fit on. Default: our prose."),
        click.option("--text-tokens", metavar="N", help="How much of it."),
        click.option("--guide", metavar="GUIDE", help="circuit, none or random."),
        click.option("--baselines", is_flag=True, help="Also measure under the other two guides."),
        click.option(
            "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set another option."
        ),
    )
    command = model_flags(command)
    for flag in reversed(flags):
        command = flag(command)
    return command


def _apply_and_export(
    name: str, artifact: str, output: str, settings: tuple[str, ...], **flags: Any
) -> None:
    of_model = {
        key: flags.pop(key) for key in (*MODEL_KEYS, "model", "task", "allow_other_weights")
    }
    with monitored() as monitor:
        from circuitkit_algos.pipeline.stages import Pipeline

        pipeline = Pipeline.from_artifact(artifact, monitor=monitor, **of_model)
        pipeline.check_export(output)
        getattr(pipeline, name)(**flags | parse_settings(settings)).export(output)
    _show_outcomes(pipeline)


@click.command()
@click.option("-a", "--artifact", required=True, metavar="CIRCUIT", help="The scores to prune by.")
@click.option(
    "-s", "--sparsity", metavar="FRACTION", help="Fraction removed. Default: the circuit's."
)
@click.option("--scope", metavar="SCOPE", help="heads, mlp or both. Default: the circuit's.")
@click.option("--protect-layers", metavar="I,J", help="Layers to leave as they are.")
@click.option("--repair", metavar="METHOD", help="least-squares (default) or none.")
@_application_flags
def prune(**flags: Any) -> None:
    """Remove what a circuit needs least, repair the rest, and write a stock checkpoint."""
    _apply_and_export("prune", **flags)


@click.command()
@click.option("-p", "--pruned-model", "pruned", required=True, metavar="FOLDER")
@click.option(
    "-c", "--circuit-scores", "-a", "--artifact", "artifact", required=True, metavar="CIRCUIT"
)
@click.option("--lora-rank", metavar="N", help="Default: 8.")
@click.option("--epochs", metavar="N", help="Over the general text. Default: 3.")
@click.option("--minutes", metavar="N", help="Training ends by then. Default: 20.")
@click.option("--learning-rate", metavar="RATE", help="Default: 0.001.")
@click.option("--batch-size", metavar="N", help="Passages of 128 tokens. Default: 4.")
@click.option("--score-threshold", metavar="SCORE", help="Leave weaker layers alone. Default: 0.")
@_application_flags
def heal(**flags: Any) -> None:
    """Distil the original model into a pruned checkpoint, and write a new one."""
    _apply_and_export("heal", **flags)


@click.command()
@click.option("-a", "--artifact", required=True, metavar="CIRCUIT", help="Its model and task.")
@click.option("--bits", metavar="N", help="From 2 to 8. Default: 4.")
@click.option("--high-fraction", metavar="SHARE", help="Of the weights, at 8 bits. Default: 0.3.")
@click.option("--size", metavar="SHARE", help="Of the original's bytes, in place of that.")
@click.option("--protect-layers", metavar="I,J", help="Layers to leave as they are.")
@click.option("--backend", hidden=True)
@_application_flags
def quantize(**flags: Any) -> None:
    """Round a model's weights, and write them as compressed-tensors."""
    _apply_and_export("quantize", **flags)
