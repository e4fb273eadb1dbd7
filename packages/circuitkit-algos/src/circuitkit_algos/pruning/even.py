"""The `even` selector: the weakest go, in a pattern that lets a stock checkpoint be smaller."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from circuitkit import Circuit, Experiment, InputError, Model
from circuitkit.graph.selectors import floor_fraction
from circuitkit.models.kernels.products import Projection
from circuitkit_algos.levels.neurons import Neurons
from circuitkit_algos.options import Even


def protected_layers(model: Model, layers: Sequence[int]) -> frozenset[int]:
    """Return the layers as numbers from 0, having checked that the model has them."""
    count = model.shape.layers
    if outside := [layer for layer in layers if not -count <= layer < count]:
        raise InputError(f"protect_layers has {outside[0]}, and the layers are 0 to {count - 1}")
    return frozenset(layer % count for layer in layers)


def by_layer(graph: Any, values: Tensor) -> tuple[Tensor, ...]:
    """Lay node or neuron values out as [layer, unit], for the heads and for the MLPs."""
    return values[1:].view(graph.shape.layers, -1).split(graph.units_per_site[1:3], 1)


def _weakest(strength: Tensor, count: int, free: Tensor, even: bool) -> Tensor:
    """[layer, unit] The `count` weakest of the `free` ones; if `even`, as many a layer."""
    strength = strength.masked_fill(~free, torch.inf)
    order = strength.flatten().argsort(stable=True)
    if even:
        rank_in_layer = strength.argsort(dim=1, stable=True).argsort(dim=1)
        rounds = rank_in_layer.masked_fill(~free, strength.shape[1]).flatten()
        order = order[rounds[order].argsort(stable=True)]
    removed = torch.zeros(strength.numel(), dtype=torch.bool)
    removed[order[:count]] = True
    return removed.view_as(strength) & free


def even(circuit: Circuit, options: Even, experiment: Experiment | None) -> Tensor:
    """Remove a fraction of what the weights still hold, in the layers that are not protected."""
    graph, scope = circuit.graph, circuit.selection.scope
    if experiment is None or not (graph.level == "node" or isinstance(graph, Neurons)):
        raise InputError("The selector 'even' needs a loaded model, and nodes or hidden units")
    blocks = experiment.model.blocks
    protected = protected_layers(experiment.model, options.protect_layers)

    def removable(projections: list[Projection], units: int) -> Tensor:
        is_alive = torch.stack([projection.reads(units) for projection in projections])
        is_alive[list(protected)] = False
        return is_alive

    heads, mlps = by_layer(graph, circuit.ranking())
    # Heads that share a key and a value can leave a checkpoint only together.
    groups = blocks[0].kv_heads if options.even_heads else heads.shape[1]
    pooled = heads.unflatten(1, (groups, -1)).sum(2)
    head_count = floor_fraction(options.even_sparsity, pooled.numel()) if scope != "mlp" else 0
    mlp_count = floor_fraction(options.even_sparsity, mlps.numel()) if scope != "heads" else 0
    free_groups = removable([block.w_o for block in blocks], groups)
    free_mlps = removable([block.w_down for block in blocks], mlps.shape[1])
    gone_groups = _weakest(pooled, head_count, free_groups, options.even_heads)
    gone_mlps = _weakest(mlps, mlp_count, free_mlps, options.even_neurons)

    note = experiment.monitor.note
    if short := head_count + mlp_count - int(gone_groups.sum() + gone_mlps.sum()):
        note(f"{short:,} fewer components are removed than asked: the rest are protected or gone.")
    if isinstance(graph, Neurons) and mlp_count and protected:
        note("A protected layer keeps its MLP's width, so the checkpoint cannot be narrower.")
    gone_heads = gone_groups.repeat_interleave(heads.shape[1] // groups, 1)
    gone = torch.cat([gone_heads, gone_mlps], 1).flatten()
    return torch.cat([torch.ones(1, dtype=torch.bool), ~gone])  # `input` stays
