"""The `even` selector: the weakest go, in a pattern that lets a stock checkpoint be smaller."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuitkit import Circuit, Experiment, InputError
from circuitkit.graph.selectors import floor_fraction
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.weight_parts import alive, by_layer, is_built_in
from circuitkit_algos.levels.neurons import Neurons
from circuitkit_algos.options import Even


def _weakest(
    strengths: Sequence[Tensor], count: int, is_free: Sequence[Tensor], even: bool
) -> list[Tensor]:
    """For each layer, [unit] the `count` weakest of the free ones; if `even`, as many a layer."""
    free = pad_sequence(list(is_free), batch_first=True)
    strength = pad_sequence(list(strengths), batch_first=True).masked_fill(~free, torch.inf)
    order = strength.flatten().argsort(stable=True)
    if even:
        rank_in_layer = strength.argsort(dim=1, stable=True).argsort(dim=1)
        rounds = rank_in_layer.masked_fill(~free, strength.shape[1]).flatten()
        order = order[rounds[order].argsort(stable=True)]
    removed = torch.zeros(strength.numel(), dtype=torch.bool)
    removed[order[:count]] = True
    rows = removed.view_as(strength) & free
    return [row[: len(own)] for row, own in zip(rows, strengths, strict=True)]


def even(circuit: Circuit, options: Even, experiment: Experiment | None) -> Tensor:
    """Remove a fraction of what the weights still hold, in the layers that are not protected."""
    graph, scope = circuit.graph, circuit.selection.scope
    if experiment is None or graph.positions or not is_built_in(graph):
        raise InputError("The selector 'even' needs a loaded model, and nodes or hidden units")
    blocks, note = experiment.model.blocks, experiment.monitor.note
    protected = protected_layers(experiment.model, options.protect_layers)

    def gone(
        strengths: Sequence[Tensor], sublayers: Sequence[Sublayer | None], asked: bool, even: bool
    ) -> tuple[list[Tensor], int]:
        """What goes in each layer, and how many were to go."""
        count = floor_fraction(options.even_sparsity, sum(map(len, strengths))) if asked else 0
        layers = enumerate(zip(sublayers, strengths, strict=True))
        free = [alive(part, len(own)) & (layer not in protected) for layer, (part, own) in layers]
        return _weakest(strengths, count, free, even), count

    heads, mlps = by_layer(graph, circuit.ranking())
    # Heads that share a key and a value can leave a checkpoint only together.
    group_sizes = [
        len(own) // block.mixer.kv_heads if block.mixer and options.even_heads else 1
        for block, own in zip(blocks, heads, strict=True)
    ]
    pooled = [
        own.view(len(own) // size, size).sum(1)
        for own, size in zip(heads, group_sizes, strict=True)
    ]
    mixers, feed_forwards = [b.mixer for b in blocks], [b.feed_forward for b in blocks]
    gone_groups, head_count = gone(pooled, mixers, scope != "mlp", options.even_heads)
    gone_mlps, mlp_count = gone(mlps, feed_forwards, scope != "heads", options.even_neurons)

    if short := head_count + mlp_count - int(torch.cat(gone_groups + gone_mlps).sum()):
        why = "protected or gone"
        if mlp_count and not all(all(part.writers) for part in filter(None, feed_forwards)):
            why += ", or are mixtures of experts that are one node, which cannot be pruned"
        note(f"{short:,} fewer components are removed than asked: the rest are {why}.")
    if isinstance(graph, Neurons) and mlp_count and protected:
        note("A protected layer keeps its MLP's width, so the checkpoint cannot be narrower.")
    removed = [torch.zeros(1, dtype=torch.bool)]  # `input` stays
    for groups, size, mlp in zip(gone_groups, group_sizes, gone_mlps, strict=True):
        removed += [groups.repeat_interleave(size), mlp]
    return ~torch.cat(removed)
