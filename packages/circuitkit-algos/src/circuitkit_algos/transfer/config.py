"""A file that runs one transfer study on several pairs of models."""

import os
import re
from pathlib import Path
from typing import Any

import attrs

from circuitkit import Task
from circuitkit.config.document import Document
from circuitkit.workflow.plans.discovery import find_model
from circuitkit.workflow.plans.tasks import find_task
from circuitkit_algos.transfer.settings import Settings


@attrs.frozen(kw_only=True)
class _Pair:
    source: str
    target: str


@attrs.frozen(kw_only=True)
class _File:
    pairs: tuple[_Pair, ...] = attrs.field(validator=attrs.validators.min_len(1))
    tasks: tuple[Any, ...]
    output_dir: str = "results/transfer"
    settings: Settings = attrs.Factory(Settings)


@attrs.frozen
class Study:
    """The arguments of one call of `transfer`."""

    source: str
    target: str
    tasks: list[Task]
    folder: Path
    settings: dict[str, Any]


def read_studies(path: str | os.PathLike[str], output_dir: str | None = None) -> list[Study]:
    """Check a transfer config, and return a study for each pair, in a folder of its own."""
    document = Document(path, "The transfer")
    file = document.read(_File, document.values)
    listed = file.tasks if file else ()
    tasks = [find_task(document, task, "tasks", str(i)) for i, task in enumerate(listed)]
    document.finish()
    assert file
    return [
        Study(
            find_model(document, pair.source),
            find_model(document, pair.target),
            list(filter(None, tasks)),
            Path(output_dir or file.output_dir, f"{_plain(pair.source)}_to_{_plain(pair.target)}"),
            attrs.asdict(file.settings),
        )
        for pair in file.pairs
    ]


def _plain(model: str) -> str:
    return re.sub(r"[^\w.-]+", "_", model).strip("._")
