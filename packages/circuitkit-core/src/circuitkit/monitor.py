"""Where a run sends its notes and progress."""

import logging
import math
import time

logger = logging.getLogger("circuitkit")


class Monitor:
    """Keeps a run's notes and logs each once. Subclass it to show them another way."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._started: dict[str, tuple[float, float]] = {}
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        """State a choice made for the user, or something that they should know."""
        if text not in self.notes:
            self.notes.append(text)
            if not self.quiet:
                self.show(text)

    def show(self, text: str) -> None:
        """Put one line before the user. By default it goes to the `circuitkit` logger."""
        logger.warning(text)

    def progress(self, stage: str, fraction: float) -> None:
        """Hear how far `stage` has got from 0 to 1, and say once how long a long one takes."""
        start, began_at = self._started.setdefault(stage, (time.monotonic(), fraction))
        elapsed = time.monotonic() - start
        if elapsed > 10 and fraction > began_at:
            self._started[stage] = math.inf, fraction
            if (left := elapsed * (1 - fraction) / (fraction - began_at)) > 60 and not self.quiet:
                self.show(f"{stage}: about {left / 60:,.0f} min to go.")
