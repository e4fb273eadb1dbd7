"""Run with some edges replaced by their sources' ablation values.

Each destination reads a base stream plus a weighted sum of differences between its sources' live
outputs and their ablation values. The base is one of two, which give the same result:

- the wholly ablated stream. Only kept edges then cost anything, and nodes with no path to the
  logits are not computed;
- the live stream. Only dropped edges then cost anything, on top of a plain pass.

A `row` is one copy of one token, with the copies of a token side by side.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.block import Block
from circuitkit.engine.edge_scores import slices
from circuitkit.engine.masks import Masks
from circuitkit.engine.norm import Norm
from circuitkit.engine.walk import Activations, Walk, heads_site, mlp_site

CACHED_FLOATS = 2**20
"""Intermediates up to this size stay in a CPU's cache."""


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
class Restart:
    """The clean run, which stands in for the layers before the first change."""

    stream: Tensor
    activations: Activations
    changes: Tensor
    """[token, source, d_model] Clean minus ablated, for every source. All copies share it."""


@attrs.frozen
class _Stored:
    """The sources of one site that some destination reads."""

    site: int
    columns: slice
    """In `Restart.changes` for a site before the first change, and else in the bank."""
    change: Tensor | None
    """[row, source, d_model], kept only to carry gradients."""
    post_norm: tuple[Norm, Tensor] | None
    """The norm that these heads share, and its [row, 1, d_model] input in the base stream."""


