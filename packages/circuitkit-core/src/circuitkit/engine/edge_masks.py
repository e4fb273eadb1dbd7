"""Run with some edges replaced by their sources' ablation values.

A destination reads the wholly ablated stream plus, for each kept edge, the difference between
its source's live output and that source's ablation value. Only kept edges cost anything in this
form, and nodes with no path to the logits are not computed. When everything is computed anyway,
it reads the live stream less that difference for each dropped edge, which is the same.

A `row` is one token of one copy.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.block import Block
from circuitkit.engine.edge_scores import cache_sized
from circuitkit.engine.masks import Masks
from circuitkit.engine.norm import Norm
from circuitkit.engine.walk import Activations, Walk, heads_site, mlp_site


class _Mix(torch.autograd.Function):
    """base + gates @ bank, where `bank` holds `sources` side by side.

    Concatenating the sources anew for each destination would copy them once for every layer.
    """

    @staticmethod
    def forward(ctx: Any, base: Tensor, gates: Tensor, bank: Tensor, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(gates)
        ctx.bank, ctx.sizes = bank, [source.shape[1] for source in sources]
        return torch.baddbmm(base, gates, bank)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (gates,) = ctx.saved_tensors
        into_sources = (gates.mT @ gradient).split(ctx.sizes, 1)
        into_base = gradient if ctx.needs_input_grad[0] else None
        return into_base, gradient @ ctx.bank.mT, None, *into_sources


@attrs.frozen
class _Stored:
    """The live sources of one site."""

    columns: slice
    change: Tensor | None
    """[row, source, d_model], kept only to carry gradients."""
    post_norm: tuple[Norm, Tensor] | None
    """The norm that these heads share, and its [row, 1, d_model] input in the base stream."""


class EdgeMasking(Walk):
    wide = True

    def __init__(
        self,
        masks: Masks,
        ablated: Activations,
        streams: list[Tensor] | None,
        clean: Activations | None,
    ) -> None:
        """
        Args:
            streams: the sums of `ablated`; None to start from the live stream.
            clean: stands in for the layers before the first change.
        """
        graph, device = masks.graph, ablated[0].device
        self.masks, self.ablated, self.streams, self.clean = masks, ablated, streams, clean
        self.first_layer = masks.first_layer
        self.copies, examples = masks.values.shape[:2]
        live = graph.reaching_logits(masks.used)[:-1]
        self.live = [
            site.nonzero()[:, 0].to(device)
            for site in live.split([1, *[graph.shape.heads, 1] * graph.shape.layers])
        ]
        """For each site, which of its nodes are computed."""
        self.gates = [
            group.flatten(0, 1).unflatten(-1, size)[..., live[: size[1]].nonzero()[:, 0].to(device)]
            for group, size in zip(masks.groups, graph.fan_in, strict=True)
        ]
        """For each group of destinations, [mask, destination, live source]."""
        if streams is None:
            self.gates = [gates - 1 for gates in self.gates]
        within = masks.example_of if examples > 1 else torch.zeros_like(masks.example_of)
        self.mask_of = (
            torch.arange(self.copies, device=device)[:, None] * examples + within
        ).ravel()
        self.bank = ablated[0].new_empty(len(self.mask_of), int(live.sum()), graph.shape.d_model)
        self.stored: list[_Stored] = []

    def _rows(self, values: Tensor) -> Tensor:
        """[1 or copy, token, width] or [token, width] -> [row, 1, width]"""
        return values.expand(self.copies, -1, -1).flatten(0, 1)[:, None]

    def _store(self, change: Tensor, post_norm: tuple[Norm, Tensor] | None = None) -> None:
        start = self.stored[-1].columns.stop if self.stored else 0
        columns = slice(start, start + change.shape[1])
        self.bank[:, columns] = change.detach()
        self.stored.append(_Stored(columns, None if self.masks.lean else change, post_norm))

    def _store_whole(self, site: int, value: Tensor) -> None:
        if len(self.live[site]):
            self._store(self._rows(value - self.ablated[site]))

    def _store_heads(self, block: Block, value: Tensor) -> None:
        site = heads_site(block)
        if len(live := self.live[site]):
            change = self._rows(value - self.ablated[site]).view(-1, block.heads, block.d_head)
            written = torch.bmm(change.transpose(0, 1)[live], block.head_weights()[live])
            post_norm = None
            if norm := block.heads_post_norm:
                base = value if self.streams is None else self.ablated[site]
                post_norm = norm, self._rows(block.w_o.project(base))
            self._store(written.transpose(0, 1), post_norm)

    def _inputs(self, stream: Tensor, gates: Tensor) -> Iterator[Tensor]:
        """What each destination reads, as [row, destination, d_model], a few rows at a time."""
        stored = [site for site in self.stored if site.columns.stop <= gates.shape[2]]
        base, size = self._rows(stream), gates.shape[1] * stream.shape[-1]
        parts = cache_sized(len(base), size, base.device) if self.masks.lean else [slice(None)]

        def mix(onto: Tensor, rows: slice, sites: list[_Stored]) -> Tensor:
            columns = slice(sites[0].columns.start, sites[-1].columns.stop) if sites else slice(0)
            weights = gates[..., columns].index_select(0, self.mask_of[rows])
            changes = [site.change for site in sites if site.change is not None]
            return _Mix.apply(onto, weights, self.bank[rows, columns], *changes)

        for rows in parts:
            if not any(site.post_norm for site in stored):
                yield mix(base[rows], rows, stored)
                continue
            total = base[rows].expand(-1, gates.shape[1], -1)
            for site in stored:
                if site.post_norm:
                    norm, summed = site.post_norm
                    total = total + (norm(mix(summed[rows], rows, [site])) - norm(summed[rows]))
                else:
                    total = mix(total, rows, [site])
            yield total

    def _single_input(self, stream: Tensor, gates: Tensor) -> Tensor:
        """[copy, token, d_model] for an MLP or the logits."""
        return torch.cat(list(self._inputs(stream, gates))).view(self.copies, *stream.shape[-2:])

    def _base(self, norm: Any, after_site: int) -> Tensor:
        """[1 or copy, token, d_model] The stream that a destination's input is built on."""
        return norm.input if self.streams is None else self.streams[after_site][None]

    def enter(self, first: Block) -> None:
        self._store_whole(0, first.whole.input)

    def block(self, block: Block) -> None:
        if self.clean is not None and block.index < self.first_layer:
            block.whole.skip(block.whole.input)
            self._store_heads(block, self.clean[heads_site(block)])
            self._store_whole(mlp_site(block), self.clean[mlp_site(block)])
        else:
            self._heads(block)
            self._mlp(block)

    def _heads(self, block: Block) -> None:
        live = self.live[heads_site(block)]
        stream = self._base(block.attention_norm, heads_site(block) - 1)
        # Where work is skipped, no destination reads the live stream, so it can write anything.
        if not len(live):
            block.attention.skip((stream, None))
            return
        wanted = torch.cat([live + part * block.heads for part in range(3)])
        weights, biases = (values[wanted] for values in block.destination_weights())
        projected = [
            torch.baddbmm(biases[:, None], block.norm(inputs).transpose(0, 1), weights.mT)
            for inputs in self._inputs(stream, self.gates[2 * block.index][:, wanted])
        ]
        qkv = stream.new_zeros(len(self.bank), 3 * block.heads, block.d_head)
        qkv[:, wanted] = torch.cat(projected, 1).transpose(0, 1)
        outputs = block.per_projection(qkv.unflatten(0, (self.copies, -1)))
        for projection, output in zip(block.qkv, outputs, strict=True):
            projection.skip(output)
        self._store_heads(block, block.attention_out.input)
        if self.masks.lean:
            block.attention_out.skip(stream)

    def _mlp(self, block: Block) -> None:
        site = mlp_site(block)
        stream = self._base(block.mlp_norm, site - (2 if self.masks.graph.shape.parallel else 1))
        if not len(self.live[site]):
            block.mlp.skip(stream)
            return
        block.mlp_norm.input = self._single_input(stream, self.gates[2 * block.index + 1])
        self._store_whole(site, block.mlp_end.output)

    def leave(self, final_norm: Any) -> None:
        final_norm.input = self._single_input(self._base(final_norm, -1), self.gates[-1])
