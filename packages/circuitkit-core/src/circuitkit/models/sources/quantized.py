"""Turn quantized linear layers into plain ones, whichever library made them.

A layer's weight is read off by running its own forward pass on the rows of an identity matrix, one
layer at a time. That also takes in any adapter that sits on the layer.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from circuitkit.errors import InputError
from circuitkit.models.kernels.memory import free_bytes

QUANTIZED = (
    "{} is quantized. Its rounded weights are used, written out in full, and its activations are "
    "not rounded."
)
ROWS_AT_ONCE = 2048
TOLERANCE = 0.1
"""How far a layer's own output may lie from the plain one's. Some also round their inputs."""


def _is_plain(weight: Tensor) -> bool:
    """Narrower weights mean nothing without their scales."""
    is_ordinary = type(weight) in (Tensor, nn.Parameter) and type(weight.data) is Tensor
    return is_ordinary and weight.is_floating_point() and weight.dtype.itemsize > 1


def _is_quantized(module: nn.Module) -> bool:
    weights = (*module.parameters(), *(b for n, b in module.named_buffers() if "weight" in n))
    has_scheme = any("quantization_scheme" in vars(part) for part in module.modules())
    return has_scheme or not all(map(_is_plain, weights))


def quantized_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost linear layers that hold quantized weights, with their paths."""
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        if _is_quantized(module):
            yield path, module
        return
    own = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
    if not all(map(_is_plain, own)):
        raise InputError(
            f"{path} is quantized and is not a linear layer. Give the model by name, or load it "
            "with `dequantize=True` in its quantization config."
        )
    for name, child in module.named_children():
        yield from quantized_layers(child, f"{path}.{name}".lstrip("."))


def _runnable(layer: Any) -> Any:
    """A layer of compressed-tensors cannot run until it is unpacked, which is done on a copy."""
    if not any("quantization_scheme" in vars(part) for part in layer.modules()):
        return layer
    from compressed_tensors.compressors import decompress_module

    layer = copy.deepcopy(layer)
    for part in layer.modules():
        if scheme := vars(part).get("quantization_scheme"):
            if part.quantization_status == "compressed":
                decompress_module(part)
            scheme.input_activations = scheme.output_activations = None
    return layer


def _outputs(layer: Any, inputs: Tensor) -> Tensor:
    """Unless its inputs ask for a gradient, bitsandbytes may repack a layer and round it more."""
    return layer(inputs.detach().requires_grad_()).float()


def _measured(layer: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """The [out, in] weight and the bias. `like` has the dtype and device that the layer takes."""
    width = layer.in_features
    has_bias = getattr(layer, "bias", None) is not None
    bias = layer.bias.detach() if has_bias else None
    if "quantization_scheme" in vars(layer) and not layer._modules:  # unpacked, and so exact
        return layer.weight.detach(), bias
    # Large inputs, since a bias would take the low bits of a small weight.
    size = 64.0 if has_bias else 1.0
    offset, parts = _outputs(layer, like.new_zeros(1, width)), []
    for start in range(0, width, ROWS_AT_ONCE):
        rows = like.new_zeros(min(ROWS_AT_ONCE, width - start), width)
        rows.diagonal(start).fill_(size)
        parts.append(((_outputs(layer, rows) - offset) / size).to(like.dtype))
    return torch.cat(parts).T.contiguous(), bias


def _plain_layer(path: str, layer: Any, dtype: torch.dtype) -> nn.Linear:
    device = next(iter((*layer.parameters(), *layer.buffers()))).device
    draws = torch.Generator().manual_seed(0)
    probe = torch.randn(8, layer.in_features, generator=draws).to(device, dtype)
    try:
        layer = _runnable(layer)
        expected = _outputs(layer, probe)
        weight, bias = _measured(layer, probe)
        found = nn.functional.linear(probe.float(), weight.float()) + (0 if bias is None else bias)
    except RuntimeError as error:
        raise InputError(f"{path} is quantized, and cannot be run here: {error}") from error
    if not (found - expected).norm() <= TOLERANCE * expected.norm():
        raise InputError(f"{path} is quantized, and does not act as a linear layer")
    if weight.nbytes > free_bytes(device) // 8:  # the rest are brought over as they are needed
        weight = weight.cpu()
    plain = nn.Linear(layer.in_features, layer.out_features, bias is not None, device="meta")
    plain.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    if bias is not None:
        plain.bias = nn.Parameter(bias.to(weight.device, dtype), requires_grad=False)
    return plain


@torch.no_grad()
def dequantized(model: Any) -> Any:
    """Return a copy that has plain linear layers, and shares all other weights with the model."""
    dtype = model.get_input_embeddings().weight.dtype
    same: dict[int, Any] = {id(t): t for t in (*model.parameters(), *model.buffers())}
    for path, layer in quantized_layers(model):
        same[id(layer)] = _plain_layer(path, layer, dtype)
    plain = copy.deepcopy(model, same | {id(getattr(model, "hf_quantizer", None)): None})
    if unpacking := vars(plain).pop("ct_decompress_hook", None):
        unpacking.remove()
    for owner in (plain, plain.config):
        for key in ("hf_quantizer", "is_quantized", "quantization_method", "quantization_config"):
            vars(owner).pop(key, None)
    # Saving would otherwise try to undo the quantizer's conversions.
    for key in ("is_loaded_in_4bit", "is_loaded_in_8bit", "_weight_conversions"):
        vars(plain).pop(key, None)
    return plain
