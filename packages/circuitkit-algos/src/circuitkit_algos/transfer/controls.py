"""Maps that are not learned, to measure the learned ones against."""

import torch
from torch import Tensor

from circuitkit import Shape


def random_weights(inputs: int, target: Shape, seed: int) -> Tensor:
    """Return a small random map onto the target's heads and MLPs."""
    draws = torch.Generator().manual_seed(seed)
    return 0.02 * torch.randn(inputs, target.layers * (target.heads + 1), generator=draws)


def depth_weights(source: Shape, target: Shape) -> Tensor:
    """Return a [source, target] map that sends each node to its kind at its relative depth."""
    depths = torch.linspace(0, target.layers - 1, source.layers)
    layers = (1 - (depths[:, None] - torch.arange(target.layers)).abs()).clamp(min=0)
    heads = torch.full((source.heads, target.heads), 1 / target.heads)
    return torch.kron(layers, torch.block_diag(heads, torch.ones(1, 1)))


def shuffled(values: Tensor, seed: int) -> Tensor:
    """Return the values in a seeded random order."""
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))]
