"""Score every edge by ⟨Δ of its source, the metric's gradient at its destination⟩.

1. `EdgeProbe` gives each destination a tensor of its own to differentiate at. For an MLP and the
   logits that is a view of the stream. For a head it is the output g of its q, k or v projection.
2. A head's gradient in the stream is J_normᵀ Wᵀ g, and J_norm is a scale minus a rank-one term.
   So `add` sums the scaled g over the points in the head's small space, and keeps only the
   rank-one term for each point.
3. `multiply` takes that sum back through W once, and multiplies it and those terms by every earlier
   source's Δ.
"""

from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from circuitkit import Block, GradientSum, Model
from circuitkit.engine.attribution.units import over_tokens
from circuitkit.graph.nodes import heads_site
from circuitkit.models.kernels.products import batched_product
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.parts.norm import NoNorm
from circuitkit.models.parts.sites import Site, Value
from circuitkit.models.parts.taps import Tap
from circuitkit.models.walk import Groups, Probe, Values
from circuitkit_algos.levels.wiring import EdgeGraph, group_of, heads_group

POINTS_HELD = 8
"""Rank-one terms kept before multiplying, which bounds memory at any number of steps."""
GROUPS_TOGETHER = {"cpu": 2, "cuda": 16, "mps": 8}
"""Groups of destinations in one product, which reads the sources once for them all."""
PART_FLOATS = 2**31
"""On an accelerator, the most of the sources' changes that are held at once."""
LOGITS = -1
"""The group of the logits, which is the last."""


def slices(count: int, size: int) -> list[slice]:
    """Cut `count` items into slices of `size`."""
    return [slice(start, start + max(1, size)) for start in range(0, count, max(1, size))]


def by_site(sites: Sequence[Site], sources: Tensor) -> tuple[Tensor, ...]:
    """Return each site's part of [source, ...] values."""
    return sources.split([site.nodes for site in sites])


