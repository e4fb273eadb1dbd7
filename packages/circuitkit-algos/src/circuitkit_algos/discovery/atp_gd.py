"""Attribution patching with GradDrop (Kramár et al., 2024).

Direct and indirect effects can cancel in a gradient. Holding each block's output constant in turn,
and adding the magnitudes, keeps them apart. Scores are unsigned.
"""

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, InputError, Point
from circuitkit.graph.nodes import layer_of


def atp_gd(experiment: Experiment, options: object) -> Tensor:
    """Score by attribution patching, with each layer's gradient dropped in turn."""
    if (layers := experiment.graph.shape.layers) < 2:
        raise InputError("atp-gd needs a model with two or more layers; use eap")

    graph = experiment.graph
    layers_of = graph.nodes.layer[graph.node_of].to(experiment.model.device)

    def total(batch: Batch) -> Tensor:
        scores, dropped = torch.zeros_like(layers_of, dtype=torch.float), [0]

        def gate(site: int, value: Tensor) -> Tensor:
            if site:
                value.register_hook(lambda gradient: gradient * (layer_of(site) != dropped[0]))
            return value.view_as(value)

        run = batch.differentiable(Point(edit=gate))
        for layer in batch.steps(range(layers)):
            dropped[0] = layer
            scores += run.attribution(batch.by_example).abs().sum(0) * (layers_of != layer)
        return scores / (layers - 1)

    return experiment.mean(total)
