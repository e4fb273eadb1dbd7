"""Which inputs of each attention and MLP output projection go."""

import attrs
import torch
from torch import Tensor

from circuitkit import Circuit, Graph, InputError, Model, share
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
    """[layer, unit] The `count` weakest in the `free` layers; if `even`, as many from each."""
    order = strength.masked_fill(~free[:, None], torch.inf).flatten().argsort(stable=True)
    if even:
        rank_in_layer = strength.argsort(dim=1, stable=True).argsort(dim=1)
        rounds = rank_in_layer.masked_fill(~free[:, None], strength.shape[1]).flatten()
        order = order[rounds[order].argsort(stable=True)]
    removed = torch.zeros(strength.numel(), dtype=torch.bool)
    removed[order[:count]] = True
    return removed.view_as(strength) & free[:, None]


def choose(circuit: Circuit, model: Model, options: Prune) -> Removal:
    """The circuit's own rule, over the layers that are not protected."""
    shape = model.shape
    if outside := [n for n in options.protect_layers if not -shape.layers <= n < shape.layers]:
        raise InputError(
            f"protect_layers has {outside[0]}, and the layers are 0 to {shape.layers - 1}"
        )
    protected = frozenset(layer % shape.layers for layer in options.protect_layers)
    free = torch.tensor([layer not in protected for layer in range(shape.layers)])
    sparsity = circuit.pruning.target_sparsity if options.sparsity is None else options.sparsity
    scope = options.scope or circuit.pruning.scope
    # Edges and residual coordinates are not parts of the weights, so their nodes go instead.
    neurons = circuit.graph.level == "neuron"
    graph = Graph(shape, "neuron" if neurons else "node")
    strength = (circuit.values if neurons else circuit.graph.per_node(circuit.values)).abs()
    heads, mlps = strength[1:].view(shape.layers, -1).split(graph.group_sizes[1:3], 1)
    groups = model.blocks[0].kv_heads if options.even_heads else heads.shape[1]
    pooled = heads.unflatten(1, (groups, -1)).sum(2)
    head_count = share(sparsity, pooled.numel()) if scope != "mlp" else 0
    mlp_count = share(sparsity, mlps.numel()) if scope != "heads" else 0
    removed_groups = _weakest(pooled, head_count, free, options.even_heads)
    return Removal(
        graph,
        removed_groups.repeat_interleave(heads.shape[1] // groups, 1),
        _weakest(mlps, mlp_count, free, options.even_neurons),
        protected,
    )
