"""`run` and `prune`, which both drive a `Pipeline`."""

from typing import TYPE_CHECKING, Any

import rich_click as click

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


@click.command()
@click.option("-a", "--artifact", required=True, metavar="CIRCUIT", help="The scores to prune by.")
@click.option("-o", "--output", required=True, metavar="FOLDER", help="Where the checkpoint goes.")
@click.option(
    "-s", "--sparsity", metavar="FRACTION", help="Fraction removed. Default: the circuit's."
)
@click.option("--scope", metavar="SCOPE", help="heads, mlp or both. Default: the circuit's.")
@click.option("--protect-layers", metavar="I,J", help="Layers to leave as they are.")
@click.option("--repair", metavar="METHOD", help="least-squares (default) or none.")
@click.option("--text", metavar="FILE", help="General text to repair on. Default: built-in prose.")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set another option of prune."
)
@model_flags
def prune(artifact: str, output: str, settings: tuple[str, ...], **flags: Any) -> None:
    """Remove a circuit's weakest components, repair the rest, and write a stock checkpoint."""
    options = {
        key: flags.pop(key) for key in ("sparsity", "scope", "protect_layers", "repair", "text")
    }
    with monitored() as monitor:
        from circuitkit_algos.pipeline.stages import Pipeline

        pipeline = Pipeline.from_artifact(artifact, monitor=monitor, **flags)
        pipeline.check_export(output)
        pipeline.prune(**options | parse_settings(settings)).export(output)
    _show_outcomes(pipeline)
