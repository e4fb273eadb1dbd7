"""`compare`: algorithms × tasks × models, into one table."""

import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import rich_click as click

from circuitkit import Discovery, InputError, Monitor, read_discovery, write_files
from circuitkit.errors import first_line
from circuitkit.storage.files import check_writable, csv_bytes, shareable
from circuitkit.workflow.plans.evaluation import plan_evaluation
from circuitkit_cli.display import console, in_flags, say, table
from circuitkit_cli.flags import parse_settings
from circuitkit_cli.startup import reuse_freed_memory

COLUMNS = (
    "model",
    "task",
    "algorithm",
    "level",
    "cpr",
    "cmd",
    "seconds",
    "peak_gb",
    "rows",
    "note",
    "circuit",
    "cpr_low",
    "cpr_high",
    "cmd_low",
    "cmd_high",
    "kept",
    *(f"{key}{end}" for key in ("faithfulness", "row_error") for end in ("", "_low", "_high")),
)
ESTIMATES = {"cpr": "cpr", "cmd": "cmd", "faithfulness": "patching_score", "row_error": "row_error"}
"""The columns that have 95% intervals, and their keys in a report."""
LABELS = ("model", "task", "algorithm", "level")
COSTS = ("kept", "seconds", "peak_gb", "rows")


def _peak_gigabytes(device: Any) -> float | None:
    import torch

    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return None
    import resource

    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / 1e9
    )


def _measure(overrides: dict[str, Any], folder: Path, rows: str | None) -> dict[str, Any]:
    """One cell. It runs in a process of its own, so that its peak memory is its own."""
    from circuitkit import Workbench
    from circuitkit.storage.cache import Cache
    from circuitkit.storage.keys import inputs_key

    reuse_freed_memory()
    request, cache = read_discovery({}, overrides).in_folder(folder), Cache(folder)
    bench = Workbench(request.model, Monitor(quiet=True))
    pillars = ["patching", "curve"] if request.task.paired or request.task.corruption else ["curve"]
    plan = plan_evaluation(
        pillars=pillars, n_examples=rows, n_random_rankings=0, target_faithfulness=0
    )
    inputs = request.resolved(), request.task, plan.settings
    key = inputs_key(bench.model, request.settings.seed, inputs)
    for known_key, cell in cache.intact_values():
        if key and key == known_key:
            return cell | {"reused": True}
    start = time.perf_counter()
    circuit = bench.discover(request, write=True)
    seconds, peak = time.perf_counter() - start, _peak_gigabytes(bench.model.device)
    report, path = bench.evaluate(circuit, plan), circuit.artifact_path
    assert path
    note = "" if report["held_out"] else "evaluated on seen rows"
    estimates: dict[str, Any] = {}
    for column, name in ESTIMATES.items():
        low, high = report["intervals"].get(name, (None, None))
        estimates |= {column: report[name], f"{column}_low": low, f"{column}_high": high}
    cell = (
        _labels(overrides, request)
        | estimates
        | {
            "kept": report["size"]["kept"],
            "seconds": seconds,
            "peak_gb": peak,
            "rows": len(circuit.provenance.lines),
            "note": "no signal" if report["undefined"] else note,
            "circuit": path.name,
        }
    )
    cache.record(f"compare {path.name}", key, [path], cell)
    return cell


def _shared_task(overrides: dict[str, Any], folder: Path) -> tuple[Any, list[str]]:
    """The task with its pairs as this cell's model makes them, and what to tell the user."""
    from circuitkit import Workbench
    from circuitkit_algos.shared_pairs import with_shared_pairs

    request = read_discovery({}, overrides)
    bench, settings = Workbench(request.model, Monitor(quiet=True)), request.settings
    count = settings.data_params.num_examples
    bench.monitor.notes.clear()  # only what is said of the pairs is passed on
    task = with_shared_pairs(request.task, bench, 3 * count, settings.seed, folder)
    spec = overrides["discovery.task"] if task is request.task else task.spec
    return spec, bench.monitor.notes[-1:]


