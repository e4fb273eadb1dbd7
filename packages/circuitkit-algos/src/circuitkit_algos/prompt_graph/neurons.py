"""MLP neurons as a graph's units (as in arXiv 2601.22594), under the backward rules of `relp`.

The activation function counts as a constant multiple of its input, and each factor of a gated
neuron gets half the gradient.
"""

from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from circuitkit import Block, Walk
from circuitkit.engine.checks import TOLERANCE
from circuitkit.models.anatomy.layout import Unsuited
from circuitkit.models.kernels.products import product
from circuitkit.models.parts.sites import ProjectedSite
from circuitkit.models.walk import Edit, SiteWalk
from circuitkit_algos.prompt_graph.frozen import FrozenNorm, FrozenRun, blocks_with_mlps
from circuitkit_algos.prompt_graph.units import FIRST_POSITION, Nodes, Units


@attrs.frozen
class _Mlp:
    site: ProjectedSite
    norm: FrozenNorm
    post_norm: FrozenNorm | None
    activations: Tensor
    """[position, neuron]"""
    factors: list[tuple[Tensor, Tensor]]
    """For the gate and any linear factor: its [neuron, d_model] weights, and the [position, neuron]
    slope of each activation in it."""

    @classmethod
    def of(cls, block: Block, run: FrozenRun) -> "_Mlp":
        part, norm = block.feed_forward, run.mlp_norm(block)
        if not (part and part.hidden and part.layout.activation):
            raise Unsuited("its MLPs have no single layer of neurons, so give it transcoders")
        normed, width = norm.norm(run.mlp_stream(block)), part.layout.d_mlp
        weights = [half for p in part.projections for half in p.matrix().split(width)]
        halves = [half for p in part.projections for half in p.project(normed).split(width, 1)]
        activate, wanted = run.model.modules[part.layout.activation], run.mlp_output(block)
        for order in (1, -1):  # which half is the gate shows only in the result
            (gate, *linear), matrices = halves[::order], weights[::order]
            activated = activate(gate.clone())
            activations = activated * linear[0] if linear else activated
            summed = part.hidden.summed(activations)
            if (part.hidden.finished(summed) - wanted).norm() <= TOLERANCE * wanted.norm():
                slope = torch.where(gate == 0, 0, activated / gate)
                slopes = [slope * linear[0] / 2, activated / 2] if linear else [slope]
                post_norm = FrozenNorm.at(part.post_norm, summed) if part.post_norm else None
                factors = list(zip(matrices, slopes, strict=True))
                return cls(part.hidden, norm, post_norm, activations, factors)
        raise Unsuited("its neurons are not an activation's output, alone or times a projection's")


class Neurons(Units):
    """Every MLP's hidden units."""

    noun = "neuron"

    def __init__(self, run: FrozenRun) -> None:
        super().__init__(run)
        self.mlps = {block.index: _Mlp.of(block, run) for block in blocks_with_mlps(run.model)}

    def _is_active(self, layer: int) -> Tensor:
        is_active = self.mlps[layer].activations != 0
        is_active[:FIRST_POSITION] = False
        return is_active

    def active(self, layer: int) -> Nodes:
        """Return a layer's that are not zero."""
        positions, indices = self._is_active(layer).nonzero().T
        activations = self.mlps[layer].activations[positions, indices]
        return Nodes(torch.full_like(indices, layer), positions, indices, activations)

    def inputs(self, layer: int, nodes: Nodes) -> Tensor:
        """Return their rows of the input weights, each times its slope."""
        mlp, places = self.mlps[layer], (nodes.positions, nodes.indices)
        rows = [weights[nodes.indices] * slopes[places][:, None] for weights, slopes in mlp.factors]
        return mlp.norm.back(torch.stack(rows).sum(0), nodes.positions)

    def _written(self, layer: int, outputs: Tensor, positions: Tensor) -> Tensor:
        mlp = self.mlps[layer]
        return mlp.site.scaled(
            mlp.post_norm.forward(outputs, positions) if mlp.post_norm else outputs
        )

    def outputs(self, layer: int, nodes: Nodes) -> Iterator[tuple[int, Tensor]]:
        """Yield their columns of the output weights, each times its activation."""
        columns = self.mlps[layer].site.projection.matrix()[:, nodes.indices].T
        yield layer, self._written(layer, columns * nodes.activations[:, None], nodes.positions)

    def explained(self, layer: int) -> Tensor:
        """Return the output's bias, and that of any norm after it."""
        mlp, total = self.mlps[layer], torch.zeros_like(self.run.streams[0])
        if (bias := mlp.site.projection.bias) is not None:
            total += self._written(
                layer, total + bias, torch.arange(len(total), device=total.device)
            )
        return total + mlp.site.scaled(mlp.post_norm.norm.bias) if mlp.post_norm else total

    def through(self, layer: int, after: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        """Take gradients through all of a layer's neurons."""
        mlp, (length, targets, _) = self.mlps[layer], after[layer].shape
        positions = torch.arange(length, device=after[layer].device).repeat_interleave(targets)
        gradients = mlp.site.scaled(after[layer].flatten(0, 1))
        gradients = mlp.post_norm.back(gradients, positions) if mlp.post_norm else gradients
        at_neurons = product(gradients, mlp.site.projection.matrix().T).view(length, targets, -1)
        at_neurons[:FIRST_POSITION] = 0
        effects = (at_neurons * mlp.activations[:, None]).mT[self._is_active(layer)]
        parts = [
            product(at_neurons * slopes[:, None], weights.T) for weights, slopes in mlp.factors
        ]
        at_stream = mlp.norm.back(torch.stack(parts).sum(0).flatten(0, 1), positions)
        return effects, at_stream.view(length, targets, -1)

    def scaling(self, nodes: Nodes, factors: Tensor, first_token: int) -> Walk:
        """Return the walk that multiplies their live activations."""
        by_site = {self.mlps[layer].site.number: own for layer, own in nodes.by_layer()}

        def edit(site: int, value: Tensor) -> Tensor:
            if (own := by_site.get(site)) is not None:
                value = value.clone()
                value[:, nodes.positions[own] - first_token, nodes.indices[own]] *= factors[:, own]
            return value

        return _Editing(edit)


class _Editing(SiteWalk):
    def __init__(self, edit: Edit) -> None:
        super().__init__(neurons=True)
        self.edit = edit

    def visit(self, site: int, value: Tensor) -> Tensor:
        return self.edit(site, value)
