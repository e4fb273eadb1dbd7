"""Exact patching: how far the metric falls when one component alone is ablated."""

import torch
from torch import Tensor

from circuitkit import Batch, Experiment

AT_ONCE = 16


@torch.no_grad()
def eap_exact(experiment: Experiment, options: object) -> Tensor:
    """Score each component by ablating it alone and running the model."""
    size, count = experiment.graph.size, len(experiment.examples)
    # Progress is kept for each example, since a resumed run may batch them differently.
    done, scores = experiment.checkpoint.load(
        (torch.zeros(count, dtype=torch.long), torch.zeros(size))
    )

    def advance(batch: Batch) -> None:
        for start in batch.steps(range(0, size, AT_ONCE)):
            if (due := done[batch.indices] == start // AT_ONCE).any():
                chunk = torch.arange(start, min(size, start + AT_ONCE))
                masks = torch.ones(len(chunk), size).scatter_(1, chunk[:, None], 0)
                falls = batch.metric(batch.clean.hidden) - batch.measure(masks)
                scores[chunk] += falls.cpu()[:, due].sum(1)
                done[batch.indices] += due
                experiment.checkpoint.save((done, scores))

    for _ in experiment.share(advance, "Scoring"):
        pass
    return experiment.joined(scores) / count
