"""The `heal` application: distil the original model into low-rank changes to the pruned one."""

import random
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from circuitkit import Example, InputError, Job, Outcome
from circuitkit.engine.readout import Targets
from circuitkit_algos.applying.baselines import sublayer_scores, with_baselines
from circuitkit_algos.applying.general_text import effects_of, general_text, name_of
from circuitkit_algos.applying.options import Heal
from circuitkit_algos.applying.predictions import (
    TASK_WEIGHT,
    at_answers,
    at_every_token,
    both_predictions,
    divergence,
    mean_kl,
    pooled,
)
from circuitkit_algos.training.loop import endless, train
from circuitkit_algos.training.lora import Adapters, Part

CONTEST_WEIGHT = 2.0
"""How much the odds of the answer against the foil count. The likeliest tokens would hide them."""
WRITING_SHARE = 0.22
"""The most of the time that goes to writing general text."""


def _trained(job: Job, options: Heal) -> list[Part]:
    """The projections of the sublayers that are chosen, and have any weights left."""
    parts = [part for block in job.model.blocks for part in block.sublayers]
    if options.score_threshold and options.guide != "none":
        scores = sublayer_scores(job, options.guide)
        parts = [part for part in parts if scores[part.site.number] >= options.score_threshold]
    live = (part for part in parts if part.out and part.out.source.any())
    if not (found := [Part(p) for part in live for p in (*part.projections, part.out) if p]):
        raise InputError("There is nothing to heal: no layer with weights reaches score_threshold")
    return found


def _task_loss(job: Job, adapters: Adapters, examples: Sequence[Example]) -> Tensor:
    both = both_predictions(job.teacher, job.model, at_answers(examples), adapters.applied())
    by_prompt = [e for e in examples for prompt in (e.clean, e.corrupted) if prompt]
    targets, loss = Targets.of(by_prompt, job.model.device), TASK_WEIGHT * mean_kl(*both)
    if not (has_foil := targets.wrong[:, 0] >= 0).any():
        return loss
    sides = targets.right[has_foil], targets.wrong[has_foil]
    contests = (torch.stack([pooled(own[has_foil], side) for side in sides], 1) for own in both)
    return loss + CONTEST_WEIGHT * mean_kl(*(own.log_softmax(1) for own in contests))


@with_baselines
def heal(job: Job, options: Heal) -> Outcome:
    """Train, merge the changes into the weights, and measure."""
    if job.model is job.teacher:
        raise InputError("There is nothing to heal: nothing, such as prune, has damaged the model")
    if job.teacher is job.original and any(outcome.is_aim for outcome in job.earlier):
        raise InputError(
            "Healing this checkpoint would undo its fine-tuning. Fine-tune, prune and heal in one "
            "pipeline, or fine-tune last."
        )
    adapters = Adapters(_trained(job, options), options.lora_rank, job.seed)
    start, seconds = time.monotonic(), 60 * options.minutes
    fitting, held_out = general_text(
        job, options.text, options.text_tokens, start + WRITING_SHARE * seconds
    )
    draws = random.Random(job.seed)
    text = endless(at_every_token(fitting), options.batch_size, draws)
    task = endless(job.fitting_rows.examples, options.batch_size, draws)

    def losses() -> Iterator[Tensor]:
        yield divergence(job.teacher, job.model, next(text), adapters.applied())
        yield _task_loss(job, adapters, next(task))

    steps = train(adapters, losses, len(fitting), options, start + seconds, job.monitor)
    healed = job.changed(adapters.merged())
    lines = {
        "Trained": f"rank {options.lora_rank} in {len(adapters.changes):,} projections, merged",
        "Steps": f"{steps}, on the task's prompts and {sum(map(len, fitting)):,} tokens of "
        f"{name_of(options.text)}",
    }
    if not options.score_threshold:
        lines["Guided by"] = "no circuit, since every layer is trained"
    return Outcome(
        model=healed, lines=lines, effects=effects_of(job, healed, held_out, options.text)
    )
