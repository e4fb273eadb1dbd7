"""What a task file asks of a source, and what the source gives back."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from circuitkit.config.document import resolve
from circuitkit.errors import InputError, suggest
from circuitkit.plugins.offers import Source
from circuitkit.plugins.registry import registry


def column_key(name: str) -> str:
    """Return the same key for all spellings: `Corrupted Answer` is `corrupted_answer`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@attrs.frozen
class Record:
    """One row of a source: its line, and its cells under the names asked for."""

    line: int
    cells: Mapping[str, Any]
    """Text, or lists and dicts of text."""


@attrs.frozen
class Request:
    """What a task file asks of its source."""

    folder: Path
    """Where relative paths start."""
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def locate(self, name: str) -> Path:
        """Find a file beside the task file or, failing that, from the working directory."""
        beside, from_shell = resolve(self.folder, name), resolve(Path(), name)
        return from_shell if not beside.exists() and from_shell.exists() else beside

    def match(self, header: Iterable[str], origin: object) -> dict[str, str]:
        """Map each name asked for to the column that has it, however it is cased or joined."""
        columns, found = list(header), {}
        for name in (*self.required, *self.optional):
            same = [column for column in columns if column == name] or [
                column for column in columns if column_key(column) == column_key(name)
            ]
            if len(same) > 1:
                raise InputError(f"{origin} has {len(same)} columns named '{name}'; keep one")
            if same:
                found[name] = same[0]
            elif name in self.required:
                raise InputError(f"{origin} has no column '{name}'; {suggest(name, columns[:30])}")
        return found


def source_by_suffix(path: Any) -> Source:
    """Return the source that reads files with this one's ending."""
    name = str(path).lower().removesuffix(".gz")
    if path and name.endswith((".xls", ".ods", ".numbers")):
        raise InputError(f"{path} is a spreadsheet in a format that is not read; save it as .xlsx")
    for source in registry().all(Source) if path else ():
        if name.endswith(source.suffixes):
            return source
    unknown = f"the ending of {path} does not tell its type" if path else "required"
    raise InputError(f"{unknown}; choose from: {', '.join(registry().names(Source))}")
