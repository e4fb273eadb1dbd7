"""Attention patterns from a model's own attention code, so that any model can show them."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from circuitkit.data.example import Tokens
from circuitkit.models.kernels.padding import Rows
from circuitkit.models.model import Model


def pattern_in(output: Any, heads: int) -> Tensor | None:
    """Return the [row, head, query, key] pattern among a mixer's outputs, if it has one."""
    for part in output[1:] if isinstance(output, tuple | list) else ():
        is_pattern = isinstance(part, Tensor) and part.ndim == 4 and part.shape[1] == heads
        if is_pattern and part.shape[2] == part.shape[3]:
            return part
    return None


@torch.no_grad()
def visit_patterns(
    model: Model, prompts: Sequence[Tokens], visit: Callable[[int, Tensor], None]
) -> None:
    """Run prompts, padded on the right, and show `visit` each layer's number and pattern."""

    def show(layer: int, heads: int, _: Any, __: Any, output: Any) -> None:
        if (pattern := pattern_in(output, heads)) is not None:
            visit(layer, pattern)

    rows = Rows(prompts, [()] * len(prompts), model.device)
    with model.unpacked(patterns=True) as twin, contextlib.ExitStack() as stack:
        for block in model.blocks:
            if mixer := block.mixer:
                hook = partial(show, block.index, mixer.heads)
                stack.enter_context(model.modules[mixer.layout.module].register_forward_hook(hook))
        twin(input_ids=rows.tokens, use_cache=False, logits_to_keep=1)
