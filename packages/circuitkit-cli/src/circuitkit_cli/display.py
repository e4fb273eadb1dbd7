"""What the terminal shows: progress and notes on stderr, results on stdout."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table

from circuitkit import Monitor
from circuitkit.processes import launched_rank
from circuitkit_cli.startup import exit_on_termination, import_quickly, reuse_freed_memory

if TYPE_CHECKING:
    from circuitkit import Circuit, Report

MOST_NAMES = 100
UNKNOWN = "(not recorded)"


def console(stderr: bool = False) -> Console:
    """Users' text is never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "") -> None:
    """Print a line, exactly as it is."""
    console().print(text, soft_wrap=True)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[str] = ()
) -> None:
    """Print a table. `numbers` names the columns that are set flush right."""
    grid = Table(box=None, pad_edge=False)
    for name in header:
        grid.add_column(name, justify="right" if name in numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    console().print(grid)


class _Silent(Monitor):
    def show(self, text: str) -> None:
        """The first process speaks for all."""


class _TerminalMonitor(Monitor):
    def __init__(self, bars: Progress) -> None:
        super().__init__()
        self.bars = bars
        self.stages: dict[str, TaskID] = {}

    def show(self, text: str) -> None:
        self.bars.console.print(f"Note: {in_flags(text)}", soft_wrap=True)

    def progress(self, stage: str, fraction: float) -> None:
        super().progress(stage, fraction)
        if stage not in self.stages:
            self.stages[stage] = self.bars.add_task(stage, total=1)
        self.bars.update(self.stages[stage], completed=fraction)


@contextlib.contextmanager
def monitored() -> Iterator[Monitor]:
    """Set the process up for a long job, and give a monitor that draws progress bars."""
    reuse_freed_memory()
    exit_on_termination()
    if launched_rank():
        yield _Silent(quiet=True)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    bars = Progress(
        *columns, console=console(stderr=True), refresh_per_second=4, redirect_stdout=False
    )
    with bars:
        starting = bars.add_task("Starting", total=None)
        import_quickly("circuitkit.workflow.workbench")
        bars.remove_task(starting)
        yield _TerminalMonitor(bars)


def show_circuit(circuit: "Circuit", top: int = 10) -> None:
    """Print a circuit's origin, its size and the strongest components that it keeps."""
    from circuitkit.workflow.report import describe_performance

    origin, graph = circuit.provenance, circuit.graph
    details = f", {len(origin.lines):,} rows, {origin.precision}" if origin.lines else ""
    say(
        f"{circuit.algorithm} on {circuit.model_name or UNKNOWN}: task {circuit.task or UNKNOWN}, "
        f"{circuit.level} level{details}"
    )
    if result := origin.performance:
        say(describe_performance(result))
    kept = int(circuit.mask.sum())
    connected = int(graph.without_dead_ends(circuit.mask).sum())
    say(
        f"Kept {kept:,} of {graph.size:,} {graph.noun} "
        f"({circuit.selection})"
        + (f"; {connected:,} remain without dead ends" if connected < kept else "")
        + "\n"
    )
    if not circuit.has_scores:
        say(", ".join(circuit.graph.names(circuit.mask)[:MOST_NAMES]) + ", …" * (kept > MOST_NAMES))
        return
    strongest = circuit.kept_indices()[:top]
    scores = (f"{score:+.4g}" for score in circuit.values[strongest].tolist())
    table(["Component", "Score"], zip(graph.names(strongest), scores, strict=True), ["Score"])


def show_report(report: "Report") -> None:
    """Print an evaluation's findings."""
    from circuitkit.workflow.report import describe_performance

    rows = {True: "unseen rows", False: "rows that discovery saw", None: "rows"}[report["held_out"]]
    say(
        f"Evaluated on {report['num_examples']:,} {rows} of {report['task']}, in "
        f"{report['precision']}, with 95% intervals"
    )
    size, noun = report["size"], report.circuit.graph.noun
    dead_ends = f" ({size['asked']:,} with dead ends)" if size["asked"] > size["kept"] else ""
    say(f"Circuit: {size['kept']:,} of {size['all']:,} {noun}{dead_ends}, in {report['model']}")
    say(describe_performance(report["performance"]) + "\n")
    show_lines(report["findings"], report["meanings"])


def show_lines(lines: dict[str, str], meanings: dict[str, str] | None = None) -> None:
    """Print labelled lines, with their texts aligned and any meaning under each."""
    width = max(map(len, lines), default=0)
    for label, text in lines.items():
        say(f"{label:<{width}}  {text}")
        if meaning := (meanings or {}).get(label):
            console().print(f"  {meaning}", style="dim", soft_wrap=True)


def in_flags(message: str) -> str:
    """Reword the Python arguments in a message, such as `device_map='auto'`, as flags."""

    def flag(match: re.Match[str]) -> str:
        value = "" if match[2] in ("", "True") else " " + match[2].strip("'")
        return f"--{match[1].replace('_', '-')}{value}"

    return re.sub(r"`(model|task|device_map|allow_other_weights)=([^`]*)`", flag, message)
