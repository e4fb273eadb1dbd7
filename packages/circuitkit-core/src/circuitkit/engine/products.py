"""The matrix products of frozen weights, on the fastest kernel that this device has."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

# torch's default float32 product (MKL) runs at under half of oneDNN's rate on AMD processors.
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device multiplies in `dtype`. Emulation is slower than float32."""
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return True
    features = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("amx_fp16",)}
    return any(torch.cpu.get_capabilities().get(feature) for feature in features[dtype])


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """float32 [..., in] times [out, in], multiplied in the weight's dtype."""
    if weight.dtype != torch.float32:
        outputs = nn.functional.linear(inputs.to(weight.dtype), weight).float()
        return outputs if bias is None else outputs.add_(bias)
    if _ONEDNN and inputs.is_cpu and inputs.numel():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        if weight.dtype != torch.float16:
            return product(gradient, weight.T), None, None
        # Small gradients would round to zero in float16.
        scale = gradient.abs().amax(-1, keepdim=True).clamp_min(1e-30)
        return product(gradient / scale, weight.T) * scale, None, None


class Projection(nn.Module):
    """Stands in for a linear layer. Inputs and outputs are float32 at any precision."""

    def __init__(self, source: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.source = source
        """[out, in] The model's own weight, in the dtype that it came in."""
        self.bias = bias
        self.cast: Tensor | None = None
        """The weight at the run's precision. Without it, each product upcasts `source`."""
        self.needed: Tensor | None = None
        """When set, only these tokens are computed, and the others come out as zeros."""

    @property
    def weight(self) -> Tensor:
        return self.source.float() if self.cast is None else self.cast

    def project(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _FrozenProduct.apply(inputs, self.weight, self.bias)
        return product(inputs, self.weight, self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.needed is None:
            return self.project(inputs)
        outputs = inputs.new_zeros(*inputs.shape[:-1], len(self.source))
        computed = self.project(inputs.index_select(-2, self.needed))
        return outputs.index_copy_(-2, self.needed, computed)
