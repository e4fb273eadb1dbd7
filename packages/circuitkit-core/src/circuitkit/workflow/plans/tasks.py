"""Look tasks up by name or path."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from circuitkit.config.conversion import to_plain
from circuitkit.config.document import Document, from_keywords, option_keys
from circuitkit.data.task import Row, Task
from circuitkit.errors import InputError
from circuitkit.plugins import defaults
from circuitkit.plugins.offers import NamedTask, TaskReader
from circuitkit.plugins.registry import register, registry

TaskLike = Task | str | os.PathLike[str] | Mapping[str, Any] | Iterable[Row]

UNNAMED = "rows"
"""The name of a task that was given as a list of rows."""


def is_task_path(name: str | os.PathLike[str]) -> bool:
    """Tell a task file's path from a task's name."""
    path = Path(name)
    return path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1


def get_task(name: TaskLike) -> Task:
    """Return the task that has this name, is in this file or dict, or has these rows.

    `{"use": name, ...}` gives a named task its options.
    """
    if isinstance(name, Task):
        return name
    if isinstance(name, Mapping) and "use" in name:
        return _offered(
            str(name["use"]), {key: value for key, value in name.items() if key != "use"}
        )
    if isinstance(name, Mapping):
        return registry().find(TaskReader, defaults.TASK_READER).load()(name)
    if not isinstance(name, str | os.PathLike):
        return _of_rows(name)
    if is_task_path(name):
        suffix = Path(name).suffix.removeprefix(".").lower()
        reader = suffix if suffix in registry().names(TaskReader) else defaults.TASK_READER
        return registry().find(TaskReader, reader).load()(name)
    return _offered(str(name), {})


def _of_rows(given: Any) -> Task:
    rows = list(given) if isinstance(given, Iterable) else [given]
    if not rows or not all(isinstance(row, Row) for row in rows):
        got = next((type(row).__name__ for row in rows if not isinstance(row, Row)), "no rows")
        raise InputError(
            f"A task is a name, a file, a Task, or a list of Row(prompt, answer, ...); got {got}"
        )
    paired = any(row.corrupted_prompt is not None for row in rows)
    return Task(name=UNNAMED, rows=lambda context: rows, paired=paired)


def _offered(name: str, values: dict[str, Any]) -> Task:
    offer = registry().find(NamedTask, name)
    options: Any = from_keywords(offer.options, **values)
    target = offer.load()
    task = get_task(target(options) if callable(target) else target)
    if isinstance(offer.target, Task):  # one of this program's, whose own file may outlast it
        return task
    return attrs.evolve(
        task, spec={"use": offer.name, **to_plain(values)} if values else offer.name
    )


def task_options(name: Any) -> list[str]:
    """Return the keys that the task of this name takes."""
    return sorted(option_keys(offer for _, offer in registry().named(NamedTask, name)))


def register_task(spec: TaskLike) -> Task:
    """Make a `Task`, or a task file, available by its name in this process."""
    task = get_task(spec)
    register(NamedTask(task.name, task))
    return task


def list_tasks() -> list[str]:
    """Return the names of all the tasks that are installed or registered."""
    return registry().names(NamedTask)


def find_task(document: Document, value: Any, *path: str) -> Task | None:
    """Return the task named at a key, or None after recording why not."""
    with document.at(*path):
        if not isinstance(value, str | os.PathLike):
            return get_task(value)
        return get_task(
            document.locate(str(value), *path) if is_task_path(str(value)) else str(value)
        )
    return None
