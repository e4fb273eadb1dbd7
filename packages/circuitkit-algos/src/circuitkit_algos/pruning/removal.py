"""Which inputs of each attention and MLP output projection go."""

import attrs
import torch
from torch import Tensor

from circuitkit import Circuit, Graph, Job
from circuitkit.config.selection import Selection
from circuitkit.graph.graph import graph_at
from circuitkit_algos.levels.neurons import Neurons
from circuitkit_algos.options import Prune
from circuitkit_algos.pruning.even import by_layer, protected_layers


@attrs.frozen
class Removal:
    """The heads and MLP neurons that pruning takes out."""

    graph: Graph
    """At node or neuron level."""
    heads: Tensor
    """[layer, head or head coordinate] True for what is removed."""
    mlps: Tensor
    """[layer, 1 or neuron]"""
    protected: frozenset[int]

    @property
    def names(self) -> list[str]:
        """The names of the components removed, in the graph's order."""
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


def _as_parts_of_weights(circuit: Circuit) -> Circuit:
    """Only nodes and hidden units are parts of the weights. Any other level goes by its nodes."""
    graph, kept = circuit.graph, circuit.mask
    if graph.level == "node" or isinstance(graph, Neurons):
        return attrs.evolve(circuit, own_mask=kept)
    kept = graph.per_node(graph.without_dead_ends(kept).float()) > 0
    return Circuit(
        graph=graph_at("node", graph.shape),
        values=graph.per_node(circuit.values),
        mask=kept,
        own_mask=kept,
        provenance=circuit.provenance,
    )


def choose(job: Job, options: Prune) -> Removal:
    """Decide what goes, by the selector that the options name or else by `even`."""
    circuit, scope = job.circuit, options.scope or job.circuit.selection.scope
    if options.selector:
        selection = Selection(options.selector, options.selector_options, scope)
    else:
        sparsity = circuit.sparsity if options.sparsity is None else options.sparsity
        if options.sparsity is None and circuit.selection.selector != "sparsity":
            job.monitor.note(
                f"The circuit has no sparsity of its own, so {sparsity:.0%} is removed. Set "
                "selector: own to remove just what it leaves out."
            )
        keys = {
            key: getattr(options, key) for key in ("protect_layers", "even_neurons", "even_heads")
        }
        selection = Selection("even", {"even_sparsity": sparsity, **keys}, scope)
    selected = _as_parts_of_weights(circuit).selected(selection, job.experiment)
    protected = protected_layers(job.model, options.protect_layers)
    heads, mlps = by_layer(selected.graph, ~selected.mask)
    heads[list(protected)], mlps[list(protected)] = False, False
    return Removal(selected.graph, heads, mlps, protected)
