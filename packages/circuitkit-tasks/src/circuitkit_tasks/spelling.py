"""The text of tokens, as it reads in the middle of a prompt."""

import functools
from typing import Any


@functools.lru_cache(2**16)
def spelled(tokenizer: Any, tokens: tuple[int, ...]) -> str:
    """Decode tokens after a letter, since on their own some tokenizers drop their space."""
    before = tokenizer.encode("a", add_special_tokens=False)
    text = tokenizer.decode([*before, *tokens], clean_up_tokenization_spaces=False)
    return text.removeprefix(tokenizer.decode(before))
