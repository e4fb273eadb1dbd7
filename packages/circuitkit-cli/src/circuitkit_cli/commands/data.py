"""`data check`: what the model will be shown, and whether it can do the task."""

from typing import Any

import attrs
import rich_click as click
from rich.text import Text

from circuitkit import get_task
from circuitkit.config.conversion import to_plain
from circuitkit.config.document import from_keywords
from circuitkit.config.sections import ModelConfig
from circuitkit_cli.display import console, monitored, say

TOKENS_AROUND = 40
"""Of a long prompt, this many tokens are shown before and after the span that differs."""


def _visible(token: str) -> str:
    return repr(token)[1:-1] if not token.isprintable() else token


def _spelled(tokens: list[str], row: dict[str, Any]) -> Text:
    """|token|token«token that differs»token|^, where ^ follows each position that is scored."""
    start, end = row["same_start"], len(tokens) - row["same_end"]
    text = Text("…" if start > TOKENS_AROUND else "")
    for place, token in enumerate(tokens):
        if place == end + TOKENS_AROUND < len(tokens) - 10:
            text.append("…")
        if place < start - TOKENS_AROUND or end + TOKENS_AROUND <= place < len(tokens) - 10:
            continue
        differs = start <= place < end
        text.append("|", "dim").append("«" * (differs and place == start), "yellow")
        text.append(_visible(token), "bold yellow" if differs else "")
        text.append("»" * (differs and place == end - 1), "yellow")
        text.append("^" * (place >= len(tokens) - row["scored"]), "bold cyan")
    return text


@click.group()
def data() -> None:
    """Look at a task's data."""


@data.command()
@click.argument("task")
@click.option("-m", "--model", required=True, metavar="NAME", help="Hub id or local folder.")
@click.option("-n", "--num-examples", type=click.IntRange(1), default=128, help="Rows to try.")
@click.option("--show", type=click.IntRange(0), default=5, help="Rows to print.")
@click.option(
    "--chat-template-mode", type=click.Choice(["auto", "on", "off"]), help="Default: the task's."
)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--precision", metavar="DTYPE", help="bfloat16 (default), float16 or float32.")
@click.option("--device", metavar="DEVICE", help="auto (default), cpu, cuda, cuda:N or mps.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model's repository run its code.")
def check(
    task: str,
    model: str,
    num_examples: int,
    show: int,
    chat_template_mode: Any,
    seed: int,
    **settings: Any,
) -> None:
    """Show a TASK's rows as tokens, the rows left out, and whether the model can do it."""
    chosen, config = get_task(task), from_keywords(ModelConfig, name=model, **settings)
    chosen = attrs.evolve(
        chosen, chat_template_mode=chat_template_mode or chosen.chat_template_mode
    )
    with monitored() as monitor:
        from circuitkit import Workbench

        monitor.quiet = True  # here the notes are the result
        sample, performance = Workbench(config, monitor).check_data(chosen, num_examples, seed)
    from circuitkit.workflow.report import describe_performance

    say("|tokens| with «the span that differs», and ^ where the metric reads\n")
    for row in sample.shown(show):
        say(f"Line {row['line']}")
        for name in filter(row.get, ("clean", "corrupted")):
            console().print(Text(f"  {name:<10}").append(_spelled(row[name], row)), soft_wrap=True)
        for name in filter(row.get, ("answer", "foil")):
            say(f"  {name:<10}" + " ".join(map(repr, row[name][:8])) + " …" * (len(row[name]) > 8))
    say("\n" + "".join(f"{note}\n" for note in monitor.notes))
    say(f"On {len(sample.rows):,} rows: {describe_performance(to_plain(performance))}")
    say(performance.verdict)
