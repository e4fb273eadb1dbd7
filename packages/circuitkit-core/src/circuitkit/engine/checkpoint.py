"""How an algorithm lets a long run go on from where it was interrupted."""

from typing import Any


class Checkpoint:
    """Holds an algorithm's state, as tensors and plain values. This base class holds nothing."""

    def load(self, fresh: Any) -> Any:
        """Return the state that an interrupted run with the same inputs left, or else `fresh`."""
        return fresh

    def save(self, state: Any) -> None:
        """Offer the present state. Call it often: it is written only now and then."""

    def load_in_step(self, fresh: Any) -> Any:
        """Do as `load`, for processes that wait for each other at every step."""
        return fresh

    def save_in_step(self, state: Any) -> None:
        """Do as `save`, so that every process's state is of the same step."""
