"""`run`, and the commands of single applications. All drive a `Pipeline`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from circuitkit.storage.files import check_writable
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


def _take_model_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: flags.pop(key) for key in (*MODEL_KEYS, "model", "task", "allow_other_weights")}


def _apply_and_export(
    name: str, artifact: str, output: str, settings: tuple[str, ...], **flags: Any
) -> None:
    of_model = _take_model_flags(flags)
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
@click.option("--size", metavar="SHARE", help="Or else this share of the original's bytes.")
@click.option("--speedup", metavar="X", help="Or else X times fewer products for a token.")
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
@click.option("--lora-rank", metavar="N", help="Default: 16.")
@click.option("--epochs", metavar="N", help="Over the general text. Default: 1.")
@click.option("--minutes", metavar="N", help="It ends by then. Default: 20.")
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


@click.command()
@click.option(
    "-cs", "--circuit-scores", "-a", "--artifact", "artifact", required=True, metavar="CIRCUIT"
)
@click.option(
    "-se", "--source-examples", "source", required=True, metavar="FILE", help="Has a text column."
)
@click.option(
    "-te", "--target-examples", "target", required=True, metavar="FILE", help="Texts to steer to."
)
@click.option("--coefficient", metavar="X", help="Multiplies the difference. Default: 1.")
@click.option("--strengths", metavar="X,Y", help="Others to measure at. Default: 0.5,1,2,4.")
@click.option("--threshold", metavar="SCORE", help="Leave weaker heads alone. Default: 0.")
@click.option("--top", metavar="N", help="Steer only the circuit's N strongest heads.")
@click.option("--top-k", metavar="N", help="How many heads are named. Default: 5.")
@click.option("-p", "--prompt", metavar="TEXT", help="To continue. Default: some source texts.")
@click.option("--metric", metavar="NAME", help="For the task. Default: its own.")
@click.option("--batch-size", metavar="N", help="The most texts in a pass.")
@click.option(
    "--baselines", "--analyze", is_flag=True, help="Also push at random heads, and at all."
)
@click.option("-o", "--output", default="results", metavar="FOLDER", help="Default: results.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set another option.")
@model_flags
def steer(artifact: str, output: str, settings: tuple[str, ...], **flags: Any) -> None:
    """Build a vector from one set of texts to another at a circuit's heads, and measure it."""
    of_model = _take_model_flags(flags)
    check_writable(Path(output, "steering.pt"))
    with monitored() as monitor:
        from circuitkit_algos.pipeline.stages import Pipeline

        pipeline = Pipeline.from_artifact(artifact, monitor=monitor, output_dir=output, **of_model)
        pipeline.steer(**flags | parse_settings(settings))
    _show_outcomes(pipeline)
