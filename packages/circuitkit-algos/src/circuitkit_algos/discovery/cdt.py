"""Contextual decomposition for transformers (Hsu et al., 2025).

Each activation is split into a part β that is due to one source, and the rest γ. Copy 0 of a pass
is the plain run, and each other copy is one source's β, so γ is always their difference.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Norm, Overrides
from circuitkit_algos.options import Cdt

TARGETS = 2


def _with_bias(total: Tensor, relevant: Tensor, bias: Tensor) -> Tensor:
    """β's share of a bias is its share of the magnitude. Neither argument has the bias yet."""
    size = relevant.abs()
    return relevant + bias * size / (size + (total - relevant).abs()).clamp_min(1e-30)


def _stabilized(values: Tensor) -> Tensor:
    """Where β and γ differ in sign, the larger takes their sum: so β is from 0 to the total."""
    total = values[:1]
    return values.clamp(total.clamp(max=0), total.clamp(min=0))


class Decomposition(Overrides):
    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        self.function = activation

    def norm(self, norm: Norm, inputs: Tensor, outputs: Tensor) -> Tensor:
        scaled = norm.gain * norm.centre(inputs) * norm.standardize(inputs[:1])[1]
        return _with_bias(scaled[:1], scaled, norm.bias) if norm.centred else scaled

    def linear(self, outputs: Tensor, bias: Tensor | None, in_mlp: bool) -> Tensor:
        if bias is not None:
            outputs = torch.cat(
                [outputs[:1], _with_bias(outputs[:1] - bias, outputs[1:] - bias, bias)]
            )
        return _stabilized(outputs) if in_mlp else outputs

    def activation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return torch.cat([outputs[:1], outputs[:1] - self.function(inputs[:1] - inputs[1:])])

    def gate(self, product: Tensor, activated: Tensor, linear: Tensor) -> Tensor:
        return (activated * linear[:1] + activated[:1] * linear) / 2

    def block(self, stream: Tensor) -> Tensor:
        return _stabilized(stream)


def decompose(batch: Batch, site: int, nodes: slice) -> tuple[Tensor, Tensor]:
    """Follow some nodes of one site.

    Returns the [node] effect on the metric, and [node, source] the relevance to each later node:
    Σ β · (its activation less its reference). Both are summed over the examples.
    """
    graph, delta, layer = batch.graph, batch.delta, max(0, site - 1) // 2
    width = graph.group_sizes[site]
    own = (
        torch.eye(width, device=delta[0].device)[nodes, None, :, None]
        * delta[site].unflatten(1, (width, -1))
    ).flatten(2)
    relevance = [own.new_zeros(len(own), size) for size in graph.group_sizes]

    def edit(at: int, value: Tensor) -> Tensor:
        total = batch.clean_streams[2 * layer][None] if at == 0 else value[:1]
        if at <= site:
            return torch.cat(
                [total, own if at == site else total.new_zeros(len(own), *total.shape[1:])]
            )
        relevance[at] = (
            (value[1:] * delta[at]).sum(1).unflatten(1, (graph.group_sizes[at], -1)).sum(2)
        )
        return value

    rules = Decomposition(batch.model.blocks[0].activation.forward)
    hidden = batch.at_reads(
        batch.edited(edit, overrides=rules, copies=1 + len(own), first_layer=layer)
    )
    effect = batch.metric(hidden[:1]) - batch.metric(hidden[:1] - hidden[1:])
    return effect.sum(1), torch.cat(relevance, 1)


def _follow_all(batch: Batch) -> Tensor:
    """[source, 1 + source] Each source's effect on the metric, then its relevances."""
    step = max(1, 2 * batch.experiment.budget.tokens // len(batch.plan.packing.tokens))
    jobs = [
        (site, slice(start, start + step))
        for site, size in enumerate(batch.graph.group_sizes)
        for start in range(0, size, step)
    ]
    parts = [decompose(batch, site, nodes) for site, nodes in batch.steps(jobs)]
    return torch.cat([torch.cat([effect[:, None], relevance], 1) for effect, relevance in parts])


@torch.no_grad()
def cdt(experiment: Experiment, options: Cdt) -> Tensor:
    """A node scores its best share of any round's top score, plus 1 if it is in the circuit."""
    # The authors' reference is a mean over corrupted prompts of the same template. A mean over
    # mixed templates would make β mostly wording, so a row's own corrupted prompt is used if any.
    reference = experiment.intervention
    if reference == "patching" and not experiment.paired:
        reference = "mean-positional"
        experiment.monitor.note("With no corrupted prompts, cdt's reference is mean-positional.")
    experiment = experiment.but(intervention=reference, everywhere=True)
    graph, table = experiment.graph, experiment.mean(_follow_all)
    layer_of = (graph.site_of_source - 1) // 2
    scores, members, current = torch.zeros(graph.size), ~graph.is_head, table[:, 0].abs()
    ranked, trust = current, 1.0
    while (current * graph.is_head).any():
        # Each round's evidence rests on the one before, so it counts for less.
        scores = scores.maximum(trust * current / current[graph.is_head].max()).clamp(max=1)
        trust /= 2
        targets = (
            (ranked * graph.is_head)
            .topk(min(TARGETS, int((ranked * graph.is_head).count_nonzero())))
            .indices
        )
        members[targets] = True
        current = ranked = table[:, 1 + targets].sum(1).abs()
        for layer in range(graph.shape.layers):  # within a layer, since β fades with distance
            heads = graph.is_head & (layer_of == layer)
            ranked = torch.where(heads, current / current[heads].mean().clamp_min(1e-30), ranked)
    found = members & graph.is_head

    def metric(mask: Tensor) -> float:
        return float(held.per_example(lambda batch: batch.measure(mask[None])).mean())

    held = experiment.but(reuse=True)
    best = metric(members)
    for head in found.nonzero()[:, 0]:
        if (without := metric(members.index_fill(0, head, False))) > best:
            best, members[head] = without, False
    return scores + members
