"""Replace a word, or a name of several words, with another of its kind."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import attrs

from circuitkit import Context, InputError, Row
from circuitkit_tasks.corruptions.base import (
    CANDIDATES_TRIED,
    IN_TURN,
    ChoosingStrategy,
    carried_over,
    corrupted_by,
    mentions,
    pattern_of,
)
from circuitkit_tasks.corruptions.substitutes import (
    MaskedModel,
    is_modifier,
    listed_names,
    listed_with,
)
from circuitkit_tasks.corruptions.tagging import UNIVERSAL, Word, common_words, tagged
from circuitkit_tasks.options import TokenSwap

CONTENT = ("NUM", "PROPN", "NOUN", "ADJ", "VERB", "ADV")
"""The kinds of word that are replaced by default, those that matter most first."""


def _with(prompt: str, word: Word, text: str) -> str:
    return prompt[: word.start] + text + prompt[word.end :]


def _keeps_its_tag(prompt: str, word: Word, other: str) -> bool:
    """So that a plural stays a plural, and a verb keeps its tense."""
    before = prompt[max(0, word.start - 40) : word.start]
    return tagged(before + other)[-1].tag == word.tag


def _is_specific(prompt: str, word: Word) -> bool:
    """Whether it is a number, a name, or one of a listed kind of thing."""
    is_listed = word.tag != "LS" and bool(listed_with(prompt, word.text))
    return is_listed or word.kind in ("NUM", "PROPN")


def _with_whole_names(prompt: str) -> list[Word]:
    """A prompt's words, with each name of several words as one. Half a name is nothing to swap."""
    listed = [m for name in listed_names(prompt) for m in pattern_of([name]).finditer(prompt)]
    words: list[Word] = []
    for word in tagged(prompt):
        if name := next((m for m in listed if m.start() <= word.start < m.end()), None):
            word = Word(prompt[word.start : max(word.end, name.end())], word.start, "NNP")
        last = words[-1] if words else None
        if last and word.end <= last.end:
            continue
        if last and last.kind == word.kind == "PROPN" and prompt[last.end : word.start] == " ":
            words[-1] = Word(prompt[last.start : word.end], last.start, "NNP")
        elif word.text[0].isalnum():
            words.append(word)
    return words


class TokenSwapCorruption(ChoosingStrategy[TokenSwap]):
    """The `token_swap` strategy."""

    def __init__(self, options: TokenSwap, context: Context) -> None:
        super().__init__(options, context)
        self.vocab = {tag.upper(): words for tag, words in options.vocab.items()}
        self.masked_model = MaskedModel(options.fill_model)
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

    def _like(self, row: Row, word: Word) -> Iterator[str]:
        """Others from its list or, if it is in none, what the masked model finds like it."""
        if listed := listed_with(row.prompt, word.text):
            return self.shuffled(row, listed)
        if word.kind == "PROPN" and word.text != row.answer.strip():
            return self.shuffled(row, self.masked_model.names_like(row, word.text))
        guesses = self.masked_model.words_like(row.prompt, word.start, word.end)
        return (other for other in guesses if _keeps_its_tag(row.prompt, word, other))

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
            if word.text[0].isupper() and other.islower():
                other = other.capitalize()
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

    def _at_positions(self, row: Row, words: list[Word], skip: int) -> Row | None:
        """With the first `skip` replacements of each word passed over."""
        places = self.options.positions
        if not all(-len(words) <= place < len(words) for place in places):
            return None
        prompt, foil = row.prompt, None
        for word in sorted({words[place] for place in places}, key=lambda word: -word.start):
            others = self._known(row, word) or self._replacements(row, word)
            candidates = (
                attrs.evolve(row, corrupted_prompt=_with(prompt, word, other))
                for other in itertools.islice(others, skip, None)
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
        """The words that may be replaced, those likeliest to bear on the answer first."""
        words = _with_whole_names(row.prompt)

        def fits(word: Word) -> bool:
            if self.tags:
                return bool({word.tag, word.kind} & self.tags)
            return word.kind in CONTENT or _is_specific(row.prompt, word)

        def rank(word: Word) -> tuple[int, int]:
            """Names and numbers, then listed words, then the rest by their part of speech."""
            if word.kind in ("NUM", "PROPN"):
                return 0, -word.start
            if _is_specific(row.prompt, word):
                return 1, -word.start
            is_last = word is words[-1] or word.kind not in CONTENT
            return len(CONTENT) if is_last else CONTENT.index(word.kind), -word.start

        return sorted(filter(fits, words), key=rank)

    def _changed(self, row: Row, word: Word, others: Iterable[str]) -> Iterator[Row]:
        return (attrs.evolve(row, corrupted_prompt=_with(row.prompt, word, o)) for o in others)

    def known_change(self, row: Row) -> Row | None:
        """Replace the answer itself, or turn the prompt into that of a row with another answer."""
        if self.options.positions:
            return None
        words = self._eligible(row)
        if named := next((word for word in words if word.text == row.answer.strip()), None):
            renamed = (corrupted_by(row, {named.text: o}) for o in self._replacements(row, named))
            if best := self.closest_in_length(row, renamed):
                return best
        for word in words:
            if best := self.closest_in_length(
                row, self._changed(row, word, self._known(row, word))
            ):
                return best
        return None

    def changes(self, row: Row) -> Iterator[Iterable[Row]]:
        """Replace each word by others of its kind, or else all the words at `positions`."""
        if not self.options.positions:
            words = self._eligible(row)
            words = [word for word in words if self.tags or not is_modifier(row.prompt, word.text)]
            # To change the other words of a fact would change its question, or only garble it.
            named = [word for word in words if word.kind in ("NUM", "PROPN")]
            specific = named or [word for word in words if _is_specific(row.prompt, word)]
            for word in words if self.tags else specific or words:
                yield self._changed(row, word, self._replacements(row, word))
            return
        words = [word for word in tagged(row.prompt) if word.text[0].isalnum()]
        yield filter(None, (self._at_positions(row, words, skip) for skip in range(IN_TURN)))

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
