"""The attention function that stock modules call in place of their own."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from circuitkit.models.kernels.packing import Packing
from circuitkit.models.kernels.padding import Rows, in_copies, pick_tokens
from circuitkit.models.kernels.recomputing import recomputed

IMPLEMENTATION = "circuitkit"
GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new shape."""

_attend = nn.functional.scaled_dot_product_attention

Past = dict[Any, Any]
"""What the shared starts leave for later tokens. In a packed model, each layer's [1, token, kv
head, d_head] keys and values; in a padded one, each projection's [token, width] output."""


@attrs.frozen
class AttentionPlan:
    """How the tokens of one pass are laid out, and how they attend."""

    packing: Packing
    past: Past
    fills_past: bool = False
    """Whether this pass runs the shared starts, which are their own context."""
    attend: "Callable[[Attention], Tensor] | None" = None
    """What computes each layer's attention in place of the fused kernel."""
    recompute: bool = False
    """Whether to keep less for the backward pass, and compute the rest again there."""
    rows: Rows | None = None
    """Set if the model cannot be packed, and is given these in place of the packed tokens."""
    keywords: Mapping[str, Any] = attrs.Factory(dict)
    """What the model's forward is given beside those rows, such as its cache."""


@attrs.define
class CurrentPass:
    """Tells the twin's modules of the pass that is running. Not all of them pass keywords on."""

    plan: AttentionPlan = attrs.field(init=False)
    copies: int = 1
    dtype: torch.dtype = torch.float32
    """What the fused attention kernel runs in."""


@attrs.frozen
class Seat:
    """Left on each module of a mixer, so that the attention function knows who calls it."""

    current: CurrentPass
    layer: int
    heads: int
    window: int | None


class CannotPack(Exception):
    """Says what a model's attention asks for that the packed one does not do."""


