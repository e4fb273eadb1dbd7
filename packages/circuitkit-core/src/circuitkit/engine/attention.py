"""The attention function that stock modules call in place of their own."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from circuitkit.engine.packing import Packing

IMPLEMENTATION = "circuitkit"

Past = dict[int, tuple[Tensor, Tensor]]
"""For each layer, the [1, token, kv head, d_head] keys and values of the shared starts."""


@attrs.frozen
class AttentionPlan:
    """Travels to `packed_attention` as a keyword of the model's forward."""

    packing: Packing
    past: Past
    fills_past: bool = False
    """Whether this pass runs the shared starts, which are their own context."""


class _Tile(torch.autograd.Function):
    """[copy, token, head, d_head] -> [copy, tile × slot, head, d_head], after any past tokens.

    Each live token has one slot that is not padding, so the backward pass is a gather too.
    """

    @staticmethod
    def forward(
        ctx: Any, live: Tensor, past: Tensor | None, index: Tensor, slots: Tensor
    ) -> Tensor:
        ctx.slots = slots
        if past is not None:
            if (repeats := live.shape[2] // past.shape[2]) > 1:
                past = past.repeat_interleave(repeats, 2)
            live = torch.cat([live, past.expand(len(live), -1, -1, -1)], 1)
        return _pick(live, index.flatten())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _pick(gradient, ctx.slots), None, None, None


def _pick(values: Tensor, tokens: Tensor) -> Tensor:
    """Select on the token axis. On a CPU, selecting on a first axis is the fast case."""
    return values[0].index_select(0, tokens)[None] if len(values) == 1 else values[:, tokens]


def _tile(live: Tensor, past: Tensor | None, index: Tensor, slots: Tensor) -> Tensor:
    """-> [copy × tile, head, slot, d_head]"""
    tiled = _Tile.apply(live, past, index, slots)
    return tiled.reshape(-1, index.shape[1], *live.shape[2:]).transpose(1, 2)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    plan: AttentionPlan,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[copy, head, token, d_head] -> [copy, token, head, d_head], each prompt on its own."""
    packing, copies = plan.packing, len(query)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if plan.fills_past:
        # Copies, because a view would keep a fused projection's whole output alive.
        plan.past[module.layer_idx] = key.contiguous(), value.contiguous()
    past_key, past_value = plan.past.get(module.layer_idx, (None, None))
    query = _tile(query, None, packing.queries, packing.query_slots)
    key = _tile(key, past_key, packing.keys, packing.key_slots)
    value = _tile(value, past_value, packing.keys, packing.key_slots)
    bias = packing.bias(sliding_window)
    bias = bias if copies == 1 else bias.repeat(copies, 1, 1, 1)
    groups = query.shape[1] // key.shape[1]
    # CUDA's fused float32 kernel takes no grouped heads, and its fallback is quadratic in memory.
    if groups > 1 and (softcap is not None or not query.is_cpu):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if softcap is None:
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=scaling, enable_gqa=query.shape[1] > key.shape[1]
        )
    else:
        scores = softcap * torch.tanh(query @ key.mT * (scaling / softcap))
        mixed = (scores + bias).softmax(-1) @ value
    mixed = mixed.transpose(1, 2).unflatten(0, (copies, -1)).flatten(1, 2)
    return _pick(mixed, packing.query_slots), None


# No mask function goes with it: transformers would guess the prompts' boundaries, wrongly.
AttentionInterface.register(IMPLEMENTATION, packed_attention)
