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

from circuitkit.engine.gelu import TanhGelu
from circuitkit.engine.products import Projection
from circuitkit.errors import InputError

BOUND_TO_ORIGINAL = ("forward", "__nnsight__", "_hf_hook", "_old_forward", "_compiled_call_impl")
"""What nnsight, accelerate and torch.compile leave on a module."""


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


@functools.cache
def _overridable(norm: type) -> type:
    """A hook will not do for a norm: it would not see an input that nnsight has replaced."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        outputs = norm.forward(self, inputs)  # type: ignore[attr-defined]
        return self.rule(inputs, outputs) if self.rule else outputs

    return type(norm.__name__, (norm,), {"forward": forward, "rule": None})


def make_twin(model: Any, device: torch.device) -> Any:
    """Frozen and in eval mode. All but the linear layers' weights are float32."""
    config = copy.deepcopy(model.config)
    config.return_dict = True
    converted: dict[int, Tensor] = {}

    def convert(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if id(tensor) not in converted:  # tied weights stay tied
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            converted[id(tensor)] = tensor.detach().to(device, dtype)
        return converted[id(tensor)]

    def mirror(module: Any) -> nn.Module:
        twin: Any
        module = uncompiled(module)
        if type(module) in (nn.Linear, Conv1D):
            is_unembedding = module is model.get_output_embeddings()
            weight = convert(module.weight) if is_unembedding else module.weight.detach().to(device)
            twin = Projection(weight.T if type(module) is Conv1D else weight, convert(module.bias))
        elif isinstance(module, nn.Linear):
            raise InputError(
                f"The model has {type(module).__name__} layers. Load it without quantization, "
                "and merge any adapter into its weights."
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
                _parameters={k: convert(v) for k, v in module._parameters.items()},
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
