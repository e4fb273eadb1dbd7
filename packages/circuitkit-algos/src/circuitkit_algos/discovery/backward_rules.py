"""EAP with other backward passes: RelP (Rezaei Jafari et al., 2025) and GIM (Edin et al., 2025).

Forward values are those of the model. Both hold norm scales constant, and halve the gradient that
enters a gated MLP's product.
"""

import torch
from torch import Tensor

from circuitkit import Attention, Experiment, Overrides, Point
from circuitkit_algos.options import Gim, Relp


def differentiated_as(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def damped(value: Tensor, factor: float) -> Tensor:
    """Return `value`, with its gradient scaled by `factor`."""
    return differentiated_as(value, factor * value)


class _Linearised(Overrides):
    freezes_norms = True

    def gate(self, product: Tensor, activated: Tensor, linear: Tensor) -> Tensor:
        return damped(product, 0.5)


class RelpRules(_Linearised):
    """The backward rules of relevance patching."""

    def __init__(self, options: Relp) -> None:
        self.options = options

    def activation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Differentiate it as a line through the origin."""
        slope = torch.where(inputs == 0, 0, outputs / inputs).detach()
        return differentiated_as(outputs, inputs * slope)

    def attention(self, attention: Attention) -> Tensor:
        """Treat the pattern as a constant, if the attention rule is on."""
        if not self.options.attention_rule:
            return attention.fused()
        pattern = attention.scores(attention.query, attention.key).softmax(-1)
        return attention.mix(pattern.detach(), attention.value)


class GimRules(_Linearised):
    """The backward rules of GIM."""

    def __init__(self, options: Gim) -> None:
        self.temperature = options.temperature

    def attention(self, attention: Attention) -> Tensor:
        """Soften the softmax's gradient, and share it among query, key and value."""
        scores = attention.scores(damped(attention.query, 0.25), damped(attention.key, 0.25))
        # The Jacobian is that of a softmax at this temperature, with no further factor.
        softened = self.temperature * (scores / self.temperature).softmax(-1)
        return attention.mix(
            differentiated_as(scores.softmax(-1), softened), damped(attention.value, 0.5)
        )


def relp(experiment: Experiment, options: Relp) -> Tensor:
    """Score by attribution patching under `RelpRules`."""
    return experiment.mean(lambda batch: batch.attribution([Point(overrides=RelpRules(options))]))


def gim(experiment: Experiment, options: Gim) -> Tensor:
    """Score by attribution patching under `GimRules`."""
    return experiment.mean(lambda batch: batch.attribution([Point(overrides=GimRules(options))]))
