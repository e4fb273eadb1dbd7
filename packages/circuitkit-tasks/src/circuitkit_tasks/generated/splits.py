"""Turn a function that draws one row into a task with two disjoint splits."""

import functools
import hashlib
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

from circuitkit import Context, Row, Task

ROWS = {False: 3000, True: 1000}
"""For discovery, and set aside for evaluation."""
MAX_DRAWS = 200_000

Draw = Callable[[random.Random], Row]


def _is_set_aside(prompt: str | None) -> bool:
    # Worked lines before a sum do not make it another sum.
    text = re.sub(r"(?m)^\d.* = \d+\n", "", prompt or "")
    return hashlib.blake2b(text.encode(), digest_size=1).digest()[0] < 80


def _rows(
    name: str, drawer: Callable[[Any], Draw], set_aside: bool, context: Context
) -> Iterator[Row]:
    """A prompt belongs to one split by its hash, and a row needs both of its prompts there."""
    draw, seen = drawer(context.tokenizer), set()
    draws = random.Random(f"{name} {set_aside}")  # the rows are fixed; a run's seed samples them
    for _ in range(MAX_DRAWS):
        row = draw(draws)
        if (
            row.prompt not in seen
            and _is_set_aside(row.prompt) == _is_set_aside(row.corrupted_prompt) == set_aside
        ):
            seen.add(row.prompt)
            yield row
            if len(seen) == ROWS[set_aside]:
                return


def generated(name: str, drawer: Callable[[Any], Draw], metric: str = "logit_diff") -> Task:
    """Return a task of prompts to continue, with test rows apart. `drawer` takes a tokenizer."""
    rows, test_rows = (functools.partial(_rows, name, drawer, aside) for aside in (False, True))
    return Task(name=name, rows=rows, test_rows=test_rows, metric=metric, chat_template_mode="off")
