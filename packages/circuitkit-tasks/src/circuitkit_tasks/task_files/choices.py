"""The one way that a multiple-choice question is posed and corrupted."""

import json
import random
import re
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import attrs

from circuitkit import InputError, Row
from circuitkit_tasks.task_files.cells import parse_cell

LETTERS = string.ascii_uppercase
ChoiceFormat = Literal["label", "letter", "text", "index", "number"]


def lettered(options: Sequence[str]) -> str:
    """Return the options on lines of their own, each after its letter."""
    return "\n".join(
        f"{letter}. {option.strip()}" for letter, option in zip(LETTERS, options, strict=False)
    )


class Lettered(tuple[str, ...]):
    """Options that a template can loop over, and that it prints with their letters."""

    def __str__(self) -> str:
        return lettered(self)


def pose(question: str, options: Sequence[str]) -> str:
    """Return a question with its options, up to where the answer's letter goes."""
    return f"{question.strip()}\n{lettered(options)}\nAnswer:"


def _is_movable(option: str) -> bool:
    return not re.search(r"\b(?i:above|below)\b|\b[A-E],? (?:and|or) [A-E]\b", option)


def multiple_choice(
    question: str,
    options: Sequence[str],
    correct: int,
    render: Callable[[str, Sequence[str]], str] = pose,
    foils: Sequence[int] | None = None,
) -> Row:
    """Return a row whose corrupted prompt exchanges the right option with one of `foils`.

    Both prompts then have the same words, and differ only in where the answer is. An option that
    refers to others cannot move; if none can, the prompts are identical and the row is left out.
    """
    others = [
        i
        for i in (range(len(options)) if foils is None else foils)
        if options[i] != options[correct]
        and _is_movable(options[i])
        and _is_movable(options[correct])
    ]
    other = random.Random(question).choice(others or [correct])
    exchanged = list(options)
    exchanged[correct], exchanged[other] = options[other], options[correct]
    return Row(
        render(question, options),
        f" {LETTERS[correct]}",
        render(question, exchanged),
        f" {LETTERS[other]}",
    )


def _parsed(cell: str) -> Any:
    is_spelled = cell.lstrip().startswith(("[", "{"))
    return parse_cell(cell) if is_spelled else cell.strip().strip("|").split("|")


def _option(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool) else "" if value is None else str(value)


@attrs.frozen
class Choices:
    """A row's options, and their labels if the data has its own."""

    options: tuple[str, ...]
    labels: tuple[str, ...] = ()

    @classmethod
    def read(cls, cell: Any) -> "Choices":
        """Read a list, a {text, label} or {label: text} object, any of these as text, or `a|b|c`.

        A cell that is none of these, or has a gap, gives no options, and its row is left out.
        """
        cell = _parsed(cell) if isinstance(cell, str) else cell
        labels: Any = ()
        if isinstance(cell, dict):
            labels, cell = (
                (cell.get("label", ()), cell["text"])
                if "text" in cell
                else (cell, [*cell.values()])
            )
        options = [_option(value).strip() for value in cell] if isinstance(cell, list) else []
        while options and not options[-1]:
            options.pop()
        if not 2 <= len(options) <= len(LETTERS) or not all(options):
            return cls(())
        marks = [
            re.match(rf"\(?{a}[.)]\s+", option) for a, option in zip(LETTERS, options, strict=False)
        ]
        if all(marks):
            options = [option.split(maxsplit=1)[1] for option in options]
        return cls(tuple(options), tuple(map(str, labels))[: len(options)])

    def find(self, answer: str, form: ChoiceFormat) -> int | None:
        """Return which option `answer` names, if it is in this form."""
        places = range(len(self.options))
        names = {
            "label": self.labels,
            "letter": [LETTERS[place] for place in places],
            "text": self.options,
            "index": [str(place) for place in places],
            "number": [str(place + 1) for place in places],
        }[form]
        typed = answer.strip().upper().strip("().") if form == "letter" else answer.strip()
        if typed not in names:
            names, typed = [name.casefold() for name in names], typed.casefold()
        return names.index(typed) if typed in names else None


def infer_format(rows: Iterable[tuple[Choices, str]]) -> ChoiceFormat:
    """Return the one form that the answers are in, or refuse them as ambiguous."""
    given = [(choices, answer) for choices, answer in rows if choices.options and answer.strip()]
    forms: tuple[ChoiceFormat, ...] = ("label", "letter", "text", "index", "number")
    readings = {form: [choices.find(answer, form) for choices, answer in given] for form in forms}
    fewest = min(reading.count(None) for reading in readings.values())
    fitting = [form for form in forms if readings[form].count(None) == fewest]
    if not given:
        raise InputError('No row has an answer and 2 to 26 choices, as in ["a", "b"] or a|b')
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
