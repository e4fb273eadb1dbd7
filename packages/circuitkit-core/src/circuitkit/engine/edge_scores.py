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
from circuitkit.engine.walk import Activations, Edit, Recording, heads_site, mlp_site
from circuitkit.graph import Graph

CACHED_FLOATS = 2**20
POINTS_HELD = 8
"""Rank-one terms kept before multiplying, which bounds memory at any number of steps."""


def cache_sized(rows: int, floats_per_row: int, device: torch.device) -> list[slice]:
    """Slices whose [row, destination, d_model] intermediates stay in a CPU's cache."""
    step = max(1, CACHED_FLOATS // floats_per_row) if device.type == "cpu" else rows
    return [slice(start, start + step) for start in range(0, rows, step)]


class EdgeProbe(Recording):
    """Gives every destination an input of its own to differentiate at."""

    wide = True

    def __init__(self, edit: Edit) -> None:
        super().__init__(neurons=False, edit=edit)
        self.streams: list[Tensor] = []
        """For each layer, the input of its attention norm."""
        self.qkv: list[list[Tensor]] = []
        self.head_sums: list[Tensor] = []
        """For each layer, the input of its attention post-norm."""
        self.private: list[Tensor] = []
        """The input of each MLP, then of `logits`."""

    def heads(self, block: Block) -> None:
        self.streams.append(block.attention_norm.input.detach()[0])
        self.qkv.append([])
        for projection in block.qkv:
            output = projection.output
            if block.kv_heads < block.heads:
                if len(block.qkv) == 1:
                    (output,) = block.per_projection(block.per_destination([output]))
                else:
                    output = block.widen(output.unflatten(-1, (-1, block.d_head))).flatten(-2)
                projection.output = output
            self.qkv[-1].append(output)
        super().heads(block)
        if block.heads_post_norm:
            self.head_sums.append(block.attention_out.output.detach()[0])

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

    scaled: Tensor | None = None
    """[token, destination, d_head] Σ g / σ."""
    units: list[Tensor] = attrs.Factory(list)
    """[token, d_model] x̂ at each point."""
    along: list[Tensor] = attrs.Factory(list)
    """[token, destination] How much of x̂ to take off at each point."""


class EdgeGradients:
    """A weighted sum of gradients over several points, multiplied by Δ once."""

    def __init__(self, graph: Graph, blocks: Sequence[Block]) -> None:
        self.graph, self.blocks = graph, blocks
        self.heads = [_HeadGradients() for _ in blocks]
        self.private: list[Tensor] = []
        self.head_sums: list[Tensor] = []

    @property
    def full(self) -> bool:
        # A post-norm's Jacobian scales the sources, so each point needs its own product.
        return bool(self.head_sums) or len(self.heads[0].units) == POINTS_HELD

    def probe(self, edit: Edit) -> EdgeProbe:
        return EdgeProbe(edit)

    def add(self, probe: EdgeProbe, objective: Tensor) -> None:
        taps = [*probe.private, *(output for layer in probe.qkv for output in layer)]
        gradients = (gradient[0] for gradient in torch.autograd.grad(objective, taps))
        private = [next(gradients) for _ in probe.private]
        if self.private:
            private = [old + new for old, new in zip(self.private, private, strict=True)]
        self.private, self.head_sums = private, probe.head_sums
        layers = zip(self.blocks, self.heads, probe.streams, probe.qkv, strict=True)
        for block, held, stream, outputs in layers:
            unit, inverse_scale = block.norm.standardize(stream)
            scaled = block.per_destination([next(gradients) for _ in outputs])
            scaled *= inverse_scale[..., None]
            # x̂ · gain · Wᵀg equals g · (the projection's output less its value at x̂ = 0).
            projected = block.per_destination([output.detach()[0] for output in outputs])
            projected -= block.qkv_offset
            held.along.append(projected.mul_(scaled).sum(-1) / block.d_model)
            held.units.append(unit)
            held.scaled = scaled if held.scaled is None else held.scaled.add_(scaled)

    def _sources(self, delta: Activations) -> Tensor:
        """-> [source, token, d_model] The change in what each source adds to the stream."""
        sources = delta[0].new_empty(len(self.graph.sources), *delta[0].shape)
        sources[0] = delta[0]
        for block in self.blocks:
            first = 1 + block.index * (block.heads + 1)
            heads = sources[first : first + block.heads]
            change = delta[heads_site(block)].unflatten(-1, (block.heads, -1)).transpose(0, 1)
            torch.bmm(change, block.head_weights(), out=heads)
            if block.heads_post_norm:
                heads.copy_(block.heads_post_norm.push(heads, self.head_sums[block.index]))
            sources[first + block.heads] = delta[mlp_site(block)]
        return sources

    def _into_heads(self, block: Block, sources: Tensor) -> Tensor:
        """[source, token, d_model] -> [destination, source]"""
        held = self.heads[block.index]
        assert held.scaled is not None
        weights = block.norm.centre(block.destination_weights()[0] * block.norm.gain)
        units, along = torch.stack(held.units, 1), torch.stack(held.along, 2)
        scores = sources.new_zeros(len(weights), len(sources))
        for part in cache_sized(len(units), len(weights) * block.d_model, sources.device):
            gradients = torch.bmm(held.scaled[part].transpose(0, 1), weights).transpose(0, 1)
            gradients = torch.baddbmm(gradients, along[part], units[part], alpha=-1)
            scores += torch.bmm(gradients, sources[:, part].permute(1, 2, 0)).sum(0)
        return scores

    def multiply(self, delta: Activations) -> Tensor:
        """-> [edge], summed over examples and positions."""
        sources, scores = self._sources(delta), []
        reach = (sources[:count] for _, count in self.graph.fan_in)
        for block in self.blocks:
            scores.append(self._into_heads(block, next(reach)).flatten())
            scores.append(next(reach).flatten(1) @ self.private[block.index].flatten())
        scores.append(next(reach).flatten(1) @ self.private[-1].flatten())
        return torch.cat(scores)
