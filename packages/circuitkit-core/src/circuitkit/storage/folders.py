"""Replace a folder as a whole, and only if all that is in it is what we wrote."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from circuitkit.errors import InputError
from circuitkit.storage.files import check_writable, json_bytes, read_json

MANIFEST = "circuitkit_files.json"
LOCK = "circuitkit.lock"


def file_digest(path: Path) -> str | None:
    """Return a file's SHA-256, or None if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        if (path.is_symlink() or not path.is_dir()) and path.name not in (MANIFEST, ".DS_Store"):
            yield path.relative_to(folder).as_posix(), path


def check_replaceable(folder: Path, spare: Iterable[Path]) -> None:
    """Refuse a folder that holds any of `spare`, or anything of someone else's."""
    place = folder.resolve()
    for path in (*spare, Path()):
        if path.resolve().is_relative_to(place):
            raise InputError(
                f"Cannot export to {folder}: that would replace {path.resolve()}; choose a new "
                "folder"
            )
    if place.is_file():
        raise InputError(f"Cannot export to {folder}: it is a file; choose a new folder")
    check_writable(place.parent / f".{place.name}.probe")
    if not place.exists() or not any(place.iterdir()):
        return
    written = read_json(place / MANIFEST) if (place / MANIFEST).exists() else None
    if not isinstance(written, dict):
        raise InputError(
            f"Cannot export to {folder}: CircuitKit did not write it; choose a new folder"
        )
    for name, path in _files(place):
        if name not in written or file_digest(path) != written[name]:
            raise InputError(
                f"Cannot export to {folder}: {name} in it was added or changed since the last "
                "export; move it away, or choose a new folder"
            )


@contextlib.contextmanager
def _scratch(place: Path) -> Iterator[Path]:
    """`<place>.partial`, for one export at a time. What a killed one left there is cleared."""
    scratch = place.with_name(f"{place.name}.partial")
    if scratch.exists() and any(scratch.iterdir()) and not (scratch / LOCK).exists():
        raise InputError(f"Cannot export to {place}: {scratch} is in the way; move it away")

    def clear() -> None:
        if (scratch / "old").exists() and not place.exists():  # stopped between the two renames
            (scratch / "old").rename(place)
        for name in ("new", "old"):
            shutil.rmtree(scratch / name, ignore_errors=True)

    scratch.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(scratch / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Cannot export to {place}: another export is writing it") from None
    try:
        clear()
        yield scratch
    finally:
        clear()
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replacing(folder: Path, spare: Iterable[Path]) -> Iterator[Path]:
    """Give an empty folder to fill, which takes `folder`'s place if no error is raised."""
    place, spare = folder.resolve(), list(spare)
    check_replaceable(folder, spare)
    try:
        with _scratch(place) as scratch:
            draft = scratch / "new"
            draft.mkdir()
            yield draft
            (draft / MANIFEST).write_bytes(
                json_bytes({name: file_digest(path) for name, path in _files(draft)})
            )
            check_replaceable(folder, spare)  # filling the draft took a while
            if place.exists():
                place.rename(scratch / "old")
            draft.rename(place)
    except OSError as error:
        raise InputError(f"Cannot export to {folder}: {error.strerror or error}") from error
