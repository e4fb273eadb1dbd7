"""Points inside a block at which a method can change the forward or the backward pass."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from circuitkit.models.block import Block
from circuitkit.models.kernels.attention import Attention
from circuitkit.models.kernels.products import Projection
from circuitkit.models.norm import Norm


class Overrides:
    """Subclass it. Each method gets what the model computed, and returns what to go on with."""

    freezes_norms = False
    """Treat every norm's scale as a constant in the backward pass."""

    def norm(self, norm: Norm, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return a norm's output."""
        if not self.freezes_norms:
            return outputs
        return norm.gain * norm.centre(inputs) * norm.standardize(inputs.detach())[1] + norm.bias

    def linear(self, outputs: Tensor, bias: Tensor | None, in_mlp: bool) -> Tensor:
        """Return a projection's output, which has `bias` in it already."""
        return outputs

    def activation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return the output of an MLP's activation function."""
        return outputs

    def gate(self, product: Tensor, activated: Tensor, linear: Tensor) -> Tensor:
        """Return a gated MLP's hidden units. `product` is `activated * linear`."""
        return product

    def attention(self, attention: Attention) -> Tensor:
        """Return the heads' [copy, token, head, d_head] values."""
        return attention.fused()

    def block(self, stream: Tensor) -> Tensor:
        """Return the residual stream that leaves a block."""
        return stream


def _install(overrides: Overrides, block: Block) -> Iterator[Any]:
    latest: dict[str, Tensor] = {}

    def linear(module: Projection, _: Any, outputs: Tensor) -> Tensor:
        latest["linear"] = overrides.linear(
            outputs, module.bias, module in (*block.w_up, block.w_down)
        )
        return latest["linear"]

    def activation(_: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        latest["activated"] = overrides.activation(inputs[0], outputs)
        return latest["activated"]

    def gate(_: Any, inputs: tuple[Tensor]) -> Tensor:
        # The up projection runs last, or is the second half of a fused one.
        up = latest.pop("linear")[..., -inputs[0].shape[-1] :]
        return overrides.gate(inputs[0], latest.pop("activated"), up)

    for projection in (*block.w_qkv, block.w_o, *block.w_up, block.w_down):
        yield projection.register_forward_hook(linear)
    yield block.activation.register_forward_hook(activation)
    if sum(len(part.source) for part in block.w_up) > block.w_down.source.shape[1]:
        yield block.w_down.register_forward_pre_hook(gate)
    yield block.whole._module.register_forward_hook(lambda _, __, out: overrides.block(out))


@contextlib.contextmanager
def overriding(
    overrides: Overrides | None, blocks: Sequence[Block], norms: dict[Any, Norm]
) -> Iterator[None]:
    """Apply the overrides meanwhile. They are plain hooks, as their order differs by family."""
    with contextlib.ExitStack() as stack:
        if overrides is not None:
            for block in blocks:
                for handle in _install(overrides, block):
                    stack.enter_context(handle)
            for module, norm in norms.items():
                module.rule = functools.partial(overrides.norm, norm)
                stack.callback(setattr, module, "rule", None)
        yield
