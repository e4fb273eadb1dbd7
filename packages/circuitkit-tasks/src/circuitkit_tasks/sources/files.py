"""What the file readers share: their keys, opening a file, and naming one of the wrong type."""

import codecs
import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import attrs

from circuitkit import InputError, Request

MAX_FILE_BYTES = 4 * 2**30
MAX_LINE_CHARACTERS = 2**20

WORKBOOK = "an Excel workbook or another zip archive; for a workbook, set source.type to xlsx"
PARQUET = "a Parquet file; set source.type to parquet"
GZIP = "gzipped; end its name in .gz"
SIGNATURES = {
    b"PK\x03\x04": WORKBOOK,
    b"PAR1": PARQUET,
    b"\x1f\x8b": GZIP,
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password; save it as .xlsx or CSV",
    b"%PDF-": "a PDF; save its table as CSV",
    b"SQLite format 3": "an SQLite database; export its table as CSV",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file; give its data set's folder to a source of type hf",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"BZh91AY": "compressed with bzip2; unpack it",
    b"\x80\x04\x95": "a pickle, which is never opened; save its rows as JSON",
    b"\x80\x05\x95": "a pickle, which is never opened; save its rows as JSON",
    b"{\\rtf": "rich text; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, and not the data; run git lfs pull",
    b"<!DOCTYPE html": "a web page, and not the data; download the raw file",
    b"<!doctype html": "a web page, and not the data; download the raw file",
}
"""How each type of file starts, and what to say of it."""


def _is_encoding(_: Any, __: Any, name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"no encoding is named '{name}'; try utf-8, utf-16 or cp1252") from None


@attrs.frozen(kw_only=True)
class PathOptions:
    """The keys of a source that is a file."""

    path: str
    split: str | None = None
    """Means nothing for a file. Task files of the other CircuitKit carry it."""


@attrs.frozen(kw_only=True)
class FileOptions(PathOptions):
    """The keys of a source that is a text file."""

    encoding: str = attrs.field(default="utf-8", validator=_is_encoding)


@attrs.frozen(kw_only=True)
class JsonOptions(FileOptions):
    """The keys of a `json` source."""

    records: str | None = None
    """The dotted key of the list of rows."""


@attrs.frozen(kw_only=True)
class WorkbookOptions(PathOptions):
    """The keys of an `xlsx` source."""

    sheet: str | None = None


def checked_path(options: PathOptions, request: Request, expected: str | None = None) -> Path:
    """Find the file, and refuse it by name if it is not of the `expected` type, or else text."""
    path, name = request.locate(options.path), options.path
    try:
        with path.open("rb") as file:
            start = file.read(64).lstrip(b"\r\n")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. A path starts from the task file's folder, or "
            "else from the working directory"
        ) from None
    found = next((kind for mark, kind in SIGNATURES.items() if start.startswith(mark)), None)
    if found and found != expected:
        raise InputError(f"{name} is {found}")
    if expected and not found:
        what = (
            "is empty" if not start else "seems to be text; set source.type to csv, json or jsonl"
        )
        raise InputError(f"{name} {'is not gzipped; drop its .gz' if expected == GZIP else what}")
    return path


@contextlib.contextmanager
def open_text(options: FileOptions, request: Request) -> Iterator[IO[str]]:
    """Open a text file, which is gzipped if its name ends in .gz."""
    name, is_gzipped = options.path, options.path.lower().endswith(".gz")
    path = checked_path(options, request, GZIP if is_gzipped else None)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{name} is over the 4 GiB limit; take a part of it")
    encoding = "utf-8-sig" if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
    opener: Any = gzip.open if is_gzipped else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{name} is cut short or damaged; copy it again") from None
    except UnicodeError:
        raise not_text(options) from None


def not_text(options: FileOptions) -> InputError:
    """Return the error for a file that is in another encoding."""
    return InputError(
        f"{options.path} is not {options.encoding} text. Save it as UTF-8, or set source.encoding "
        "(utf-16 for Excel's Unicode text, cp1252 for its plain CSV)"
    )


def read_lines(options: FileOptions, request: Request) -> Iterator[str]:
    """Yield a text file's lines."""
    with open_text(options, request) as file:
        size = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                is_json = number == 1 and line.lstrip().startswith(("[", "{"))
                raise InputError(
                    f"{options.path}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters" + ". If it is one JSON document, set source.type to json" * is_json
                )
            if (size := size + len(line)) > MAX_FILE_BYTES:
                raise InputError(f"{options.path} is over the 4 GiB limit once it is unpacked")
            if "\0" in line:
                raise not_text(options)
            yield line


def as_text(value: Any) -> Any:
    """Return a typed value as a cell. Null is an empty cell, and lists and objects hold text."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
