"""Hashes that say whether a result's inputs are the same as another's."""

import hashlib
import importlib.util
import json
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from circuitkit.data.source_rows import SourceRows
from circuitkit.data.task import Context, Task
from circuitkit.folders import file_digest
from circuitkit.hookspecs import Provider
from circuitkit.plugins import registry

if TYPE_CHECKING:
    from circuitkit.engine.model import Model

LARGEST_READ = 2**20
"""A plugin's larger files are known by their size and time."""

_first_digests: dict[str, str] = {}


def digest(value: Any) -> str:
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


def _package_digests(package: str) -> tuple[str, str]:
    """As this process first saw it and as it is now, since either may be the code that runs."""
    contents = []
    for name, path in _package_files(package):
        size, time = path.stat().st_size, path.stat().st_mtime_ns
        contents.append((name, file_digest(path) if size <= LARGEST_READ else (size, time)))
    return _first_digests.setdefault(package, digest(contents)), digest(contents)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)


def _rows_digest(task: Task, context: Context | None) -> list[Any]:
    """A data file counts by its bytes. Other rows are read, if there is a tokenizer to do so."""
    digests: list[Any] = []
    for read in filter(None, (task.rows, task.test_rows)):
        if isinstance(read, SourceRows) and read.file:
            digests.append([read.file, attrs.evolve(read, folder=None)])  # type: ignore[arg-type]
        elif context or isinstance(read, SourceRows):
            rows = hashlib.sha256()
            for row in read(context or Context(None, 0)):
                rows.update(repr(row).encode())
            digests.append([rows.hexdigest(), getattr(read, "source", None)])
        else:
            digests.append(task.spec)
    return digests


def content_key(inputs: Any, context: Context | None = None) -> str:
    """A hash in which files and tasks count by their contents, as does each plugin that is named.

    A plugin counts with its whole package, since its code may be anywhere in there.
    """

    def content(value: Any) -> Any:
        if isinstance(value, Path):
            return file_digest(value)
        if isinstance(value, Task):
            rest = {"rows": _rows_digest(value, context), "test_rows": None, "spec": None}
            return attrs.asdict(value, recurse=False) | rest
        if isinstance(value, Provider):
            return value.name
        return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else repr(value)

    plain = json.loads(json.dumps(inputs, default=content))
    words, packages = set(_words(plain)), {"circuitkit"}
    for module, offer in registry().offers:
        if words & {offer.name, *offer.aliases}:
            homes = module, getattr(offer, "target", module).partition(":")[0]
            packages.update(home.partition(".")[0] for home in homes)
    return digest([plain, [_package_digests(package) for package in sorted(packages)]])


def inputs_key(model: "Model", seed: int, *inputs: Any) -> str:
    """A hash of a stage's inputs, the model and the libraries among them."""
    tokenizer = model.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    setting = (
        [version(name) for name in ("torch", "transformers")],
        (model.fingerprint, model.settings, model.module_types, model.family, model.device.type),
        model.stock.generation_config.to_dict(),
        digest([backend and backend.to_str(), tokenizer.chat_template]),
        (tokenizer.bos_token, tokenizer.eos_token),
        # What a hook does cannot be hashed, so nothing that was computed under one is reused.
        uuid.uuid4().hex if model.settings["hooks"] else None,
    )
    return content_key([setting, inputs], Context(tokenizer, seed))
