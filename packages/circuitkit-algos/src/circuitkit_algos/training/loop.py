"""What healing and fine-tuning share: batches, and a schedule that keeps to a time."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from circuitkit import InputError, Model, Monitor
from circuitkit_algos.applying.general_text import check_text
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.options import Training
from circuitkit_algos.training.lora import Adapters

WARM_UP = 0.05
"""The learning rate rises for this share of the training, and then falls to zero."""


def check(model: Model, options: Training) -> None:
    """Refuse now the options that would fail after the work."""
    protected_layers(model, getattr(options, "protect_layers", ()))
    check_text(model, options.text)


def endless[T](items: Sequence[T], size: int, draws: random.Random) -> Iterator[list[T]]:
    """Yield batches, in a new order for each epoch."""
    while True:
        order = draws.sample(items, len(items))
        yield from (order[start : start + size] for start in range(0, len(order), size))


@torch.enable_grad()
def train(
    adapters: Adapters,
    losses: Callable[[], Iterator[Tensor]],
    rows: int,
    options: Training,
    deadline: float,
    monitor: Monitor,
) -> str:
    """Train for `epochs` over so many rows, and say how many steps that took.

    `losses` yields the terms of one step's loss. Each is differentiated before the next is
    computed. Training ends by the `deadline`, which is a reading of `time.monotonic`.
    """
    planned = options.epochs * -(-rows // options.batch_size)
    optimizer = torch.optim.AdamW(adapters.parameters(), weight_decay=0, fused=True)
    start = time.monotonic()
    for step in itertools.count():
        spent = (time.monotonic() - start) / max(deadline - start, 1e-9)
        done = max((step + 0.5) / planned, spent if step else 0)
        monitor.progress("Training", min(done, 1))
        if done >= 1:
            break
        optimizer.param_groups[0]["lr"] = options.learning_rate * min(done / WARM_UP, 1 - done)
        for loss in losses():
            loss.backward()
        if not torch.nn.utils.clip_grad_norm_(adapters.parameters(), 1).isfinite():
            raise InputError(f"Training diverged at step {step + 1}; lower learning_rate")
        optimizer.step()
        optimizer.zero_grad()
    return f"{step:,}" if step == planned else f"{step:,} of {planned:,} (time ran out)"
