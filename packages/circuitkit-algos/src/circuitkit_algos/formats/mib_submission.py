"""A whole submission to MIB's circuit track: one file of scores for each task and model."""

import gc
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs

from circuitkit import Discovery, Monitor, Workbench
from circuitkit.config.document import Document
from circuitkit.storage.files import check_writable
from circuitkit.workflow.plans.discovery import read_request
from circuitkit_algos.formats import mib

Plan = dict[str, dict[Path, Discovery]]
"""By model, each file to write and the request for its circuit."""


def _is_one_name(_: Any, __: Any, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"'{name}' goes into a folder's name; use letters, digits, . and -")


@attrs.frozen(kw_only=True)
class _Entry:
    """One model, under the name that MIB has for it."""

    name: Literal["gpt2", "qwen2.5", "gemma2", "llama3"]
    model: dict[str, Any]
    tasks: tuple[Any, ...]
    """Each is a name, or a section with `task` and any other keys of `discovery`."""


@attrs.frozen(kw_only=True)
class _File:
    method: str = attrs.field(validator=_is_one_name)
    discovery: dict[str, Any]
    models: tuple[_Entry, ...]
    output_dir: str = "results/mib"


def read_submission(path: str | os.PathLike[str], only: tuple[str, ...] = ()) -> Plan:
    """Check a submission's config. `only` names the models that are wanted now."""
    document = Document(path, "The submission")
    file = document.read(_File, document.values)
    document.finish()
    assert file
    if unknown := set(only) - {entry.name for entry in file.models}:
        document.fault(("models",), f"none is named '{min(unknown)}'")
    if len({entry.name for entry in file.models}) < len(file.models):
        document.fault(("models",), "two have the same name")
    plan: Plan = {}
    for entry in (entry for entry in file.models if entry.name in (only or (entry.name,))):
        for task in entry.tasks:
            discovery = file.discovery | (task if isinstance(task, dict) else {"task": task})
            config = {"model": entry.model, "discovery": discovery}
            if request := read_request(document.translated(config, {})):
                settings, folder = request.settings, Path(file.output_dir)
                method = f"{file.method}_{settings.intervention}_{settings.level}"
                name = request.task.name.removeprefix("mib_").replace("_", "-")
                target = folder / method / f"{name}_{entry.name}" / "importances.json"
                check_writable(target)
                if target in plan.get(entry.name, ()):
                    document.fault(("models",), f"two tasks would both be written to {target}")
                plan.setdefault(entry.name, {})[target] = request.in_folder(folder / "circuits")
    document.finish()
    return plan


def write_submission(plan: Plan, monitor: Monitor) -> Iterator[Path]:
    """Find each circuit, or reuse it, and yield its file in MIB's format once that is written."""
    models = [next(iter(requests.values())).model for requests in plan.values()]
    for model in models:
        Workbench.check(model)
    for model, requests in zip(models, plan.values(), strict=True):
        bench = Workbench(model, monitor)
        for target, request in requests.items():
            mib.write(bench.circuit(request), target)
            yield target
        del bench
        gc.collect()  # a model refers to itself
