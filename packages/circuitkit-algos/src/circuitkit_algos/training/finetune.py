"""The `selective_finetune` application: train only a circuit's parts, on the task's answers."""

import math
import random
import time
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from circuitkit import Block, Example, InputError, Job, Model, Outcome
from circuitkit.engine.readout import Targets
from circuitkit.models.parts.feed_forward import FeedForward
from circuitkit.models.parts.mixer import Mixer
from circuitkit_algos.applying.baselines import random_scores, with_baselines
from circuitkit_algos.applying.general_text import effects_of, general_text
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.options import Finetune
from circuitkit_algos.applying.predictions import (
    at_every_token,
    divergence,
    log_probabilities,
    pooled,
)
from circuitkit_algos.applying.weight_parts import (
    WeightParts,
    as_parts_of_weights,
    check_circuit,
    is_built_in,
)
from circuitkit_algos.training.loop import endless, train
from circuitkit_algos.training.lora import Adapters, Part

PASSAGES_PER_STEP = 2


def _trainable(model: Model, parts: WeightParts) -> Tensor:
    """[component] False for `input`, for experts, and for what pruning has removed."""
    rows = [torch.zeros(1, dtype=torch.bool)]
    for block, heads, mlp in zip(model.blocks, parts.heads, parts.mlps, strict=True):
        for part, own in ((block.mixer, heads), (block.feed_forward, mlp)):
            rows.append(part.out.reads(len(own)) if part and part.out else torch.zeros_like(own))
    return torch.cat(rows)


def _chosen(job: Job, options: Finetune) -> WeightParts:
    """The strongest of each kind or, of a circuit with no scores, all that it keeps."""
    circuit = as_parts_of_weights(job.circuit)
    graph, protected = circuit.graph, protected_layers(job.model, options.protect_layers)
    is_open = ~torch.isin(graph.nodes.layer[graph.node_of], torch.tensor([*protected]).long())
    if is_built_in(graph):
        is_open &= _trainable(job.model, WeightParts.of(graph, is_open))
    ranking = circuit.ranking() if job.circuit.has_scores else circuit.mask.double()
    if options.guide == "random":
        ranking = random_scores(job, graph.size)
    is_chosen = torch.zeros_like(is_open)
    for kind in graph.kinds(options.scope):
        members = (kind & is_open).nonzero()[:, 0]
        count = math.ceil(round(options.top_fraction * int(kind.sum()), 6))
        count = count if job.circuit.has_scores else int(circuit.mask[members].sum())
        order = members[ranking[members].argsort(descending=True, stable=True)]
        is_chosen[order if options.guide == "none" else order[:count]] = True
    chosen = WeightParts.of(graph, is_chosen)
    return WeightParts.of(chosen.graph, chosen.mask & _trainable(job.model, chosen))


def _parts(sublayer: Mixer | FeedForward | None, is_chosen: Tensor) -> Iterator[Part]:
    """The weights that only the chosen units use."""
    if not (sublayer and sublayer.out and is_chosen.any()):
        return
    units = is_chosen.repeat_interleave(sublayer.out.in_features // len(is_chosen))
    yield Part(sublayer.out, inputs=units)
    rows = sublayer.rows_of(units) if isinstance(sublayer, FeedForward) else {}
    if isinstance(sublayer, Mixer) and sublayer.qkv:
        heads = units.view(sublayer.heads, -1).all(1)
        unshared = heads.view(sublayer.kv_heads, -1).all(1)
        rows = dict(zip(sublayer.w_qkv, sublayer.rows_of(heads, unshared), strict=True))
    for projection, own in rows.items():
        if len(own):
            yield Part(projection, outputs=torch.isin(torch.arange(len(projection.source)), own))


def _trained(blocks: Sequence[Block], chosen: WeightParts) -> list[Part]:
    if not chosen.mask.any():
        raise InputError(
            "There is nothing to train: all that is in scope is protected, gone or an expert"
        )
    return [
        part
        for block, heads, mlp in zip(blocks, chosen.heads, chosen.mlps, strict=True)
        for part in (*_parts(block.mixer, heads), *_parts(block.feed_forward, mlp))
    ]


def _surprise(model: Model, examples: Sequence[Example]) -> Tensor:
    """The mean over examples of the answer's negative log-probability."""
    right = Targets.of(examples, model.device).right
    found = log_probabilities(model, [(e.clean, len(e.targets)) for e in examples])
    return -pooled(found, right).sum() / len(examples)


@with_baselines
def _finetune(job: Job, options: Finetune) -> Outcome:
    chosen, deadline = _chosen(job, options), time.monotonic() + 60 * options.minutes
    adapters = Adapters(_trained(job.model.blocks, chosen), options.lora_rank, job.seed)
    tokens = options.text_tokens if options.general_weight else 0
    fitting, held_out = general_text(job, options.text, tokens, deadline)
    examples, draws = job.fitting_rows.examples, random.Random(job.seed)
    task = endless(examples, options.batch_size, draws)
    text = endless(at_every_token(fitting), PASSAGES_PER_STEP, draws)

    def losses() -> Iterator[Tensor]:
        with adapters.applied():
            surprise = _surprise(job.model, next(task))
        yield surprise
        if fitting:
            drift = divergence(job.model, job.model, next(text), adapters.applied())
            yield options.general_weight * drift

    steps = train(adapters, losses, len(examples), options, deadline, job.monitor)
    tuned = job.changed(adapters.merged())
    lines = {
        "Trained": f"{chosen}, at rank {options.lora_rank}, merged",
        "Steps": f"{steps}, on {len(examples):,} rows of {job.task.name}",
    }
    effects = effects_of(job, tuned, held_out, options.text)
    return Outcome(
        model=tuned, lines=lines, effects=effects, values={"trained": chosen.names}, is_aim=True
    )


def finetune(job: Job, options: Finetune) -> Outcome:
    """Train the chosen parts, merge the changes into the weights, and measure."""
    check_circuit(job, "train")
    return _finetune(attrs.evolve(job, rows=options.n_examples), options)