class _Tile(torch.autograd.Function):
    """[copy, token, head, d_head] -> [copy, tile × slot, head, d_head], after any past tokens.

    Each live token has one slot that is not padding, so the backward pass is a gather too.
    """

    @staticmethod
    def forward(
        ctx: Any, live: Tensor, past: Tensor | None, index: Tensor, slots: Tensor
    ) -> Tensor:
        ctx.slots = slots
        if past is None:
            return pick_tokens(live, index.flatten())
        past = past.to(live.dtype)
        if (repeats := live.shape[2] // past.shape[2]) > 1:
            past = past.repeat_interleave(repeats, 2)
        # Every slot gets a past token, and the live ones are then written over theirs.
        earlier = (index.flatten() - live.shape[1]).clamp_(min=0).repeat(len(live))
        tiled = past[0].index_select(0, earlier)
        places = in_copies(slots, len(live), index.numel())
        return tiled.index_copy_(0, places, live.flatten(0, 1)).unflatten(0, (len(live), -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return pick_tokens(gradient, ctx.slots), None, None, None


def _tile(live: Tensor, past: Tensor | None, index: Tensor, slots: Tensor) -> Tensor:
    """-> [copy × tile, head, slot, d_head]"""
    tiled = _Tile.apply(live, past, index, slots)
    return tiled.reshape(-1, index.shape[1], *live.shape[2:]).transpose(1, 2)


@attrs.frozen
class Attention:
    """One layer's attention.

    Queries, keys and values are [copy, token, head, d_head], after any rotation and norm. Scores
    and patterns are tiled, as `packing.py` describes: [copy × tile, head, query slot, key slot].
    """

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    plan: AttentionPlan
    scaling: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """[head] The score of a last key slot that every query sees, and whose value is zero."""
    dtype: torch.dtype = torch.float32
    """What `fused` runs in."""

    def _queries(self, values: Tensor) -> Tensor:
        return _tile(values, None, self.plan.packing.queries, self.plan.packing.query_slots)

    def _keys(self, values: Tensor, part: int, widen: bool = True) -> Tensor:
        """`part` is 0 for keys and 1 for values."""
        past = self.plan.past.get(self.layer, (None, None))[part]
        tiled = _tile(values, past, self.plan.packing.keys, self.plan.packing.key_slots)
        if self.sinks is not None:
            tiled = nn.functional.pad(tiled, (0, 0, 0, 1))
        repeats = self.query.shape[2] // tiled.shape[1]
        return tiled.repeat_interleave(repeats, 1) if widen and repeats > 1 else tiled

    def _bias(self) -> Tensor:
        bias = self.plan.packing.bias(self.window, copies=len(self.query))
        if self.sinks is not None:
            bias = bias.expand(-1, len(self.sinks), -1, -1)
            bias = torch.cat([bias, self.sinks.view(-1, 1, 1).expand(*bias.shape[:3], 1)], -1)
        return bias

    def _packed(self, mixed: Tensor) -> Tensor:
        mixed = mixed.transpose(1, 2).unflatten(0, (len(self.query), -1)).flatten(1, 2)
        return pick_tokens(mixed, self.plan.packing.query_slots)

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Return what goes into the softmax, with -inf where a query may not look."""
        scores = self._queries(query) @ self._keys(key, 0).mT * self.scaling
        return (
            self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores
        ) + self._bias()

    def against_values(self, vectors: Tensor, value: Tensor) -> Tensor:
        """Return the dot product of each query's vector with each key's value."""
        return self._queries(vectors) @ self._keys(value, 1).mT

    def mix(self, pattern: Tensor, value: Tensor) -> Tensor:
        """Return the [copy, token, head, d_head] values, mixed by an attention pattern."""
        return self._packed(pattern @ self._keys(value, 1))

    def fused(self) -> Tensor:
        """Return the ordinary [copy, token, head, d_head] result, on the fastest kernel."""
        parts = self.query, self.key, self.value
        return recomputed(self._fused, *parts) if self.plan.recompute else self._fused(*parts)

    def _fused(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.softcap:
            return self.mix(self.scores(query, key).softmax(-1), value)
        if query.is_cuda or self.dtype != torch.float32:
            with sdpa_kernel(GPU_KERNELS):
                return self._on_gpu(*(part.to(self.dtype) for part in (query, key, value))).float()
        query, key, value = (
            self._queries(query),
            self._keys(key, 0, False),
            self._keys(value, 1, False),
        )
        grouped = query.shape[1] > key.shape[1]
        return self._packed(
            _attend(query, key, value, self._bias(), scale=self.scaling, enable_gqa=grouped)
        )

    def _on_gpu(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        packing = self.plan.packing
        is_causal = packing.is_causal(self.window) and self.sinks is None
        widen = self.sinks is not None
        query, key, value = (
            self._queries(query),
            self._keys(key, 0, widen),
            self._keys(value, 1, widen),
        )
        groups = query.shape[1] // key.shape[1]
        if is_causal and _takes_flash(query, value):
            from torch.nn.attention.bias import causal_lower_right  # it takes a second to import

            causal = causal_lower_right(query.shape[2], key.shape[2])
            return self._packed(
                _attend(query, key, value, causal, scale=self.scaling, enable_gqa=groups > 1)
            )
        # The kernel that takes a bias takes no grouped heads, so each group's queries are stacked.
        if widen:
            bias = self._bias().to(self.dtype)
        else:
            bias = packing.bias(self.window, self.dtype, len(query) // len(packing.queries), groups)
        stacked = query.unflatten(1, (-1, groups)).flatten(2, 3)
        mixed = _attend(stacked, key, value, bias, scale=self.scaling)
        return self._packed(mixed.unflatten(2, (groups, -1)).flatten(1, 2))


def _takes_flash(query: Tensor, value: Tensor) -> bool:
    is_narrow = query.dtype != torch.float32
    return is_narrow and query.shape[-1] == value.shape[-1] <= 256 and query.shape[-1] % 8 == 0


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend within each prompt. It takes [copy, head, token, d_head], and swaps those two axes."""
    seat: Seat = module.circuitkit_seat
    unknown = [name for name, given in others.items() if isinstance(given, Tensor)]
    if unknown or attention_mask is not None or query.shape[1] != seat.heads:
        raise CannotPack(f"its attention takes {unknown[0] if unknown else 'a form of its own'}")
    plan, (query, key, value) = seat.current.plan, (x.transpose(1, 2) for x in (query, key, value))
    if plan.fills_past:
        # Copies, because a view would keep a fused projection's whole output alive.
        plan.past[seat.layer] = key.contiguous(), value.contiguous()
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = others.get("sliding_window", seat.window)
    attention = Attention(
        seat.layer, query, key, value, plan, scaling, window, softcap, s_aux, seat.current.dtype
    )
    return plan.attend(attention) if plan.attend else attention.fused(), None


# No mask function goes with it: transformers would guess the prompts' boundaries, wrongly.
AttentionInterface.register(IMPLEMENTATION, packed_attention)
