"""Matryoshka Attribution (2026): learn one ranking whose every top-k is a good circuit."""

import torch
from torch import Tensor

from circuitkit import Experiment
from circuitkit_algos.discovery.soft_top_k import Loss, soft_top_k, train
from circuitkit_algos.options import Mattr


def mattr(experiment: Experiment, options: Mattr) -> Tensor:
    """Learn one ranking whose top k is a good circuit for every k."""
    size, device = experiment.graph.size, experiment.model.device
    steps = options.steps or (500 if experiment.level == "node" else 5000)
    scores = torch.zeros(size, device=device, requires_grad=True)

    def loss(step: int, rows: int, draws: torch.Generator) -> Loss:
        chance = torch.rand(1, generator=draws).to(device)
        budget = size**chance if options.budgets == "log-uniform" else 1 + chance * (size - 1)
        return Loss(
            lambda batch, _: -batch.measure(soft_top_k(scores, budget, options.temperature))
        )

    optimizer = torch.optim.Adam([scores], options.learning_rate)
    learned = train(experiment, scores, optimizer, loss, options.pairs_per_step, steps)
    return learned - learned.min()
