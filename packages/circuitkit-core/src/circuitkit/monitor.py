"""Where a run sends its notes and progress."""

import logging

logger = logging.getLogger("circuitkit")


class Monitor:
    """Keeps a run's notes and logs each once. Subclass it to show them another way."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        """State a choice made for the user, or something that they should know."""
        if text not in self.notes:
            self.notes.append(text)
            if not self.quiet:
                self.show(text)

    def show(self, text: str) -> None:
        logger.warning(text)

    def progress(self, stage: str, fraction: float) -> None:
        """Called as `stage` goes from 0 to 1."""
