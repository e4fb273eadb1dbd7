"""`compare`: algorithms × tasks × models, into one table."""

import contextlib
import itertools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import rich_click as click

from circuitkit import InputError, Monitor
from circuitkit.config.discovery import read_discovery
from circuitkit.errors import first_line
from circuitkit.files import check_writable, csv_bytes, json_bytes, read_json, write_files
from circuitkit_cli.discover import parse_settings
from circuitkit_cli.display import console, say, table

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
)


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


def _measure(overrides: dict[str, Any], rows: str | None, known: dict[str, Any]) -> dict[str, Any]:
    """One cell. It runs in a process of its own, so that its peak memory is its own."""
    from circuitkit.config.evaluation import plan_evaluation
    from circuitkit.discovery import find_circuit
    from circuitkit.evaluating import judge
    from circuitkit.folders import file_digest
    from circuitkit.loading import load_model
    from circuitkit.stages import inputs_key

    request, monitor = read_discovery({}, overrides), Monitor(quiet=True)
    model = load_model(request.model, monitor)
    key = inputs_key(
        model, request.settings.seed, request.resolved(), request.algorithm, request.task, rows
    )
    if known.get("inputs") == key and known["file"] == file_digest(request.output_path):
        return known | {"reused": True}
    start = time.perf_counter()
    circuit = find_circuit(request, model, monitor)
    cell = {"seconds": time.perf_counter() - start, "peak_gb": _peak_gigabytes(model.device)}
    plan = plan_evaluation(
        pillars="curve", n_examples=rows, n_random_rankings=0, target_faithfulness=0
    )
    report = judge(circuit.save(request.output_path), plan, model, monitor, request)
    note = (
        "no signal"
        if report["undefined"]
        else ""
        if report["held_out"]
        else "evaluated on seen rows"
    )
    return cell | {
        "cpr": report["cpr"],
        "cmd": report["cmd"],
        "rows": len(circuit.provenance.lines),
        "note": note,
        "inputs": key,
        "file": file_digest(request.output_path),
        "reused": False,
    }


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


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
    """Tabulate CPR, CMD, time and memory. Run it again to resume: finished cells are kept."""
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
        if (path := folder / request.output_path.name) in jobs:
            raise InputError(
                f"Two cells would both write {path}; give each model and task its own name"
            )
        labels = dict(
            zip(
                COLUMNS,
                (model, request.task.name, request.algorithm.name, request.settings.level),
                strict=False,
            )
        )
        jobs[path] = overrides | {"output_path": str(path)}, labels
    cells: dict[str, Any] = {}
    with contextlib.suppress(InputError, TypeError, ValueError):
        cells = dict(read_json(folder / "cells.json"))
    rows, failures = [], 0
    for number, (path, (overrides, labels)) in enumerate(jobs.items(), 1):
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                work = pool.submit(_measure, overrides, num_examples, cells.get(path.name, {}))
                cell = cells[path.name] = work.result()
        except (
            InputError,
            RuntimeError,
            MemoryError,
        ) as error:  # out of memory must not end a sweep
            cell, failures = {"note": first_line(error)}, failures + 1
        kept = " (kept from before)" * cell.get("reused", 0)
        console(stderr=True).print(f"[{number}/{len(jobs)}] {path.stem}{kept}", soft_wrap=True)
        rows.append([(labels | cell).get(column) for column in COLUMNS])
        write_files(
            {
                folder / "cells.json": json_bytes(cells),
                folder / "table.csv": csv_bytes([COLUMNS, *rows]),
            }
        )
    table(COLUMNS, [list(map(_shown, row)) for row in rows], numbers=COLUMNS[4:9])
    say(f"\nWrote {folder / 'table.csv'}")
    if failures:
        raise InputError(f"{failures} of {len(jobs)} cells failed; see the table's notes")


COMMANDS = [compare]
