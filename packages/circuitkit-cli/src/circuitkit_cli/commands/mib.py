"""`mib-submission`: every circuit that MIB's leaderboard asks for, in its folders."""

import rich_click as click

from circuitkit_cli.display import monitored, say


@click.command("mib-submission")
@click.argument("config")
@click.option("-m", "--models", metavar="A,B", help="Only these, such as gpt2,qwen2.5.")
def mib_submission(config: str, models: str | None) -> None:
    """Write the submission that a CONFIG describes. A rerun reuses finished circuits."""
    with monitored() as monitor:
        from circuitkit_algos.formats.mib_submission import read_submission, write_submission

        only = tuple(name.strip() for name in models.split(",")) if models else ()
        written = list(write_submission(read_submission(config, only), monitor))
    say("\n".join(f"Wrote {path}" for path in written))
