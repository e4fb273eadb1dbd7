"""Read and write a module's input or output during a pass, as packed [copy, token, width].

The model may hold the value flat, in a tuple, or in padded rows. A tap hides which.
"""

from typing import Any, Literal

import attrs
import torch
from torch import Tensor

from circuitkit.models.kernels.attention import CurrentPass


@attrs.frozen(eq=False)
class Tap:
    """One place in the model. Taps must be used in the order in which their modules run."""

    envoy: Any
    """The module, as nnsight wraps it."""
    side: Literal["input", "output"]
    current: CurrentPass
    returns: int = 0
    """The length of the tuple that the module returns, or 0 if it returns a tensor."""
    protects: bool = False
    """Whether the model may change a value in place, so that it must be given a copy."""

    def _raw(self) -> Any:
        return getattr(self.envoy, self.side)

    def _is_padded(self, value: Tensor) -> bool:
        plan, copies = self.current.plan, self.current.copies
        return value.shape[:-1].numel() != copies * len(plan.packing.tokens)

    def packed(self, value: Tensor) -> Tensor:
        """Turn a value in the model's own layout into [copy, token, width]."""
        rows, copies = self.current.plan.rows, self.current.copies
        if rows and self._is_padded(value):
            return rows.gather(value)
        is_packed = value.ndim == 3 and len(value) == copies
        return value if is_packed else value.reshape(copies, -1, value.shape[-1])

    def unpacked(self, value: Tensor, like: Tensor) -> Tensor:
        """Undo `packed`, for a value that may have one copy only."""
        rows, copies = self.current.plan.rows, self.current.copies
        value = value.expand(copies, -1, -1) if value.shape[:-2] != (copies,) else value
        if rows and self._is_padded(like):
            value = rows.scatter(value)
        elif self.protects:
            value = value.clone()
        leading = like.shape[:-1]
        return value if value.shape[:-1] == leading else value.reshape(*leading, -1)

    def read(self) -> Tensor:
        """Return the value, in float32 and on the model's main device."""
        raw = self._raw()
        value = raw[0] if isinstance(raw, tuple | list) else raw
        return self.packed(value.to(self.current.plan.packing.tokens.device, torch.float32))

    def write(self, value: Tensor) -> None:
        """Go on with this value in its place."""
        raw = self._raw()
        if isinstance(raw, tuple | list):
            setattr(self.envoy, self.side, (self.unpacked(value, raw[0]), *raw[1:]))
        else:
            setattr(self.envoy, self.side, self.unpacked(value, raw))

    def skip(self, value: Tensor) -> None:
        """Do not run the module, and take this for its output."""
        output = self.unpacked(value, self.envoy.input).contiguous()
        self.envoy.skip((output, *[None] * (self.returns - 1)) if self.returns else output)
