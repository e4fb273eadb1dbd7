"""Another row with another answer, and with the same template if there is one."""

import attrs

from circuitkit import Context, Row
from circuitkit_tasks.corruptions.base import BaseStrategy


def _likeness(own: list[str], other: list[str]) -> tuple[bool, int]:
    """Whether two prompts' words differ only in one name or number, and how many they share."""
    start = end = 0
    shortest = min(len(own), len(other))
    while start < shortest and own[start] == other[start]:
        start += 1
    while start + end < shortest and own[-1 - end] == other[-1 - end]:
        end += 1
    if not end:  # a template leads into the answer, so its prompts end alike
        return False, 0
    middles = own[start:-end], other[start:-end]
    is_name = all(m and len(m) <= 5 and not (m[0].islower() or m[-1].islower()) for m in middles)
    return is_name and start + end > 2, start + end


class ResampleCorruption(BaseStrategy[object]):
    """The `resample` strategy."""

    def __init__(self, options: object, context: Context) -> None:
        super().__init__(options, context)
        by_line = sorted(context.rows, key=lambda row: row.line)
        self.others = [(row, row.prompt.split()) for row in by_line]

    def _most_alike(self, row: Row) -> list[Row]:
        """The rows with another answer that share most of its template."""
        right, words = {a.strip() for a in (row.answer, *row.more_answers)}, row.prompt.split()
        ranked = [
            (_likeness(words, its_words), other)
            for other, its_words in self.others
            if other.answer.strip() not in right
            and other.prompt != row.prompt
            and right.isdisjoint(map(str.strip, other.more_answers))
        ]
        best = max((likeness for likeness, _ in ranked), default=None)
        return [other for likeness, other in ranked if likeness == best]

    def corrupt(self, row: Row) -> Row | None:
        """Take the prompt and answer of another row."""
        # Prompts of about as many characters are the likeliest to have as many tokens.
        near = sorted(
            self.shuffled(row, self._most_alike(row)),
            key=lambda other: abs(len(other.prompt) - len(row.prompt)) // 8,
        )
        return self.closest_in_length(
            row,
            (attrs.evolve(row, corrupted_prompt=o.prompt, corrupted_answer=o.answer) for o in near),
        )
