"""Time a draw of 128 rows from a small and a large file of each streamed format."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from circuitkit import Context, get_task
from circuitkit_tasks.preparation.prepare import SPARE_ROWS
from circuitkit_tasks.preparation.sampling import Pool

SIZES = (100_000, 1_000_000)
NAMES = ("a.csv", "a.tsv", "a.csv.gz", "a.jsonl", "a.jsonl.gz", "a.parquet")


def write(path: Path, rows: int) -> None:
    import pandas as pd

    template = "On day {}, after Anna and Ben cleaned the barn, {} handed a broom to"
    frame = pd.DataFrame(
        {
            "prompt": [template.format(row, "Ben") for row in range(rows)],
            "answer": " Anna",
            "corrupted_prompt": [template.format(row, "Anna") for row in range(rows)],
            "corrupted_answer": " Ben",
        }
    )
    if ".parquet" in path.suffixes:
        frame.to_parquet(path)
    elif ".jsonl" in path.suffixes:
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, sep="\t" if ".tsv" in path.suffixes else ",")


def draw(path: Path) -> str:
    start, schema = time.perf_counter(), {"prompt": "prompt", "answer": "answer"}
    task = get_task({"name": "a", "source": {"path": path}, "schema": schema})
    Pool.draw(task.rows(Context(None, 0)), 256 + SPARE_ROWS, seed=0, needs_foil=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{time.perf_counter() - start:.1f} | {peak:.0f}"


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for path in (Path(folder, name) for name in NAMES):
            cells = []
            for rows in SIZES:
                pool.submit(write, path, rows).result()
                cells.append(pool.submit(draw, path).result())
            print(f"| `{path.name[1:]}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
