"""Checks that the engine makes on itself before it is trusted with a model.

At load, a few tokens go through the engine and through the model's own forward pass. What those
cannot show is checked when a job first needs it: an attention window, and each level's own.
"""

import torch
from torch import Tensor

from circuitkit.data.example import Example, Target
from circuitkit.engine.batch import Batch
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readout import Readout
from circuitkit.errors import InputError
from circuitkit.models.kernels.products import dtype_name
from circuitkit.models.model import Model
from circuitkit.models.own_forward import own_logits
from circuitkit.plugins.offers import Level
from circuitkit.plugins.registry import registry

PROBE_TOKENS = 6
TOLERANCE = 5e-3
"""The largest difference that passes as rounding, as a share of the largest value."""
PRECISION_ROWS = 8
PRECISION_TOLERANCE = 0.03
"""The largest error in the metric, as a share of the effect that is being explained."""


def _probe(model: Model, length: int = PROBE_TOKENS, stride: int = 17) -> Example:
    """A pair of arbitrary prompts that differ in their third token."""
    vocabulary = model.unembedding.vocabulary
    tokens = tuple(stride * (step + 1) % vocabulary for step in range(min(length, model.context)))
    return Example(tokens, (*tokens[:2], 0, *tokens[3:]), (Target((1,), (2,)),))


def require_close(
    model: Model, found: Tensor, expected: Tensor, fault: str, tolerance: float = TOLERANCE
) -> None:
    """Refuse the model, naming `fault`, unless two results agree to rounding."""
    if not (found - expected).abs().max() <= tolerance * expected.abs().max():
        raise InputError(
            f"{model.name} does not behave as the family '{model.family.name}' says: {fault}. "
            "Remove any hook or replaced `forward` that changes its activations, or describe it "
            "in a plugin."
        )


def _check_logits(model: Model, batch: Batch) -> None:
    tokens = torch.tensor([example.clean for example in batch.examples], device=model.device)
    expected, found = own_logits(model.stock, tokens), model.unembedding(batch.clean.hidden)[0]
    if not expected.isfinite().all():
        raise InputError(f"{model.name} gives logits that are not finite; check its weights")
    # An offset changes no probability, and a large one would loosen the tolerance.
    offset = expected.mean(-1, keepdim=True)
    fault = f"on {tokens.shape[1]:,} tokens, its own logits differ from the engine's"
    require_close(model, found - offset, expected - offset, fault)
    model.checked_length = tokens.shape[1]


def check_sum(batch: Batch, parts: str) -> None:
    """Refuse a model whose sites' values do not add up to its residual stream."""
    model = batch.model
    summed = model.final_norm(batch.clean_streams[-1][batch.plan.packing.reads])
    fault = f"its {parts}' outputs do not sum to its residual stream"
    require_close(model, summed, batch.clean.hidden[0], fault)


@torch.no_grad()
def check_family(model: Model) -> None:
    """Refuse a model whose family does not describe it."""
    examples, block = [_probe(model), _probe(model, stride=29)], model.blocks[0]
    with model.exact():
        batch = Experiment(model, examples, Readout.right).batch([0, 1])
        _check_logits(model, batch)
        check_sum(batch, "nodes")
    stream, fault = batch.clean_streams[0], "its norms are neither LayerNorm nor RMSNorm"
    require_close(model, block.norm(stream), block.attention_norm(stream), fault)


def _contrast(readout: Readout) -> Tensor:
    return readout.right() - readout.wrong()


def _shortest_window(model: Model) -> float:
    sizes = (
        size
        for key, size in model.twin.config.to_dict().items()
        if ("window" in key or "chunk_size" in key) and "layers" not in key
    )
    return min((size for size in sizes if type(size) is int and size > 0), default=torch.inf)


@torch.no_grad()
def check_experiment(experiment: Experiment) -> None:
    """Refuse a model that the engine gets wrong at this level, or on prompts this long."""
    model, graph = experiment.model, experiment.graph
    longest = max(example.length for example in experiment.examples)
    with model.exact():
        if longest > max(model.checked_length, _shortest_window(model)):
            _check_logits(model, Experiment(model, [_probe(model, longest)], _contrast).batch([0]))
        if graph not in model.checked_levels:
            probe = Experiment(
                model,
                [_probe(model)],
                _contrast,
                graph.level,
                level_options=graph.options,
                everywhere=True,
            )
            registry().find(Level, graph.level).run_check(probe)
            model.checked_levels.append(graph)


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
