"""Checks that the engine makes on itself before it is trusted with a model."""

import torch
from torch import Tensor

from circuitkit.data.example import Example, Target
from circuitkit.engine.batch import Batch
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.model import Model
from circuitkit.engine.products import dtype_name
from circuitkit.engine.readout import Readout
from circuitkit.errors import InputError

PRECISION_ROWS = 8
PRECISION_TOLERANCE = 0.03
"""The largest error in the metric, as a share of the effect that is being explained."""


def _differs(found: Tensor, expected: Tensor) -> bool:
    return not (found - expected).abs().max() <= 2e-3 * expected.abs().max()


@torch.no_grad()
def check_family(model: Model) -> None:
    """Refuse a model whose family does not describe it."""
    vocabulary = model.unembedding.vocabulary
    tokens = tuple(17 * step % vocabulary for step in range(1, min(7, model.context)))
    example = Example(tokens, (*tokens[:2], 0, *tokens[3:]), (Target((0,), ()),))
    with model.exact():
        run = Experiment(model, [example], Readout.right).batch([0]).clean
        streams = model.streams(run.activations, neurons=False)
        summed = model.final_norm(streams[-1][-1])
        with model.unpacked() as twin:
            inputs = torch.tensor([tokens], device=model.device)
            stock = twin(input_ids=inputs, use_cache=False, logits_to_keep=1).logits
    block = model.blocks[0]
    faults = {
        "its logits on packed tokens differ from its own": (model.unembedding(run.hidden), stock),
        "its nodes' outputs do not sum to its residual stream": (summed, run.hidden),
        "its norms are neither LayerNorm nor RMSNorm": (
            block.norm(streams[0]),
            block.attention_norm(streams[0]),
        ),
    }
    if not stock.isfinite().all():
        raise InputError(f"{model.name} gives logits that are not finite; check its weights")
    for fault, (found, expected) in faults.items():
        if _differs(found, expected):
            raise InputError(
                f"{model.name} does not behave as the family '{model.family.name}' says: {fault}. "
                "Remove any hooks that change its activations, or describe it in a plugin."
            )


@torch.no_grad()
def _metric_at_both_ends(experiment: Experiment) -> Tensor:
    """[2, example] on the clean and the corrupted prompts; without pairs, the second is zero."""

    def values(batch: Batch) -> Tensor:
        clean = batch.metric(batch.clean.hidden)
        other = batch.metric(batch.corrupted.hidden) if experiment.paired else 0 * clean
        return torch.cat([clean, other])

    return experiment.per_example(values)


def settle_precision(experiment: Experiment) -> None:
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
