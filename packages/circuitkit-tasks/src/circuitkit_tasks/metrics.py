"""The built-in metrics. Each returns [copy, read], and higher is better."""

from torch import Tensor

from circuitkit import Readout, divergence


def logit_diff(readout: Readout) -> Tensor:
    """Return the answer's logit minus the foil's. Sets of them are pooled."""
    return readout.right() - readout.wrong()


def prob_diff(readout: Readout) -> Tensor:
    """Return the answer's probability minus the foil's."""
    total = readout.logits().logsumexp(-1)
    return (readout.right() - total).exp() - (readout.wrong() - total).exp()


def logprob(readout: Readout) -> Tensor:
    """Return the answer's log-probability."""
    return readout.log_probability()


def negative_kl(readout: Readout) -> Tensor:
    """Return minus the KL divergence from the whole model's prediction."""
    return -divergence(readout.clean_logits(), readout.logits())


def accuracy(readout: Readout) -> Tensor:
    """Return 1 where the answer beats the foil, and 0 elsewhere."""
    return (logit_diff(readout) > 0).float()
