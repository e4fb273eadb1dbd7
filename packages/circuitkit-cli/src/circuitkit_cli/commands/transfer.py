"""`transfer` learns a map between two models' circuits, and `apply-alignment` uses one."""

import gc
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from circuitkit import InputError
from circuitkit.storage.files import check_writable
from circuitkit_cli.display import monitored, say, show_circuit, table
from circuitkit_cli.flags import parse_keywords
from circuitkit_cli.startup import import_quickly

if TYPE_CHECKING:
    from circuitkit_algos.transfer import Result


def _show(results: list["Result"]) -> None:
    for task, group in groupby(results, lambda result: result.task):
        cells: dict[str, dict[str, str]] = {}
        for result in group:
            cells.setdefault(result.setting, {})[result.method] = (
                f"{result.cpr:z.2f} / {result.cmd:.2f}"
            )
        methods = list(cells["gold"])
        table([task, *methods], [[name, *row.values()] for name, row in cells.items()], methods)
        say()
    say("Each cell is CPR / CMD. A CPR of 0.25 is chance, and one over 1 is overshoot.\n")


@click.command()
@click.argument("config", required=False)
@click.option("--source", metavar="MODEL", help="Whose circuits are known.")
@click.option("--target", metavar="MODEL", help="Whose circuits are predicted.")
@click.option("-t", "--tasks", metavar="A,B", help="Names or task files.")
@click.option("--methods", metavar="A,B", help="Default: nap, nap-ig-inputs, nap-ig-activations.")
@click.option("--recipe", metavar="NAME", help="ridge (default) or paper.")
@click.option("--evaluate-on", metavar="A,B", help="The tasks in the table. Default: all.")
@click.option("-n", "--num-examples", metavar="N", help="Rows of each task. Default: 128.")
@click.option("-b", "--batch-size", metavar="N", help="Most rows in one pass.")
@click.option("--seed", metavar="N", help="Default: 0.")
@click.option("--precision", metavar="DTYPE", help="bfloat16 (default), float16 or float32.")
@click.option("--device", metavar="DEVICE", help="As for discover.")
@click.option("--trust-remote-code", is_flag=True, help="Let the models' repositories run code.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set another option.")
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    help="Gets table.csv and the alignments. Default: results/transfer.",
)
def transfer(
    config: str | None,
    source: str | None,
    target: str | None,
    tasks: str | None,
    output: str | None,
    settings: tuple[str, ...],
    **flags: Any,
) -> None:
    """Learn to predict one model's circuits from another's, and tabulate how well that works.

    A CONFIG file lists several pairs of models, in place of --source and --target.
    """
    options = parse_keywords(settings, {"source", "target", "tasks", "output_dir", "monitor"})
    options = {key: value for key, value in flags.items() if value not in (None, False)} | options
    if bool(config) == bool(source or target) or not (config or (source and target and tasks)):
        raise InputError("Give either a config file, or --source, --target and --tasks")
    import_quickly("circuitkit_algos.transfer")
    from circuitkit_algos.transfer import transfer
    from circuitkit_algos.transfer.config import Study, read_studies

    folder = Path(output or "results/transfer")
    studies = (
        read_studies(config, output)
        if config
        else [Study(source or "", target or "", [], folder, {})]
    )
    for study in studies:
        with monitored() as monitor:
            result = transfer(
                study.source,
                study.target,
                tasks or study.tasks,
                study.folder,
                monitor=monitor,
                **study.settings | options,
            )
        say(f"{study.source} → {study.target}\n")
        _show(result.table)
        say("\n".join(f"Wrote {path}" for path in result.written))
        gc.collect()  # a model refers to itself


@click.command("apply-alignment")
@click.argument("alignment")
@click.argument("circuit")
@click.option("-o", "--output", required=True, metavar="FILE.pt")
@click.option("--allow-other-weights", is_flag=True, help="Accept a fine-tuned source's circuit.")
def apply_alignment(alignment: str, circuit: str, output: str, allow_other_weights: bool) -> None:
    """Predict the target's circuit from an ALIGNMENT and a source CIRCUIT. Loads no model."""
    from circuitkit import load_circuit
    from circuitkit.storage.native import files_of
    from circuitkit_algos.transfer import load_alignment

    learned, source = load_alignment(alignment), load_circuit(circuit)
    check_writable(Path(output), spare=[Path(alignment), *files_of(source)])
    show_circuit(learned.apply(source, allow_other_weights=allow_other_weights).save(output))
    say(f"\nWrote {output}")
