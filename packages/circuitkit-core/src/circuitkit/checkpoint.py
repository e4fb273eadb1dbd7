"""Let a long run go on from where it was interrupted."""

import contextlib
import time
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError
from circuitkit.files import write_files
from circuitkit.formats.tensor_file import read_tensors, tensor_bytes
from circuitkit.monitor import Monitor
from circuitkit.processes import alone, processes

SECONDS_BETWEEN = 15.0


class Checkpoint:
    """Holds an algorithm's state, as tensors and plain values. With no path it holds nothing."""

    def __init__(
        self, output: Path | None = None, inputs: str = "", monitor: Monitor | None = None
    ) -> None:
        """The file goes beside `output`, under a name that only a run with these `inputs` has."""
        shared = processes()
        part = f".{shared.rank + 1}of{shared.count}" if shared.count > 1 else ""
        self.path = output and output.with_suffix(f".{inputs[:12]}{part}.partial")
        self.monitor, self._saved_at = monitor or Monitor(), time.monotonic()

    def load(self, fresh: Any) -> Any:
        """The state that a run with the same inputs left, or else `fresh`."""
        if self.path:
            with contextlib.suppress(InputError):  # there is none, or it is damaged
                state = read_tensors(self.path)
                self.monitor.note(f"Resumed from {self.path.name}.")
                return state
        return fresh

    def save(self, state: Any) -> None:
        """Call it often; it writes only now and then."""
        if self.path and time.monotonic() - self._saved_at >= SECONDS_BETWEEN:
            with alone():
                write_files({self.path: tensor_bytes(state)})
            self._saved_at = time.monotonic()

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
