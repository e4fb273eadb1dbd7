"""Replace a word with another of the same part of speech."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import attrs

from circuitkit import Context, InputError, Row
from circuitkit_tasks.corruptions.base import (
    CANDIDATES_TRIED,
    ROWS_MINED,
    BaseStrategy,
    carried_over,
    corrupted_by,
    mentions,
)
from circuitkit_tasks.corruptions.tagging import UNIVERSAL, Word, common_words, tagged
from circuitkit_tasks.options import TokenSwap

CONTENT = ("NUM", "PROPN", "NOUN", "ADJ", "VERB", "ADV")
"""The kinds of word that are replaced by default, those that matter most first."""


def _with(prompt: str, word: Word, text: str) -> str:
    return prompt[: word.start] + text + prompt[word.end :]


class TokenSwapCorruption(BaseStrategy[TokenSwap]):
    """The `token_swap` strategy."""

    def __init__(self, options: TokenSwap, context: Context) -> None:
        super().__init__(options, context)
        self.vocab = {tag.upper(): words for tag, words in options.vocab.items()}
        self.tags = {tag.upper() for tag in options.pos_tags} or set(self.vocab)
        if unknown := (self.tags | set(self.vocab)) - {*UNIVERSAL, *common_words()}:
            raise InputError(
                f"Unknown part of speech '{min(unknown)}'; use a Penn Treebank tag or one of: "
                f"{', '.join(UNIVERSAL)}"
            )

    @cached_property
    def _neighbours(self) -> dict[int, list[tuple[str, str]]]:
        """For a prompt with one word blanked out, each row's word there and its answer."""
        found = defaultdict(list)
        for row in sorted(self.context.rows, key=lambda row: row.line):
            for word in list(re.finditer(r"\w+(?:-\w+)*", row.prompt))[-64:]:
                blanked = row.prompt[: word.start()] + "\0" + row.prompt[word.end() :]
                found[hash(blanked)].append((word[0], row.answer.strip()))
        return found

    @cached_property
    def _in_data(self) -> dict[tuple[str, str], set[str]]:
        """The data's words, by their tag and the word before them."""
        found = defaultdict(set)
        for row in self.context.rows[:ROWS_MINED]:
            for before, word in itertools.pairwise(tagged(row.prompt[-1000:])):
                found[word.tag, before.text.lower()].add(word.text)
        return found

    def _like(self, row: Row, word: Word) -> Iterator[str]:
        """Words that the data has in a like place, which fit best, then common ones."""
        before = "".join(row.prompt[: word.start].split()[-1:]).lower()
        yield from self.shuffled(row, sorted(self._in_data.get((word.tag, before), ())))
        yield from self.shuffled(row, common_words().get(word.tag, ()))

    def _replacements(self, row: Row, word: Word) -> Iterator[str]:
        listed = self.vocab.get(word.tag) or self.vocab.get(word.kind)
        if not listed and word.text.isdecimal():
            draws, digits = self.draws(row), min(len(word.text), 100)
            listed = tuple(
                str(draws.randrange(10 ** (digits - 1), 10**digits))
                for _ in range(CANDIDATES_TRIED)
            )
        after_article = re.search(r"\b[Aa](n?) $", row.prompt[max(0, word.start - 4) : word.start])
        for other in self.shuffled(row, listed) if listed else self._like(row, word):
            other = other[0].upper() + other[1:] if word.text[0].isupper() else other
            agrees = (
                listed
                or not after_article
                or bool(after_article[1]) == (other[0].lower() in "aeiou")
            )
            if (
                agrees
                and other != word.text
                and other != row.answer.strip()
                and (listed or not mentions(row.prompt, other))
            ):
                yield other

    def _at_positions(self, row: Row, words: list[Word]) -> Row | None:
        places = self.options.positions
        if not all(-len(words) <= place < len(words) for place in places):
            return None
        prompt, foil = row.prompt, None
        for word in sorted({words[place] for place in places}, key=lambda word: -word.start):
            candidates = (
                attrs.evolve(row, corrupted_prompt=_with(prompt, word, other))
                for other in self._known(row, word) or self._replacements(row, word)
            )
            if (
                best := self.closest_in_length(row, candidates)
            ) is None or not best.corrupted_prompt:
                return None
            if word.text == row.answer.strip() and mentions(row.prompt, word.text) == 1:
                new = best.corrupted_prompt[
                    word.start : len(best.corrupted_prompt) - len(prompt) + word.end
                ]
                foil = row.answer.replace(word.text, new)
            prompt = best.corrupted_prompt
        return attrs.evolve(row, corrupted_prompt=prompt, corrupted_answer=foil)

    def _known(self, row: Row, word: Word) -> list[str]:
        """Words that turn this prompt into that of a row with another answer."""
        rows = () if self.vocab else self._neighbours.get(hash(_with(row.prompt, word, "\0")), ())
        return list(
            self.shuffled(
                row, (w for w, answer in rows if answer != row.answer.strip() and w != word.text)
            )
        )

    def _eligible(self, row: Row) -> list[Word]:
        """The last word leads into the answer, so it is changed only if no other can be."""
        words = [w for w in tagged(row.prompt) if w.text[0].isalnum()]
        fits = [
            w for w in words if ({w.tag, w.kind} & self.tags if self.tags else w.kind in CONTENT)
        ]
        # Half of a name is no word to replace.
        names = [
            pair
            for pair in itertools.pairwise(words)
            if {w.kind for w in pair} == {"PROPN"} and pair[1].start - pair[0].end == 1
        ]
        fits = [w for w in fits if not any(w in pair for pair in names)]
        rank = {kind: i for i, kind in enumerate(CONTENT)}
        return sorted(fits, key=lambda w: (w is words[-1], rank.get(w.kind, 0), -w.start))

    def corrupt(self, row: Row) -> Row | None:
        """Replace a word, by a change whose answer can be known if there is one."""
        if self.options.positions:
            return self._at_positions(row, [w for w in tagged(row.prompt) if w.text[0].isalnum()])
        words = self._eligible(row)
        if named := next((word for word in words if word.text == row.answer.strip()), None):
            renamed = (corrupted_by(row, {named.text: o}) for o in self._replacements(row, named))
            if best := self.closest_in_length(row, renamed):
                return best
        for source in (self._known, self._replacements):
            for word in words:
                changed = (
                    attrs.evolve(row, corrupted_prompt=_with(row.prompt, word, o))
                    for o in source(row, word)
                )
                if best := self.closest_in_length(row, changed):
                    return best
        return None

    def vary(self, row: Row) -> Row | None:
        """Change a common noun or adjective that has no plain bearing on the answer."""
        answers = f"{row.answer} {row.corrupted_answer}"
        for word in self._eligible(row):
            incidental = mentions(row.prompt, word.text) == 1 and not mentions(answers, word.text)
            other = (
                incidental
                and word.kind in ("NOUN", "ADJ")
                and next(self._replacements(row, word), None)
            )
            if other and (varied := carried_over(row, _with(row.prompt, word, other))):
                return varied
        return None
