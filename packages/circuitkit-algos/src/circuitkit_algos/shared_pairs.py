"""Fix a task's pairs, so that models which are compared are all given the same ones."""

from itertools import islice
from pathlib import Path

import attrs

from circuitkit import Context, Metric, Task, Workbench, get_task, write_files
from circuitkit.data.pairs import pair_cells, task_file_for
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import json_lines, shareable
from circuitkit.storage.keys import digest

PROBE_ROWS = 100


def with_shared_pairs(task: Task, bench: Workbench, count: int, seed: int, folder: Path) -> Task:
    """Return the task with up to `count` pairs as this model makes them, kept in `folder`.

    A task that brings its own pairs and foils stays as it is. So does one with no signal on this
    model: pairs that a model has chosen would pass any later test of that.
    """
    if task.paired or not task.corruption:
        first = islice(task.rows(Context(bench.model.tokenizer, seed)), PROBE_ROWS)
        needs_foil = registry().find(Metric, task.metric).reads == "contrast"
        if not needs_foil or all(row.corrupted_answer is not None for row in first):
            return task
    contents = []
    for rows in filter(None, (task.rows, task.test_rows)):
        sample, performance = bench.check_data(attrs.evolve(task, rows=rows), count, seed)
        if performance.problem:
            bench.monitor.note(f"Each model makes its own pairs for '{task.name}'.")
            return task
        contents.append(pair_cells(sample))
    paths = [folder / f"pairs_{digest(rows)[:12]}.jsonl" for rows in contents]
    write_files({path: json_lines(rows) for path, rows in zip(paths, contents, strict=True)})
    bench.monitor.note(
        f"Every model gets the pairs that {shareable(bench.model.name)} chose for '{task.name}', "
        f"which are in {paths[0].name}."
    )
    return get_task(task_file_for(task, sample, *(path.absolute() for path in paths)))
