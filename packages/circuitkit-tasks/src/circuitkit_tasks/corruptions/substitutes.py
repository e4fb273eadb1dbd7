"""Words and names that are of the same kind as a given one.

They come from lists of well-known things, since a model can only prefer another answer for what it
knows. What is in no list goes to a masked language model, which says which list a name belongs
with, and which words could stand in a word's place.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Row
from circuitkit_tasks.corruptions.base import load_pipeline, pattern_of

GUESSES = 40
CLOSE_CALL = 1.0
"""In nats. A name that is nearly as likely to be of a second kind gets substitutes from both."""
AROUND = 200
"""The characters on each side of a word that the masked model is shown."""


@attrs.frozen
class Kind:
    """One list of things that can stand in each other's place."""

    entity_type: str | None
    """PER, LOC, ORG, MISC or DATE. It is None for common words."""
    cues: tuple[str, ...]
    """Words that complete "... is a" for its members."""
    takes_the: dict[str, bool] = attrs.field(hash=False)
    """For each member, whether "the" goes before it."""

    def like(self, with_the: bool) -> list[str]:
        """Return the members that fit after "the", or those that fit without it."""
        return [member for member, takes in self.takes_the.items() if takes == with_the]


@functools.cache
def kinds() -> list[Kind]:
    """Return the built-in lists."""
    lines = Path(__file__).with_name("kinds.txt").read_text(encoding="utf-8").splitlines()
    found = []
    for entity_type, cues, listed in (line.split(" | ") for line in lines if line[0] != "#"):
        members = {m.removeprefix("the "): m.startswith("the ") for m in listed.split(", ")}
        found.append(
            Kind(None if entity_type == "-" else entity_type, tuple(cues.split()), members)
        )
    return found


@functools.cache
def _names() -> tuple[re.Pattern[str], dict[str, str]]:
    types = {m: k.entity_type for k in reversed(kinds()) if k.entity_type for m in k.takes_the}
    return pattern_of(types), types


def listed_names(text: str) -> dict[str, str]:
    """Return the listed names that a text mentions, with their entity types."""
    pattern, types = _names()
    return {name: types[name] for name in pattern.findall(text)}


@functools.cache
def _sorts_by_first_word() -> dict[str, set[str]]:
    """All people are of one sort, and so are all organisations. Each other list is its own."""
    sorts = defaultdict(set)
    for kind in (kind for kind in kinds() if kind.entity_type):
        for member in kind.takes_the:
            sort = kind.entity_type if kind.entity_type in ("PER", "ORG") else kind.cues[0]
            sorts[member.split()[0]].add(sort)
    return dict(sorts)


def are_of_other_sorts(answer: str, foil: str) -> bool:
    """Say whether the lists tell two names apart, as a city and a country, by their first words."""
    own, other = (_sorts_by_first_word().get("".join(text.split()[:1])) for text in (answer, foil))
    return bool(own and other and own.isdisjoint(other))


def is_modifier(prompt: str, name: str) -> bool:
    """Say whether a name only describes what follows, as in "the Austrian city of".

    So does a name that starts the answer, as in "is home to the Boston", and one of two that are
    joined by "and". To change such a one would contradict the rest of the prompt.
    """
    if re.search(rf"\b[Tt]he {re.escape(name)} ?$", prompt):
        return True
    if re.search(
        rf"[A-Z]\w+ and (the )?{re.escape(name)}|{re.escape(name)} and (the )?[A-Z]", prompt
    ):
        return True
    is_nationality = any("nationality" in k.cues and name in k.takes_the for k in kinds())
    return is_nationality and bool(re.search(rf"{name} (?!is |was |word|for |and |in )\w", prompt))


def _follows_the(prompt: str, name: str) -> bool:
    return bool(re.search(rf"\b[Tt]he {re.escape(name)}", prompt))


def listed_with(prompt: str, word: str) -> list[str]:
    """Return the other members of the lists that have this word or name."""
    for key in dict.fromkeys((word, word.lower())):
        others = [
            member
            for kind in kinds()
            if key in kind.takes_the
            for member in kind.like(kind.takes_the[key] and _follows_the(prompt, word))
        ]
        if others:
            return [member for member in dict.fromkeys(others) if member != key]
    return []


class MaskedModel:
    """Loads the masked language model when it is first asked something."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._fill = functools.lru_cache(64)(self._run)

    @cached_property
    def _pipeline(self) -> Any:
        return load_pipeline("fill-mask", self.name, "fill_model")

    @torch.no_grad()
    def _run(self, before: str, after: str) -> Tensor:
        """[vocabulary] Log-probabilities for the word between two texts."""
        tokenizer, model = self._pipeline.tokenizer, self._pipeline.model
        before, after = (text.replace(tokenizer.mask_token, "") for text in (before, after))
        text = before[-AROUND:] + tokenizer.mask_token + after[:AROUND]
        inputs = tokenizer(text, return_tensors="pt").to(model.device)
        place = inputs["input_ids"][0].tolist().index(tokenizer.mask_token_id)
        return model(**inputs).logits[0, place].log_softmax(-1).cpu()

    def _first_tokens(self, words: Iterable[str]) -> list[int]:
        encode = self._pipeline.tokenizer.encode
        return [encode(f" {word}", add_special_tokens=False)[0] for word in words]

    def names_like(self, row: Row, name: str, entity_type: str | None = None) -> list[str]:
        """Return the members of the list that an unlisted name most likely belongs with."""
        with_the = _follows_the(row.prompt, name)
        fact = f"{row.prompt.strip()} {row.answer.strip()}."
        filled = self._fill(f"{fact} {'The ' * with_the}{name} is a famous ", ".")
        filled = filled - self._fill("X is a famous ", ".") / 2  # some cues are likely of anything

        def likelihood(kind: Kind) -> float:
            # The recogniser takes many titles for people, so its type only counts in favour.
            agrees = entity_type == kind.entity_type
            return float(filled[self._first_tokens(kind.cues)].logsumexp(0)) + 2 * agrees

        fitting = [kind for kind in kinds() if kind.entity_type and kind.like(with_the)]
        first, second, *_ = sorted(fitting, key=likelihood, reverse=True)
        is_close = likelihood(first) - likelihood(second) < CLOSE_CALL
        return first.like(with_the) + second.like(with_the) * is_close

    def words_like(self, prompt: str, start: int, end: int) -> Iterator[str]:
        """Yield words that fit in a word's place, and that could be named in one breath with it."""
        before, word, after = prompt[:start], prompt[start:end], prompt[end:]
        beside = self._fill(f"{before}{word} or ", f"{after} ...")
        fits = self._fill(before, f"{after} ...")
        tokenizer = self._pipeline.tokenizer
        for token in (beside + fits / 2).topk(GUESSES).indices.tolist():
            if (other := tokenizer.decode([token]).strip()).isalpha() and len(other) > 2:
                yield other
