"""The rows that a job uses, as text and as tokens."""

import hashlib
import itertools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import attrs

from circuitkit.data.example import Example, Tokens, common_end, common_length
from circuitkit.data.spans import Span
from circuitkit.data.task import Row
from circuitkit.errors import InputError


def _hash(*prompts: str | None) -> str:
    text = "\0".join((prompt or "").strip() for prompt in prompts)
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def row_keys(row: Row) -> tuple[str, str]:
    """Return what identifies a row in any file: hashes of its prompt, and of its pair reversed."""
    return _hash(row.prompt), _hash(row.corrupted_prompt, row.prompt)


def is_among(row: Row, keys: Collection[str]) -> bool:
    """Say whether a row, or the same pair turned round, has one of these `row_keys`."""
    return _hash(row.prompt) in keys or _hash(row.prompt, row.corrupted_prompt) in keys


class AllRowsSeen(InputError):
    """Raised by a preparer when every usable row is among the excluded."""


@attrs.frozen
class Draw:
    """Which of a task's rows a job asks for."""

    count: int
    """The most distinct rows that it wants."""
    seed: int = 0
    shuffle: bool = True
    exclude: frozenset[str] = frozenset()
    """The `row_keys` of rows that it must not be given."""
    thorough: bool = False
    """Look for faults in the rows that are not drawn, even if those drawn have none."""
    needs_spans: bool = False
    """Whether the examples must say which span each token is in."""


def independent_groups(examples: Sequence[Example]) -> list[int]:
    """Return for each example the number of its pair of prompts.

    A pair and the same pair turned round are one piece of evidence, and so share a number.
    """
    numbers: dict[frozenset[Tokens | None], int] = {}
    pairs = (frozenset((example.clean, example.corrupted)) for example in examples)
    return [numbers.setdefault(pair, len(numbers)) for pair in pairs]


class PromptEncoder(Protocol):
    """Turns a task's prompts into one model's tokens."""

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""

    @property
    def chat(self) -> Any:
        """The chat format that prompts are wrapped in, or None."""

    def tokens(self, typed: str) -> Tokens:
        """Return all that the model reads for this prompt, or raise `Unusable`."""

    def spans(self, typed: str, spans: Sequence[Span]) -> tuple[str, ...]:
        """Return the name of each of those tokens' spans, or raise `Unusable`."""


@attrs.frozen
class Misreading:
    """A likely way in which a task's answers were not meant as the text that is scored."""

    advice: str
    most_probability: float
    """It is taken to be so if the model's mean probability of the answers is below this."""


@attrs.frozen
class Sample:
    """The rows in use and their tokens. They are drawn in the data's own order."""

    rows: list[Row]
    examples: list[Example]
    encoder: PromptEncoder
    unchosen: list[Example]
    """The rows as they were before the model chose their foils, or any were left out for its
    answers. A test on anything that was chosen would find the effect that it was chosen for."""
    chosen_foils: int = 0
    """How many of the rows have a foil that the model chose."""
    misreading: Misreading | None = None

    @property
    def keys(self) -> list[str]:
        """The `row_keys` of all the rows."""
        return [key for row in self.rows for key in row_keys(row)]

    @property
    def fingerprint(self) -> str:
        """A hash of the rows' tokens."""
        return hashlib.sha256(repr(self.examples).encode()).hexdigest()[:16]

    @property
    def has_own_foils(self) -> bool:
        """Whether the task gave foils, and did not leave them to the model."""
        return any(target.wrong for example in self.unchosen for target in example.targets)

    def where(self, chosen: Sequence[bool]) -> "Sample":
        """Return only the chosen rows. `unchosen` stays whole."""
        rows = list(itertools.compress(self.rows, chosen))
        examples = list(itertools.compress(self.examples, chosen))
        return attrs.evolve(self, rows=rows, examples=examples)

    def at(self, indices: Sequence[int]) -> "Sample":
        """Return these rows in this order. `unchosen` stays whole, if anything was chosen."""
        examples = [self.examples[index] for index in indices]
        unchosen = examples if self.unchosen == self.examples else self.unchosen
        rows = [self.rows[index] for index in indices]
        return attrs.evolve(self, rows=rows, examples=examples, unchosen=unchosen)

    def shown(self, count: int = 5) -> list[dict[str, Any]]:
        """Return the first rows as the model sees them, with the span that differs."""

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
                    "same_end": common_end(clean, corrupted, start),
                    "scored": len(example.targets),
                    "answer": [
                        token for target in example.targets for token in spell(target.right)
                    ],
                    "foil": [token for target in example.targets for token in spell(target.wrong)],
                }
            )
        return shown
