"""The rows that a job uses, as text and as tokens."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from circuitkit.data.encoding import Encoder
from circuitkit.data.example import Example, Tokens, common_length
from circuitkit.data.sampling import row_keys
from circuitkit.data.task import Row


def independent_groups(examples: Sequence[Example]) -> list[int]:
    """For each example, the number of its pair of prompts.

    A pair and the same pair turned round are one piece of evidence, and so share a number.
    """
    numbers: dict[frozenset[Tokens | None], int] = {}
    pairs = (frozenset((example.clean, example.corrupted)) for example in examples)
    return [numbers.setdefault(pair, len(numbers)) for pair in pairs]


@attrs.frozen
class Sample:
    """The rows in use, in the data's own order, and their tokens."""

    rows: list[Row]
    examples: list[Example]
    encoder: Encoder
    unchosen: list[Example]
    """The rows as they were before the model chose their foils, or any were left out for its
    answers. A test on anything that was chosen would find the effect that it was chosen for."""

    @property
    def keys(self) -> list[str]:
        return [key for row in self.rows for key in row_keys(row)]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.examples).encode()).hexdigest()[:16]

    @property
    def has_own_foils(self) -> bool:
        """Whether the task gave foils, and did not leave them to the model."""
        return any(target.wrong for example in self.unchosen for target in example.targets)

    def where(self, chosen: Sequence[bool]) -> "Sample":
        """Only the chosen rows. `unchosen` stays whole."""
        rows = list(itertools.compress(self.rows, chosen))
        examples = list(itertools.compress(self.examples, chosen))
        return attrs.evolve(self, rows=rows, examples=examples)

    def shown(self, count: int = 5) -> list[dict[str, Any]]:
        """The first rows as the model sees them: token by token, with the span that differs."""

        def spell(tokens: Tokens) -> list[str]:
            return [self.encoder.tokenizer.decode([token]) for token in tokens]

        shown = []
        for row, example in zip(self.rows[:count], self.examples, strict=False):
            clean, corrupted = example.clean, example.corrupted or example.clean
            start = common_length(clean, corrupted)
            shown.append(
                {
                    "line": row.line,
                    "clean": spell(clean),
                    "corrupted": spell(example.corrupted or ()),
                    "same_start": start,
                    "same_end": common_length(clean[start:][::-1], corrupted[start:][::-1]),
                    "scored": len(example.targets),
                    "answer": [
                        token for target in example.targets for token in spell(target.right)
                    ],
                    "foil": [token for target in example.targets for token in spell(target.wrong)],
                }
            )
        return shown
