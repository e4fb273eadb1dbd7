"""Commands that take a stored circuit further: `evaluate` and `convert`."""

from pathlib import Path
from typing import Any

import attrs
import rich_click as click

from circuitkit import Format
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import check_writable
from circuitkit_cli.display import monitored, say, show_report
from circuitkit_cli.flags import (
    model_flags,
    open_circuit,
    parse_keywords,
    selection_flags,
    take_selection,
)


@click.command()
@click.option(
    "-a",
    "--artifact",
    required=True,
    metavar="CIRCUIT",
    help="Ours, MIB's, the other CircuitKit's, or a file of names.",
)
@model_flags
@click.option(
    "-n", "--num-examples", metavar="N", help="Rows to use. Default: as many as settle each figure."
)
@click.option(
    "--pillars", metavar="A,B", help="See `circuitkit plugins`, or `all`. Default: the quick ones."
)
@selection_flags
@click.option("-b", "--batch-size", metavar="N", help="Most rows in one pass.")
@click.option("--seed", metavar="N", help="Default: 0.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a pillar's option, or `metric`.",
)
@click.option("-r", "--report-path", metavar="FILE.json", help="Default: beside the circuit.")
def evaluate(
    artifact: str, settings: tuple[str, ...], report_path: str | None, **flags: Any
) -> None:
    """Say how faithful a circuit is, on rows that discovery did not see."""
    selection = take_selection(flags)
    given = {key: flags.pop(key) for key in ("num_examples", "pillars", "batch_size", "seed")}
    with monitored() as monitor:
        from circuitkit import evaluate_circuit
        from circuitkit.workflow.report import default_report_path

        circuit = open_circuit(artifact, selection, flags, monitor)
        options = parse_keywords(settings, {"circuit", "monitor", "report_path", "tokenizer"})
        check_writable(Path(report_path) if report_path else default_report_path(circuit))
        result = evaluate_circuit(
            circuit, report_path=report_path, monitor=monitor, **flags | given | options
        )
    path = report_path or result.save_beside_circuit()
    show_report(result)
    say(f"\nWrote {path}")


@click.command()
@click.argument("artifact", metavar="CIRCUIT")
@click.option(
    "--to", "target", required=True, metavar="FORMAT", help="circuitkit, mib, names or a plugin's."
)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help=".json or .pt for MIB, .pt for CircuitKit, .txt or .yaml for names.",
)
@click.option(
    "--negate", is_flag=True, help="Flip every sign, for a file in which helpful is negative."
)
@click.option("-m", "--model", metavar="NAME", help="The model of a list of names.")
def convert(artifact: str, target: str, output: str, negate: bool, model: str | None) -> None:
    """Write a CIRCUIT in another format."""
    from circuitkit import load_circuit
    from circuitkit.storage.native import files_of, scores_path

    written_as = registry().find(Format, target)
    circuit, path = load_circuit(artifact, model), Path(output)
    for written in (path, scores_path(path)) if target == "circuitkit" else (path,):
        check_writable(written, spare=files_of(circuit))
    if negate:
        notes = [note for note in circuit.provenance.notes if "--negate" not in note]
        provenance = attrs.evolve(
            circuit.provenance, notes=[*notes, "The scores' signs were flipped."]
        )
        circuit = attrs.evolve(circuit, values=-circuit.values, provenance=provenance)
    written_as.write(circuit, path)
    say(f"Wrote {path}")
