"""Attribution patching (Syed et al., 2023) and its integrated form (Hanna et al., 2024).

A component's score is ⟨its clean minus its ablated output, the metric's gradient⟩, which
estimates how far the metric falls when the component is ablated.
"""

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Point
from circuitkit_algos.discovery.path import Path
from circuitkit_algos.options import Integration


def eap(experiment: Experiment, options: object) -> Tensor:
    """Score each component by its Δ times the gradient on the clean run."""
    return experiment.mean(lambda batch: batch.attribution([Point(alpha=1)]))


def eap_ig(experiment: Experiment, options: Integration) -> Tensor:
    """Averages the gradient along the line from the corrupted embedding to the clean one."""
    path = Path(experiment, options)
    return experiment.mean(lambda batch: batch.attribution(path.points(batch)))


def eap_clean_corrupted(experiment: Experiment, options: object) -> Tensor:
    """Averages the gradients on the two prompts."""
    return experiment.mean(lambda batch: batch.attribution([Point(), Point(corrupted=True)]))


def eap_ig_activations(experiment: Experiment, options: Integration) -> Tensor:
    """Move each site from its ablated to its clean value, and score it on its own path."""
    graph = experiment.graph
    site_of = graph.nodes.site[graph.node_of].to(experiment.model.device)
    sites, path = int(site_of.max()) + 1, Path(experiment, options)

    def total(batch: Batch) -> Tensor:
        scores = torch.zeros_like(site_of, dtype=torch.float)
        for site in batch.steps(range(sites)):
            scores += batch.attribution(path.points(batch, site)) * (site_of == site)
        return scores

    return experiment.mean(total)
