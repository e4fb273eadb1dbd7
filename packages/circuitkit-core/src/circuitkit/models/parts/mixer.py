"""A layer's heads, and the inputs that edges give each of them."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import attrs
import torch
from torch import Tensor

from circuitkit.graph.nodes import heads_site
from circuitkit.models.anatomy.layout import MixerLayout
from circuitkit.models.kernels.memory import free_bytes
from circuitkit.models.kernels.products import Projection, product
from circuitkit.models.parts.norm import NoNorm, Norm
from circuitkit.models.parts.sites import ProjectedSite
from circuitkit.models.parts.sublayer import Modules, Sublayer

KEPT_SHARE = 1 / 256
"""A layer's weights by destination are kept between passes, up to this share of the free memory."""


class Mixer(Sublayer):
    """Attention, or whatever else moves information between tokens.

    A *destination* is one head's query, key or value input: the place where an edge into a head
    ends. Only a mixer with `qkv` has them.
    """

    layout: MixerLayout
    site: ProjectedSite

    def __init__(self, index: int, layout: MixerLayout, modules: Modules, shares: bool) -> None:
        super().__init__(layout, modules, shares)
        self.heads, self.d_head = layout.heads, layout.d_head
        self.site = self._projected_site(heads_site(index), layout.heads)
        self.qkv = [modules.tap(path, "output") for path in layout.qkv]
        self.w_qkv: list[Projection] = [modules[path] for path in layout.qkv]
        self.qkv_order = [
            layout.qkv.index(path) for path in layout.projections if path in layout.qkv
        ]
        """The order in which those projections run."""
        rows = sum(len(part.source) for part in self.w_qkv)
        self.kv_heads = (rows // self.d_head - self.heads) // 2 if rows else self.heads
        self.norm: Norm = NoNorm.of_width(modules.d_model, modules.device)
        """The norm in front of those projections, as a formula."""
        if layout.qkv and layout.norm:
            self.norm = modules.formula(layout.norm)
        self._key_norm = self._widened_norm(layout.key_norm) if layout.key_norm else None
        self._kept_weights: Tensor | None = None
        self._settings = [vars(module) for module in modules[layout.module].modules()]

    def weights_by_node(self) -> Iterable[Tensor]:
        """Yield each head's slice of W_O."""
        return self.site.weights()

    def expect_kv_heads(self, count: int) -> None:
        """Tell the stock modules how many key heads they will get."""
        if self.kv_heads == self.heads:
            return
        sizes = {"num_key_value_heads": count, "num_key_value_groups": self.heads // count}
        for settings in self._settings:
            settings.update({key: size for key, size in sizes.items() if key in settings})
        if self.layout.key_norm:
            is_widened = count != self.kv_heads
            self.modules[self.layout.key_norm].stand_in = self._key_norm if is_widened else None

    def _widened_norm(self, path: str) -> Norm:
        """The keys' norm, with each key head's weights repeated for its queries."""
        module = self.modules[path]
        norm = Norm.of(module, next(module.parameters()).shape[-1], self.modules.device)
        gain, bias = (
            self.widen(values.view(self.kv_heads, -1)).view(-1, *values.shape[1:])
            for values in (norm.gain, norm.bias)
        )
        return attrs.evolve(norm, gain=gain, bias=bias)

    def split(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the projections' [..., width] outputs as q, k and v, each [..., head, d_head]."""
        parts = [output.unflatten(-1, (-1, self.d_head)) for output in outputs]
        if len(parts) != 1:
            return parts
        if self.layout.interleaved:
            return list(parts[0].unflatten(-2, (-1, 3)).unbind(-2))
        kv_heads = (parts[0].shape[-2] - self.heads) // 2
        return list(parts[0].split([self.heads, kv_heads, kv_heads], -2))

    def rows_of(self, heads: Tensor, kv_heads: Tensor) -> list[Tensor]:
        """Return for each of `w_qkv` the outputs of these queries, and these keys and values."""
        q, k, v = self.split([torch.arange(len(part.source)) for part in self.w_qkv])
        rows = [q[heads].flatten(), k[kv_heads].flatten(), v[kv_heads].flatten()]
        return rows if len(self.w_qkv) == 3 else [torch.cat(rows).sort().values]

    def widen(self, part: Tensor) -> Tensor:
        """Repeat [..., kv head, d_head] so that each query head has its own."""
        repeats = self.heads // part.shape[-2]
        return part if repeats == 1 else part.repeat_interleave(repeats, -2)

    def widen_output(self, output: Tensor) -> Tensor:
        """Return one projection's output, with a key and a value for each query head."""
        if self.kv_heads == self.heads:
            return output
        if len(self.qkv) == 1:
            return self.per_projection(self.per_destination([output]))[0]
        return self.widen(output.unflatten(-1, (-1, self.d_head))).flatten(-2)

    def per_destination(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the projections' outputs as [..., destination, d_head]: all q, all k, all v."""
        return torch.cat([self.widen(part) for part in self.split(outputs)], -2)

    def per_projection(self, values: Tensor) -> list[Tensor]:
        """Undo `per_destination`, but leave a key and a value for each query head."""
        if len(self.qkv) == 3:
            return list(values.flatten(-2).chunk(3, -1))
        if self.layout.interleaved:
            values = values.unflatten(-2, (3, -1)).transpose(-2, -3).flatten(-3, -2)
        return [values.flatten(-2)]

    def destination_weights(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the [destination, d_head, d_model] weights, with the norm's gain folded in."""
        if self._kept_weights is not None and self._kept_weights.dtype == dtype:
            return self._kept_weights
        self._kept_weights = None
        weights = self._destination_weights().to(dtype)
        if weights.nbytes <= KEPT_SHARE * free_bytes(weights.device):
            self._kept_weights = weights
        return weights

    def _destination_weights(self) -> Tensor:
        parts = [part.permute(1, 2, 0) for part in self.split([w.matrix().T for w in self.w_qkv])]
        weights = torch.cat([part.repeat_interleave(self.heads // len(part), 0) for part in parts])
        return self.norm.centre(weights.mul_(self.norm.gain))

    @cached_property
    def qkv_offset(self) -> Tensor:
        """[destination, d_head] What the norm's bias and the projections' own contribute."""
        bias = self.norm.bias[None]
        outputs = [product(bias, part.matrix(), part.bias) for part in self.w_qkv]
        return self.per_destination(outputs)[0]
