"""What the model decides about a task's text: its chat format, leading spaces, and foils."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from circuitkit.data.encoding import Encoder, Unusable
from circuitkit.data.example import Example, Target, Tokens
from circuitkit.data.task import Row, Task
from circuitkit.engine.batch import Batch
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.model import Model
from circuitkit.engine.readout import Readout
from circuitkit.errors import InputError
from circuitkit.processes import alone

WORD_BREAK_ODDS = 4.5
"""In nats, for a space between two letters. `fire` and `fight` are seldom meant as `firefight`."""
BEAM = 8
"""Beginnings of several-token answers that are followed further for each row, at each token."""


def encoder_for(task: Task, model: Model) -> Encoder:
    """Poses the task's prompts to this model."""
    tokenizer = model.tokenizer

    @torch.no_grad()
    def next_token(text: str, token: int) -> float:
        tokens = tuple(tokenizer.encode(text, add_special_tokens=False))[-model.context :]
        if max(token, *tokens) >= model.unembedding.vocabulary:
            return 0.0
        example = Example(tokens, None, (Target((token,), ()),))
        batch = Experiment(model, [example], Readout.right).batch([0])
        return float(batch.readout(batch.clean.hidden).log_probability().exp())

    stops: set[int] = set()
    for settings in (tokenizer, getattr(model.stock, "generation_config", None)):
        ids = getattr(settings, "eos_token_id", None)
        stops.update(ids if isinstance(ids, list) else () if ids is None else [ids])
    return Encoder.of(task, tokenizer, model.context, next_token, frozenset(stops))


def with_space(text: str) -> str:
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
    for prompt, text in pairs:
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
    """By index, the rows whose answers were typed with no leading space, as they were meant.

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


def check_tokens(model: Model, examples: Sequence[Example]) -> None:
    """Refuse tokens that the model has no embedding for."""
    vocabulary = model.unembedding.vocabulary
    for example in examples:
        scored = [token for target in example.targets for token in target.right + target.wrong]
        if max(*example.clean, *(example.corrupted or ()), *scored) >= vocabulary:
            raise InputError(
                f"The tokenizer of '{model.name}' gives ids beyond the model's {vocabulary:,} "
                "tokens; save the model's own tokenizer beside it"
            )


def _next_token(
    model: Model, prompts: Sequence[tuple[Tokens, Tokens | None]]
) -> Iterator[tuple[int, Tensor]]:
    """(index, [2, vocabulary] probabilities after the clean and the corrupted prompt)."""
    examples = [Example(clean, corrupted, (Target((0,), ()),)) for clean, corrupted in prompts]
    experiment = Experiment(model, examples, Readout.right)

    def probabilities(batch: Batch) -> Tensor:
        clean = model.unembedding(batch.clean.hidden).softmax(-1)
        if experiment.paired:
            return torch.cat([clean, model.unembedding(batch.corrupted.hidden).softmax(-1)])
        # With nothing to rise from, the likeliest other answer is the foil.
        return torch.cat([0 * clean, clean])

    for indices, both in experiment.every(probabilities):
        yield from zip(indices, both.cpu().unbind(1), strict=True)


def _prompts(example: Example, extra: Tokens = ()) -> tuple[Tokens, Tokens | None]:
    return example.clean + extra, example.corrupted and example.corrupted + extra


@torch.no_grad()
def foils_from_vocabulary(model: Model, examples: Sequence[Example]) -> list[Example]:
    """Give each example the token whose probability rises most on its corrupted prompt."""
    filled = list(examples)
    for index, (clean, corrupted) in _next_token(model, [_prompts(e) for e in examples]):
        (target,), rise = examples[index].targets, corrupted - clean
        rise[list(target.right)] = -torch.inf
        filled[index] = attrs.evolve(
            examples[index], targets=(Target(target.right, (int(rise.argmax()),)),)
        )
    return filled


@torch.no_grad()
def foils_from_answers(
    model: Model,
    examples: Sequence[Example],
    own: Sequence[Sequence[Tokens]],
    answers: Sequence[Tokens],
) -> list[Tokens | None]:
    """For each example, the other answer whose whole probability rises most when corrupted.

    Answers are followed a token at a time. A beginning is dropped once its probability on the
    corrupted prompt, which bounds the rise of any answer that it leads to, is under the best rise.

    Args:
        examples: prompts with no part of an answer on their end.
        own: each example's right answers.
    """
    complete = set(answers)
    follows: dict[Tokens, dict[int, None]] = defaultdict(dict)
    for answer in answers:
        for end, token in enumerate(answer):
            follows[answer[:end]][token] = None
    best: list[tuple[float, Tokens | None]] = [(-torch.inf, None)] * len(examples)
    frontier: list[tuple[int, Tokens, float, float]] = [(i, (), 1, 1) for i in range(len(examples))]
    while frontier:
        found: dict[int, list[tuple[int, Tokens, float, float]]] = defaultdict(list)
        prompts = [_prompts(examples[row], begun) for row, begun, _, _ in frontier]
        for index, probabilities in _next_token(model, prompts):
            row, begun, clean_so_far, corrupted_so_far = frontier[index]
            tokens = list(follows[begun])
            for token, clean, corrupted in zip(
                tokens, *probabilities[:, tokens].tolist(), strict=True
            ):
                longer, clean, corrupted = (
                    (*begun, token),
                    clean * clean_so_far,
                    corrupted * corrupted_so_far,
                )
                if longer in own[row]:
                    continue  # nor can an answer that begins with the right one be told from it
                begins_own = any(answer[: len(longer)] == longer for answer in own[row])
                if longer in complete and not begins_own and corrupted - clean > best[row][0]:
                    best[row] = corrupted - clean, longer
                if longer in follows and examples[row].length + len(longer) <= model.context:
                    found[row].append((row, longer, clean, corrupted))
        frontier = [
            entry
            for row, entries in found.items()
            for entry in sorted(entries, key=lambda entry: -entry[3])[:BEAM]
            if entry[3] > best[row][0]
        ]
    return [foil for _, foil in best]
