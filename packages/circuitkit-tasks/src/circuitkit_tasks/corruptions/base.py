"""What the strategies share: seeded draws, word replacement, and a liking for equal lengths."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import attrs

from circuitkit import Context, InputError, Row

CANDIDATES_TRIED = 40
PARTS_TRIED = 3
IN_TURN = 16
"""How many changes of one part come before those of the next."""
ROWS_MINED = 128
"""How many of the data's rows are searched for replacements."""


def pattern_of(phrases: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern that finds any of these as whole words, the longest first."""
    choices = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?:{choices})(?!\w)")


def mentions(text: str | None, phrase: str) -> int:
    """Count the times that a phrase stands in the text as whole words."""
    return len(pattern_of([phrase]).findall(text)) if text and phrase in text else 0


def replaced(text: str, changes: Mapping[str, str]) -> str:
    """Replace whole words only, and all at once, so that two can change places."""

    def with_its_article(match: re.Match[str]) -> str:
        new = changes[match["old"]]
        ending = "n " if new[:1].lower() in "aeiou" else " "
        return match["article"] + ending + new if match["article"] else new

    # A capital A starts a sentence only if a small word follows; else it is an option's letter.
    article = r"(?:\b(?P<article>a|A(?=n? [a-z]))n? )?"
    return re.sub(f"{article}(?P<old>{pattern_of(changes).pattern})", with_its_article, text)


def corrupted_by(row: Row, changes: Mapping[str, str]) -> Row:
    """Corrupt a row by these changes. An answer that is among them is changed into the foil."""
    foil = replaced(row.answer, changes) if row.answer.strip() in changes else None
    return attrs.evolve(row, corrupted_prompt=replaced(row.prompt, changes), corrupted_answer=foil)


def varied_by(row: Row, changes: Mapping[str, str]) -> Row:
    """Make these changes in every part of a row."""
    parts = ("prompt", "answer", "corrupted_prompt", "corrupted_answer")
    texts: dict[str, Any] = {p: replaced(text, changes) for p in parts if (text := getattr(row, p))}
    return attrs.evolve(row, **texts)


def carried_over(row: Row, prompt: str) -> Row | None:
    """Return the row with this new prompt, and the same edit made to its corrupted one.

    None if the edit touches the words in which the two prompts differ.
    """
    if row.corrupted_prompt is None:
        return attrs.evolve(row, prompt=prompt)
    base, own, other = (
        re.findall(r"\w+|\W", text) for text in (row.prompt, prompt, row.corrupted_prompt)
    )
    edits = sorted(
        (start, end, "".join(words[first:last]))
        for words in (own, other)
        for kind, start, end, first, last in SequenceMatcher(
            None, base, words, autojunk=False
        ).get_opcodes()
        if kind != "equal"
    )
    merged, done = "", 0
    for start, end, text in edits:
        if start < done:
            return None
        merged, done = merged + "".join(base[done:start]) + text, end
    return attrs.evolve(row, prompt=prompt, corrupted_prompt=merged + "".join(base[done:]))


class BaseStrategy[OptionsT]:
    """A strategy's options and context, and the helpers that most strategies need."""

    def __init__(self, options: OptionsT, context: Context) -> None:
        self.options, self.context = options, context

    def draws(self, row: Row) -> random.Random:
        """Return draws seeded by the row, so that its corruption depends on no other row."""
        return random.Random(f"{self.context.seed} {row.prompt}")

    def shuffled(self, row: Row, items: Iterable[Any]) -> Iterator[Any]:
        """Go through the items in an order of the row's own."""
        listed = list(items)
        self.draws(row).shuffle(listed)
        return iter(listed)

    def length(self, text: str | None) -> int:
        """Count a text's tokens."""
        return len(
            self.context.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    def closest_in_length(self, row: Row, candidates: Iterable[Row]) -> Row | None:
        """Return the first whose two prompts have as many tokens, or else the nearest."""
        wanted, best, least = self.length(row.prompt), None, float("inf")
        for candidate in itertools.islice(candidates, CANDIDATES_TRIED):
            if (gap := abs(self.length(candidate.corrupted_prompt) - wanted)) < least:
                best, least = candidate, gap
            if not least:
                break
        return best


class ChoosingStrategy[OptionsT](BaseStrategy[OptionsT]):
    """A strategy that has many changes to offer, and cannot tell which of them alter the answer."""

    def known_change(self, row: Row) -> Row | None:
        """Return a change whose answer is known without a model, if there is one."""
        return None

    def changes(self, row: Row) -> Iterable[Iterable[Row]]:
        """Yield, for each part of the prompt that could be changed, the ways to change it."""
        raise NotImplementedError

    def candidates(self, row: Row) -> Iterator[Row]:
        """Yield a few changes of each part in turn, those that keep the token length first."""
        if known := self.known_change(row):
            yield known
            return
        wanted, later = self.length(row.prompt), []
        for changes in itertools.islice(self.changes(row), PARTS_TRIED):
            tried = itertools.islice(changes, CANDIDATES_TRIED)
            ranked = sorted(tried, key=lambda other: self.length(other.corrupted_prompt) != wanted)
            yield from ranked[:IN_TURN]
            later += ranked[IN_TURN : 2 * IN_TURN]
        yield from later

    def corrupt(self, row: Row) -> Row | None:
        """Return the first candidate."""
        return next(self.candidates(row), None)


def load_pipeline(kind: str, name: str, key: str, **settings: Any) -> Any:
    """Load a transformers pipeline. `key` is the option that named its model."""
    import transformers  # slow, and most strategies need no model

    try:
        return transformers.pipeline(kind, model=name, **settings)
    except Exception as error:  # the hub, the config and the weights each raise their own
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"Cannot load '{name}': {cause} Set corruption.config.{key} to another model"
        ) from error
