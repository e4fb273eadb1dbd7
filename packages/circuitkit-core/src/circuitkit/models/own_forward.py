"""Run the user's own model, as the truth that the engine is checked against."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

HALF = (torch.bfloat16, torch.float16)
PART = 2**22
"""The most weights that are converted at once. An unembedding in float32 may take gigabytes."""
CASTS = (Tensor.to, Tensor.type, Tensor.type_as)


class _InFloat32(TorchFunctionMode):
    """Keeps activations in float32 and on one device, converting each weight as it is used.

    Rounding in half precision would otherwise hide a fault, or pass for one.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def _converted(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32 if tensor.dtype in HALF else tensor.dtype)

    def _linear_in_parts(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        inputs, parts = self._converted(inputs), weight.split(PART // weight.shape[1])
        outputs = torch.cat([inputs @ self._converted(part).T for part in parts], -1)
        return outputs if bias is None else outputs + self._converted(bias)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding:  # only the rows looked up are converted
            tokens, table, *rest = args
            return self._converted(function(tokens.to(table.device), table, *rest, **kwargs))
        is_large = function is torch.nn.functional.linear and args[1:] and args[1].numel() > PART
        if is_large and args[1].dtype in HALF and not kwargs and not args[1].is_meta:
            return self._linear_in_parts(*args)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        dtypes, devices = {t.dtype for t in tensors}, {t.device for t in tensors}
        is_mixed = len(devices) > 1 or (torch.float32 in dtypes and not dtypes.isdisjoint(HALF))
        if is_mixed and not any(t.is_meta for t in tensors):
            args, kwargs = tree_map_only(Tensor, self._converted, (args, kwargs))
        result = function(*args, **kwargs)
        if function in CASTS and args[0].dtype == torch.float32 and result.dtype in HALF:
            return args[0].to(result.device)
        return result


def whole_attention(config: Any) -> str:
    """Name transformers' attention function for this model that leaves nothing out.

    Flash attention takes no float32, and sdpa ignores a soft cap.
    """
    is_capped = getattr(config, "attn_logit_softcapping", None)
    return "sdpa" if config._attn_implementation == "sdpa" and not is_capped else "eager"


def configs_of(model: Any) -> list[Any]:
    """Return a model's config, and those of its parts."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(c): c for c in configs if hasattr(c, "_attn_implementation")}.values())


@contextlib.contextmanager
def as_published(stock: Any, device: torch.device) -> Iterator[None]:
    """For a moment, run the model in float32, with no dropout and on its plainest code."""
    with contextlib.ExitStack() as stack:

        def meanwhile(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)

        for config in configs_of(stock):
            meanwhile(config, "return_dict", True)
            meanwhile(config, "_attn_implementation_internal", whole_attention(config))
            meanwhile(config, "_experts_implementation_internal", "eager")
        for module in stock.modules():
            if module.training:
                meanwhile(module, "training", False)
        stack.enter_context(torch.no_grad())
        if any(w.dtype in HALF or w.device != device for w in stock.parameters()):
            stack.enter_context(_InFloat32(device))
        yield


def own_logits(stock: Any, tokens: Tensor) -> Tensor:
    """Return the [row, vocabulary] logits after [row, position] tokens, on their device."""
    with as_published(stock, tokens.device):
        output = stock(input_ids=tokens, use_cache=False, logits_to_keep=1)
    return output.logits[:, -1].to(tokens.device, torch.float32)
