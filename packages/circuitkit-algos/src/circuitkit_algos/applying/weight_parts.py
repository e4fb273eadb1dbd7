"""A circuit's components as inputs of each attention and MLP output projection."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Circuit, Graph, InputError, Job, UnitSpace, graph_at
from circuitkit.models.parts.feed_forward import FeedForward
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit_algos.levels.neurons import Neurons


def by_layer(graph: Any, values: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Cut node or neuron values into each layer's [unit] ones, for the heads and for the MLPs."""
    by_site = values.split(graph.units_per_site)
    return by_site[1::2], by_site[2::2]


def alive(sublayer: Sublayer | None, units: int) -> Tensor:
    """Say for each of a sublayer's [unit] parts whether it has weights that pruning can zero."""
    if sublayer is None:
        return torch.zeros(0, dtype=torch.bool)
    if sublayer.out:
        return sublayer.out.reads(units)
    assert isinstance(sublayer, FeedForward)
    return torch.tensor([bool(writer and writer.reads(1)) for writer in sublayer.writers])


@attrs.frozen
class WeightParts:
    """Some heads and MLP neurons."""

    graph: Graph
    """At node or neuron level."""
    heads: Sequence[Tensor]
    """For each layer, [head or head coordinate] True for those that are meant."""
    mlps: Sequence[Tensor]
    """For each layer, [MLP and experts, or neuron]."""

    @staticmethod
    def of(graph: Graph, is_meant: Tensor) -> "WeightParts":
        """Take a [component] mask, at any level that `is_in_weights`."""
        if not is_built_in(graph):
            graph, is_meant = _as_nodes_or_neurons(graph, is_meant)
        return WeightParts(graph, *by_layer(graph, is_meant))

    @property
    def mask(self) -> Tensor:
        """[component] The same rows end to end, after `input`."""
        rows = (row for layer in zip(self.heads, self.mlps, strict=True) for row in layer)
        return torch.cat([torch.zeros(1, dtype=torch.bool), *rows])

    @property
    def names(self) -> list[str]:
        """The names of the components, in the graph's order."""
        return self.graph.names(self.mask)

    def __str__(self) -> str:
        has_experts = any(layer.experts for layer in self.graph.shape.by_layer)
        nouns = "heads", "experts and MLPs" if has_experts else "MLPs"
        if self.graph.level != "node":
            nouns = "head coordinates", "MLP neurons"
        kinds = zip((torch.cat([*self.heads]), torch.cat([*self.mlps])), nouns, strict=True)
        parts = [f"{int(own.sum()):,} of {len(own):,} {noun}" for own, noun in kinds if own.any()]
        return " and ".join(parts) or "nothing"


def is_built_in(graph: Graph) -> bool:
    """Say whether the components are nodes or hidden units."""
    return graph.level == "node" or isinstance(graph, Neurons)


def is_in_weights(graph: Graph) -> bool:
    """Say whether each component is some inputs of the output projections."""
    if not isinstance(graph, UnitSpace) or not graph.slices_sites:
        return False
    return graph.records_neurons or bool((graph.units_per_node()[graph.nodes.is_mlp] == 1).all())


def _as_nodes_or_neurons(graph: Any, gone: Tensor) -> tuple[Graph, Tensor]:
    """The same parts of the weights as a [component] mask of a plugin's level names."""
    by_unit = graph.per_unit(gone)
    if len(by_unit) == len(graph.nodes):
        return graph_at("node", graph.shape), by_unit
    neurons = graph_at("neuron", graph.shape)
    sites = zip(by_unit.split(graph.units_per_site), neurons.units_per_site, strict=True)
    widened = [
        site.repeat_interleave(width // max(1, len(site))) for site, width in list(sites)[1:]
    ]
    return neurons, torch.cat([torch.zeros(1, dtype=torch.bool), *widened])


def as_parts_of_weights(circuit: Circuit) -> Circuit:
    """Return the circuit or, if its components are in no weight, as edges are, its nodes."""
    graph, kept = circuit.graph, circuit.mask
    if is_in_weights(graph):
        return attrs.evolve(circuit, own_mask=kept)
    kept = circuit.kept_nodes()
    return Circuit(
        graph=graph_at("node", graph.shape),
        values=graph.per_node(circuit.values),
        mask=kept,
        own_mask=kept,
        provenance=circuit.provenance,
    )


def check_circuit(job: Job, verb: str) -> None:
    """Refuse a circuit that cannot name parts of the job's model."""
    if job.model.shape != job.original.shape:
        raise InputError("The checkpoint is smaller than the circuit's model; discover on it anew")
    if not job.circuit.graph.tells_nodes_apart:
        raise InputError(
            "Some of this circuit's components stand for several nodes, so it cannot say which of "
            f"them to {verb}. Discover one at node or neuron level."
        )
