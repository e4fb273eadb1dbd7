"""An algorithm and a metric."""

from torch import Tensor

from circuitkit import Batch, Experiment, Readout
from circuitkit_example import NormOptions


def change_norm(experiment: Experiment, options: NormOptions) -> Tensor:
    """Score each component by the size of its Δ."""

    def total(batch: Batch) -> Tensor:
        return batch.total([change.abs() ** options.power for change in batch.delta])

    return experiment.but(everywhere=True).mean(total) ** (1 / options.power)


def answer_logit(readout: Readout) -> Tensor:
    """Return the answer's logit, whatever the foil's is."""
    return readout.right()
