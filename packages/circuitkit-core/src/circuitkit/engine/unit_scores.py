"""⟨Δ, gradient⟩ for nodes and neurons. Heads are scored before W_O."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit.engine.block import Block
from circuitkit.engine.walk import Activations, Edit, Recording, heads_site
from circuitkit.graph import Graph


def per_component(graph: Graph, values: Activations) -> Tensor:
    """Sum each site's [token, width] values over tokens and within each node or neuron."""
    sites = zip(values, graph.group_sizes, strict=True)
    return torch.cat([value.sum(0).view(size, -1).sum(1) for value, size in sites])


class UnitProbe(Recording):
    """Also keeps the tensors to differentiate at."""

    def __init__(self, graph: Graph, edit: Edit) -> None:
        super().__init__(graph.level == "neuron", edit)
        self.coordinates = graph.level == "coordinate"
        self.taps: list[Tensor] = []

    def visit(self, site: int, value: Tensor) -> Tensor:
        self.taps.append(super().visit(site, value))
        return self.taps[-1]

    def heads(self, block: Block) -> None:
        super().heads(block)
        if self.coordinates:
            self.taps[-1] = block.attention_out.output


class UnitGradients:
    """A weighted sum of gradients over several points, multiplied by Δ once."""

    full = False

    def __init__(self, graph: Graph, blocks: Sequence[Block]) -> None:
        self.graph, self.blocks = graph, blocks
        self.sums: Activations = []

    def probe(self, edit: Edit) -> UnitProbe:
        return UnitProbe(self.graph, edit)

    def add(self, probe: UnitProbe, objective: Tensor) -> None:
        gradients = [gradient[0] for gradient in torch.autograd.grad(objective, probe.taps)]
        if self.sums:
            gradients = [old + new for old, new in zip(self.sums, gradients, strict=True)]
        self.sums = gradients

    def multiply(self, delta: Activations) -> Tensor:
        """-> [component], summed over examples and positions."""
        if self.graph.level != "coordinate":
            return per_component(self.graph, [d * g for d, g in zip(delta, self.sums, strict=True)])
        heads = {heads_site(block): block for block in self.blocks}
        scores = []
        for site, (change, gradient) in enumerate(zip(delta, self.sums, strict=True)):
            if site in heads:
                weights = heads[site].head_weights()  # [head, d_head, d_model]
                scores.append(((change.T @ gradient).view(weights.shape) * weights).sum(1))
            else:
                scores.append((change * gradient).sum(0))
        return torch.cat([score.flatten() for score in scores])
