"""Replace a folder as a whole, and only if all that is in it is what we wrote."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from circuitkit.errors import InputError
from circuitkit.files import check_writable, json_bytes, read_json

MANIFEST = "circuitkit_files.json"


def file_digest(path: Path) -> str | None:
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
def replacing(folder: Path, spare: Iterable[Path]) -> Iterator[Path]:
    """An empty folder to fill, which takes `folder`'s place if no error is raised."""
    place, spare = folder.resolve(), list(spare)
    check_replaceable(folder, spare)
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{place.name}.", dir=place.parent) as scratch:
            draft, earlier = Path(scratch, "new"), Path(scratch, "old")
            draft.mkdir()
            yield draft
            (draft / MANIFEST).write_bytes(
                json_bytes({name: file_digest(path) for name, path in _files(draft)})
            )
            check_replaceable(folder, spare)  # filling the draft took a while
            try:
                if place.exists():
                    place.rename(earlier)
                draft.rename(place)
            finally:
                if earlier.exists() and not place.exists():
                    earlier.rename(place)
    except OSError as error:
        raise InputError(f"Cannot export to {folder}: {error.strerror or error}") from error
