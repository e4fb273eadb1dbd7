"""Checks that the engine makes on itself before it is trusted with a model.

At load, a few tokens go through the engine and through the model's own forward pass. What those
cannot show is checked when a job first needs it: an attention window, neurons and edges.
"""

import attrs
import torch
from torch import Tensor

from circuitkit.data.example import Example, Target
from circuitkit.engine.attention import Attention
from circuitkit.engine.batch import Batch
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.gradients import Point
from circuitkit.engine.model import Model
from circuitkit.engine.overrides import Overrides
from circuitkit.engine.own_forward import own_logits
from circuitkit.engine.products import dtype_name
from circuitkit.engine.readout import Readout
from circuitkit.errors import InputError
from circuitkit.graph import Granularity

PROBE_TOKENS = 6
TOLERANCE = 5e-3
"""The largest difference that passes as rounding, as a share of the largest value."""
STEP = 0.01
"""Of a finite difference, as a share of the way from the clean to the corrupted embedding."""
STEP_TOLERANCE = 0.05
PRECISION_ROWS = 8
PRECISION_TOLERANCE = 0.03
"""The largest error in the metric, as a share of the effect that is being explained."""


def _probe(model: Model, length: int = PROBE_TOKENS, stride: int = 17) -> Example:
    """A pair of arbitrary prompts that differ in their third token."""
    vocabulary = model.unembedding.vocabulary
    tokens = tuple(stride * (step + 1) % vocabulary for step in range(min(length, model.context)))
    return Example(tokens, (*tokens[:2], 0, *tokens[3:]), (Target((1,), (2,)),))


def _require(
    model: Model, found: Tensor, expected: Tensor, fault: str, tolerance: float = TOLERANCE
) -> None:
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
    _require(model, found - offset, expected - offset, fault)
    model.checked_length = tokens.shape[1]


def _check_sum(model: Model, batch: Batch, parts: str) -> None:
    summed = model.final_norm(batch.clean_streams[-1][batch.plan.packing.reads])
    fault = f"its {parts}' outputs do not sum to its residual stream"
    _require(model, summed, batch.clean.hidden[0], fault)


@torch.no_grad()
def check_family(model: Model) -> None:
    """Refuse a model whose family does not describe it."""
    examples, block = [_probe(model), _probe(model, stride=29)], model.blocks[0]
    with model.exact():
        batch = Experiment(model, examples, Readout.right).batch([0, 1])
        _check_logits(model, batch)
        _check_sum(model, batch, "nodes")
    stream, fault = batch.clean_streams[0], "its norms are neither LayerNorm nor RMSNorm"
    _require(model, block.norm(stream), block.attention_norm(stream), fault)


class _FirstAttention(Overrides):
    """Keeps the first layer's queries, keys and values, with one of each for every head."""

    parts: list[Tensor]

    def attention(self, attention: Attention) -> Tensor:
        if attention.layer:
            return attention.fused()
        heads = attention.query.shape[2]
        self.parts = query, key, value = [
            part.repeat_interleave(heads // part.shape[2], 2)
            for part in (attention.query, attention.key, attention.value)
        ]
        return attrs.evolve(attention, query=query, key=key, value=value).fused()


def _contrast(readout: Readout) -> Tensor:
    return readout.right() - readout.wrong()


def _probe_batch(model: Model, level: Granularity) -> Batch:
    return Experiment(model, [_probe(model)], _contrast, level, everywhere=True).batch([0])


@torch.enable_grad()
def _first_edges_by_difference(batch: Batch) -> Tensor:
    """[q k v × head] The scores of the edges from `input` into the first layer's heads.

    They come from what the attention function is really handed, and so do not depend on how the
    family says that the projections are laid out.
    """
    steps = torch.tensor([0, STEP, -STEP], device=batch.model.device)[:, None, None]

    def nudge(site: int, value: Tensor) -> Tensor:
        return value if site else (value + steps * batch.delta[0]).detach().requires_grad_()

    seen = _FirstAttention()
    hidden = batch.at_reads(batch.edited(nudge, overrides=seen, copies=3))
    gradients = torch.autograd.grad(batch.metric(hidden[:1]).sum(), seen.parts)
    slopes = [(part[1] - part[2]).detach() / (2 * STEP) for part in seen.parts]
    return torch.cat([(g[0] * s).sum((0, 2)) for g, s in zip(gradients, slopes, strict=True)])


def _check_edges(model: Model) -> None:
    nodes, edges = _probe_batch(model, "node"), _probe_batch(model, "edge")
    scores, graph = edges.attribution([Point()]).cpu(), edges.graph
    fault = "its edges' scores do not sum to its nodes'"
    _require(model, graph.per_node(scores), nodes.attribution([Point()]).cpu(), fault)
    first = scores[: 3 * graph.shape.heads]
    fault = "its edges into queries, keys and values do not match finite differences"
    _require(model, first, _first_edges_by_difference(nodes).cpu(), fault, STEP_TOLERANCE)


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
    model, level = experiment.model, experiment.level
    longest = max(example.length for example in experiment.examples)
    with model.exact():
        if longest > max(model.checked_length, _shortest_window(model)):
            _check_logits(model, Experiment(model, [_probe(model, longest)], _contrast).batch([0]))
        if level not in model.checked_levels:
            if level == "edge":
                _check_edges(model)
            elif level == "neuron":
                _check_sum(model, _probe_batch(model, level), "neurons")
            model.checked_levels.add(level)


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
