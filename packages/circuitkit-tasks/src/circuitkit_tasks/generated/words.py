"""Pick words that a tokenizer treats alike, so that swapping two keeps a prompt's length."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from circuitkit import InputError


def tokens_of(tokenizer: Any, word: str) -> tuple[int, ...]:
    """Return the tokens of `word` after a space, in mid-sentence."""
    before, after = (
        tokenizer.encode(text, add_special_tokens=False) for text in ("to", f"to {word}")
    )
    return tuple(after[len(before) :])


def alike(tokenizer: Any, words: Iterable[str], least: int) -> list[str]:
    """Return the words of the shortest token length that at least `least` of them have."""
    by_length: dict[int, dict[tuple[int, ...], str]] = defaultdict(dict)
    for word in words:
        tokens = tokens_of(tokenizer, word)
        by_length[len(tokens)].setdefault(tokens, word)
    for _, group in sorted(by_length.items()):
        if len(group) >= least:
            return list(group.values())
    raise InputError(
        f"This tokenizer tells fewer than {least} of the task's words apart; use a task file"
    )
