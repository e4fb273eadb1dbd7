"""The command group, which finds its commands among the plugins, and how errors reach the user."""

import contextlib
import io
import os
from typing import Any

import rich_click as click

from circuitkit import Command, InputError, __version__, sharded
from circuitkit.errors import first_line, is_out_of_memory
from circuitkit.plugins.registry import registry
from circuitkit.processes import launched_rank
from circuitkit_cli.display import in_flags


class _Commands(click.RichGroup):
    def list_commands(self, context: Any) -> list[str]:
        return sorted({offer.name for offer in registry().all(Command)})

    def get_command(self, context: Any, name: str) -> Any:
        """Only describes it, so that `--help` imports no command's code."""
        offers = registry().named(Command, name)
        return click.RichCommand(name=name, help=offers[0][1].summary) if offers else None

    def resolve_command(self, context: Any, arguments: list[str]) -> Any:
        name, described, rest = super().resolve_command(context, arguments)
        return name, described and registry().find(Command, str(name)).load(), rest

    def invoke(self, context: Any) -> Any:
        # The libraries' own bars and load reports would break up ours.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        try:
            return super().invoke(context)
        except InputError as error:
            click.echo(f"Error: {in_flags(str(error))}", err=True)
            context.exit(2)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            click.echo(
                f"Error: memory ran out in a step that cannot be made smaller: {first_line(error)}",
                err=True,
            )
            context.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="circuitkit")
@click.pass_context
def main(context: click.Context) -> None:
    """Find circuits in transformer language models."""
    if (rank := launched_rank()) is None:
        return
    if registry().find(Command, str(context.invoked_subcommand)).shares_rows:
        context.with_resource(sharded())
    elif rank:
        context.exit()
    if rank:
        context.with_resource(contextlib.redirect_stdout(io.StringIO()))