def source_outputs(
    sites: Sequence[Site], values: Values, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return what each node adds to the stream or to a post-norm, as [source, token, d_model]."""
    sources = values[0].new_empty(sum(site.nodes for site in sites), *values[0].shape, dtype=dtype)
    for site, own in zip(sites, by_site(sites, sources), strict=True):
        site.by_node(values[site.number], out=own)
        if site.scale != 1 and not site.post_norm:
            own *= site.scale
    return sources


@attrs.frozen
class _HeadInputs:
    """What one layer's heads read in a pass."""

    mixer: Mixer
    stream: Tensor
    projected: list[Tensor]


class EdgeProbe(Probe):
    """Gives every destination an input of its own to differentiate at."""

    ungroups_keys = True

    def __init__(self, edit: Callable[[int, Value], Value], first_layer: int) -> None:
        super().__init__(False, edit, first_layer)
        self.streams: dict[int, Tensor] = {}
        """By group, the input of each that is one destination."""
        self.heads: dict[int, _HeadInputs] = {}
        """By group, the inputs of the others."""
        self.sums: dict[int, Tensor] = {}
        """By site, the input of any post-norm that follows it."""

    @property
    def taps(self) -> list[Tensor]:
        """The streams, and then each layer's projected q, k and v."""
        projected = (output for heads in self.heads.values() for output in heads.projected)
        return [*self.streams.values(), *projected]

    def _tap_heads(self, mixer: Mixer, stream: Tensor) -> _HeadInputs:
        projected = {}
        for part in mixer.qkv_order:
            projected[part] = mixer.widen_output(mixer.qkv[part].read())
            mixer.qkv[part].write(projected[part])
        return _HeadInputs(mixer, stream.detach(), [projected[part] for part in sorted(projected)])

    def block(self, block: Block) -> None:
        """Tap each sublayer's inputs, and visit its site."""
        if block.index < self.first_layer:
            super().block(block)
            return
        entering = block.entering()
        for sublayer in block.sublayers:
            site, stream = sublayer.site, sublayer.read_stream(entering)
            if isinstance(sublayer, Mixer) and sublayer.qkv:
                self.heads[group_of(site.number)] = self._tap_heads(sublayer, stream)
            else:
                self.streams[group_of(site.number)] = own = stream.view_as(stream)
                sublayer.write_stream(own)
            self.at(site)
            if site.post_norm and sublayer.post_norm_input:
                self.sums[site.number] = sublayer.post_norm_input.read().detach()

    def leave(self, final_norm: Tap) -> None:
        """Tap the logits' own copy of the stream."""
        stream = final_norm.read()
        self.streams[LOGITS] = stream.view_as(stream)
        final_norm.write(self.streams[LOGITS])


@attrs.define
class _HeadGradients:
    """One layer's q, k and v gradients over the points so far."""

    mixer: Mixer
    scaled: Tensor
    """[token, destination, d_head] Σ g / σ."""
    units: list[Tensor] = attrs.Factory(list)
    """[token, d_model] x̂ at each point."""
    along: list[Tensor] = attrs.Factory(list)
    """[token, destination] How much of x̂ to take off at each point."""

    def write_rows(self, tokens: slice, out: Tensor) -> None:
        """Fill [destination + point, token, d_model] with Wᵀ Σ g / σ, and then with each x̂."""
        weights = self.mixer.destination_weights(out.dtype)
        by_destination = self.scaled[tokens].to(out.dtype).transpose(0, 1)
        torch.bmm(by_destination, weights, out=out[: len(weights)])
        for row, unit in zip(out[len(weights) :], self.units, strict=True):
            row.copy_(unit[tokens])

    def scores(self, tokens: slice, products: Tensor) -> Tensor:
        """Turn those rows' [token, row, source] products into [token, destination, source]."""
        scores, with_units = products.split([self.scaled.shape[1], len(self.units)], 1)
        if not self.units:
            return scores
        along = torch.stack([part[tokens] for part in self.along], 2)
        return torch.baddbmm(scores, along, with_units, alpha=-1)


class EdgeGradients(GradientSum):
    """A sum of gradients over several points, multiplied by Δ once."""

    def __init__(self, graph: EdgeGraph, model: Model, frozen_norms: bool) -> None:
        self.graph, self.sites, self.frozen_norms = graph, model.sites(), frozen_norms
        self.dtype = model.inner_dtype
        self.heads: dict[int, _HeadGradients] = {}
        self.streams: dict[int, Tensor] = {}
        self.sums: dict[int, Tensor] = {}
        self.points = self.first_layer = 0

    @property
    def is_full(self) -> bool:  # type: ignore[override]
        """Whether it holds as many points as it can."""
        # A post-norm's Jacobian scales the sources, so each point needs its own product.
        return bool(self.sums) or self.points == POINTS_HELD

    def probe(self, edit: Callable[[int, Value], Value], first_layer: int) -> EdgeProbe:
        """Return a walk that differentiates at the destinations."""
        return EdgeProbe(edit, first_layer)

    def add(self, probe: EdgeProbe, gradients: Sequence[Tensor], copy: int) -> None:
        """Add one copy's gradient at each destination."""
        own = (gradient[copy] for gradient in gradients)
        for group in probe.streams:
            self.streams[group] = self.streams[group] + next(own) if self.points else next(own)
        self.points, self.first_layer = self.points + 1, probe.first_layer
        self.sums = {site: summed[copy] for site, summed in probe.sums.items()}
        for group, inputs in probe.heads.items():
            mixer = inputs.mixer
            unit, inverse_scale = mixer.norm.standardize(inputs.stream[copy])
            scaled = mixer.per_destination([next(own) for _ in inputs.projected])
            scaled *= inverse_scale[..., None]
            held = self.heads.setdefault(group, _HeadGradients(mixer, scaled))
            if not self.frozen_norms and not isinstance(mixer.norm, NoNorm):
                # x̂ · gain · Wᵀg equals g · (the projection's output less its value at x̂ = 0).
                projected = mixer.per_destination([x.detach()[copy] for x in inputs.projected])
                projected -= mixer.qkv_offset
                held.along.append(projected.mul_(scaled).sum(-1) / unit.shape[-1])
                held.units.append(unit)
            if held.scaled is not scaled:
                held.scaled += scaled

    def _sources(self, delta: Values, tokens: slice) -> Tensor:
        """[source, token, d_model] Each source's change as its readers get it."""
        sources = source_outputs(self.sites, [change[tokens] for change in delta], self.dtype)
        for site, own in zip(self.sites, by_site(self.sites, sources), strict=True):
            if self.first_layer and site.number < heads_site(self.first_layer):
                own.zero_()
            elif site.post_norm:
                summed = self.sums[site.number][tokens]
                own[:] = site.scaled(site.post_norm.push(own.float(), summed, self.frozen_norms))
        return sources

    def _rows_of(self, group: int) -> int:
        heads = self.heads.get(group)
        return self.graph.groups[group].destinations + (len(heads.units) if heads else 0)

    def _scores_of(self, band: Sequence[int], sources: Tensor, tokens: slice) -> Iterator[Tensor]:
        """Yield the [token, edge] scores of each of some neighbouring groups."""
        counts = list(map(self._rows_of, band))
        rows = sources.new_empty(sum(counts), *sources.shape[1:])
        for number, own in zip(band, rows.split(counts), strict=True):
            if number in self.heads:
                self.heads[number].write_rows(tokens, own)
            else:
                own.copy_(self.streams.get(number, self.streams[LOGITS])[tokens])
        read = sources[: self.graph.groups[band[-1]].sources]
        products = batched_product(rows.transpose(0, 1), read.permute(1, 2, 0))
        for number, own in zip(band, products.split(counts, 1), strict=True):
            own = own[..., : self.graph.groups[number].sources]
            yield (self.heads[number].scores(tokens, own) if number in self.heads else own).flatten(
                1
            )

    def _scores(self, delta: Values, tokens: slice, groups: Groups | None) -> Tensor:
        sources, numbered = self._sources(delta, tokens), list(enumerate(self.graph.groups))
        live = [n for n, group in numbered[heads_group(self.first_layer) :] if group.destinations]
        bands = (live[band] for band in slices(len(live), GROUPS_TOGETHER[sources.device.type]))
        scores = (own for band in bands for own in self._scores_of(band, sources, tokens))
        return torch.cat([over_tokens(own, groups, tokens) for own in scores], -1)

    def multiply(self, delta: Values, groups: Groups | None) -> Tensor:
        """Return the edges' scores. A CPU takes a few tokens at a time, to stay in its cache."""
        tokens, d_model = delta[0].shape
        # Wider weights cost more to read for each part, and so need larger parts.
        size = (
            d_model // 12 if delta[0].is_cpu else PART_FLOATS // (len(self.graph.nodes) * d_model)
        )
        parts = (self._scores(delta, part, groups) for part in slices(tokens, size))
        scores = sum(parts, delta[0].new_zeros(()))
        return torch.nn.functional.pad(scores, (self.graph.size - scores.shape[-1], 0))
