"""The features of per-layer or cross-layer transcoders, as a graph's units."""

from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from circuitkit import InputError, Walk
from circuitkit.graph.nodes import layer_of
from circuitkit.models.kernels.products import product
from circuitkit_algos.dictionaries.dictionary import Active, Dictionary
from circuitkit_algos.dictionaries.fit import clean_activation
from circuitkit_algos.dictionaries.hooks import Hook
from circuitkit_algos.dictionaries.walk import HookWalk
from circuitkit_algos.prompt_graph.frozen import FrozenNorm, FrozenRun, blocks_with_mlps
from circuitkit_algos.prompt_graph.units import FIRST_POSITION, Nodes, Units


def check_transcoders(run: FrozenRun, dictionaries: Sequence[Dictionary]) -> None:
    """Refuse dictionaries that are not a plain transcoder for each MLP."""
    for each in dictionaries:
        if not each.is_transcoder:
            raise InputError(f"'{each.name}' is an autoencoder, and a graph needs transcoders")
        if each.normalization != "none" or each.magnitude:
            raise InputError(f"'{each.name}' is gated or normalizes its input, so it is not linear")
    covered = [each.writes[0].site for each in dictionaries]
    if covered != [block.mlp_site for block in blocks_with_mlps(run.model)]:
        layers = ", ".join(str(layer_of(site)) for site in covered)
        raise InputError(
            f"A graph needs one transcoder for each MLP; these are for layers {layers}"
        )


class Features(Units):
    """Each MLP's transcoder. A feature's input is its pre-activation."""

    noun = "feature"
    is_sparse = True

    def __init__(self, run: FrozenRun, dictionaries: Sequence[Dictionary]) -> None:
        super().__init__(run)
        check_transcoders(run, dictionaries)
        self.dictionaries = {layer_of(each.writes[0].site): each for each in dictionaries}
        self.amounts: dict[int, Active] = {}
        self.norms: dict[int, FrozenNorm | None] = {}
        for layer, each in self.dictionaries.items():
            active = each.amounts(clean_activation(run.runs, each.reads))
            self.amounts[layer] = active.where(active.tokens >= FIRST_POSITION)
            norm = run.mlp_norm(run.model.blocks[layer])
            if each.reads.kind == "normalized":
                norm = attrs.evolve(norm, norm=attrs.evolve(norm.norm, gain=norm.norm.gain**0))
            self.norms[layer] = None if each.reads.kind == "stream" else norm

    def _to_stream(self, layer: int, gradients: Tensor, positions: Tensor) -> Tensor:
        if norm := self.norms[layer]:
            return norm.back(gradients, positions)
        return gradients - gradients.mean(1, keepdim=True) * self.dictionaries[layer].centred

    def _all_to_stream(self, layer: int, gradients: Tensor) -> Tensor:
        length, targets, _ = gradients.shape
        positions = torch.arange(length, device=gradients.device).repeat_interleave(targets)
        return self._to_stream(layer, gradients.flatten(0, 1), positions).view(gradients.shape)

    def active(self, layer: int) -> Nodes:
        """Return a layer's that are not zero."""
        own = self.amounts[layer]
        return Nodes(torch.full_like(own.tokens, layer), own.tokens, own.features, own.values)

    def inputs(self, layer: int, nodes: Nodes) -> Tensor:
        """Return their encoder's rows."""
        return self._to_stream(
            layer, self.dictionaries[layer].encoder[nodes.indices], nodes.positions
        )

    def outputs(self, layer: int, nodes: Nodes) -> Iterator[tuple[int, Tensor]]:
        """Yield their decoder's rows, each times its activation."""
        dictionary = self.dictionaries[layer]
        for place, hook in enumerate(dictionary.writes):
            rows = dictionary.decoder[nodes.indices, place].float()
            yield layer_of(hook.site), rows * nodes.activations[:, None]

    def explained(self, layer: int) -> Tensor:
        """Return the decoder's bias, and what goes by its skip connection."""
        dictionary = self.dictionaries[layer]
        return dictionary.rest(clean_activation(self.run.runs, dictionary.reads))

    def skipped(self, layer: int, gradients: Tensor) -> Tensor | None:
        """Take a gradient through the skip connection."""
        skip = self.dictionaries[layer].skip
        return None if skip is None else self._all_to_stream(layer, product(gradients, skip.T))

    def through(self, layer: int, after: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        """Take gradients through all of a layer's features."""
        dictionary, own, slopes = self.dictionaries[layer], self.amounts[layer], []
        for target in range(after[layer].shape[1]):
            by_place = [
                own.dots(after[layer_of(hook.site)][:, target], dictionary.decoder[:, place])
                for place, hook in enumerate(dictionary.writes)
            ]
            slopes.append(torch.stack(by_place).sum(0))
        read = [attrs.evolve(own, values=each).spread(dictionary.encoder) for each in slopes]
        effects = torch.stack(slopes, 1) * own.values[:, None]
        return effects, self._all_to_stream(layer, torch.stack(read, 1))

    def scaling(self, nodes: Nodes, factors: Tensor, first_token: int) -> Walk:
        """Return the walk that adds to the MLPs' outputs what scaling their live values would."""
        return _Scaling(self, nodes, factors, first_token)


class _Scaling(HookWalk):
    def __init__(self, units: Features, nodes: Nodes, factors: Tensor, first_token: int) -> None:
        self.members = {units.dictionaries[layer]: own for layer, own in nodes.by_layer()}
        hooks = {hook for each in self.members for hook in (each.reads, *each.writes)}
        super().__init__(units.run.model, hooks)
        self.tokens, self.features, self.factors = (
            nodes.positions - first_token,
            nodes.indices,
            factors,
        )
        self.changes: dict[Dictionary, Tensor] = {}
        """[copy, node] What is added to the activations of each one's members."""

    def addition(self, hook: Hook, live: Tensor) -> Tensor | None:
        addition = None
        for each, own in self.members.items():
            tokens, features = self.tokens[own], self.features[own]
            if each.reads == hook:
                active = each.activations(live[:, tokens].flatten(0, 1), features.unique())
                active = active.where(active.features == features[active.tokens % len(own)])
                values = live.new_zeros(active.count).index_copy(0, active.tokens, active.values)
                self.changes[each] = (self.factors[:, own] - 1) * values.view(len(live), -1)
            elif hook in each.writes:
                rows = each.decoder[features, each.writes.index(hook)].float()
                addition = torch.zeros_like(live) if addition is None else addition
                addition.index_add_(1, tokens, self.changes[each][..., None] * rows)
        return addition