def _in_own_process[T](work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _labels(overrides: dict[str, Any], request: Discovery) -> dict[str, str]:
    return {
        "model": shareable(overrides["model.name"]),
        "task": request.task.name,
        "algorithm": request.algorithm.name,
        "level": request.settings.level,
    }


def _write_table(folder: Path, finished: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """This run's cells go after those of earlier runs, which were not checked again."""
    from circuitkit.storage.cache import Cache

    own = {cell.get("circuit") for cell in finished}
    earlier = [
        cell | {"note": "; ".join(filter(None, (cell["note"], "earlier run")))}
        for _, cell in Cache(folder).intact_values()
        if cell["circuit"] not in own
    ]
    rows = [[cell.get(column) for column in COLUMNS] for cell in (*earlier, *finished)]
    write_files({folder / "table.csv": csv_bytes([COLUMNS, *rows])})
    return [*earlier, *finished]


def _shown(cell: dict[str, Any], column: str) -> str:
    value, low, high = (cell.get(column + end) for end in ("", "_low", "_high"))
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.3f}" + ("" if low is None else f" ±{(high - low) / 2:.3f}")


def _show_tables(cells: list[dict[str, Any]]) -> None:
    """Two tables, since one would not fit a terminal. What all rows share is said once."""
    varying = [key for key in LABELS if len({cell[key] for cell in cells}) > 1] or ["algorithm"]
    say(", ".join(f"{key} {cells[0][key]}" for key in LABELS if key not in varying))
    for columns in ([*varying, *ESTIMATES], [*varying, *COSTS, "note"]):
        say()
        rows = [[_shown(cell, column) for column in columns] for cell in cells]
        table(columns, rows, numbers=(*ESTIMATES, *COSTS))
    say("\nEach ± is half the width of a 95% interval over rows.")


@click.command()
@click.option("-m", "--models", required=True, metavar="A,B")
@click.option("-t", "--tasks", required=True, metavar="A,B", help="Names or task files.")
@click.option("-a", "--algorithms", required=True, metavar="A,B")
@click.option("-l", "--level", metavar="LEVEL", help="node (default), neuron or edge.")
@click.option("-n", "--num-examples", metavar="N", help="Rows for discovery and for evaluation.")
@click.option("--precision", metavar="DTYPE")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set any key of the discovery config.",
)
@click.option(
    "-o",
    "--output",
    default="results/compare",
    metavar="DIR",
    help="Gets table.csv and the circuits.",
)
def compare(
    models: str,
    tasks: str,
    algorithms: str,
    level: str | None,
    num_examples: str | None,
    precision: str | None,
    settings: tuple[str, ...],
    output: str,
) -> None:
    """Tabulate faithfulness, CPR, CMD, time and memory. A rerun keeps finished cells."""
    folder, shared = (
        Path(output),
        parse_settings(settings, ("model", "discovery", "pruning"), "discovery."),
    )
    check_writable(folder / "table.csv")
    flags = {
        "discovery.level": level,
        "model.precision": precision,
        "discovery.data_params.num_examples": num_examples,
    }
    shared |= {key: value for key, value in flags.items() if value is not None}
    jobs = {}
    for model, task, algorithm in itertools.product(
        *([name.strip() for name in names.split(",")] for names in (models, tasks, algorithms))
    ):
        overrides = dict(shared)
        overrides |= {"model.name": model, "discovery.task": task, "discovery.algorithm": algorithm}
        request = read_discovery({}, overrides)  # every cell is checked before any is run
        jobs[repr(request.resolved())] = overrides, _labels(overrides, request)
    finished: list[dict[str, Any]] = []
    shared_tasks: dict[str, Any] = {}
    compares_models = len({overrides["model.name"] for overrides, _ in jobs.values()}) > 1
    for number, (overrides, labels) in enumerate(jobs.values(), 1):
        try:
            if compares_models:
                if (name := overrides["discovery.task"]) not in shared_tasks:
                    shared_tasks[name], notes = _in_own_process(_shared_task, overrides, folder)
                    for note in notes:
                        console(stderr=True).print(f"Note: {note}", soft_wrap=True)
                overrides = overrides | {"discovery.task": shared_tasks[name]}
            cell = _in_own_process(_measure, overrides, folder, num_examples)
        except (InputError, RuntimeError, MemoryError) as error:  # it must not end a sweep
            cell = {"note": in_flags(first_line(error))}
        finished.append(labels | cell)
        kept = " (kept from before)" * cell.get("reused", 0)
        progress = f"[{number}/{len(jobs)}] {', '.join(labels.values())}{kept}"
        console(stderr=True).print(progress, soft_wrap=True)
        rows = _write_table(folder, finished)
    _show_tables(rows)
    say(f"\nWrote {folder / 'table.csv'}")
    if failures := sum("circuit" not in cell for cell in finished):
        raise InputError(f"{failures} of {len(jobs)} cells failed; see the table's notes")
