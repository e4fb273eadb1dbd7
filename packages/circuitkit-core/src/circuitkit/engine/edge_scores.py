"""⟨Δ_source, gradient at destination⟩ for every edge.

A head's gradient at its q, k or v input is J_normᵀ Wᵀ g, with g the gradient at the projection's
output. J_norm is a scale minus a rank-one term. So the scaled g is summed over points in head
space and projected back once, and only the rank-one term is kept for each point.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.block import Block
from circuitkit.engine.unit_scores import Groups, over_tokens
from circuitkit.engine.walk import Activations, Edit, Recording, heads_site, mlp_site
from circuitkit.graph import Graph

POINTS_HELD = 8
"""Rank-one terms kept before multiplying, which bounds memory at any number of steps."""


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + max(1, size)) for start in range(0, count, max(1, size))]


def source_outputs(blocks: Sequence[Block], values: Activations) -> Tensor:
    """Each site's values as [source, token, d_model], with heads before any post-norm."""
    sources = values[0].new_empty(1 + len(blocks) * (blocks[0].heads + 1), *values[0].shape)
    sources[0] = values[0]
    for block, own in zip(blocks, sources[1:].unflatten(0, (len(blocks), -1)), strict=True):
        block.head_outputs(values[heads_site(block)], out=own[:-1])
        own[-1] = values[mlp_site(block)]
    return sources


class EdgeProbe(Recording):
    """Gives every destination an input of its own to differentiate at."""

    wide = True

    def __init__(self, edit: Edit, first_layer: int) -> None:
        super().__init__(False, edit, first_layer)
        self.streams: list[Tensor] = []
        """For each layer run, the input of its attention norm."""
        self.qkv: list[list[Tensor]] = []
        self.head_sums: list[Tensor] = []
        """For each layer run, the input of its attention post-norm."""
        self.private: list[Tensor] = []
        """The input of each MLP, then of `logits`."""

    @property
    def taps(self) -> list[Tensor]:
        return [*self.private, *(output for layer in self.qkv for output in layer)]

    def heads(self, block: Block) -> None:
        self.streams.append(block.attention_norm.input.detach())
        self.qkv.append([])
        for projection in block.qkv:
            self.qkv[-1].append(block.widen_output(projection.output))
            projection.output = self.qkv[-1][-1]
        super().heads(block)
        if block.heads_post_norm:
            self.head_sums.append(block.attention_out.output.detach())

    def _branch(self, norm: Any) -> None:
        self.private.append(norm.input.view_as(norm.input))
        norm.input = self.private[-1]

    def mlp(self, block: Block) -> None:
        self._branch(block.mlp_norm)
        super().mlp(block)

    def leave(self, final_norm: Any) -> None:
        self._branch(final_norm)


@attrs.define
class _HeadGradients:
    """One layer's q, k and v gradients over the points so far."""

    scaled: Tensor
    """[token, destination, d_head] Σ g / σ."""
    units: list[Tensor] = attrs.Factory(list)
    """[token, d_model] x̂ at each point."""
    along: list[Tensor] = attrs.Factory(list)
    """[token, destination] How much of x̂ to take off at each point."""


class EdgeGradients:
    """A sum of gradients over several points, multiplied by Δ once."""

    def __init__(self, graph: Graph, blocks: Sequence[Block], frozen_norms: bool) -> None:
        self.graph, self.blocks, self.frozen_norms = graph, blocks, frozen_norms
        self.heads: dict[int, _HeadGradients] = {}
        self.private: list[Tensor] = []
        self.head_sums: list[Tensor] = []
        self.points = 0

    @property
    def full(self) -> bool:
        # A post-norm's Jacobian scales the sources, so each point needs its own product.
        return bool(self.head_sums) or self.points == POINTS_HELD

    def probe(self, edit: Edit, first_layer: int) -> EdgeProbe:
        return EdgeProbe(edit, first_layer)

    def add(self, probe: EdgeProbe, found: Sequence[Tensor], copy: int) -> None:
        gradients = (gradient[copy] for gradient in found)
        private = [next(gradients) for _ in probe.private]
        if self.private:
            private = [old + new for old, new in zip(self.private, private, strict=True)]
        self.private, self.points = private, self.points + 1
        self.head_sums = [summed[copy] for summed in probe.head_sums]
        layers = zip(self.blocks[probe.first_layer :], probe.streams, probe.qkv, strict=True)
        for block, stream, outputs in layers:
            unit, inverse_scale = block.norm.standardize(stream[copy])
            scaled = block.per_destination([next(gradients) for _ in outputs])
            scaled *= inverse_scale[..., None]
            held = self.heads.setdefault(block.index, _HeadGradients(scaled))
            if not self.frozen_norms:
                # x̂ · gain · Wᵀg equals g · (the projection's output less its value at x̂ = 0).
                projected = block.per_destination([output.detach()[copy] for output in outputs])
                projected -= block.qkv_offset
                held.along.append(projected.mul_(scaled).sum(-1) / block.d_model)
                held.units.append(unit)
            if held.scaled is not scaled:
                held.scaled += scaled

    def _sources(self, delta: Activations, tokens: slice) -> Tensor:
        """[source, token, d_model] Each source's change as its readers get it."""
        first, sources = min(self.heads), source_outputs(self.blocks, [d[tokens] for d in delta])
        layers = sources[1:].unflatten(0, (len(self.blocks), -1))
        if first:
            sources[0], layers[:first] = 0, 0
        for block, summed in zip(self.blocks[first:], self.head_sums, strict=False):
            assert block.heads_post_norm
            layers[block.index, :-1] = block.heads_post_norm.push(
                layers[block.index, :-1], summed[tokens], self.frozen_norms
            )
        return sources

    def _at_heads(self, block: Block, tokens: slice) -> Tensor:
        """[token, destination, d_model] The gradients at a layer's q, k and v inputs."""
        held = self.heads[block.index]
        gradients = held.scaled.new_empty(*held.scaled[tokens].shape[:2], block.d_model)
        torch.bmm(
            held.scaled[tokens].transpose(0, 1),
            block.destination_weights(),
            out=gradients.transpose(0, 1),
        )
        if held.units:
            along, units = ([part[tokens] for part in parts] for parts in (held.along, held.units))
            gradients.baddbmm_(torch.stack(along, 2), torch.stack(units, 1), alpha=-1)
        return gradients

    def _scores(self, delta: Activations, tokens: slice, groups: Groups | None) -> Tensor:
        first, sources, scores = min(self.heads), self._sources(delta, tokens), []
        for group, (_, reach) in list(enumerate(self.graph.fan_in))[2 * first :]:
            layer, is_mlp = divmod(group, 2)
            if not is_mlp and layer < len(self.blocks):
                gradients = self._at_heads(self.blocks[layer], tokens)
            else:
                gradients = self.private[layer - first][tokens, None]
            products = torch.bmm(gradients, sources[:reach].permute(1, 2, 0))
            scores.append(over_tokens(products.flatten(1), groups, tokens))
        return torch.cat(scores, -1)

    def multiply(self, delta: Activations, groups: Groups | None) -> Tensor:
        """On a CPU a few tokens at a time, so that the sources' outputs stay in its cache."""
        tokens, d_model = delta[0].shape
        # Wider weights cost more to read for each part, and so need larger parts.
        parts = slices(tokens, d_model // 12 if delta[0].is_cpu else tokens)
        scores = sum((self._scores(delta, part, groups) for part in parts), delta[0].new_zeros(()))
        return torch.nn.functional.pad(scores, (self.graph.size - scores.shape[-1], 0))
