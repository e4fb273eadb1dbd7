"""What the methods that learn a ranking share: a differentiable top-k, and batches to train on."""

from collections.abc import Iterator

import torch
from torch import Tensor

from circuitkit import Batch, Experiment

BISECTIONS = 30
BATCHES_KEPT = 8
"""As many full passes' worth of tokens keep their corrupted runs between visits."""


def soft_top_k(scores: Tensor, budgets: Tensor, temperature: float) -> Tensor:
    """[component] and [budget] -> [budget, component] sigmoid masks, each summing to its budget."""
    with torch.no_grad():
        low = (scores.min() - 20 * temperature).expand(len(budgets), 1)
        high = (scores.max() + 20 * temperature).expand(len(budgets), 1)
        for _ in range(BISECTIONS):
            cut = (low + high) / 2
            masks = torch.sigmoid((scores - cut) / temperature)
            too_many = masks.sum(1, keepdim=True) > budgets[:, None]
            low, high = torch.where(too_many, cut, low), torch.where(too_many, high, cut)
        slopes = masks * (1 - masks)
        shares = slopes / slopes.sum(1, keepdim=True).clamp_min(1e-30)
    # To keep the sum, the cut moves with the scores, each in proportion to its slope.
    moving = cut + shares @ (scores - scores.detach())[:, None]
    return torch.sigmoid((scores - moving) / temperature)


def training_batches(
    experiment: Experiment, size: int, steps: int, draws: torch.Generator
) -> Iterator[Batch]:
    """Fixed random groups of examples, in a new order each time round."""
    groups = torch.randperm(len(experiment.examples), generator=draws).split(size)
    kept: dict[int, Batch] = {}
    room, order = BATCHES_KEPT * experiment.budget.tokens, list[int]()
    for step in range(steps):
        order = order or torch.randperm(len(groups), generator=draws).tolist()
        number = order.pop()
        batch = kept.get(number) or experiment.batch(groups[number].tolist())
        if number not in kept and (room := room - sum(e.length for e in batch.examples)) >= 0:
            kept[number] = batch
        yield batch
        experiment.monitor.progress("Training", (step + 1) / steps)
