"""Measure whether a model goes on as it does after the source's texts, or after the target's.

Take the mean next-token distribution of each set. A text's *lean* is how much nearer its own
distribution is to the target's than to the source's, in KL divergence.
"""

from collections.abc import Callable
from typing import Self

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Walk


def _next_token(batch: Batch, walk: Callable[[], Walk]) -> Tensor:
    """[example, vocabulary] probabilities."""
    return batch.readout(batch.walk(walk())).logits()[0].softmax(-1)


@attrs.frozen
class Leaning:
    """Tells the two sets apart by what the model predicts next."""

    evidence: Tensor
    """[vocabulary] The log of how much likelier each token is after the target's texts."""

    @classmethod
    def between(cls, source: Experiment, target: Experiment) -> Self:
        """Take the plain model's predictions after the texts of two experiments."""
        from_, to = (
            each.total(lambda batch: _next_token(batch, Walk).sum(0)) / len(each.examples)
            for each in (source, target)
        )
        tiny = torch.finfo(to.dtype).tiny
        return cls((to.clamp(min=tiny).log() - from_.clamp(min=tiny).log()).to(source.model.device))

    def of(self, texts: Experiment, walk: Callable[[], Walk] = Walk) -> Tensor:
        """Return each [text]'s lean. Above zero, it goes on as the target's do."""
        return texts.per_example(lambda batch: _next_token(batch, walk) @ self.evidence)
