"""Apply a corruption strategy to rows."""

from collections.abc import Sequence
from typing import Any

import attrs

from circuitkit.config.document import from_keywords
from circuitkit.data.task import Context, Row, Strategy
from circuitkit.plugins.offers import Corruption
from circuitkit.plugins.registry import registry


class Corrupter:
    """Runs one strategy, and completes or drops what it returns."""

    def __init__(self, strategy: Strategy, context: Context) -> None:
        self.offer = registry().find(Corruption, strategy.name)
        options = self.offer.options() if strategy.options is None else strategy.options
        self._strategy: Any = self.offer.load()(options, context)
        self._by_prompt = {row.prompt: row for row in context.rows}

    def read_ahead(self, rows: Sequence[Row]) -> None:
        """Let a strategy that runs a model do so on many rows at once."""
        if hasattr(self._strategy, "read_ahead"):
            self._strategy.read_ahead(rows)

    def corrupt(self, row: Row) -> Row | None:
        """Return the row with a corrupted prompt, or None if the strategy cannot change it."""
        changed = self._strategy.corrupt(row)
        if changed is None or changed.corrupted_prompt in (None, row.prompt):
            return None
        # A column of foils wins; then the strategy's; then the answer of a row with that prompt.
        foil, twin = (
            row.corrupted_answer or changed.corrupted_answer,
            self._by_prompt.get(changed.corrupted_prompt),
        )
        if not foil and twin and twin.answer.strip() != row.answer.strip():
            foil = twin.answer
        return attrs.evolve(changed, corrupted_answer=foil, line=row.line)

    def vary(self, row: Row) -> Row | None:
        """Return the row with both prompts changed alike, so that its answers still hold."""
        varied = self._strategy.vary(row) if hasattr(self._strategy, "vary") else None
        return None if varied is None or varied.prompt == row.prompt else varied


def strategy(name: str, **options: Any) -> Strategy:
    """Return a corruption strategy for a `Task`, with its options checked."""
    return Strategy(name, from_keywords(registry().find(Corruption, name).options, **options))
