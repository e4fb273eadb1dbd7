"""One transformer block under the names that the engine uses for every family."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circuitkit.graph.nodes import heads_site, mlp_site
from circuitkit.models.kernels.products import Projection, product
from circuitkit.models.norm import Norm
from circuitkit.plugins.offers import Family

CACHED_WEIGHT_FLOATS = 2**22
"""Up to this size, the per-destination copy of a block's weights is kept between passes."""


class Block:
    """One block's modules and weights.

    The modules are nnsight envoys, whose `input` and `output` can be read and set during a pass. A
    *destination* is one head's query, key or value input: the place where an edge into a head ends.
    """

    def __init__(self, index: int, envoy: Any, family: Family, heads: int) -> None:
        self.index, self.heads, self.interleaved = index, heads, family.interleaved
        self.heads_site, self.mlp_site = heads_site(index), mlp_site(index)
        self.whole = envoy
        self.attention_norm = envoy.get(family.attention_norm)
        self.attention = envoy.get(family.attention)
        self.qkv = [envoy.get(path) for path in family.qkv]
        self.attention_out = envoy.get(family.attention_out)
        self.mlp_norm = envoy.get(family.mlp_norm)
        self.mlp = envoy.get(family.mlp)
        self.mlp_out = envoy.get(family.mlp_out)
        self.mlp_end = envoy.get(family.mlp_post_norm or family.mlp)
        """The module whose output is what the MLP adds to the residual stream."""

        self.w_o: Projection = self.attention_out._module
        self.w_down: Projection = self.mlp_out._module
        self.d_model, width = self.w_o.source.shape
        self.d_head = width // heads
        self.kv_heads = (sum(len(part.source) for part in self.w_qkv) - width) // 2 // self.d_head
        self.norm = self._formula(family.attention_norm)
        self.heads_post_norm = self._optional_formula(family.attention_post_norm)
        self.mlp_post_norm = self._optional_formula(family.mlp_post_norm)

    def _formula(self, path: str) -> Norm:
        return Norm.of(self.whole.get(path), self.d_model, self.w_o.device)

    def _optional_formula(self, path: str | None) -> Norm | None:
        return self._formula(path) if path else None

    @property
    def w_qkv(self) -> list[Projection]:
        """The query, key and value projections, or the one that fuses them."""
        return [envoy._module for envoy in self.qkv]

    @property
    def w_up(self) -> list[Projection]:
        """The projections into the MLP's hidden units."""
        parts = self.mlp._module.modules()
        return [part for part in parts if isinstance(part, Projection) and part is not self.w_down]

    @cached_property
    def positionwise(self) -> list[Projection]:
        """The projections whose output at one token matters to no other token of this block."""
        queries = self.w_qkv[:1] if len(self.qkv) == 3 else []
        return [*queries, self.w_o, *self.w_up, self.w_down]

    def expect_kv_heads(self, count: int) -> None:
        """Tell attention how many key heads it will get. Phi-3 slices its fused output by this."""
        self.attention._module.num_key_value_heads = count

    def split(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the projections' [..., width] outputs as q, k and v, each [..., head, d_head]."""
        parts = [output.unflatten(-1, (-1, self.d_head)) for output in outputs]
        if len(parts) != 1:
            return parts
        if self.interleaved:
            return list(parts[0].unflatten(-2, (-1, 3)).unbind(-2))
        kv_heads = (parts[0].shape[-2] - self.heads) // 2
        return list(parts[0].split([self.heads, kv_heads, kv_heads], -2))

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
        if self.interleaved:
            values = values.unflatten(-2, (3, -1)).transpose(-2, -3).flatten(-3, -2)
        return [values.flatten(-2)]

    @cached_property
    def activation(self) -> Any:
        """The MLP's activation module."""
        leaves = (module for module in self.mlp._module.modules() if not any(module.children()))
        return next(leaf for leaf in leaves if not isinstance(leaf, Projection | torch.nn.Dropout))

    @cached_property
    def _kept_weights(self) -> Tensor:
        return self._destination_weights()

    def destination_weights(self) -> Tensor:
        """Return the [destination, d_head, d_model] weights, with the norm's gain folded in."""
        small = 3 * self.w_o.source.numel() <= CACHED_WEIGHT_FLOATS
        return self._kept_weights if small else self._destination_weights()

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

    def head_weights(self) -> Tensor:
        """Return each head's slice of W_O, as float32 [head, d_head, d_model]."""
        return self.w_o.matrix().T.unflatten(0, (self.heads, self.d_head))

    def head_outputs(self, heads: Tensor, out: Tensor | None = None) -> Tensor:
        """Turn [token, head × d_head] into [head, token, d_model], before any post-norm."""
        return torch.bmm(
            heads.unflatten(-1, (self.heads, -1)).transpose(0, 1), self.head_weights(), out=out
        )

    def heads_write(self, heads: Tensor) -> Tensor:
        """Return what heads with these [..., head × d_head] values add to the residual stream."""
        summed = self.w_o.project(heads)
        return self.heads_post_norm(summed) if self.heads_post_norm else summed

    def neurons_write(self, hidden: Tensor) -> Tensor:
        """Return what an MLP with these [..., d_mlp] hidden units adds to the residual stream."""
        summed = self.w_down.project(hidden)
        return self.mlp_post_norm(summed) if self.mlp_post_norm else summed
