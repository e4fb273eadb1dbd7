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
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.parts.sublayer import Sublayer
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
from circuitkit_algos.applying.weight_parts import WeightParts, as_parts_of_weights, check_circuit
from circuitkit_algos.training.loop import endless, train
from circuitkit_algos.training.lora import Adapters, Part

PASSAGES_PER_STEP = 2


def _chosen(job: Job, options: Finetune) -> WeightParts:
    """The strongest of each kind, in the layers that are not protected."""
    circuit = as_parts_of_weights(job.circuit)
    graph, protected = circuit.graph, protected_layers(job.model, options.protect_layers)
    ranking = circuit.ranking() if job.circuit.has_scores else circuit.mask.double()
    if options.guide == "random":
        ranking = random_scores(job, graph.size)
    layer_of = (graph.nodes.site[graph.node_of] - 1) // 2
    is_open = ~torch.isin(layer_of, torch.tensor(list(protected), dtype=torch.long))
    if options.guide == "circuit" and not job.circuit.has_scores:
        is_open &= circuit.mask
    is_chosen = torch.zeros_like(is_open)
    for kind in graph.kinds(options.scope):
        members = (kind & is_open).nonzero()[:, 0]
        count = math.ceil(round(options.top_fraction * int(kind.sum()), 6))
        order = members[ranking[members].argsort(descending=True, stable=True)]
        is_chosen[order if options.guide == "none" else order[:count]] = True
    return WeightParts.of(graph, is_chosen)


def _rows_of_heads(mixer: Mixer, is_chosen: Tensor) -> Iterator[Part]:
    """A chosen head's query and, if no head that is left alone shares them, its key and value."""
    heads = is_chosen.view(mixer.heads, -1).all(1)
    groups = heads.view(mixer.kv_heads, -1).all(1)
    q, k, v = mixer.split([torch.arange(len(part.source)) for part in mixer.w_qkv])
    rows = [q[heads].flatten(), k[groups].flatten(), v[groups].flatten()]
    by_projection = rows if len(mixer.w_qkv) == 3 else [torch.cat(rows)]
    for projection, own in zip(mixer.w_qkv, by_projection, strict=True):
        yield Part(projection, outputs=torch.isin(torch.arange(len(projection.source)), own))


def _parts(sublayer: Sublayer | None, is_chosen: Tensor) -> Iterator[Part]:
    """The weights that only the chosen units use."""
    if not (sublayer and sublayer.out):
        return
    width = sublayer.out.in_features
    units = is_chosen.repeat_interleave(width // len(is_chosen))
    yield Part(sublayer.out, inputs=units)
    if isinstance(sublayer, Mixer):
        yield from _rows_of_heads(sublayer, is_chosen) if sublayer.qkv else ()
        return
    for projection in sublayer.projections:
        if len(projection.source) % width == 0:  # a fused gate and up holds each neuron twice
            yield Part(projection, outputs=units.repeat(len(projection.source) // width))


def _trained(blocks: Sequence[Block], chosen: WeightParts) -> list[Part]:
    parts = [
        part
        for block, heads, mlp in zip(blocks, chosen.heads, chosen.mlps, strict=True)
        for part in (*_parts(block.mixer, heads), *_parts(block.feed_forward, mlp))
        if part.inputs.any() and part.outputs.any()
    ]
    if not parts:
        raise InputError(
            "There is nothing to train: all that is in scope is protected, or is an expert"
        )
    return parts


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
    return Outcome(model=tuned, lines=lines, effects=effects, values={"trained": chosen.names})


def finetune(job: Job, options: Finetune) -> Outcome:
    """Train the chosen parts, merge the changes into the weights, and measure."""
    check_circuit(job, "train")
    return _finetune(attrs.evolve(job, rows=options.n_examples), options)
