"""Run the user's own model, as the truth that the engine is checked against."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

HALF = (torch.bfloat16, torch.float16)


class _InFloat32(TorchFunctionMode):
    """Keeps activations in float32 and on one device, converting each weight as it is used.

    Rounding in half precision would otherwise hide a fault, or pass for one.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def _converted(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32 if tensor.dtype in HALF else tensor.dtype)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding:  # only the rows looked up are converted
            tokens, table, *rest = args
            return self._converted(function(tokens.to(table.device), table, *rest, **kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        dtypes, devices = {t.dtype for t in tensors}, {t.device for t in tensors}
        is_mixed = len(devices) > 1 or (torch.float32 in dtypes and not dtypes.isdisjoint(HALF))
        if is_mixed and not any(t.is_meta for t in tensors):
            args, kwargs = tree_map_only(Tensor, self._converted, (args, kwargs))
        return function(*args, **kwargs)


@contextlib.contextmanager
def _as_published(stock: Any) -> Iterator[None]:
    """For a moment, without dropout and with an attention function that leaves nothing out."""
    config, training = stock.config, [module for module in stock.modules() if module.training]
    implementation, return_dict = config._attn_implementation, config.return_dict
    config.return_dict = True
    # Flash attention takes no float32, and sdpa ignores a soft cap.
    if implementation != "sdpa" or getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"
    for module in training:
        module.training = False
    try:
        yield
    finally:
        config._attn_implementation, config.return_dict = implementation, return_dict
        for module in training:
            module.training = True


@torch.no_grad()
def own_logits(stock: Any, tokens: Tensor) -> Tensor:
    """Return the [row, vocabulary] logits after [row, position] tokens, on their device."""
    with _as_published(stock), _InFloat32(tokens.device):
        output = stock(input_ids=tokens, use_cache=False, logits_to_keep=1)
    return output.logits[:, -1].to(tokens.device, torch.float32)
