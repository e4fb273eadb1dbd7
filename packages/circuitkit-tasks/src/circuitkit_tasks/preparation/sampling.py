"""Draw a seeded sample of distinct rows from data that is read once and never all held."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import attrs

from circuitkit import Row
from circuitkit.data.sample import is_among

LINES_NAMED = 5


def name_lines(first: list[int], count: int) -> str:
    """Name the first few of `count` lines."""
    listed = ", ".join(map(str, first[:LINES_NAMED])) + ", ..." * (count > LINES_NAMED)
    return f"line{'s' * (count > 1)} {listed}"


class LeftOut:
    """The rows that cannot be used, counted by reason."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.lines: dict[str, list[int]] = defaultdict(list)

    def add(self, row: Row, reason: str) -> None:
        """Count a row. The reason completes the words '3 rows with'."""
        self.counts[reason] += 1
        self.lines[reason] = sorted([*self.lines[reason], row.line])[:LINES_NAMED]

    def __str__(self) -> str:
        return "; ".join(
            f"{count:,} with {reason} ({name_lines(self.lines[reason], count)})"
            for reason, count in self.counts.most_common()
        )


def text_fault(row: Row, needs_foil: bool) -> str | None:
    """Return why a row cannot be used, as far as its text shows."""
    cells = (
        row.prompt,
        row.answer,
        row.corrupted_prompt,
        row.corrupted_answer if needs_foil else None,
    )
    if any(cell is not None and not cell.strip(" ") for cell in cells):
        return "an empty cell"
    if row.prompt == row.corrupted_prompt:
        return "identical prompts"
    if needs_foil and row.answer.strip(" ") == (row.corrupted_answer or "").strip(" "):
        return "the answer equal to the foil"
    return None


@attrs.define
class Pool:
    """Distinct candidate rows in the order that they are tried, and counts of all that was read."""

    rows: list[Row] = attrs.Factory(list)
    total: int = 0
    seen: int = 0
    """Rows passed over because their prompt is among the excluded."""
    repeats: int = 0
    """Rows that repeat a candidate. Unless `is_whole`, the data may have more."""
    is_whole: bool = True
    """Whether every candidate in the data is in `rows`."""
    left_out: LeftOut = attrs.Factory(LeftOut)

    @property
    def candidates(self) -> int:
        """How many rows of the data could be tried."""
        return self.total - self.seen - self.repeats - self.left_out.counts.total()

    @classmethod
    def draw(
        cls,
        rows: Iterable[Row],
        size: int,
        seed: int | None,
        needs_foil: bool,
        exclude: Collection[str] = (),
    ) -> "Pool":
        """Draw up to `size` rows in a seeded order or, with no seed, the first ones.

        Each row draws a lot, and those with the lowest lots are held.
        """
        pool, draws = cls(), random.Random(seed)
        held: dict[Row, tuple[float, int, Row]] = {}  # by the row without its line
        highest_lot = math.inf
        for pool.total, row in enumerate(rows, 1):
            row = row if row.line else attrs.evolve(row, line=pool.total)
            if fault := text_fault(row, needs_foil):
                pool.left_out.add(row, fault)
            elif exclude and is_among(row, exclude):
                pool.seen += 1
            elif (lot := pool.total if seed is None else draws.random()) < highest_lot:
                content = attrs.evolve(row, line=0)
                pool.repeats += content in held
                held.setdefault(content, (lot, pool.total, row))
                if len(held) == 2 * size:
                    held = dict(heapq.nsmallest(size, held.items(), key=lambda item: item[1]))
                    highest_lot, pool.is_whole = max(held.values())[0], False
        pool.rows = [row for *_, row in heapq.nsmallest(size, held.values())]
        pool.is_whole &= len(held) <= size
        return pool
