"""A second module tree over a model's weights, which the engine is free to change.

The user's model is never touched, so there is nothing to undo after a run or an error. The twin
keeps the stock classes, except for linear layers, experts and one slow activation.
"""

import copy
import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from circuitkit.errors import InputError
from circuitkit.models.kernels.experts import Experts, is_experts, weight_names
from circuitkit.models.kernels.gelu import TanhGelu, is_tanh_gelu
from circuitkit.models.kernels.products import Projection

BOUND_TO_ORIGINAL = (
    "forward",
    "__nnsight__",
    "_hf_hook",
    "_old_forward",
    "_compiled_call_impl",
    "to",
    "cuda",
)
"""What nnsight, accelerate and torch.compile leave on a module."""
LIBRARIES = ("accelerate", "nnsight", "torch", "transformers")


def uncompiled(module: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or else this one."""
    return getattr(module, "_orig_mod", module)


def is_spread(model: Any) -> bool:
    """Say whether a model's weights lie on several devices, or some are offloaded."""
    devices = {weight.device for weight in model.parameters()}
    return len(devices) > 1 or torch.device("meta") in devices


def main_device(model: Any) -> torch.device:
    """Return where a model's activations should be: on the first accelerator that it uses."""
    mapped = getattr(model, "hf_device_map", {}).values()
    devices = [torch.device(place) for place in mapped if place != "disk"]
    devices += [weight.device for weight in model.parameters()]
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def own_weights(module: nn.Module) -> dict[str, Any]:
    """Return a module's parameters and not its children's, fetching any that are offloaded."""
    if not any(weight.is_meta for weight in module.parameters(recurse=False)):
        return module._parameters
    if not hasattr(module, "_hf_hook"):
        raise InputError("The model has weights on the meta device; load them first")
    from accelerate.utils import align_module_device

    with align_module_device(module, "cpu"):
        return {k: None if v is None else v.detach() for k, v in module._parameters.items()}


def attachments(model: nn.Module) -> dict[str, list[Any]]:
    """Return by module the hooks and replaced `forward`s that are the user's, not a library's."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    for_all = (getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)
    found = {"every module": [hook for hooks in for_all for hook in hooks.values()]}
    for name, module in model.named_modules():
        found[name] = [hook for k in kinds for hook in getattr(module, f"_{k}_hooks").values()]
        found[name] += [vars(module)["forward"]] if "forward" in vars(module) else []
    own = {name: [f for f in each if _home(f) not in LIBRARIES] for name, each in found.items()}
    return {name: functions for name, functions in own.items() if functions}


def _home(function: Any) -> str:
    """The package that defines a function, through any `partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def is_norm(module: nn.Module) -> bool:
    """Say whether a module is a normalisation layer."""
    return "Norm" in type(module).__name__ and not module._modules


@functools.cache
def _overridable(norm: type) -> type:
    """A hook will not do for a norm: it would not see an input that nnsight has replaced."""

    def forward(self: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        own = norm.forward  # type: ignore[attr-defined]
        outputs = self.stand_in(inputs) if self.stand_in else own(self, inputs, *args, **kwargs)
        return self.rule(self.stand_in or self.formula, inputs, outputs) if self.rule else outputs

    unset = dict.fromkeys(["rule", "formula", "stand_in"])
    return type(norm.__name__, (norm,), {"forward": forward, **unset})


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that two tensors share if they are the same view of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Copies:
    """A twin's weights on its device. Each is made once, so tied weights stay tied."""

    def __init__(self, device: torch.device, earlier: "Copies | None" = None) -> None:
        """`earlier` are those of a model with which this one may share weights."""
        self.device = device
        # The original is held too, or its memory could be used again for another.
        self._made: dict[Any, tuple[Tensor, Tensor]] = {}
        self._earlier = weakref.ref(earlier) if earlier else lambda: None

    def of(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a tensor on the device and in `dtype`. It is the same memory if it can be."""
        key, earlier = (place_of(tensor), dtype), self._earlier()
        if key not in self._made:
            known = earlier and earlier._made.get(key)
            self._made[key] = known or (tensor.detach(), tensor.detach().to(self.device, dtype))
        return self._made[key][1]


class _Mirror:
    """Makes the twin of each module."""

    def __init__(self, model: Any, copies: Copies, linears: Collection[str]) -> None:
        self.copies, self.device, self.linears = copies, copies.device, linears
        self.head, self.spread = model.get_output_embeddings(), is_spread(model)
        self._configs: dict[int, Any] = {}

    def _float32(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return self.copies.of(tensor, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    def _as_it_is(self, weight: Tensor) -> Tensor:
        return weight.detach() if self.spread else self.copies.of(weight, weight.dtype)

    def _projection(self, module: nn.Module) -> Projection:
        weights = own_weights(module)
        weight = self._float32(weights["weight"]) if module is self.head else weights["weight"]
        matrix = self._as_it_is(weight.T if type(module) is Conv1D else weight)
        return Projection(matrix, self._float32(weights["bias"]), self.device)

    def _experts(self, module: Any, path: str) -> Experts:
        weights, names = own_weights(module), weight_names(module)

        def projections(name: str) -> list[Projection]:
            stacked = self._as_it_is(weights[name].mT if module.is_transposed else weights[name])
            biases = self._float32(weights[f"{name}_bias"]) if module.has_bias else None
            return [
                Projection(matrix, None if biases is None else biases[expert], self.device)
                for expert, matrix in enumerate(stacked)
            ]

        return Experts(self._copy(module, path, without=names), *map(projections, names))

    def _copy(self, module: Any, path: str, without: Collection[str] = ()) -> nn.Module:
        # Only through `vars`: a wrapper module may pass attributes on to the user's own.
        kind: Any = type(module)
        twin = object.__new__(_overridable(kind) if is_norm(module) else kind)
        vars(twin).update({k: v for k, v in vars(module).items() if k not in BOUND_TO_ORIGINAL})
        weights = {k: v for k, v in own_weights(module).items() if k not in without}
        vars(twin).update(
            training=False,
            _parameters={k: self._float32(v) for k, v in weights.items()},
            _buffers={k: self._float32(v) for k, v in module._buffers.items()},
            _modules={
                name: None if child is None else self(child, f"{path}.{name}".lstrip("."))
                for name, child in module._modules.items()
            },
        )
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(twin)["config"] = own = copy.deepcopy(config, self._configs)
            own.return_dict, own.dtype = True, torch.float32
        return twin

    def __call__(self, module: Any, path: str) -> nn.Module:
        twin: nn.Module
        module = uncompiled(module)
        if type(module) in (nn.Linear, Conv1D) or path in self.linears:
            twin = self._projection(module)
        elif is_experts(module):
            twin = self._experts(module, path)
        elif is_tanh_gelu(module):
            twin = TanhGelu()
        else:
            twin = self._copy(module, path)
        for name, hooks in vars(module).items():
            if name.startswith("_forward_"):
                vars(twin)[name] = copy.copy(hooks)
        return twin


def make_twin(model: Any, copies: Copies, linears: Collection[str]) -> Any:
    """Return the twin, frozen and in eval mode. `linears` names the layers known to be products.

    All but their weights and the experts' are float32 and on one device. A spread model's stay put.
    """
    return _Mirror(model, copies, linears)(model, "")


def sharing_copy(stock: Any) -> Any:
    """Return a model in eval mode whose parameters are its own, but view the same memory."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in stock.buffers()}
    shared |= {id(own): nn.Parameter(own.data, own.requires_grad) for own in stock.parameters()}
    return copy.deepcopy(stock, shared).eval()


def replace_weights(
    twin: Any, stock: Any, weights: Mapping[Projection, tuple[Tensor, Tensor | None]]
) -> None:
    """Point a copy of the twin's model at new [out, in] weights, and biases that are not None.

    No memory that it had is written to, since it may share that.
    """

    def replace(parameter: Tensor | None, value: Tensor | None) -> None:
        if parameter is not None and value is not None:
            parameter.data = value.detach().to(parameter).expand_as(parameter).contiguous()

    for name, part in twin.named_modules():
        if part in weights:
            module, (weight, bias) = stock.get_submodule(name), weights[part]
            replace(module.weight, weight.T if isinstance(module, Conv1D) else weight)
            replace(module.bias, bias)
        elif isinstance(part, Experts):
            module = stock.get_submodule(name)
            for key, projections in zip(weight_names(module), (part.up, part.down), strict=True):
                if new := {i: weights[p] for i, p in enumerate(projections) if p in weights}:
                    stacked, biases = getattr(module, key), getattr(module, f"{key}_bias", None)
                    replace(stacked, stacked.clone())
                    replace(biases, None if biases is None else biases.clone())
                for expert, (weight, bias) in new.items():
                    stacked[expert] = weight.T if module.is_transposed else weight
                    if biases is not None and bias is not None:
                        biases[expert] = bias
