"""What the methods that learn a ranking share: a differentiable top-k, and the training loop."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from circuitkit import Batch, Experiment

BISECTIONS = 30
BATCHES_KEPT = 8
"""As many full passes' worth of tokens keep their corrupted runs between visits."""


def soft_top_k(scores: Tensor, budgets: Tensor, temperature: float) -> Tensor:
    """Return [budget, component] sigmoid masks of the scores, each summing to its budget."""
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


@torch.enable_grad()
def train(
    experiment: Experiment,
    scores: Tensor,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Batch, int, torch.Generator], Tensor],
    pairs_per_step: int,
    steps: int,
) -> Tensor:
    """Lower `loss(batch, step, draws)` on fixed groups of examples, in a new order each round."""
    draws = torch.Generator().manual_seed(experiment.seed)
    groups = torch.randperm(len(experiment.examples), generator=draws).split(pairs_per_step)
    kept: dict[int, Batch] = {}
    done, order, room = 0, list[int](), BATCHES_KEPT * experiment.budget.tokens
    if saved := experiment.checkpoint.load(None):
        done, order, scores.data = saved["done"], saved["order"], saved["scores"].to(scores.device)
        optimizer.load_state_dict(saved["optimizer"])
        draws.set_state(saved["draws"])

    def gradient(batch: Batch, step: int, chance: Tensor) -> Tensor:
        return torch.autograd.grad(loss(batch, step, draws.set_state(chance)), scores)[0]

    for step in range(done, steps):
        order = order or torch.randperm(len(groups), generator=draws).tolist()
        number = order.pop()
        batch = kept.get(number) or experiment.batch(groups[number].tolist())
        if number not in kept and (room := room - sum(e.length for e in batch.examples)) >= 0:
            kept[number] = batch
        scores.grad = experiment.patiently(partial(gradient, batch, step, draws.get_state()), batch)
        optimizer.step()
        state = {"scores": scores.detach(), "optimizer": optimizer.state_dict(), "order": order}
        experiment.checkpoint.save(state | {"draws": draws.get_state(), "done": step + 1})
        experiment.monitor.progress("Training", (step + 1) / steps)
    return experiment.agreed(scores.detach())
