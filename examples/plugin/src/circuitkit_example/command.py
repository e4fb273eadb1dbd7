"""A command."""

import rich_click as click

from circuitkit import load_circuit


@click.command()
@click.argument("circuit")
def count(circuit: str) -> None:
    """Count the components that a CIRCUIT keeps."""
    loaded = load_circuit(circuit)
    click.echo(f"{len(loaded.kept)} of {loaded.graph.size} {loaded.graph.noun}")
