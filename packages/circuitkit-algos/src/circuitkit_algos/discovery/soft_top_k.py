"""What the methods that learn a ranking share: a differentiable top-k, and the training loop."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment
from circuitkit.processes import processes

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


@attrs.frozen
class Loss:
    """One step's loss, as a function of means over the step's examples."""

    terms: Callable[[Batch, slice], Tensor]
    """[term, example] for a batch, which is this slice of the step's examples."""
    of_means: Callable[[Tensor], Tensor] = torch.sum


def _gradient(
    experiment: Experiment, scores: Tensor, loss: Loss, batch: Batch | None, rows: int
) -> Tensor:
    """Each process runs its share of the step's examples, and a forward pass precedes each sum."""
    shared = processes()
    own, made = slice(shared.rank, None, shared.count), []

    def forward() -> Tensor:
        assert batch
        return loss.terms(batch, own).sum(1) / rows

    if batch:
        made.append(experiment.patiently(forward, batch))
    terms = int(shared.first(torch.tensor(len(made[0]) if made else 0)))
    means = shared.sum(made[0].detach() if made else torch.zeros(terms))
    means = means.to(scores.device).requires_grad_()
    (slopes,) = torch.autograd.grad(loss.of_means(means), means)

    def backward() -> Tensor:
        return torch.autograd.grad(made.pop() if made else forward(), scores, slopes)[0]

    gradient = experiment.patiently(backward, batch) if batch else torch.zeros_like(scores)
    return shared.sum(gradient).to(scores.device)


@torch.enable_grad()
def train(
    experiment: Experiment,
    scores: Tensor,
    optimizer: torch.optim.Optimizer,
    loss_at: Callable[[int, int, torch.Generator], Loss],
    pairs_per_step: int,
    steps: int,
) -> Tensor:
    """Lower `loss_at(step, rows, draws)` on fixed groups of examples, in a new order each round."""
    draws, shared = torch.Generator().manual_seed(experiment.seed), processes()
    groups = torch.randperm(len(experiment.examples), generator=draws).split(pairs_per_step)
    kept: dict[int, Batch] = {}
    done, order, room = 0, list[int](), BATCHES_KEPT * experiment.budget.tokens
    if saved := experiment.checkpoint.load_in_step(None):
        done, order, scores.data = saved["done"], saved["order"], saved["scores"].to(scores.device)
        optimizer.load_state_dict(saved["optimizer"])
        draws.set_state(saved["draws"])

    for step in range(done, steps):
        order = order or torch.randperm(len(groups), generator=draws).tolist()
        number = order.pop()
        rows = groups[number][shared.rank :: shared.count].tolist()
        batch = kept.get(number) or (experiment.batch(rows) if rows else None)
        if batch and number not in kept:
            room -= sum(experiment.live_tokens[row] for row in rows)
            kept |= {number: batch} if room >= 0 else {}
        loss = loss_at(step, len(groups[number]), draws)
        scores.grad = _gradient(experiment, scores, loss, batch, len(groups[number]))
        optimizer.step()
        state = {"scores": scores.detach(), "optimizer": optimizer.state_dict(), "order": order}
        experiment.checkpoint.save_in_step(state | {"draws": draws.get_state(), "done": step + 1})
        experiment.monitor.progress("Training", (step + 1) / steps)
    return experiment.agreed(scores.detach())
