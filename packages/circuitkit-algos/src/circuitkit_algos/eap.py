"""Attribution patching (Syed et al., 2023) and its integrated form (Hanna et al., 2024).

A component's score is ⟨its clean minus its ablated output, the metric's gradient⟩, which
estimates how far the metric falls when the component is ablated.
"""

from torch import Tensor

from circuitkit import Experiment, Point
from circuitkit_algos.options import Integration


def eap(experiment: Experiment, options: object) -> Tensor:
    return experiment.mean(lambda batch: batch.attribution([Point(alpha=1)]))


def eap_ig(experiment: Experiment, options: Integration) -> Tensor:
    """Averages the gradient along the line from the corrupted embedding to the clean one."""
    path = [Point(alpha) for alpha in options.alphas]
    return experiment.mean(lambda batch: batch.attribution(path))
