"""Let the model choose a foil for a row that has none: what the corruption raises most."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Example, Experiment, Model, Readout, Target
from circuitkit.data.example import Tokens

BEAM = 8
"""Beginnings of several-token answers that are followed further for each row, at each token."""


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
    """Return for each example the other answer whose probability rises most when corrupted.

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
