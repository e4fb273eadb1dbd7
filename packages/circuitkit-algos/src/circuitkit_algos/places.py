"""Name the places in a task's prompts, so that rows of any length can be compared."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import attrs
from torch import Tensor

from circuitkit import Example
from circuitkit.data.positions import AROUND_DIFFERENCE, END, by_span, by_token, positions_in
from circuitkit.graph.graph import Positions

By = Literal["auto", "spans", "tokens", "none"]
MOST_NUMBERED = 40
"""Longer prompts are not divided by token unless that is asked for."""
MOST_WORDS = 24
FIRST, ANSWER, FOIL, DIFFERING, OTHER = "first", "answer", "foil", "differing", "other"


@attrs.frozen
class Places:
    """A division of some examples' tokens."""

    names: list[str]
    of_tokens: list[list[int]]
    """For each example, the place of each clean token."""

    def by_name(self, values: Tensor) -> dict[str, float]:
        """Return [place] values by their places' names, without those that are zero."""
        return {
            name: value for name, value in zip(self.names, values.tolist(), strict=True) if value
        }

    @classmethod
    def named(cls, labels: list[list[str]]) -> "Places":
        """Take each token's label. Places are ordered by how early they come on average."""
        depths: dict[str, list[float]] = {}
        for row in labels:
            for position, label in enumerate(row, 1):
                depths.setdefault(label, []).append(position / len(row))
        names = sorted(depths, key=lambda name: sum(depths[name]) / len(depths[name]))
        index = {name: number for number, name in enumerate(names)}
        return cls(names, [[index[label] for label in row] for row in labels])


def _labels(positions: Positions, examples: Sequence[Example]) -> list[list[str]]:
    return [[positions.names[p] for p in positions_in(positions, row)] for row in examples]


def _has_spans(examples: Sequence[Example]) -> bool:
    return any(name for example in examples for name in example.spans)


def _numbered(examples: Sequence[Example], tokenizer: Any) -> Places:
    """A token's text follows its number, where every row has the same one."""
    positions = by_token(examples)
    places = [positions_in(positions, example) for example in examples]
    tokens: list[set[int]] = [set() for _ in positions.names]
    for example, row in zip(examples, places, strict=True):
        for token, place in zip(example.clean, row, strict=True):
            tokens[place].add(token)
    names = [
        f"{name} {tokenizer.decode(list(own))!r}" if len(own) == 1 and name != END else name
        for name, own in zip(positions.names, tokens, strict=True)
    ]
    return Places(names, places)


def by_position(by: By, examples: Sequence[Example], tokenizer: Any) -> Places:
    """Divide the prompts into stretches, as a circuit by position does."""
    if by == "auto":
        is_short = max(len(example.clean) for example in examples) <= MOST_NUMBERED
        by = "tokens" if is_short and not _has_spans(examples) else "spans"
    if by == "none":
        return Places.named([["all"] * len(example.clean) for example in examples])
    if by == "tokens":
        return _numbered(examples, tokenizer)
    return Places.named(_labels(by_span(examples), examples))


def mentions(example: Example, tokenizer: Any, foil: bool = False) -> list[list[bool]]:
    """Say for each scored position which of the prompt's tokens are its answer, or its foil.

    Case and blanks do not count: a reply may spell as "Paris" what the prompt has as " paris".
    """

    def words(tokens: Sequence[int]) -> list[str | int]:
        texts = tokenizer.batch_decode([[token] for token in tokens]) if tokens else []
        return [text.strip().casefold() or token for text, token in zip(texts, tokens, strict=True)]

    prompt = words(example.clean)
    sought = (set(words(target.wrong if foil else target.right)) for target in example.targets)
    return [[word in own for word in prompt] for own in sought]


def _parts_played(example: Example, tokenizer: Any) -> list[str | None]:
    """What each token is to the task, where it is anything."""
    stretches = _labels(AROUND_DIFFERENCE, [example])[0]
    is_answer, is_foil = (mentions(example, tokenizer, foil)[0] for foil in (False, True))
    other = [example.corrupted[p] for p in example.alignment] if example.corrupted else None

    def part(position: int, token: int) -> str | None:
        if stretches[position] == END:
            return END
        if is_answer[position] or is_foil[position]:
            return ANSWER if is_answer[position] else FOIL
        return DIFFERING if other and other[position] != token else None

    return [part(position, token) for position, token in enumerate(example.clean)]


def by_meaning(examples: Sequence[Example], tokenizer: Any) -> Places:
    """Divide the prompts by the task's spans or, if it names none, by their tokens.

    A token is then known by its part in the task, or by its text if that is in many rows. The first
    token is kept apart, since attention rests there when a head has nothing to do.
    """
    if _has_spans(examples):
        labels = _labels(by_span(examples), examples)
    else:
        counts = Counter(token for example in examples for token in set(example.clean))
        texts = {
            token: repr(tokenizer.decode([token]))
            for token, count in counts.most_common(MOST_WORDS)
            if 4 * count >= len(examples)
        }
        labels = [
            [
                part or texts.get(token, OTHER)
                for part, token in zip(
                    _parts_played(example, tokenizer), example.clean, strict=True
                )
            ]
            for example in examples
        ]
    for row, example in zip(labels, examples, strict=True):
        if example.clean[0] in tokenizer.all_special_ids and row[0] != END:
            row[0] = FIRST
    return Places.named(labels)
