"""Apply a corruption strategy to rows."""

from collections.abc import Sequence
from typing import Any

import attrs

from circuitkit.data.task import Context, Row, Strategy
from circuitkit.hookspecs import Corruption
from circuitkit.plugins import registry


class Corrupter:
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
        """Both of a row's prompts changed alike, with answers that still hold."""
        varied = self._strategy.vary(row) if hasattr(self._strategy, "vary") else None
        return None if varied is None or varied.prompt == row.prompt else varied
