"""Look tasks up by name or path."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    """The task with this name, or the one in this task file or its dict."""
    if isinstance(name, Task):
        return name
    if isinstance(name, str) and name in _registered:
        return _registered[name]
    if isinstance(name, Mapping) or is_task_path(name):
        return read_task(name)
    return get_task(registry().find(NamedTask, str(name), also=_registered).load())


def register_task(spec: TaskLike) -> Task:
    """Make a `Task`, or a task file, available by its name in this process."""
    task = get_task(spec)
    if task.name in registry().names(NamedTask):
        raise InputError(f"A plugin already offers the task '{task.name}'; choose another name")
    _registered[task.name] = task
    return task


def list_tasks() -> list[str]:
    return sorted([*registry().names(NamedTask), *_registered])