class EdgeMasking(Walk):
    wide = True
    takes_edits = False
    """Whether a user's trace may edit what the q, k and v projections read, which then must run."""

    def __init__(
        self,
        masks: Masks,
        ablated: Activations,
        streams: list[Tensor] | None,
        restart: Restart | None,
    ) -> None:
        """`streams` sums `ablated`. Without it, the base is the live stream."""
        graph, device = masks.graph, ablated[0].device
        self.masks, self.ablated, self.streams, self.restart = masks, ablated, streams, restart
        self.copies, examples = masks.values.shape[:2]
        self.first_layer = masks.first_layer if restart else 0
        self.settled = graph.fan_in[2 * self.first_layer][1] if restart else 0
        """How many sources come from the clean run."""
        if streams is None:
            dropped = graph.matrix(masks.changed)
            read, built = dropped.any(0), dropped.any(1)
        else:
            read, built = (
                masks.reaching_logits[:-1].clone(),
                masks.reaching_logits[graph.node_of_destination],
            )
        read[: self.settled] = True

        def indices(chosen: Tensor, sizes: list[int]) -> list[Tensor]:
            return [part.nonzero()[:, 0].to(device) for part in chosen.split(sizes)]

        self.read = indices(read, graph.site_sizes)
        """For each site, the nodes whose change some destination reads."""
        self.built = indices(built, [destinations for destinations, _ in graph.fan_in])
        """For each group of destinations, those that get an input of their own."""
        self.gates = [
            (
                group.unflatten(-1, size)[:, :, own][
                    ..., read[: size[1]].nonzero()[:, 0].to(device)
                ]
                - float(streams is None)
            ).transpose(0, 1)
            for group, size, own in zip(masks.groups, graph.fan_in, self.built, strict=True)
        ]
        """For each group, [1 or example, copy, destination built, source read]."""
        self.mask_of = masks.example_of if examples > 1 else torch.zeros_like(masks.example_of)
        rows = len(self.mask_of) * self.copies
        self.bank = ablated[0].new_empty(rows, int(read.sum()) - self.settled, graph.shape.d_model)
        self.early: list[_Stored] = []
        self.stored: list[_Stored] = []

    def _rows(self, values: Tensor) -> Tensor:
        """[1 or copy, token, width] or [token, width] -> [row, 1, width]"""
        return values.expand(self.copies, -1, -1).transpose(0, 1).flatten(0, 1)[:, None]

    def _by_copy(self, rows: Tensor) -> Tensor:
        """[row, ...] -> [copy, token, ...]"""
        return rows.unflatten(0, (-1, self.copies)).transpose(0, 1)

    def _store(self, site: int, value: Tensor, block: Block | None = None) -> None:
        """Note a site's live value. `block` is given for its heads."""
        if not len(read := self.read[site]):
            return
        early = self.restart is not None and site <= 2 * self.first_layer
        sites = self.early if early else self.stored
        start = sites[-1].columns.stop if sites else 0
        columns, change, post_norm = slice(start, start + len(read)), None, None
        if not early:
            change = self._rows(value - self.ablated[site])
            if block:
                heads = change.view(-1, block.heads, block.d_head).transpose(0, 1)[read]
                change = torch.bmm(heads, block.head_weights()[read]).transpose(0, 1)
            self.bank[:, columns] = change.detach()
        if block and block.heads_post_norm:
            summed = block.w_o.project(value if self.streams is None else self.ablated[site])
            post_norm = block.heads_post_norm, self._rows(summed)
        sites.append(_Stored(site, columns, None if self.masks.lean else change, post_norm))

    def _mix(self, onto: Tensor, gates: Tensor, tokens: slice, sites: list[_Stored]) -> Tensor:
        """Add adjacent sites' changes, weighted by [token, copy, destination, source] gates."""
        if not sites:
            return onto
        columns = slice(sites[0].columns.start, sites[-1].columns.stop)
        if self.restart and sites[0].site <= 2 * self.first_layer:
            mixed = gates[..., columns].flatten(1, 2) @ self.restart.changes[tokens, columns]
            return mixed.view(-1, gates.shape[2], mixed.shape[-1]).add_(onto)
        bank = self.bank.unflatten(0, (-1, self.copies))[tokens].flatten(0, 1)[:, columns]
        changes = [site.change for site in sites if site.change is not None]
        return _Mix.apply(
            onto, gates[..., self.settled :][..., columns].flatten(0, 1), bank, *changes
        )

    def _inputs(self, stream: Tensor, group: int) -> Iterator[Tensor]:
        """What a group's destinations read: [row, destination, d_model], a few rows at a time."""
        gates, base, count = self.gates[group], self._rows(stream), len(self.mask_of)
        stored = [
            site for site in self.stored if self.settled + site.columns.stop <= gates.shape[-1]
        ]
        size = self.copies * gates.shape[2] * stream.shape[-1]
        chunked = self.masks.lean and base.is_cpu
        for tokens in slices(count, CACHED_FLOATS // size if chunked else count):
            rows = slice(tokens.start * self.copies, tokens.stop * self.copies)
            weights = gates.index_select(0, self.mask_of[tokens])
            total = base[rows].expand(-1, gates.shape[2], -1)
            if not any(site.post_norm for site in (*self.early, *stored)):
                yield self._mix(
                    self._mix(total, weights, tokens, self.early), weights, tokens, stored
                )
                continue
            for site in (*self.early, *stored):
                if site.post_norm:
                    norm, summed = site.post_norm[0], site.post_norm[1][rows]
                    total = total + (
                        norm(self._mix(summed, weights, tokens, [site])) - norm(summed)
                    )
                else:
                    total = self._mix(total, weights, tokens, [site])
            yield total

    def _base(self, norm: Any, after_site: int) -> Tensor:
        """[1 or copy, token, d_model] The stream that a destination's input is built on."""
        return norm.input if self.streams is None else self.streams[after_site][None]

    def _feed(self, norm: Any, after_site: int, group: int) -> None:
        """Give an MLP or the logits its own input."""
        inputs = torch.cat(list(self._inputs(self._base(norm, after_site), group)))
        norm.input = self._by_copy(inputs[:, 0]).contiguous()

    def enter(self, first: Block) -> None:
        self._store(0, first.whole.input)

    def block(self, block: Block) -> None:
        if self.restart and block.index < self.first_layer:
            block.whole.skip(self.restart.stream.expand(self.copies, -1, -1))
            self._store(heads_site(block), self.restart.activations[heads_site(block)], block)
            self._store(mlp_site(block), self.restart.activations[mlp_site(block)])
        else:
            self._heads(block)
            self._mlp(block)

    def _heads(self, block: Block) -> None:
        built, site = self.built[2 * block.index], heads_site(block)
        stream = self._base(block.attention_norm, site - 1)
        if len(built):
            # A trace may edit the stream in place, and that must show as an edit.
            self._project(block, stream.clone() if self.takes_edits else stream, built)
        elif self.streams is None:
            block.expect_kv_heads(block.kv_heads)
        else:  # no destination reads the live stream, so what is skipped can write anything
            block.attention.skip((stream, None))
            return
        self._store(site, block.attention_out.input, block)
        if self.streams is not None:
            block.attention_out.skip(stream)

    def _project(self, block: Block, stream: Tensor, built: Tensor) -> None:
        """Overwrite the q, k and v projections' outputs with each destination's own."""
        weights, biases = block.destination_weights(), block.qkv_offset
        some = len(built) < len(weights)
        if some:
            weights, biases = weights[built], biases[built]
        projected = [
            torch.baddbmm(biases[:, None], block.norm.unit(inputs).transpose(0, 1), weights.mT)
            for inputs in self._inputs(stream, 2 * block.index)
        ]
        qkv = self._by_copy(torch.cat(projected, 1).transpose(0, 1))
        if some and self.streams is None:
            plain = block.per_destination(
                [part.project(block.norm(stream)) for part in block.w_qkv]
            )
            qkv = plain.index_copy_(2, built, qkv)
        elif some:
            qkv = qkv.new_zeros(*qkv.shape[:2], 3 * block.heads, block.d_head).index_copy_(
                2, built, qkv
            )
        outputs = block.per_projection(qkv.contiguous())
        for projection, linear, output in zip(block.qkv, block.w_qkv, outputs, strict=True):
            if self.takes_edits:
                edit = projection.output - linear.project(block.norm(stream))
                projection.output = output + block.widen_output(edit)
            else:
                projection.skip(output)

    def _mlp(self, block: Block) -> None:
        site, group = mlp_site(block), 2 * block.index + 1
        if len(self.built[group]):
            self._feed(block.mlp_norm, site - (2 if self.masks.graph.shape.parallel else 1), group)
        elif self.streams is not None:
            block.mlp.skip(self.streams[0][None])
            return
        self._store(site, block.mlp_end.output)

    def leave(self, final_norm: Any) -> None:
        if len(self.built[-1]):
            self._feed(final_norm, -1, -1)
