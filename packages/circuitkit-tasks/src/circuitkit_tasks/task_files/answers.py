"""Answer cells that are not the text to be scored: token ids, thresholds and class labels."""

import functools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from circuitkit import Context, InputError, Row
from circuitkit.data.sample import Misreading
from circuitkit_tasks.spelling import spelled

ReadRows = Callable[[], Iterable[Row]]

MOST_DIGITS = 3
"""Of a threshold. Every number of that many digits becomes an answer or a foil."""
MOST_LABELS = 10
_WHOLE = re.compile(r"\s*(\d{1,18})(?:\.0*)?\s*", re.ASCII)  # pandas writes 7 as 7.0 beside a gap


def _digits(cell: str, row: Row, noun: str) -> str:
    if not (match := _WHOLE.fullmatch(cell)):
        raise InputError(f"Line {row.line} has {cell[:40]!r} as {noun}, which is no whole number")
    return match[1]


def _ids(cells: Iterable[str | None], row: Row) -> tuple[int, ...]:
    """A cell has one id, or a list of them as JSON, Python or NumPy prints it."""
    parts = (part for cell in cells for part in re.findall(r"[^\s,\[\]()]+", cell or ""))
    return tuple(int(_digits(part, row, "a token id")) for part in parts)


def with_tokens(row: Row, answers: Sequence[int], foils: Sequence[int], tokenizer: Any) -> Row:
    """Return the row with exactly these next tokens as its answers and its foils."""
    right, wrong = ([_shown(tokenizer, token) for token in ids] for ids in (answers, foils))
    return attrs.evolve(
        row,
        answer=right[0] if right else "",
        more_answers=right[1:],
        answer_ids=tuple(answers),
        corrupted_answer=wrong[0] if wrong else row.corrupted_answer,
        more_foils=wrong[1:],
        foil_ids=tuple(foils),
    )


def _shown(tokenizer: Any, token: int) -> str:
    text = spelled(tokenizer, (token,))
    return text if text.strip(" ") and "\ufffd" not in text else f"<token {token}>"


def token_ids(read_rows: ReadRows, context: Context) -> Iterator[Row]:
    """Read each answer and foil as the id of the next token."""
    tokenizer = context.tokenizer
    size = tokenizer and len(tokenizer)
    for row in read_rows():
        answers = _ids((row.answer, *row.more_answers), row)
        foils = _ids((row.corrupted_answer, *row.more_foils), row)
        if size and (largest := max((*answers, *foils), default=0)) >= size:
            raise InputError(
                f"Line {row.line} has the token id {largest:,}, and this model's tokenizer has "
                f"{size:,} tokens. Use the model that the ids were made for"
            )
        yield with_tokens(row, answers, foils, tokenizer) if size else row


def _split_at(numbers: Sequence[str], firsts: Sequence[Any], threshold: int) -> dict[str, Any]:
    """Only the next token is scored, so a number whose first is on both sides counts for
    neither.
    """
    unclear = set(firsts[: threshold + 1]) & set(firsts[threshold + 1 :])
    later, earlier = (
        [numbers[n] for n in side if firsts[n] not in unclear] or [""]
        for side in (range(threshold + 1, len(numbers)), range(threshold, -1, -1))
    )
    return {
        "answer": later[0],
        "more_answers": tuple(later[1:]),
        "corrupted_answer": earlier[0],
        "more_foils": tuple(earlier[1:]),
    }


