"""The matrix products of frozen weights, on the fastest kernel that this device has."""

import contextlib
import functools
import platform
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

# torch's default float32 product (MKL) runs at under half of oneDNN's rate on AMD processors.
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype as a config spells it."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Say whether the device multiplies in `dtype`. Emulation is slower than float32."""
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return True
    features = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("amx_fp16",)}
    return any(torch.cpu.get_capabilities().get(feature) for feature in features[dtype])


def narrows(precision: torch.dtype, device: torch.device) -> bool:
    """Say whether work between the large products runs at their precision too.

    On a GPU such work is bound by memory. float16 would lose small gradients.
    """
    return device.type == "cuda" and precision == torch.bfloat16


def _product_here(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    flat = inputs.reshape(-1, inputs.shape[-1])
    rows, takes_bias = len(flat), weight.dtype == dtype
    fused = bias.to(flat.device, dtype) if takes_bias and bias is not None else None
    if _ONEDNN and flat.is_cpu and is_native(weight.dtype, flat.device):
        # oneDNN sizes its tiles by the factors of the row count, and an odd one costs up to 30%.
        if rows > 64 and rows % 16 and not weight.is_mkldnn:
            flat = flat.new_empty(rows + -rows % 16, flat.shape[1], dtype=weight.dtype)
            flat[:rows], flat[rows:] = inputs.reshape(rows, -1), 0
        outputs = torch.ops.mkldnn._linear_pointwise(
            flat.to(weight.dtype), weight, fused, "none", [], ""
        )[:rows]
    elif flat.is_cuda and dtype == torch.float32 and not takes_bias:
        outputs = torch.mm(flat.detach().to(weight.dtype), weight.T, out_dtype=dtype)
    else:
        outputs = nn.functional.linear(flat.to(weight.dtype), weight, fused)
    if not takes_bias:
        outputs = outputs.to(dtype) if bias is None else outputs.to(dtype).add_(bias)
    # Not a view, so that the result can be changed in place under autograd.
    return outputs.view(*inputs.shape[:-1], weight.shape[0]).detach()


def product(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    """Multiply [..., in] by [out, in] in the weight's dtype.

    The result is in `dtype` and on `device`, which by default is that of the inputs.
    """
    device = device or inputs.device
    if weight.is_cpu and device.type != "cpu":  # offloaded: copying is faster than multiplying
        weight = weight.to(device)
    if inputs.device != weight.device:
        inputs = inputs.to(weight.dtype).to(weight.device)
    if weight.device == device:
        return _product_here(inputs, weight, bias, dtype)
    outputs = _product_here(inputs, weight, None, weight.dtype).to(device).to(dtype)
    return outputs if bias is None else outputs.add_(bias.to(device))


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply [batch, m, k] by [batch, k, n] in their dtype, and return float32."""
    if left.dtype == torch.float32 or not left.is_cuda:
        return torch.bmm(left, right).float()
    return torch.bmm(left, right, out_dtype=torch.float32)


@attrs.frozen
class Weight:
    """An [out, in] matrix, ready for products in both directions."""

    forward: Tensor
    backward: Tensor
    dtype: torch.dtype

    @classmethod
    def lazy(cls, matrix: Tensor, dtype: torch.dtype) -> "Weight":
        """Hold no copy, so that each product makes its own cast."""
        return cls(matrix, matrix.T, dtype)

    @classmethod
    def cast(cls, matrix: Tensor, dtype: torch.dtype, pack: bool) -> "Weight":
        """Cast once. `pack` lays it out for oneDNN: twice the memory, for a sixth more speed."""
        matrix = matrix.to(dtype)
        if pack and _ONEDNN and matrix.is_cpu and is_native(dtype, matrix.device):
            reorder = torch.ops.mkldnn._reorder_linear_weight
            return cls(reorder(matrix, 512), reorder(matrix.T, 512), dtype)
        return cls.lazy(matrix, dtype)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Weight, *bias_and_place: Any) -> Tensor:
        ctx.weight, ctx.place = weight, (inputs.dtype, inputs.device)
        return product(inputs, weight.forward.to(weight.dtype), *bias_and_place)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, constants = ctx.weight.backward.to(ctx.weight.dtype), (None,) * 4
        if matrix.dtype != torch.float16:
            return product(gradient, matrix, None, *ctx.place), *constants
        # Small gradients would round to zero in float16.
        scale = gradient.abs().amax(-1, keepdim=True).clamp_min(1e-30)
        scaled = product(gradient / scale, matrix, None, *ctx.place)
        return scaled * scale.to(scaled.device), *constants


@attrs.frozen
class Needed:
    """The tokens of a pass that its last block has to compute."""

    tokens: Tensor
    of: int

    def among(self, count: int) -> Tensor:
        """Return their places among `count` rows, which are the pass's copies end to end."""
        starts = torch.arange(0, count, self.of, device=self.tokens.device)
        return (starts[:, None] + self.tokens).flatten()


class Projection(nn.Module):
    """The twin's linear layer. Its outputs are float32 at any precision, unless it `is_inner`."""

    def __init__(self, source: Tensor, bias: Tensor | None, device: torch.device) -> None:
        super().__init__()
        self.device = device
        """Where its inputs and outputs are."""
        self.source = source
        """[out, in] The model's own weight, in the dtype that it came in and perhaps elsewhere."""
        self.bias = bias
        self.ready = Weight.lazy(source, torch.float32)
        """The weight at the run's precision."""
        self.needed: Needed | None = None
        """When set, only these tokens are computed, and the others come out as zeros."""
        self.is_inner = False
        """When set, only its MLP sees its outputs, so they stay where and as they were computed."""

    def matrix(self) -> Tensor:
        """Return the [out, in] weight in float32, on `device`."""
        return self.source.to(self.device).float()

    @functools.cached_property
    def weight(self) -> Tensor:
        """`matrix`, for a module that multiplies by its child's weight and does not call it."""
        return self.matrix()

    @property
    def in_features(self) -> int:
        """The width of its input."""
        return self.source.shape[1]

    def reads(self, units: int) -> Tensor:
        """Say for each of `units` equal groups of inputs whether any weight on it is not zero."""
        return self.source.any(0).view(units, -1).any(1).cpu()

    def project(self, inputs: Tensor) -> Tensor:
        """Apply it to every token."""
        return self._product(inputs, torch.float32, self.device)

    def _product(self, inputs: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        if inputs.requires_grad:
            return _FrozenProduct.apply(inputs, self.ready, self.bias, dtype, device)
        return product(inputs, self.ready.forward.to(self.ready.dtype), self.bias, dtype, device)

    def _inner_product(self, inputs: Tensor) -> Tensor:
        device = self.device if self.source.is_cpu else self.source.device
        dtype = self.ready.dtype if narrows(self.ready.dtype, device) else torch.float32
        return self._product(inputs, dtype, device)

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply it to the tokens that are `needed`."""
        if self.needed is None:
            return self._inner_product(inputs) if self.is_inner else self.project(inputs)
        flat = inputs.flatten(0, -2)
        outputs = flat.new_zeros(len(flat), len(self.source), dtype=torch.float32)
        rows = self.needed.among(len(flat))
        if len(rows):
            outputs = outputs.index_copy_(0, rows, self.project(flat.index_select(0, rows)))
        return outputs.unflatten(0, inputs.shape[:-1])


@contextlib.contextmanager
def default_torch_modes() -> Iterator[None]:
    """Suspend a caller's autocast and inference mode: the engine sets its own precision."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device, enabled=False),
    ):
        yield
