"""Score every edge by ⟨Δ of its source, the metric's gradient at its destination⟩.

1. `EdgeProbe` gives each destination a tensor of its own to differentiate at. For an MLP and the
   logits that is a view of the stream. For a head it is the output g of its q, k or v projection.
2. A head's gradient in the stream is J_normᵀ Wᵀ g, and J_norm is a scale minus a rank-one term.
   So `add` sums the scaled g over the points in the head's small space, and keeps only the
   rank-one term for each point.
3. `multiply` takes that sum back through W once, and multiplies it by every earlier source's Δ.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Block, GradientSum
from circuitkit.engine.attribution.units import over_tokens
from circuitkit.models.walk import Activations, Edit, Groups, Probe
from circuitkit_algos.levels.wiring import EdgeGraph, heads_group

POINTS_HELD = 8
"""Rank-one terms kept before multiplying, which bounds memory at any number of steps."""


def slices(count: int, size: int) -> list[slice]:
    """Cut `count` items into slices of `size`."""
    return [slice(start, start + max(1, size)) for start in range(0, count, max(1, size))]


def source_outputs(blocks: Sequence[Block], values: Activations) -> Tensor:
    """Yield each site's values as [source, token, d_model], with heads before any post-norm."""
    sources = values[0].new_empty(1 + len(blocks) * (blocks[0].heads + 1), *values[0].shape)
    sources[0] = values[0]
    for block, own in zip(blocks, sources[1:].unflatten(0, (len(blocks), -1)), strict=True):
        block.head_outputs(values[block.heads_site], out=own[:-1])
        own[-1] = values[block.mlp_site]
    return sources


class EdgeProbe(Probe):
    """Gives every destination an input of its own to differentiate at."""

    ungroups_keys = True

    def __init__(self, edit: Edit, first_layer: int) -> None:
        super().__init__(False, edit, first_layer)
        self.streams: list[Tensor] = []
        """For each layer run, the input of its attention norm."""
        self.qkv: list[list[Tensor]] = []
        self.head_sums: list[Tensor] = []
        """For each layer run, the input of its attention post-norm."""
        self.stream_inputs: list[Tensor] = []
        """The input of each MLP, then of `logits`."""

    @property
    def taps(self) -> list[Tensor]:
        """The inputs of the MLPs and the logits, and then each layer's projected q, k and v."""
        return [*self.stream_inputs, *(output for layer in self.qkv for output in layer)]

    def heads(self, block: Block) -> None:
        """Note the stream that the heads read, and tap their projections' outputs."""
        self.streams.append(block.attention_norm.input.detach())
        self.qkv.append([])
        for projection in block.qkv:
            self.qkv[-1].append(block.widen_output(projection.output))
            projection.output = self.qkv[-1][-1]
        super().heads(block)
        if block.heads_post_norm:
            self.head_sums.append(block.attention_out.output.detach())

    def _branch(self, norm: Any) -> None:
        self.stream_inputs.append(norm.input.view_as(norm.input))
        norm.input = self.stream_inputs[-1]

    def mlp(self, block: Block) -> None:
        """Tap the MLP's own copy of the stream."""
        self._branch(block.mlp_norm)
        super().mlp(block)

    def leave(self, final_norm: Any) -> None:
        """Tap the logits' own copy of the stream."""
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


class EdgeGradients(GradientSum):
    """A sum of gradients over several points, multiplied by Δ once."""

    def __init__(self, graph: EdgeGraph, blocks: Sequence[Block], frozen_norms: bool) -> None:
        self.graph, self.blocks, self.frozen_norms = graph, blocks, frozen_norms
        self.heads: dict[int, _HeadGradients] = {}
        self.stream_inputs: list[Tensor] = []
        self.head_sums: list[Tensor] = []
        self.points = 0

    @property
    def is_full(self) -> bool:  # type: ignore[override]
        """Whether it holds as many points as it can."""
        # A post-norm's Jacobian scales the sources, so each point needs its own product.
        return bool(self.head_sums) or self.points == POINTS_HELD

    def probe(self, edit: Edit, first_layer: int) -> EdgeProbe:
        """Return a walk that differentiates at the destinations."""
        return EdgeProbe(edit, first_layer)

    def add(self, probe: EdgeProbe, gradients: Sequence[Tensor], copy: int) -> None:
        """Add one copy's gradient at each destination."""
        own = (gradient[copy] for gradient in gradients)
        at_inputs = [next(own) for _ in probe.stream_inputs]
        if self.stream_inputs:
            at_inputs = [old + new for old, new in zip(self.stream_inputs, at_inputs, strict=True)]
        self.stream_inputs, self.points = at_inputs, self.points + 1
        self.head_sums = [summed[copy] for summed in probe.head_sums]
        layers = zip(self.blocks[probe.first_layer :], probe.streams, probe.qkv, strict=True)
        for block, stream, outputs in layers:
            unit, inverse_scale = block.norm.standardize(stream[copy])
            scaled = block.per_destination([next(own) for _ in outputs])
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
        for number, group in list(enumerate(self.graph.groups))[heads_group(first) :]:
            layer = number // 2
            if number == heads_group(layer) and layer < len(self.blocks):
                gradients = self._at_heads(self.blocks[layer], tokens)
            else:
                gradients = self.stream_inputs[layer - first][tokens, None]
            products = torch.bmm(gradients, sources[: group.sources].permute(1, 2, 0))
            scores.append(over_tokens(products.flatten(1), groups, tokens))
        return torch.cat(scores, -1)

    def multiply(self, delta: Activations, groups: Groups | None) -> Tensor:
        """Return the edges' scores. A CPU takes a few tokens at a time, to stay in its cache."""
        tokens, d_model = delta[0].shape
        # Wider weights cost more to read for each part, and so need larger parts.
        parts = slices(tokens, d_model // 12 if delta[0].is_cpu else tokens)
        scores = sum((self._scores(delta, part, groups) for part in parts), delta[0].new_zeros(()))
        return torch.nn.functional.pad(scores, (self.graph.size - scores.shape[-1], 0))
