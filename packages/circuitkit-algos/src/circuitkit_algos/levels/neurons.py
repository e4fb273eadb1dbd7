"""The neuron level, in its two meanings: hidden units, and coordinates of the residual stream."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit import Block, Experiment, GradientSum, Masks, Model, Runs, Shape, UnitSpace, Walk
from circuitkit.engine.attribution.units import SiteGradients, SiteProbe, Total
from circuitkit.engine.checks import check_sum
from circuitkit.engine.masking.units import UnitMasking
from circuitkit.graph.nodes import holds_heads, layer_of
from circuitkit.models.walk import Edit
from circuitkit_algos.options import NeuronLevel


class Neurons(UnitSpace):
    """Each head's coordinates before W_O and each MLP's hidden units, with `input` whole."""

    noun = "neurons"
    lists_scores = False
    records_neurons = True

    def units_per_node(self) -> Tensor:
        """Return [node] how many neurons each has."""
        widths = super().units_per_node()
        widths[self.nodes.is_head], widths[self.nodes.is_mlp] = self.shape.d_head, self.shape.d_mlp
        return widths

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the [neuron] root mean square of the weights that write it to the stream."""
        squares = [model.twin.get_input_embeddings().weight.square().mean()[None]]
        for block in model.blocks:
            squares += [part.matrix().square().mean(0) for part in (block.w_o, block.w_down)]
        return torch.cat(squares).sqrt().cpu()


class _CoordinateProbe(SiteProbe):
    """Differentiates at the heads' summed output, which is every head's gradient after W_O."""

    def heads(self, block: Block) -> None:
        super().heads(block)
        self.by_site[block.heads_site] = block.attention_out.output


class _CoordinateGradients(SiteGradients):
    def __init__(self, blocks: Sequence[Block], total: Total) -> None:
        super().__init__(neurons=False, total=total)
        self.blocks = blocks

    def probe(self, edit: Edit, first_layer: int) -> SiteProbe:
        return _CoordinateProbe(self.neurons, edit, first_layer)

    def products(self, site: int, change: Tensor, gradient: Tensor) -> Tensor:
        if not holds_heads(site):
            return change * gradient
        written = self.blocks[layer_of(site)].head_outputs(change)  # [head, token, d_model]
        return (written.transpose(0, 1) * gradient[:, None]).flatten(1)


class _CoordinateMasking(UnitMasking):
    def heads(self, block: Block) -> None:
        """Correct the heads' summed output for the coordinates that each head loses."""
        site, by_head = block.heads_site, (block.heads, -1)
        if not self.is_used[site]:
            super().heads(block)
            return
        change = (self.ablated[site] - block.attention_out.input).unflatten(-1, by_head)
        written = torch.einsum("cthk,hkd->cthd", change, block.head_weights())
        dropped = 1 - self.gate(site).unflatten(-1, by_head)
        block.attention_out.output = block.attention_out.output + (written * dropped).sum(2)


class Coordinates(UnitSpace):
    """The residual coordinates of every node's output, which is what MIB calls neurons."""

    noun = "coordinates"
    slices_sites = False
    lists_scores = False

    def units_per_node(self) -> Tensor:
        """Return [node] the width of the stream."""
        return self.shape.d_model * super().units_per_node()

    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return an empty sum that scores heads after W_O."""
        return _CoordinateGradients(runs.model.blocks, self.total)

    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the walk that masks heads after W_O."""
        return _CoordinateMasking(runs, masks, self.units_per_site)

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the [coordinate] root mean square of the weights that write to it."""
        squares = [model.twin.get_input_embeddings().weight.square().mean(0)]
        for block in model.blocks:
            squares.append(block.head_weights().square().mean(1).flatten())
            squares.append(block.w_down.matrix().square().mean(1))
        return torch.cat(squares).sqrt().cpu()


def neuron_space(shape: Shape, level: str, options: NeuronLevel) -> UnitSpace:
    """Return the space that `mlp_hook` asks for."""
    return (Coordinates if options.mlp_hook == "mlp_out" else Neurons)(shape, level, options)


def check_neurons(probe: Experiment) -> None:
    """Refuse a model whose hidden units do not make up its MLPs' outputs."""
    check_sum(probe.batch([0]), probe.graph.noun)
