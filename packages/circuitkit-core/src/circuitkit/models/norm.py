"""A LayerNorm or RMSNorm as a formula, for the edge code, which needs its Jacobian."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn


@attrs.frozen
class Norm:
    """y = gain · x̂ + bias, where x̂ is x, perhaps centred, over its root mean square."""

    gain: Tensor
    bias: Tensor
    eps: float
    centred: bool

    @classmethod
    def of(cls, module: Any, d_model: int, device: torch.device) -> "Norm":
        """Measure the formula from a module, since families store the gain in different ways."""
        ones = torch.ones(d_model, device=device)
        eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        bias = module(0 * ones)
        plain = cls(ones, bias, eps, centred=torch.equal(module(ones), bias))
        probe = ones.clone()
        probe[::2] = -1
        return attrs.evolve(plain, gain=(module(probe) - bias) / plain.standardize(probe)[0])

    def __call__(self, stream: Tensor) -> Tensor:
        """Apply the norm to [..., d_model] values."""
        if self.centred:
            return nn.functional.layer_norm(stream, self.gain.shape, self.gain, self.bias, self.eps)
        return nn.functional.rms_norm(stream, self.gain.shape, self.gain, self.eps)

    def unit(self, stream: Tensor) -> Tensor:
        """Return x̂ alone, in one fused step."""
        normalize: Any = nn.functional.layer_norm if self.centred else nn.functional.rms_norm
        return normalize(stream, self.gain.shape, eps=self.eps)

    def centre(self, values: Tensor) -> Tensor:
        """Subtract the mean over d_model, if this norm does."""
        return values - values.mean(-1, keepdim=True) if self.centred else values

    def standardize(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [..., d_model] x̂, and the [..., 1] reciprocal of the scale that made it."""
        stream = self.centre(stream)
        inverse_scale = (stream.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return stream * inverse_scale, inverse_scale

    def push(self, change: Tensor, stream: Tensor, frozen: bool = False) -> Tensor:
        """Return the output's first-order response to `change`, at the input `stream`."""
        unit, inverse_scale = self.standardize(stream)
        along = 0 if frozen else (change * unit).mean(-1, keepdim=True)
        return self.gain * inverse_scale * (self.centre(change) - unit * along)
