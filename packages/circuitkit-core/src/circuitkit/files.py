"""Write files so that a failed or interrupted run leaves the earlier ones whole."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError


def check_writable(path: Path) -> None:
    """Fail now rather than after the work. Creates nothing."""
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder; give a file's name")
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}; choose another path") from None


def write_files(contents: Mapping[Path, bytes]) -> None:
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
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            for path, draft in drafts.items():
                draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}") from error


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode()
