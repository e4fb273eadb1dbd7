"""Where on the line from the ablated value to the clean one each row's gradients are taken."""

import math

import torch

from circuitkit import Batch, Experiment, Point
from circuitkit_algos.options import IG_STEPS, Integration

SPREAD_POINTS, FEWEST_STEPS = 256, 2
"""By default, `spread` gives each row as many points as make this many in all. With one each, some
tasks' scores move by more than they do on other rows."""


class Path:
    """Cuts the line into equal steps, with one point in each.

    A score is a mean over rows of an integral along the line. So under `spread` each row has its
    own place within the steps, and together the rows cover the line evenly.
    """

    def __init__(self, experiment: Experiment, options: Integration) -> None:
        rows = len(experiment.examples)
        enough = max(FEWEST_STEPS, math.ceil(SPREAD_POINTS / rows))
        self.steps = options.ig_steps or min(IG_STEPS, enough)
        self.offset = {"left": 0, "midpoint": 0.5, "right": 1}.get(options.ig_rule)
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(experiment.seed))
        self.offsets = (order + 0.5) / rows
        """[example] Under `spread`, how far into each step its point lies."""

    def points(self, batch: Batch, site: int = 0) -> list[Point]:
        """Return the points of a batch's rows."""
        steps = range(self.steps)
        if self.offset is not None:
            return [Point((step + self.offset) / self.steps, site) for step in steps]
        own = self.offsets[batch.indices]
        return [Point(tuple(((step + own) / self.steps).tolist()), site) for step in steps]
