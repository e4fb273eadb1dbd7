"""Another row, with another answer."""

import attrs

from circuitkit import Context, Row
from circuitkit_tasks.corruptions.base import BaseStrategy


class ResampleCorruption(BaseStrategy[object]):
    """The `resample` strategy."""

    def __init__(self, options: object, context: Context) -> None:
        super().__init__(options, context)
        self.by_line = sorted(context.rows, key=lambda row: row.line)

    def corrupt(self, row: Row) -> Row | None:
        """Take the prompt and answer of another row."""
        right = {answer.strip() for answer in (row.answer, *row.more_answers)}
        others = [other for other in self.by_line if other.answer.strip() not in right]
        # Prompts of about as many characters are the likeliest to have as many tokens.
        near = sorted(
            self.shuffled(row, others),
            key=lambda other: abs(len(other.prompt) - len(row.prompt)) // 8,
        )
        return self.closest_in_length(
            row,
            (attrs.evolve(row, corrupted_prompt=o.prompt, corrupted_answer=o.answer) for o in near),
        )
