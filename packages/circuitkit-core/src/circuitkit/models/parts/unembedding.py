"""From the final norm's output to logits."""

import attrs
import torch
from torch import Tensor

from circuitkit.models.kernels.products import Projection


@attrs.frozen
class Unembedding:
    """The output embedding, with the factor and the soft cap that some models put on logits."""

    projection: Projection
    vocabulary: int
    """How many tokens it scores. Some models pad the projection past that."""
    scale: float
    cap: float | None

    def _finished(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else self.scale * logits
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Turn [..., d_model] into [..., vocabulary] logits."""
        return self._finished(self.projection.project(hidden)[..., : self.vocabulary])

    def at(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return the [copy, read, k] logits of only these [read, k] tokens."""
        hidden = hidden.to(self.projection.ready.dtype).float()  # as all the logits round it
        logits = torch.einsum("crd,rkd->crk", hidden, self.projection.source[tokens])
        bias = self.projection.bias
        return self._finished(logits if bias is None else logits + bias[tokens])
