"""Which inputs of each attention and MLP output projection go."""

from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Graph, InputError, Job, Model, share
from circuitkit_algos.options import Prune


@attrs.frozen
class Removal:
    graph: Graph
    """At node or neuron level."""
    heads: Tensor
    """[layer, head or head coordinate] True for what is removed."""
    mlps: Tensor
    """[layer, 1 or neuron]"""
    protected: frozenset[int]

    @property
    def names(self) -> list[str]:
        removed = torch.cat([self.heads, self.mlps], 1).flatten()
        return self.graph.names(removed.nonzero()[:, 0] + 1)

    def __str__(self) -> str:
        nouns = (
            ("heads", "MLPs") if self.graph.level == "node" else ("head coordinates", "MLP neurons")
        )
        kinds = zip((self.heads, self.mlps), nouns, strict=True)
        return (
            " and ".join(
                f"{int(gone.sum()):,} of {gone.numel():,} {noun}"
                for gone, noun in kinds
                if gone.any()
            )
            or "nothing"
        )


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


def protected_layers(model: Model, options: Prune) -> frozenset[int]:
    layers = model.shape.layers
    if outside := [n for n in options.protect_layers if not -layers <= n < layers]:
        raise InputError(f"protect_layers has {outside[0]}, and the layers are 0 to {layers - 1}")
    return frozenset(layer % layers for layer in options.protect_layers)


def choose(job: Job, options: Prune) -> Removal:
    """The circuit's own rule, over what is still there in the layers that are not protected."""
    circuit, model, shape = job.circuit, job.model, job.model.shape
    protected = protected_layers(model, options)

    def free(projections: list[Any], units: int) -> Tensor:
        alive = torch.stack([part.reads(units) for part in projections])
        alive[list(protected)] = False
        return alive

    sparsity = circuit.pruning.sparsity if options.sparsity is None else options.sparsity
    if options.sparsity is None and circuit.rule == "algorithm":
        job.monitor.note(f"The circuit has no sparsity of its own, so {sparsity:.0%} is removed.")
    scope = options.scope or circuit.pruning.scope
    # Edges and residual coordinates are not parts of the weights, so their nodes go instead.
    neurons = circuit.graph.level == "neuron"
    graph = Graph(shape, "neuron" if neurons else "node")
    strength = circuit.ranking()
    if circuit.graph.level != graph.level:
        strength = circuit.graph.per_node(circuit.values).abs()
    heads, mlps = strength[1:].view(shape.layers, -1).split(graph.group_sizes[1:3], 1)
    groups = model.blocks[0].kv_heads if options.even_heads else heads.shape[1]
    pooled = heads.unflatten(1, (groups, -1)).sum(2)
    head_count = share(sparsity, pooled.numel()) if scope != "mlp" else 0
    mlp_count = share(sparsity, mlps.numel()) if scope != "heads" else 0
    gone_groups = _weakest(
        pooled, head_count, free([b.w_o for b in model.blocks], groups), options.even_heads
    )
    gone_mlps = _weakest(
        mlps, mlp_count, free([b.w_down for b in model.blocks], mlps.shape[1]), options.even_neurons
    )
    if short := head_count + mlp_count - int(gone_groups.sum() + gone_mlps.sum()):
        job.monitor.note(
            f"{short:,} fewer components are removed than asked: the rest are protected or gone."
        )
    if neurons and mlp_count and protected:
        job.monitor.note(
            "A protected layer keeps its MLP's width, so the checkpoint cannot be narrower."
        )
    return Removal(
        graph, gone_groups.repeat_interleave(heads.shape[1] // groups, 1), gone_mlps, protected
    )
