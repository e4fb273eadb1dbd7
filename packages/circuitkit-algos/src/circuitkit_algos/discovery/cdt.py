"""Contextual decomposition for transformers (Hsu et al., 2025).

Each activation is split into a part β that is due to one source, and the rest γ. Copy 0 of a pass
is the plain run, and each other copy is one source's β, so γ is always their difference.

1. Follow each node's β to the end, noting its effect on the metric and on every later node.
2. Take the two heads with the largest effect as targets. Then take the two most relevant to those,
   and so on back through the model.
3. Drop, one at a time, each head whose removal raises the metric.
"""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Model, Nodes, Norm, Overrides
from circuitkit.graph.nodes import INPUT_SITE, entering_site, layer_of
from circuitkit.models.kernels.attention import Attention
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
    """Runs the whole input as copy 0, and each source's relevant part as a further copy."""

    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        self.function = activation

    def norm(self, norm: Norm, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Scale each part by the whole's scale."""
        scaled = norm.gain * norm.centre(inputs) * norm.standardize(inputs[:1])[1]
        return _with_bias(scaled[:1], scaled, norm.bias) if norm.centred else scaled

    def linear(self, outputs: Tensor, bias: Tensor | None, in_mlp: bool) -> Tensor:
        """Give each part its share of the bias."""
        if bias is not None:
            outputs = torch.cat(
                [outputs[:1], _with_bias(outputs[:1] - bias, outputs[1:] - bias, bias)]
            )
        return _stabilized(outputs) if in_mlp else outputs

    def activation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Credit each part with what the output would lose without it."""
        return torch.cat([outputs[:1], outputs[:1] - self.function(inputs[:1] - inputs[1:])])

    def gate(self, product: Tensor, activated: Tensor, linear: Tensor) -> Tensor:
        """Share the product equally between its two factors' parts."""
        return (activated * linear[:1] + activated[:1] * linear) / 2

    def attention(self, attention: Attention) -> Tensor:
        """No source differs at a shared start, so the parts have no keys or values there."""
        plan = attention.plan
        if attention.layer not in plan.past:
            return attention.fused()
        empty = {attention.layer: tuple(map(torch.zeros_like, plan.past[attention.layer]))}
        plans = {slice(1): plan, slice(1, None): attrs.evolve(plan, past=empty)}
        q, k, v = attention.query, attention.key, attention.value
        parts = (
            attrs.evolve(attention, query=q[copies], key=k[copies], value=v[copies], plan=own)
            for copies, own in plans.items()
        )
        return torch.cat([part.fused() for part in parts])

    def block(self, stream: Tensor) -> Tensor:
        """Stabilise the parts as they leave a block."""
        return _stabilized(stream)


def activation_of(model: Model) -> Callable[[Tensor], Tensor]:
    """Return the function that all the model's MLPs apply."""
    model.require("rules", "cdt")
    model.require("stream", "cdt")
    mlps = filter(None, (block.feed_forward for block in model.blocks))
    first, *rest = (model.modules[mlp.layout.activation or ""] for mlp in mlps)
    if any(first.parameters()) or any(type(other) is not type(first) for other in rest):
        raise model.refusal("cdt", "its activation function differs from layer to layer")
    return first.forward


def decompose(batch: Batch, site: int, nodes: slice) -> tuple[Tensor, Tensor]:
    """Follow some nodes of one site through the rest of the model.

    Returns the [node] effect on the metric, and [node, later node] the relevance to each later
    node, which is Σ β · (its activation less its reference). Both are summed over the examples.
    """
    per_site, delta, layer = batch.graph.nodes.per_site, batch.delta, max(0, layer_of(site))
    by_node = delta[site].unflatten(1, (per_site[site], -1))  # [token, node, width]
    one_hot = torch.eye(per_site[site], device=by_node.device)[nodes]
    sources = (one_hot[:, None, :, None] * by_node).flatten(2)  # each copy's β: one node's Δ
    relevances = [sources.new_zeros(len(sources), count) for count in per_site]

    def edit(at: int, value: Tensor) -> Tensor:
        if at > site:
            terms = (value[1:] * delta[at]).sum(1)
            relevances[at] = terms.unflatten(1, (per_site[at], -1)).sum(2)
            return value
        total = batch.clean_streams[entering_site(layer)][None] if at == INPUT_SITE else value[:1]
        relevant = sources if at == site else total.new_zeros(len(sources), *total.shape[1:])
        return torch.cat([total, relevant])

    rules = Decomposition(activation_of(batch.model))
    output = batch.edited(edit, overrides=rules, copies=1 + len(sources), first_layer=layer)
    total, relevant = batch.at_reads(output).split([1, len(sources)])
    effect = batch.metric(total) - batch.metric(total - relevant)
    return effect.sum(1), torch.cat(relevances, 1)


def _follow_all(batch: Batch) -> Tensor:
    """[source, 1 + source] Each source's effect on the metric, then its relevances."""
    step = max(1, 2 * batch.experiment.budget.tokens // len(batch.plan.packing.tokens))
    jobs = [
        (site, slice(start, start + step))
        for site, size in enumerate(batch.graph.nodes.per_site)
        for start in range(0, size, step)
    ]
    parts = [decompose(batch, site, nodes) for site, nodes in batch.steps(jobs)]
    return torch.cat([torch.cat([effect[:, None], relevance], 1) for effect, relevance in parts])


def _within_layers(values: Tensor, nodes: Nodes) -> Tensor:
    """Each head's value over its layer's mean, since β fades with distance."""
    scaled = values.clone()
    for layer in range(nodes.shape.layers):
        heads = nodes.is_head & (nodes.layer == layer)
        scaled[heads] /= values[heads].mean().clamp_min(1e-30)
    return scaled


def _search(effects: Tensor, relevances: Tensor, nodes: Nodes) -> tuple[Tensor, Tensor]:
    """Step 2. Return each node's best share of a round's top score, and the heads found."""
    scores, found = torch.zeros(len(nodes)), torch.zeros(len(nodes), dtype=torch.bool)
    evidence = ranked = effects.abs()
    trust = 1.0
    while evidence[nodes.is_head].any():
        shares = trust * evidence / evidence[nodes.is_head].max()
        scores = scores.maximum(shares).clamp(max=1)
        candidates = ranked * nodes.is_head
        targets = candidates.topk(min(TARGETS, int(candidates.count_nonzero()))).indices
        found[targets] = True
        evidence = relevances[:, targets].sum(1).abs()
        ranked = _within_layers(evidence, nodes)
        trust /= 2  # each round's evidence rests on the one before, so it counts for less
    return scores, found


def _without_harmful(experiment: Experiment, found: Tensor) -> Tensor:
    """Step 3. Return the circuit, in which `input` and the MLPs always are."""

    def metric(mask: Tensor) -> float:
        return float(experiment.per_example(lambda batch: batch.measure(mask[None])).mean())

    members = found | ~experiment.graph.nodes.is_head
    best = metric(members)
    for head in found.nonzero()[:, 0]:
        if (without := metric(members.index_fill(0, head, False))) > best:
            best, members[head] = without, False
    return members


@torch.no_grad()
def cdt(experiment: Experiment, options: Cdt) -> Tensor:
    """Score a node by its best share of any round's top score, plus 1 if it is in the circuit."""
    # The authors' reference is a mean over corrupted prompts of the same template. A mean over
    # mixed templates would make β mostly wording, so a row's own corrupted prompt is used if any.
    reference = experiment.intervention
    if reference == "patching" and not experiment.paired:
        reference = "mean-positional"
        experiment.monitor.note("With no corrupted prompts, cdt's reference is mean-positional.")
    experiment = experiment.but(intervention=reference, everywhere=True, skips_starts=True)
    table = experiment.mean(_follow_all)
    scores, found = _search(table[:, 0], table[:, 1:], experiment.graph.nodes)
    return scores + _without_harmful(experiment.but(reuse=True), found)
