"""Get a model ready for one job: check it at that level and length, and settle its precision."""

import torch
from torch import Tensor

from circuitkit.engine.batch import Batch
from circuitkit.engine.checks import check_experiment
from circuitkit.engine.experiment import Experiment
from circuitkit.models.kernels.products import dtype_name

PRECISION_ROWS = 8
PRECISION_TOLERANCE = 0.03
"""The largest error in the metric, as a share of the effect that is being explained."""


@torch.no_grad()
def _metric_at_both_ends(experiment: Experiment) -> Tensor:
    """[2, example] on the clean and the corrupted prompts; without pairs, the second is zero."""

    def values(batch: Batch) -> Tensor:
        clean = batch.metric(batch.clean.hidden)
        other = batch.metric(batch.corrupted.hidden) if experiment.paired else 0 * clean
        return torch.cat([clean, other])

    return experiment.per_example(values)


def make_ready(experiment: Experiment) -> None:
    """Check the model for this job, and settle its precision."""
    check_experiment(experiment)
    experiment.graph.check_rows(experiment)
    _settle_precision(experiment)


def _settle_precision(experiment: Experiment) -> None:
    """Move the model to float32 if its precision changes the metric on a few of these rows."""
    model, examples = experiment.model, experiment.examples
    if model.precision == torch.float32:
        return
    rows = examples[:: max(1, len(examples) // PRECISION_ROWS)][:PRECISION_ROWS]
    # Patching shares the prompts' starts, which makes it the cheapest way to run both.
    sample = experiment.but(examples=rows, intervention="patching", batch_size=None)
    rounded = _metric_at_both_ends(sample)
    with model.exact():
        exact = _metric_at_both_ends(sample)
    error, effect = (rounded - exact).abs().mean(), (exact[0] - exact[1]).abs().mean()
    if not error <= PRECISION_TOLERANCE * effect:
        experiment.monitor.note(
            f"Using float32: in {dtype_name(model.precision)} the metric is off by {error:.2g} on "
            f"{len(rows)} rows, against an effect of {effect:.2g}."
        )
        model.set_precision(torch.float32)
