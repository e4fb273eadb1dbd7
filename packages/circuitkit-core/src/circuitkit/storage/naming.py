"""Names for results that the user has not named. A result never overwrites a different one."""

import glob
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from circuitkit.errors import InputError
from circuitkit.processes import first_process_only
from circuitkit.storage.files import write_files


def numbered(path: Path) -> Iterator[Path]:
    """Yield `a.pt`, `a_2.pt`, `a_3.pt` and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))


def existing(path: Path, ending: str = r"(_\d+)?") -> list[Path]:
    """Return the files named like `path`, with a stem that goes on as `ending` says."""
    pattern = re.compile(re.escape(path.stem) + ending + re.escape(path.suffix))
    files = path.parent.iterdir() if path.parent.is_dir() else ()
    return sorted(file for file in files if pattern.fullmatch(file.name))


def holding(path: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """Return those of `path` and its numbered siblings that hold what is wanted, latest first."""

    def holds(file: Path) -> bool:
        try:
            return is_wanted(file)
        except (InputError, LookupError, TypeError):  # it is damaged, or someone else's
            return False

    return sorted(filter(holds, existing(path)), key=lambda file: -file.stat().st_mtime_ns)


def own_name(path: Path, is_same_request: Callable[[Path], bool]) -> Path:
    """Return where the same request wrote before, or else the first name that is free."""
    free = (file for file in numbered(path) if not file.exists())
    return next(itertools.chain(holding(path, is_same_request), free))


@first_process_only
def set_aside(stem: Path, files: list[Path]) -> None:
    """Rename `files`, whose names all begin with `stem`'s, to begin with `<stem>_earlier`."""
    for earlier in numbered(stem.with_name(f"{stem.name}_earlier.x")):
        if not any(stem.parent.glob(glob.escape(earlier.stem) + "[._]*")):
            break
    try:
        for file in filter(Path.exists, files):
            file.rename(file.with_name(earlier.stem + file.name.removeprefix(stem.name)))
    except OSError as error:
        raise InputError(f"Cannot move {file} out of the way: {error.strerror}") from error


def write_beside_earlier(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Write files that go together, with a number on their names if those hold other contents."""

    def is_free(path: Path, contents: bytes) -> bool:
        return not path.exists() or (path.is_file() and path.read_bytes() == contents)

    sets = zip(*(numbered(folder / name) for name in files), strict=True)
    paths = next(own for own in sets if all(map(is_free, own, files.values())))
    write_files(dict(zip(paths, files.values(), strict=True)))
    return list(paths)
