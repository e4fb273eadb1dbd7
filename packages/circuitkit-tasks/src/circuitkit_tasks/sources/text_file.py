"""What the file readers share."""

import codecs
from collections.abc import Iterator
from typing import Any

import attrs

from circuitkit import InputError, Request

MAX_FILE_BYTES = 4 * 2**30
MAX_LINE_CHARACTERS = 2**20


def _is_encoding(_: Any, __: Any, name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"no encoding is named '{name}'; try utf-8, utf-16 or cp1252") from None


@attrs.frozen(kw_only=True)
class FileOptions:
    """The keys of a source that is a text file."""

    path: str
    encoding: str = attrs.field(default="utf-8", validator=_is_encoding)
    split: str | None = None
    """Means nothing for a file. Task files of the other CircuitKit carry it."""


def read_lines(options: FileOptions, request: Request) -> Iterator[str]:
    """Yield a file's lines, or refuse it by name if it is not text or is too large."""
    path, name = request.locate(options.path), options.path
    encoding = "utf-8-sig" if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
    not_text = InputError(
        f"{name} is not {options.encoding} text. Save it as UTF-8, or set source.encoding "
        "(utf-16 for Excel's Unicode text, cp1252 for its plain CSV)"
    )
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{name} is over the 4 GiB limit; take a part of it")
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(
                iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1
            ):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{name}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} "
                        "characters"
                    )
                if "\0" in line:
                    raise not_text
                yield line
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. The path is relative to the task file"
        ) from None
    except UnicodeError:
        raise not_text from None


def as_text(value: Any) -> Any:
    """Return a typed value as a cell. Null is an empty cell, and lists and objects hold text."""
    if isinstance(value, list):
        return [as_text(item) for item in value]
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
