"""The `heal` application: distil the original model into low-rank changes to the pruned one."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuitkit import Example, InputError, Job, Model, Outcome
from circuitkit.models.kernels.products import Projection
from circuitkit_algos.applying.baselines import sublayer_scores, with_baselines
from circuitkit_algos.applying.general_text import (
    Passage,
    check_text,
    effects_of,
    general_text,
    name_of,
)
from circuitkit_algos.options import Heal
from circuitkit_algos.training.lora import Adapters

TASK_WEIGHT = 0.25
"""How much the divergence at the task's answers counts, beside that on general text."""
WARM_UP = 0.05
"""The learning rate rises for this share of the training, and then falls to zero."""

Row = tuple[Passage, int]
"""Some tokens, and after how many of the last ones the two models are compared."""


def check(model: Model, options: Heal) -> None:
    """Refuse now the options that would fail after the work."""
    check_text(model, options.text)


def _trained(job: Job, options: Heal) -> list[Projection]:
    """The projections of the sublayers that are chosen, and have any weights left."""
    parts = [part for block in job.model.blocks for part in block.sublayers]
    if options.score_threshold and options.guide != "none":
        scores = sublayer_scores(job, options.guide)
        parts = [part for part in parts if scores[part.site.number] >= options.score_threshold]
    live = (part for part in parts if part.out and part.out.source.any())
    if not (found := [p for part in live for p in (*part.projections, part.out) if p]):
        raise InputError("There is nothing to heal: no layer with weights reaches score_threshold")
    return found


def _log_probabilities(model: Model, tokens: Tensor, is_counted: Tensor) -> Tensor:
    """[counted token, vocabulary]. Rows are padded at the end, which no earlier token sees."""
    with model.unpacked() as twin:
        return twin(input_ids=tokens, use_cache=False).logits[is_counted].log_softmax(-1)


def _divergence(job: Job, adapters: Adapters, rows: Sequence[Row]) -> Tensor:
    """The mean KL divergence from the original model."""
    device = job.model.device
    tokens = pad_sequence([torch.tensor(own) for own, _ in rows], batch_first=True).to(device)
    counted = [torch.arange(len(own)) >= len(own) - count for own, count in rows]
    is_counted = pad_sequence(counted, batch_first=True).to(device)
    with torch.no_grad():
        wanted = _log_probabilities(job.original, tokens, is_counted)
    with adapters.applied():
        found = _log_probabilities(job.model, tokens, is_counted)
    return torch.nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)


def _endless(rows: list[Row], size: int, draws: random.Random) -> Iterator[list[Row]]:
    """Batches, in a new order for each epoch."""
    while True:
        order = draws.sample(rows, len(rows))
        yield from (order[start : start + size] for start in range(0, len(order), size))


def _prompts(examples: Sequence[Example]) -> list[Row]:
    return [(own, len(e.targets)) for e in examples for own in (e.clean, e.corrupted) if own]


def _train(job: Job, adapters: Adapters, passages: list[Passage], options: Heal) -> tuple[int, int]:
    """Return how many steps were taken, and how many were planned."""
    draws, size = random.Random(job.seed), options.batch_size
    text = _endless([(passage, len(passage)) for passage in passages], size, draws)
    task = _endless(_prompts(job.fitting_rows.examples), size, draws)
    planned = options.epochs * -(-len(passages) // size)
    optimizer = torch.optim.AdamW(adapters.parameters(), weight_decay=0)
    start = time.monotonic()
    for step in itertools.count():
        done = max((step + 0.5) / planned, (time.monotonic() - start) / (60 * options.minutes))
        job.monitor.progress("Healing", min(done, 1))
        if done >= 1:
            break
        optimizer.param_groups[0]["lr"] = options.learning_rate * min(done / WARM_UP, 1 - done)
        _divergence(job, adapters, next(text)).backward()
        (TASK_WEIGHT * _divergence(job, adapters, next(task))).backward()
        if not torch.nn.utils.clip_grad_norm_(adapters.parameters(), 1).isfinite():
            raise InputError(f"Healing diverged at step {step + 1}; lower learning_rate")
        optimizer.step()
        optimizer.zero_grad()
    return step, planned


@with_baselines
def heal(job: Job, options: Heal) -> Outcome:
    """Train, merge the changes into the weights, and measure."""
    if job.model is job.original:
        raise InputError("There is nothing to heal: no application, such as prune, has come before")
    adapters = Adapters(_trained(job, options), options.lora_rank, job.seed)
    fitting, held_out = general_text(job, options.text, options.text_tokens)
    with torch.enable_grad():
        taken, planned = _train(job, adapters, fitting, options)
    healed = job.changed(adapters.merged())
    steps = f"{taken:,}" if taken == planned else f"{taken:,} of {planned:,} (time ran out)"
    lines = {
        "Trained": f"rank {options.lora_rank} in {len(adapters.changes):,} projections, merged",
        "Steps": f"{steps}, on the task's prompts and {sum(map(len, fitting)):,} tokens of "
        f"{name_of(options.text)}",
    }
    if not options.score_threshold:
        lines["Guided by"] = "no circuit, since every layer is trained"
    effects = effects_of(job, healed, held_out, options.text)
    return Outcome(model=healed, lines=lines, effects=effects, values={"steps": taken})
