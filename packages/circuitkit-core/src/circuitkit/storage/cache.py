"""The one cache of finished and half-finished work.

Work is filed under a key from `keys.py`, which is the same only for the same inputs. A key of None
says that the inputs cannot be compared, and such work is never used again.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from circuitkit.engine.checkpoint import Checkpoint
from circuitkit.errors import InputError
from circuitkit.monitor import Monitor
from circuitkit.processes import alone, first_process_only, processes
from circuitkit.storage.files import json_bytes, read_json, write_files
from circuitkit.storage.folders import file_digest
from circuitkit.storage.tensor_file import read_tensors, tensor_bytes

SECONDS_BETWEEN = 15.0


def _first_stamp(own: int) -> int:
    return int(processes().first(torch.tensor(own)))


class PartialFile(Checkpoint):
    """An interrupted algorithm's state, in a file that only a run with the same key looks for."""

    def __init__(self, output: Path, key: str, monitor: Monitor) -> None:
        shared = processes()
        part = f".{shared.rank + 1}of{shared.count}" if shared.count > 1 else ""
        self.path = output.with_suffix(f".{key[:12]}{part}.partial")
        self.monitor, self._saved_at = monitor, time.monotonic()

    def load(self, fresh: Any) -> Any:
        """Return the stored state or, if there is none or it is damaged, `fresh`."""
        with contextlib.suppress(InputError):
            state = read_tensors(self.path)
            self.monitor.note(f"Resumed from {self.path.name}.")
            return state
        return fresh

    def save(self, state: Any) -> None:
        """Write the state, unless it was written a moment ago."""
        if self._is_due():
            self._write(state)

    def _is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN

    def _write(self, state: Any) -> None:
        with alone():
            write_files({self.path: tensor_bytes(state)})
        self._saved_at = time.monotonic()

    def load_in_step(self, fresh: Any) -> Any:
        """Return the stored state, unless the run ended between two processes' writes."""
        stamp, state = self.load((0, fresh))
        return state if processes().all(stamp == _first_stamp(stamp)) else fresh

    def save_in_step(self, state: Any) -> None:
        """Write the state, when it is due in every process."""
        if processes().all(self._is_due()):
            self._write((_first_stamp(time.time_ns()), state))


class Cache:
    """Remembers, in a folder's `stages.json`, which inputs made which files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "stages.json"

    def _entries(self) -> dict[str, dict[str, Any]]:
        with contextlib.suppress(InputError, AttributeError):  # then every stage runs
            return {k: v for k, v in read_json(self._path).items() if isinstance(v, dict)}
        return {}

    @staticmethod
    def _digests(files: Iterable[Path]) -> dict[str, str | None]:
        return {path.name: file_digest(path) for path in files}

    def holds(self, name: str, key: str | None, files: Iterable[Path]) -> bool:
        """Say whether these inputs made these files, and the files are as they were made."""
        entry = self._entries().get(name, {})
        return bool(key) and entry.get("inputs") == key and entry["files"] == self._digests(files)

    @first_process_only
    def record(self, name: str, key: str | None, files: Iterable[Path], values: Any = None) -> None:
        """Note what made these files, with any plain values that go with them."""
        entry = {"inputs": key, "files": self._digests(files), "values": values}
        write_files({self._path: json_bytes(self._entries() | {name: entry})})

    def intact_values(self) -> list[tuple[str | None, Any]]:
        """Return (key, values) for each entry with values whose files in the folder are intact."""
        return [
            (entry["inputs"], entry["values"])
            for entry in self._entries().values()
            if entry.get("values")
            and entry["files"] == self._digests(self.folder / name for name in entry["files"])
        ]

    @staticmethod
    @contextlib.contextmanager
    def resuming(output: Path, key: str | None, monitor: Monitor) -> Iterator[Checkpoint]:
        """Give an algorithm a checkpoint beside its output, which is removed once it finishes."""
        if key is None:
            yield Checkpoint()
            return
        checkpoint = PartialFile(output, key, monitor)
        yield checkpoint
        checkpoint.path.unlink(missing_ok=True)
