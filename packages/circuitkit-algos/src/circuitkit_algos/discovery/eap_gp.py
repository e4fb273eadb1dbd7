"""EAP with GradPath (Zhang et al., 2025).

The path does not follow the straight line between the embeddings. It leaves the clean one in steps
of fixed length, each down the gradient of the logits' distance from the corrupted run's.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Point
from circuitkit_algos.options import GradPath


def starting_from(embedding: Tensor) -> Point:
    """Return the point whose pass starts from this embedding."""
    return Point(edit=lambda site, value: value if site else embedding)


def path(batch: Batch, options: GradPath) -> Iterator[Tensor]:
    """Yield the path's [1, token, d_model] embeddings, from the first step on."""
    unembed, (example_of, examples) = batch.model.unembedding, batch.by_example
    goal = (
        batch.corrupted.output
        if batch.partners is None
        else batch.corrupted.output[:, batch.partners]
    )
    goal, point = unembed(goal), batch.embedded()
    for _ in range(options.ig_steps):
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            distance = (unembed(batch.edited(starting_from(point).edit)) - goal).square().sum()
        (slope,) = torch.autograd.grad(distance, point)
        lengths = (
            slope.new_zeros(examples).index_add_(0, example_of, slope[0].square().sum(1)).sqrt()
        )
        point = point.detach() - options.step_size * slope / lengths[example_of, None].clamp_min(
            1e-30
        )
        yield point


def eap_gp(experiment: Experiment, options: GradPath) -> Tensor:
    """Score by the mean gradient along a path that the gradient itself lays out."""

    def total(batch: Batch) -> Tensor:
        return batch.attribution([starting_from(point) for point in path(batch, options)])

    return experiment.but(everywhere=True).mean(total)
