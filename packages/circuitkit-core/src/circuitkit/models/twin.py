"""A second module tree over a model's weights, which the engine is free to change.

The user's model is never touched, so there is nothing to undo after a run or an error. The twin
keeps the stock classes, except for linear layers and one slow activation.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from circuitkit.errors import InputError
from circuitkit.models.kernels.gelu import TanhGelu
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
    return type(module).__name__.endswith("Norm")


@functools.cache
def _overridable(norm: type) -> type:
    """A hook will not do for a norm: it would not see an input that nnsight has replaced."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        outputs = norm.forward(self, inputs)  # type: ignore[attr-defined]
        return self.rule(inputs, outputs) if self.rule else outputs

    return type(norm.__name__, (norm,), {"forward": forward, "rule": None})


def _is_plain(weight: Tensor) -> bool:
    """Narrower weights mean nothing without their scales."""
    return weight.is_floating_point() and weight.dtype.itemsize > 1


def make_twin(model: Any, device: torch.device) -> Any:
    """Return the twin, frozen and in eval mode.

    All but the linear layers' weights are float32 and on `device`. A spread model's stay in place.
    """
    config = copy.deepcopy(model.config)
    config.return_dict = True
    converted: dict[int, tuple[Tensor, Tensor]] = {}
    spread = is_spread(model)

    def convert(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if id(tensor) not in converted:  # tied weights stay tied
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            # The original is held too, or a fetched one's id could be used again.
            converted[id(tensor)] = tensor, tensor.detach().to(device, dtype)
        return converted[id(tensor)][1]

    def mirror(module: Any) -> nn.Module:
        twin: Any
        module = uncompiled(module)
        weights = own_weights(module)
        if type(module) in (nn.Linear, Conv1D) and _is_plain(weights["weight"]):
            weight = weights["weight"]
            if module is model.get_output_embeddings():
                weight = convert(weight)
            weight = weight.detach() if spread else weight.detach().to(device)
            matrix = weight.T if type(module) is Conv1D else weight
            twin = Projection(matrix, convert(weights["bias"]), device)
        elif isinstance(module, nn.Linear | Conv1D):
            raise InputError(
                f"The model has {type(module).__name__} layers in {weights['weight'].dtype}. Load "
                "it without quantization, and merge any adapter into its weights."
            )
        elif type(module) in (NewGELUActivation, GELUTanh):
            twin = TanhGelu()
        else:
            # Only through `vars`: a wrapper module may pass attributes on to the user's own.
            kind: Any = type(module)
            twin = object.__new__(_overridable(kind) if is_norm(module) else kind)
            vars(twin).update({k: v for k, v in vars(module).items() if k not in BOUND_TO_ORIGINAL})
            vars(twin).update(
                training=False,
                _parameters={k: convert(v) for k, v in weights.items()},
                _buffers={k: convert(v) for k, v in module._buffers.items()},
                _modules={k: mirror(v) for k, v in module.named_children()},
            )
            if vars(twin).get("config") is model.config:
                vars(twin)["config"] = config
        for name, hooks in vars(module).items():
            if name.startswith("_forward_"):
                vars(twin)[name] = copy.copy(hooks)
        return twin

    return mirror(model)
