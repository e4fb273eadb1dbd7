"""Hashes that say whether a result's inputs are the same as another's."""

import hashlib
import importlib.util
import json
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from circuitkit.data.task import Context, Row, Task
from circuitkit.plugins.offers import Provider
from circuitkit.plugins.registry import REGISTERED, registry
from circuitkit.storage.folders import file_digest

if TYPE_CHECKING:
    from circuitkit.models.model import Model

LARGEST_READ = 2**20
"""A folder's larger files are known by their size and time."""

_first_digests: dict[str, str] = {}


def digest(value: Any) -> str:
    """Return a hash of plain values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _package_files(package: str) -> Iterator[tuple[str, Path]]:
    spec = None if package == "__main__" else importlib.util.find_spec(package)
    if spec and spec.submodule_search_locations:
        for folder in map(Path, spec.submodule_search_locations):
            for path in sorted(folder.rglob("*")):
                if path.is_file() and "__pycache__" not in path.parts:
                    yield path.relative_to(folder).as_posix(), path
    elif spec and spec.origin:  # a lone module's helpers lie beside it
        yield from ((path.name, path) for path in sorted(Path(spec.origin).parent.glob("*.py")))


def _files_digest(files: Iterable[tuple[str, Path]]) -> str:
    contents = []
    for name, path in files:
        size, time = path.stat().st_size, path.stat().st_mtime_ns
        contents.append((name, file_digest(path) if size <= LARGEST_READ else (size, time)))
    return digest(contents)


def _folder_digest(folder: Path) -> str:
    return _files_digest((str(path), path) for path in sorted(folder.rglob("*")) if path.is_file())


def _package_digests(package: str) -> tuple[str, str]:
    """As this process first saw it and as it is now, since either may be the code that runs."""
    now = _files_digest(_package_files(package))
    return _first_digests.setdefault(package, now), now


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)


def _rows_inputs(task: Task, context: Context | None) -> list[Any]:
    """Rows count by the `inputs` that their reader states, or else by being read."""
    inputs: list[Any] = []
    for read in filter(None, (task.rows, task.test_rows)):
        if hasattr(read, "inputs"):
            inputs.append(read.inputs())
        else:  # with no tokenizer they cannot be read, and the task's name has to do
            inputs.append(rows_digest(read(context)) if context else task.spec)
    return inputs


def rows_digest(rows: Iterable[Row]) -> str:
    """Return a hash of rows that are read once."""
    total = hashlib.sha256()
    for row in rows:
        total.update(repr(row).encode())
    return total.hexdigest()


def content_key(inputs: Any, context: Context | None = None) -> str | None:
    """Hash inputs so that files, tasks and each plugin that is named count by their contents.

    A plugin counts with its whole package, since its code may be anywhere in there. A function
    that a program has registered cannot be hashed, and makes the key None.
    """

    def content(value: Any) -> Any:
        if isinstance(value, Path):
            return _folder_digest(value) if value.is_dir() else file_digest(value) or str(value)
        if isinstance(value, Task):
            rest = {"rows": _rows_inputs(value, context), "test_rows": None, "spec": None}
            return attrs.asdict(value, recurse=False) | rest
        if isinstance(value, Provider):
            return value.name
        return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else repr(value)

    plain = json.loads(json.dumps(inputs, default=content))
    words, packages = set(_words(plain)), {"circuitkit"}
    for origin, offer in registry().offers:
        if not words & {offer.name, *offer.aliases}:
            continue
        target = getattr(offer, "target", "circuitkit")
        if origin == REGISTERED and not isinstance(target, str):
            return None
        homes = [origin] * (origin != REGISTERED) + [target] * isinstance(target, str)
        packages.update(re.split(r"[.:]", home)[0] for home in homes)
    return digest([plain, [_package_digests(package) for package in sorted(packages)]])


def inputs_key(model: "Model", seed: int, *inputs: Any) -> str | None:
    """Return a hash of a stage's inputs, with the model and the libraries among them."""
    if model.settings["hooks"]:  # what a hook does cannot be hashed
        return None
    tokenizer = model.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    setting = (
        [version(name) for name in ("torch", "transformers")],
        (
            model.fingerprint,
            model.settings,
            model.module_types,
            model.family,
            model.device.type,
        ),
        model.stock.generation_config.to_dict(),
        digest([backend and backend.to_str(), tokenizer.chat_template]),
        (tokenizer.bos_token, tokenizer.eos_token),
    )
    return content_key([setting, inputs], Context(tokenizer, seed))
