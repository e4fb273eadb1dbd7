"""The one way that a multiple-choice question is posed and corrupted."""

import ast
import json
import random
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import attrs

from circuitkit.data.task import Row
from circuitkit.errors import InputError

LETTERS = string.ascii_uppercase
AnswerFormat = Literal["label", "letter", "text", "index", "number"]


def lettered(options: Sequence[str]) -> str:
    return "\n".join(
        f"{letter}. {option.strip()}" for letter, option in zip(LETTERS, options, strict=False)
    )


def pose(question: str, options: Sequence[str]) -> str:
    return f"{question.strip()}\n{lettered(options)}\nAnswer:"


def multiple_choice(
    question: str,
    options: Sequence[str],
    correct: int,
    render: Callable[[str, Sequence[str]], str] = pose,
) -> Row:
    """The corrupted prompt exchanges the right option with another, whose letter is the foil.

    Both prompts then have the same words, and differ only in where the answer is.
    """
    others = [i for i, option in enumerate(options) if option != options[correct]]
    other = random.Random(question).choice(others or [correct])
    exchanged = list(options)
    exchanged[correct], exchanged[other] = options[other], options[correct]
    return Row(
        render(question, options),
        f" {LETTERS[correct]}",
        render(question, exchanged),
        f" {LETTERS[other]}",
    )


@attrs.frozen
class Choices:
    """A row's options, and their labels if the data has its own."""

    options: tuple[str, ...]
    labels: tuple[str, ...] = ()

    @classmethod
    def read(cls, cell: Any, line: int) -> "Choices":
        """From a list, a {text, label} object, or either as text; or from `a|b|c`."""
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            try:
                cell = ast.literal_eval(cell.strip()) if "'" in cell[:3] else json.loads(cell)
            except (ValueError, SyntaxError, RecursionError):
                cell = None
        elif isinstance(cell, str):
            cell = cell.split("|") if cell.strip() else []
        labels = cell.get("label", ()) if isinstance(cell, dict) else ()
        options = cell.get("text") if isinstance(cell, dict) else cell
        if not isinstance(options, list) or len(options) in (1, *range(27, len(options) + 1)):
            raise InputError(
                f'Line {line}: the choices must be a list of 2 to 26, as in ["a", "b"] or a|b'
            )
        return cls(tuple(str(option).strip() for option in options), tuple(map(str, labels)))

    def find(self, answer: str, form: AnswerFormat) -> int | None:
        """Which option `answer` names, if it is in this form."""
        places = range(len(self.options))
        names = {
            "label": self.labels,
            "letter": [LETTERS[place] for place in places],
            "text": self.options,
            "index": [str(place) for place in places],
            "number": [str(place + 1) for place in places],
        }[form]
        typed = answer.strip().upper().strip("().") if form == "letter" else answer.strip()
        return names.index(typed) if typed in names else None


def infer_format(rows: Iterable[tuple[Choices, str]]) -> AnswerFormat:
    """The one form that the answers are in."""
    given = [(choices, answer) for choices, answer in rows if choices.options and answer.strip()]
    forms: tuple[AnswerFormat, ...] = ("label", "letter", "text", "index", "number")
    readings = {form: [choices.find(answer, form) for choices, answer in given] for form in forms}
    fewest = min(reading.count(None) for reading in readings.values())
    fitting = [form for form in forms if readings[form].count(None) == fewest]
    if 2 * fewest > len(given):
        raise InputError(
            "The answers do not name the choices; give each one's letter, text or index"
        )
    if fitting[0] != "label" and any(readings[form] != readings[fitting[0]] for form in fitting):
        raise InputError(
            f"The answers can be read as {' or '.join(fitting)}, with different results. Set "
            "answer_format to one of them (index counts from 0, and number from 1)"
        )
    return fitting[0]
