"""Read and write result files. A failed or interrupted run leaves the earlier ones whole."""

import contextlib
import csv
import gzip
import io
import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from circuitkit.errors import InputError, first_line
from circuitkit.processes import first_process_only

MAX_JSON_BYTES = 2**30
FORMULA_STARTS = tuple("=+-@\t\r")


def check_writable(
    path: Path, spare: Iterable[Path | None] = (), suffixes: Sequence[str] = ()
) -> None:
    """Fail now rather than after the work. `spare` holds the inputs. Creates nothing."""
    if suffixes and path.suffix not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if any(other and other.resolve() == path.resolve() for other in spare):
        raise InputError(f"Cannot write {path}: it is this command's input; choose another path")
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder; give a file's name")
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}; choose another path") from None


def check_same_kind(path: Path, start: str) -> None:
    """Refuse to replace a file that does not begin as those of the kind to be written do."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not b"".join(file.read(256).split()).startswith(start.encode()):
                raise InputError(
                    f"Cannot write {path}: it holds something else; choose another path"
                )


@first_process_only
def write_files(contents: Mapping[Path, bytes | Iterable[bytes]]) -> None:
    """Replace the files only once all of their new contents are on disk."""
    try:
        with contextlib.ExitStack() as cleanup:
            drafts = {}
            for path, data in contents.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                folder = cleanup.enter_context(
                    tempfile.TemporaryDirectory(prefix=".", dir=path.parent)
                )
                drafts[path] = Path(folder, path.name)
                with drafts[path].open("wb") as file:
                    file.writelines([data] if isinstance(data, bytes) else data)
                    file.flush()
                    os.fsync(file.fileno())
            for path, draft in drafts.items():
                draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}") from error


def json_bytes(value: Any) -> bytes:
    """Return a value as a JSON file's contents."""
    return (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode()


def read_json(path: Path) -> Any:
    """Read a JSON file, which is gzipped if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        if len(data) <= MAX_JSON_BYTES:
            return json.loads(data)
    except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not JSON: {first_line(error)}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    raise InputError(f"{path} is over the 1 GiB limit for JSON")


def shareable(value: Any) -> Any:
    """Cut local paths down to their last part, for files that are made to be passed on."""
    if isinstance(value, Mapping):
        return {key: shareable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    if isinstance(value, str):
        for path in (PurePosixPath(value), PureWindowsPath(value)):
            if path.is_absolute():
                return path.name
    return value


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    """Return a CSV file's contents. Text that would run as a formula gets an apostrophe first."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode()


def json_lines(values: Iterable[Any]) -> bytes:
    """Return the contents of a file that has one JSON value on each line."""
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()
