"""Rows as a table, which a task file reads back as the same rows."""

import json
from pathlib import Path
from typing import Any

from circuitkit.config.conversion import to_plain
from circuitkit.data.example import Tokens
from circuitkit.data.sample import Sample
from circuitkit.data.task import PROMPT_FORMAT, Task

PAIR_COLUMNS = ("prompt", "answer", "corrupted_prompt", "corrupted_answer")
GUARDED = "An apostrophe keeps a spreadsheet from running a cell as a formula"
"""The line above the header of a CSV file in which such apostrophes are to be dropped again."""
POSING_KEYS = (*PROMPT_FORMAT, "unequal_lengths")


def _cell(first: str | None, more: tuple[str, ...]) -> str:
    """Text that would itself be read as a list goes into one."""
    is_set = more or (first or "").startswith(("[", "{"))
    return json.dumps([first, *more], ensure_ascii=False) if is_set else first or ""


def _ids(tokens: Tokens) -> str:
    return " ".join(map(str, tokens))


def has_exact_tokens(sample: Sample) -> bool:
    """Say whether the answers were given as token ids, which no text could stand for."""
    return all(row.answer_ids for row in sample.rows)


def pair_cells(sample: Sample) -> list[dict[str, str]]:
    """Return each row's cells, by the `PAIR_COLUMNS` that it has. A set is a JSON list."""
    table, as_ids = [], has_exact_tokens(sample)
    for row, example in zip(sample.rows, sample.examples, strict=True):
        answer = _cell(row.answer, row.more_answers)
        foil = _cell(row.corrupted_answer, row.more_foils)
        if as_ids:
            answer, foil = _ids(row.answer_ids), _ids(example.targets[0].wrong)
        cells = zip(PAIR_COLUMNS, (row.prompt, answer, row.corrupted_prompt, foil), strict=True)
        table.append({column: cell for column, cell in cells if cell})
    return table


def task_file_for(
    task: Task, sample: Sample, path: Path, test_path: Path | None = None
) -> dict[str, Any]:
    """Return the keys of a task file that poses the pairs in these files as `task` does."""
    plain = Task(name=task.name, rows=task.rows)
    keys = {
        "name": task.name,
        "source": {"path": str(path)},
        **({"test_source": {"path": str(test_path)}} if test_path else {}),
        "schema": {"prompt": "prompt", "answer": "answer"},
        **({"answer_format": "token_id"} if has_exact_tokens(sample) else {}),
    }
    own = (key for key in POSING_KEYS if getattr(task, key) != getattr(plain, key))
    return keys | {key: to_plain(getattr(task, key)) for key in own}
