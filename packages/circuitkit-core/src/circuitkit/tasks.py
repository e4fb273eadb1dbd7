"""Look tasks up by name or path."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from circuitkit.config.document import Document, checked, plain
from circuitkit.config.task_file import read_task
from circuitkit.data.task import Task
from circuitkit.errors import InputError
from circuitkit.hookspecs import NamedTask
from circuitkit.plugins import registry

TaskLike = Task | str | os.PathLike[str] | Mapping[str, Any]

_registered: dict[str, Task] = {}


def is_task_path(name: str | os.PathLike[str]) -> bool:
    path = Path(name)
    return path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1


def get_task(name: TaskLike) -> Task:
    """The task with this name, or the one in this task file or its dict.

    `{"use": name, ...}` gives a named task its options.
    """
    if isinstance(name, Task):
        return name
    if isinstance(name, str) and name in _registered:
        return _registered[name]
    if isinstance(name, Mapping) and "use" in name:
        return _offered(
            str(name["use"]), {key: value for key, value in name.items() if key != "use"}
        )
    if isinstance(name, Mapping) or is_task_path(name):
        return read_task(name)
    return _offered(str(name), {})


def _offered(name: str, values: dict[str, Any]) -> Task:
    offer = registry().find(NamedTask, name, also=_registered)
    options: Any = checked(offer.options, **values)
    target = offer.load()
    task = get_task(target(options) if callable(target) else target)
    return attrs.evolve(task, spec={"use": offer.name, **plain(values)} if values else offer.name)


def task_options(name: Any) -> list[str]:
    """The keys that the task of this name takes."""
    offers = (offer for offer in registry().all(NamedTask) if name in (offer.name, *offer.aliases))
    return [key for offer in offers for key in attrs.fields_dict(offer.options)]


def register_task(spec: TaskLike) -> Task:
    """Make a `Task`, or a task file, available by its name in this process."""
    task = get_task(spec)
    if task.name in registry().names(NamedTask):
        raise InputError(f"A plugin already offers the task '{task.name}'; choose another name")
    _registered[task.name] = task
    return task


def list_tasks() -> list[str]:
    return sorted([*registry().names(NamedTask), *_registered])


def find_task(document: Document, value: Any, *path: str) -> Task | None:
    """The task named at a key, or None after recording why not."""
    with document.at(*path):
        if isinstance(value, Task | Mapping):
            return get_task(value)
        return get_task(
            document.locate(str(value), *path) if is_task_path(str(value)) else str(value)
        )
    return None
