"""A random ranking, as a baseline."""

import torch
from torch import Tensor

from circuitkit import Experiment


def random(experiment: Experiment, options: object) -> Tensor:
    """Rank the components in a seeded random order."""
    size = experiment.graph.size
    return (
        1 + torch.randperm(size, generator=torch.Generator().manual_seed(experiment.seed))
    ) / size
