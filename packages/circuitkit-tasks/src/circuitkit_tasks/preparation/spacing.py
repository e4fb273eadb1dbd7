"""Decide whether an answer that was typed with no leading space was meant to have one."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import torch

from circuitkit import Example, Experiment, Model, Readout, Row
from circuitkit.errors import Unusable
from circuitkit.processes import alone
from circuitkit_tasks.preparation.encoding import Encoder
from circuitkit_tasks.preparation.prompting import check_tokens

WORD_BREAK_ODDS = 4.5
"""In nats, for a space between two letters. `fire` and `fight` are seldom meant as `firefight`."""


def with_space(text: str) -> str:
    """Return the text with a leading space, unless it has one."""
    return text if not text or text[0].isspace() else f" {text}"


def _spaced(row: Row) -> Row:
    return attrs.evolve(
        row,
        answer=with_space(row.answer),
        corrupted_answer=row.corrupted_answer and with_space(row.corrupted_answer),
        more_answers=map(with_space, row.more_answers),
        more_foils=map(with_space, row.more_foils),
    )


def _readings(encoder: Encoder, row: Row) -> Iterator[tuple[Example, Example, float]]:
    """For the answer and the foil, if typed with no space: without it, with it, and its odds."""
    pairs = [(row.prompt, row.answer), (row.corrupted_prompt or row.prompt, row.corrupted_answer)]
    for prompt, text in () if row.answer_ids else pairs:
        if text and text != with_space(text):
            with contextlib.suppress(Unusable):
                bare, spaced = (
                    encoder.example(Row(prompt, t), "answer") for t in (text, f" {text}")
                )
                ends = encoder.prompt(prompt).text[-1] + text[0]
                joins_words = all(letter.lower() != letter.upper() for letter in ends)
                if bare != spaced:
                    yield bare, spaced, WORD_BREAK_ODDS * joins_words


@torch.no_grad()
def settle_spacing(model: Model, encoder: Encoder, rows: Sequence[Row]) -> dict[int, Row]:
    """Return by index the rows whose answers were typed with no leading space, as they were meant.

    A row's answers get the space if the model finds that likelier for its answer and foil together.
    Each row is decided alone, so it reads the same whichever others are drawn with it.
    """
    readings = [(i, *each) for i, row in enumerate(rows) for each in _readings(encoder, row)]
    if not readings:
        return {}
    examples = [example for _, bare, spaced, _ in readings for example in (bare, spaced)]
    check_tokens(model, examples)
    experiment = Experiment(model, examples, Readout.log_probability)
    with alone():  # it is not yet known that all processes have the same rows
        values = experiment.per_example(lambda batch: batch.metric(batch.clean.hidden))
    odds: dict[int, float] = defaultdict(float)
    for (index, *_, prior), (bare, spaced) in zip(readings, values.view(-1, 2), strict=True):
        odds[index] += prior + float(spaced - bare)
    return {index: _spaced(rows[index]) if odds[index] > 0 else rows[index] for index in odds}