def greater_than(read_rows: ReadRows, context: Context) -> Iterator[Row]:
    """Read each answer as a threshold: larger numbers are right, and the rest are wrong."""
    widths = (len(_digits(r.answer, r, "its threshold")) for r in read_rows() if r.answer.strip())
    if (width := max(widths, default=1)) > MOST_DIGITS:
        raise InputError(
            f"greater_than takes thresholds of up to {MOST_DIGITS} digits, and these have {width}. "
            "For years, end the prompt with the century and give the last two digits"
        )
    numbers = firsts = [f"{number:0{width}}" for number in range(10**width)]
    if tokenizer := context.tokenizer:
        start = len(tokenizer.encode("\n", add_special_tokens=False))
        firsts = [tokenizer.encode(f"\n{n}", add_special_tokens=False)[start] for n in numbers]
    sides = functools.cache(functools.partial(_split_at, numbers, firsts))
    for row in read_rows():
        if row.answer.strip():
            row = attrs.evolve(row, **sides(int(_digits(row.answer, row, "its threshold"))))
        yield row


def _label_key(label: str) -> str:
    """The same for `1`, `1.0` and `01`, and in any letter case."""
    match = re.fullmatch(r"\s*([+-]?\d{1,18})(?:\.0*)?\s*", label)
    return str(int(match[1])) if match else label.strip().casefold()


class AnswerMap:
    """Turns a class label into its words. The other labels' words are the foil."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.words: dict[str, list[str]] = {}
        for label, words in given.items():
            listed = list(words) if isinstance(words, list | tuple) else [words]
            if not listed or not all(isinstance(word, str) and word.strip(" ") for word in listed):
                raise InputError(f"'{label}' needs a word, or a list of words")
            self.words[_label_key(label)] = listed
        every = [word.strip(" ") for words in self.words.values() for word in set(words)]
        if twice := [word for word in every if every.count(word) > 1]:
            raise InputError(f"'{twice[0]}' is under two labels, and so would be its own foil")
        if len(self.words) < 2:
            raise InputError("needs two or more labels, since the others' words are the foil")

    def _labels(self, cells: Iterable[str | None], row: Row) -> list[str]:
        labels = [_label_key(cell) for cell in cells if cell and cell.strip()]
        if unknown := [label for label in labels if label not in self.words]:
            raise InputError(
                f"Line {row.line} has the label '{unknown[0][:40]}', and answer_map has only: "
                f"{', '.join(self.words)}"
            )
        return labels

    def __call__(self, row: Row) -> Row:
        """Return the row with words in place of its labels."""
        right = self._labels((row.answer, *row.more_answers), row)
        wrong = self._labels((row.corrupted_answer, *row.more_foils), row)
        wrong = wrong or [label for label in self.words if label not in right]
        (answer, *answers), (foil, *foils) = (
            [word for label in labels for word in self.words[label]] or [""]
            for labels in (right, wrong)
        )
        return attrs.evolve(
            row, answer=answer, more_answers=answers, corrupted_answer=foil, more_foils=foils
        )


def likely_misreading(rows: Sequence[Row]) -> Misreading | None:
    """Say what answers that were read as text look like, if it is ids, thresholds or labels."""
    answers = [row.answer.strip().strip("[]") for row in rows]
    is_whole = all(map(_WHOLE.fullmatch, answers))
    if is_whole and max(map(len, answers)) <= MOST_DIGITS:
        # A threshold is the end of a number in its prompt, as 34 is of 1834.
        pairs = zip(answers, rows, strict=True)
        if all(re.search(rf"\d\d{answer}\b|\d0{answer}\b", row.prompt) for answer, row in pairs):
            advice = "If they are thresholds, as in greater-than, set answer_format: greater_than."
            return Misreading(advice, most_probability=0.05)
    is_number = all(re.fullmatch(r"-?\d(\.0)?", answer) for answer in answers)
    is_truth = {answer.casefold() for answer in answers} <= {"true", "false"}
    if (is_number or is_truth) and len(set(answers)) <= MOST_LABELS:
        example = ", ".join(f"{label}: WORD" for label in sorted(set(answers))[:2])
        advice = f"If they are class labels, give each its words with answer_map: {{{example}}}."
        return Misreading(advice, most_probability=0.01)
    if is_whole and statistics.median(map(float, answers)) > 255:
        advice = "If they are token ids, set answer_format: token_id."
        return Misreading(advice, most_probability=0.001)
    return None
