"""The neuron level, in its two meanings: hidden units, and coordinates of the residual stream."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from circuitkit import Experiment, GradientSum, Masks, Model, Runs, Shape, UnitSpace, Walk
from circuitkit.engine.attribution.units import SiteGradients, SiteProbe, Total
from circuitkit.engine.checks import check_cover, check_sum
from circuitkit.engine.masking.units import UnitMasking
from circuitkit.engine.space import Scalar
from circuitkit.models.parts.sites import ProjectedSite, Site, Value
from circuitkit.models.parts.taps import Tap
from circuitkit_algos.options import NeuronLevel


class Neurons(UnitSpace):
    """Each head's coordinates before W_O and each MLP's hidden units, with `input` whole."""

    noun = "neurons"
    lists_scores = False
    records_neurons = True
    has_scalars = True

    def units_per_node(self) -> Tensor:
        """Return [node] how many neurons each has."""
        widths = self.nodes.widths(neurons=True)
        widths[0] = 1
        return widths

    def scalar(self, runs: Runs, index: int) -> Scalar | None:
        """Return a neuron's activations, and its column of the output projection."""
        number = int(self.nodes.site[self.node_of[index]])
        site = next(site for site in runs.model.sites(neurons=True) if site.number == number)
        if not isinstance(site, ProjectedSite):
            return None
        column = index - sum(self.units_per_site[:number])
        direction = site.projection.source[:, column].to(runs.model.device).float()
        return Scalar(runs.clean.values[number][:, column], direction, site)

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the [neuron] root mean square of the weights that write it to the stream."""
        squares = [model.embedding.square().mean()[None]]
        squares += [weights.square().mean(1) for weights in model.weights_by_node()]
        return torch.cat(squares).sqrt().cpu()


def _output_of(site: ProjectedSite) -> Tap:
    return attrs.evolve(site.taps[0], side="output")


class _CoordinateProbe(SiteProbe):
    """Differentiates at the heads' summed output, which is every head's gradient after W_O."""

    def at(self, site: Site) -> None:
        super().at(site)
        if isinstance(site, ProjectedSite):
            self.by_site[site.number] = summed = _output_of(site).read()
            _output_of(site).write(summed)


class _CoordinateGradients(SiteGradients):
    def __init__(self, model: Model, total: Total, units_per_site: list[int]) -> None:
        super().__init__(False, total, units_per_site)
        self.sites = {site.number: site for site in model.sites()}

    def probe(self, edit: Callable[[int, Value], Value], first_layer: int) -> SiteProbe:
        return _CoordinateProbe(self.neurons, edit, first_layer)

    def products(self, site: int, change: Tensor, gradient: Tensor) -> Tensor:
        written = self.sites[site].by_node(change)  # [node, token, d_model]
        return (written.transpose(0, 1) * gradient[:, None]).flatten(1)


class _CoordinateMasking(UnitMasking):
    def at(self, site: Site) -> None:
        """Correct the heads' summed output for the coordinates that each head loses."""
        if not isinstance(site, ProjectedSite) or self.is_skipped[site.number]:
            super().at(site)
            return
        by_head, summed = (site.nodes, -1), _output_of(site)
        change = (self.ablated[site.number] - site.read()).unflatten(-1, by_head)
        written = torch.einsum("cthk,hkd->cthd", change, site.weights())
        dropped = 1 - self.gate(site.number).unflatten(-1, by_head)
        summed.write(summed.read() + (written * dropped).sum(2))


class Coordinates(UnitSpace):
    """The residual coordinates of every node's output, which is what MIB calls neurons."""

    noun = "coordinates"
    slices_sites = False
    lists_scores = False

    def units_per_node(self) -> Tensor:
        """Return [node] the width of the stream."""
        widths = self.shape.d_model * super().units_per_node()
        widths[0] = self.nodes.widths(neurons=False)[0]
        return widths

    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return an empty sum that scores heads after W_O."""
        return _CoordinateGradients(runs.model, self.total, self.units_per_site)

    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the walk that masks heads after W_O."""
        return _CoordinateMasking(runs, masks, self.units_per_site)

    def weight_sizes(self, model: Model) -> Tensor:
        """Return the [coordinate] root mean square of the weights that write to it."""
        squares = [model.modules[path].weight.square().mean(0) for path in model.layout.tables]
        squares += [weights.square().mean(0) for weights in model.weights_by_node()]
        return torch.cat(squares).sqrt().cpu()


def neuron_space(shape: Shape, level: str, options: NeuronLevel) -> UnitSpace:
    """Return the space that `mlp_hook` asks for."""
    return (Coordinates if options.mlp_hook == "mlp_out" else Neurons)(shape, level, options)


def check_neurons(probe: Experiment) -> None:
    """Refuse a model whose hidden units do not make up its MLPs' outputs."""
    check = check_sum if probe.model.can("stream") else check_cover
    check(probe.batch([0]), probe.graph.noun)
