"""From the final norm's output to logits."""

import attrs
import torch
from torch import Tensor

from circuitkit.models.kernels.products import Projection


@attrs.frozen
class Unembedding:
    """The output embedding, with the soft cap that some models put on their logits."""

    projection: Projection
    cap: float | None

    @property
    def vocabulary(self) -> int:
        """How many tokens it scores."""
        return len(self.projection.source)

    def _capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Turn [..., d_model] into [..., vocabulary] logits."""
        return self._capped(self.projection.project(hidden))

    def at(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return the [copy, read, k] logits of only these [read, k] tokens."""
        logits = torch.einsum("crd,rkd->crk", hidden, self.projection.source[tokens])
        bias = self.projection.bias
        return self._capped(logits if bias is None else logits + bias[tokens])
