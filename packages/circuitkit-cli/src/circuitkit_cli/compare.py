"""`compare`: algorithms × tasks × models, into one table."""

import contextlib
import itertools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import rich_click as click

from circuitkit import InputError, Monitor
from circuitkit.config.discovery import Discovery, read_discovery
from circuitkit.errors import first_line
from circuitkit.files import (
    check_writable,
    csv_bytes,
    json_bytes,
    read_json,
    shareable,
    write_files,
)
from circuitkit.folders import file_digest
from circuitkit_cli.discover import parse_settings
from circuitkit_cli.display import console, say, table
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


def _request(overrides: dict[str, Any], folder: Path) -> Discovery:
    request = read_discovery({}, overrides)
    return attrs.evolve(request, output_path=folder / request.output_path.name)


def _stored_cells(folder: Path) -> dict[str, dict[str, Any]]:
    """By the names of their circuits, the cells whose circuits are as they were written."""
    with contextlib.suppress(InputError, LookupError, TypeError, ValueError):
        cells = dict(read_json(folder / "cells.json"))
        return {name: c for name, c in cells.items() if c["file"] == file_digest(folder / name)}
    return {}


def _measure(overrides: dict[str, Any], folder: Path, rows: str | None) -> dict[str, Any]:
    """One cell. It runs in a process of its own, so that its peak memory is its own."""
    from circuitkit.config.evaluation import plan_evaluation
    from circuitkit.discovery import find_circuit
    from circuitkit.evaluating import judge
    from circuitkit.inputs import inputs_key
    from circuitkit.loading import load_model
    from circuitkit.storage import save_result

    reuse_freed_memory()
    request, monitor = _request(overrides, folder), Monitor(quiet=True)
    model = load_model(request.model, monitor)
    plan = plan_evaluation(
        pillars="curve", n_examples=rows, n_random_rankings=0, target_faithfulness=0
    )
    key = inputs_key(model, request.settings.seed, request.resolved(), request.task, plan.settings)
    for known in _stored_cells(folder).values():
        if known.get("inputs") == key:
            return known | {"reused": True}
    start = time.perf_counter()
    circuit = find_circuit(request, model, monitor)
    cell = {"seconds": time.perf_counter() - start, "peak_gb": _peak_gigabytes(model.device)}
    circuit = save_result(request, circuit)
    assert circuit.artifact_path
    report = judge(circuit, plan, model, monitor, request)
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
        "circuit": circuit.artifact_path.name,
        "file": file_digest(circuit.artifact_path),
        "reused": False,
    }


def _write_table(folder: Path, finished: list[dict[str, Any]]) -> list[list[Any]]:
    """This run's cells go after those of earlier runs, which were not checked again."""
    own = {cell["circuit"]: cell for cell in finished if "circuit" in cell}
    earlier = {name: cell for name, cell in _stored_cells(folder).items() if name not in own}
    marked = [
        cell | {"circuit": name, "note": "; ".join(filter(None, (cell["note"], "earlier run")))}
        for name, cell in earlier.items()
    ]
    rows = [[cell.get(column) for column in COLUMNS] for cell in (*marked, *finished)]
    write_files(
        {
            folder / "cells.json": json_bytes(earlier | own),
            folder / "table.csv": csv_bytes([COLUMNS, *rows]),
        }
    )
    return rows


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
    """Tabulate CPR, CMD, time and memory. A rerun keeps finished cells and earlier rows."""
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
        request = _request(overrides, folder)  # every cell is checked before any is run
        names = shareable(model), request.task.name, request.algorithm.name, request.settings.level
        labels = dict(zip(COLUMNS, names, strict=False))
        jobs[repr(request.resolved())] = overrides, labels
    finished: list[dict[str, Any]] = []
    for number, (overrides, labels) in enumerate(jobs.values(), 1):
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cell = pool.submit(_measure, overrides, folder, num_examples).result()
        except (InputError, RuntimeError, MemoryError) as error:  # it must not end a sweep
            cell = {"note": first_line(error)}
        finished.append(labels | cell)
        kept = " (kept from before)" * cell.get("reused", 0)
        progress = f"[{number}/{len(jobs)}] {', '.join(labels.values())}{kept}"
        console(stderr=True).print(progress, soft_wrap=True)
        rows = _write_table(folder, finished)
    table(COLUMNS[:-1], [list(map(_shown, row[:-1])) for row in rows], numbers=COLUMNS[4:9])
    say(f"\nWrote {folder / 'table.csv'}")
    if failures := sum("circuit" not in cell for cell in finished):
        raise InputError(f"{failures} of {len(jobs)} cells failed; see the table's notes")


COMMANDS = [compare]
