"""Exact patching: how far the metric falls when one component alone is ablated."""

import torch
from torch import Tensor

from circuitkit import Experiment

AT_ONCE = 16


@torch.no_grad()
def eap_exact(experiment: Experiment, options: object) -> Tensor:
    size, count = experiment.graph.size, len(experiment.examples)
    chunks = torch.arange(size).split(AT_ONCE)
    # Progress is kept for each example, since a resumed run may batch them differently.
    done, scores = experiment.checkpoint.load(
        (torch.zeros(count, dtype=torch.long), torch.zeros(size))
    )
    for batch in experiment.batches("Scoring"):
        for step, chunk in batch.steps(list(enumerate(chunks))):
            if (due := done[batch.indices] == step).any():
                masks = torch.ones(len(chunk), size).scatter_(1, chunk[:, None], 0)
                falls = batch.metric(batch.clean.hidden) - batch.measure(masks)
                scores[chunk] += falls.cpu()[:, due].sum(1)
                done[batch.indices] += due
                experiment.checkpoint.save((done, scores))
    return scores / count
