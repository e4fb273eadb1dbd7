"""Matryoshka Attribution (2026): learn one ranking whose every top-k is a good circuit."""

import torch
from torch import Tensor

from circuitkit import Experiment
from circuitkit_algos.discovery.soft_top_k import soft_top_k, training_batches
from circuitkit_algos.options import Mattr


@torch.enable_grad()
def mattr(experiment: Experiment, options: Mattr) -> Tensor:
    size, device = experiment.graph.size, experiment.model.device
    steps = options.steps or (500 if experiment.level == "node" else 5000)
    draws = torch.Generator().manual_seed(experiment.seed)
    scores = torch.zeros(size, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([scores], options.learning_rate)
    for batch in training_batches(experiment, options.pairs_per_step, steps, draws):
        chance = torch.rand(1, generator=draws).to(device)
        budget = size**chance if options.budgets == "log-uniform" else 1 + chance * (size - 1)
        loss = -batch.measure(soft_top_k(scores, budget, options.temperature)).mean()
        (scores.grad,) = torch.autograd.grad(loss, scores)
        optimizer.step()
    return scores.detach() - scores.detach().min()
