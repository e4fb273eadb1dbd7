"""The edges into many targets at once, from one backward sweep through the frozen run.

A row has a column for each candidate node, then for each (layer, position)'s error, and then for
each token. Targets are taken in the order of their positions, so that a sweep stops at the latest
of them, and each joins it only at its own layer.
"""

from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor

from circuitkit_algos.prompt_graph.frozen import FrozenRun
from circuitkit_algos.prompt_graph.units import FIRST_POSITION, Nodes, Units

ROWS_AT_ONCE = {"cpu": 2048, "cuda": 2**17, "mps": 2**13}
"""Targets times positions in one sweep."""
FEWEST_TARGETS = 4


def sweep(
    units: Units,
    gradients: Tensor,
    last_layer: int,
    at_mlp: Callable[[int, Tensor], Tensor | None],
    joining: Callable[[int, Tensor], Tensor] = lambda _, gradients: gradients,
) -> Tensor:
    """Take gradients from after `last_layer` to the tokens' embeddings.

    Args:
        at_mlp: is shown those at each MLP's output, and may return what it passes to its input.
        joining: adds the targets of a layer, at the stream that its MLP reads.
    """
    run = units.run
    for block in reversed(run.model.blocks[: last_layer + 1]):
        layer, passed = block.index, []
        attention = run.attention.get(layer)
        if block.feed_forward and gradients.shape[1]:
            passed = [at_mlp(layer, gradients), units.skipped(layer, gradients)]
        if attention and run.model.shape.parallel and gradients.shape[1]:
            attention.back(gradients)
        for part in passed:
            gradients = gradients if part is None else gradients.add_(part)
        gradients = joining(layer, gradients)
        if attention and not run.model.shape.parallel:
            attention.back(gradients)
    return gradients


def _at_last_position(run: FrozenRun, vectors: Tensor) -> Tensor:
    gradients = vectors.new_zeros(len(run.tokens), *vectors.shape)
    gradients[-1] = vectors
    return gradients


def strongest_nodes(units: Units, logits: Tensor, weights: Tensor, count: int) -> tuple[Nodes, int]:
    """Return the nodes with the largest effects by all paths, and how many are active in all.

    `logits` are [target, d_model] gradients, and `weights` say how much each counts.
    """
    after: dict[int, Tensor] = {}
    found: list[tuple[Nodes, Tensor]] = []
    active = []

    def at_mlp(layer: int, gradients: Tensor) -> Tensor:
        after[layer] = gradients.clone() if units.is_sparse else gradients
        effects, passed = units.through(layer, after)
        active.append(len(strengths := effects.abs() @ weights))
        own = strengths.topk(min(count, len(strengths))).indices.sort().values
        found.insert(0, (units.active(layer)[own], strengths[own]))
        return passed

    sweep(units, _at_last_position(units.run, logits), units.run.model.shape.layers, at_mlp)
    strengths = torch.cat([own for _, own in found])
    chosen = strengths.topk(min(count, len(strengths))).indices.sort().values
    return Nodes.joined([nodes for nodes, _ in found])[chosen], sum(active)


@attrs.frozen
class _Writers:
    """The nodes that write at one MLP's output."""

    by_position: list[tuple[int, Tensor, Tensor]]
    """A position, its nodes' columns, and their [node, d_model] outputs."""
    errors: Tensor
    """[position, d_model] All that is left of the MLP's output."""


class Edges:
    """Computes rows of edges from the candidate `nodes`. Any other unit is part of an error."""

    def __init__(self, units: Units, nodes: Nodes) -> None:
        self.units, self.nodes, run = units, nodes, units.run
        self.length, self.layers = len(run.tokens), run.model.shape.layers
        self.columns = len(nodes) + (self.layers + 1) * self.length
        written: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for layer, own in nodes.by_layer():
            for later, outputs in units.outputs(layer, nodes[own]):
                written.setdefault(later, []).append((own, outputs))
        self.writers = {
            block.index: self._writers(block.index, written.pop(block.index, []))
            for block in run.model.blocks
            if block.feed_forward
        }

    def _writers(self, layer: int, parts: list[tuple[Tensor, Tensor]]) -> _Writers:
        run, by_position = self.units.run, []
        errors = run.mlp_output(run.model.blocks[layer]) - self.units.explained(layer)
        if parts:
            columns, outputs = (torch.cat(list(each)) for each in zip(*parts, strict=True))
            positions, order = self.nodes.positions[columns].sort(stable=True)
            errors.index_add_(0, positions, outputs[order], alpha=-1)
            distinct, counts = (each.tolist() for each in positions.unique(return_counts=True))
            split = columns[order].split(counts), outputs[order].split(counts)
            by_position = list(zip(distinct, *split, strict=True))
        errors[:FIRST_POSITION] = 0
        return _Writers(by_position, errors)

    def _rows(
        self,
        gradients: Tensor,
        targets: int,
        last_layer: int,
        joining: Callable[[int, Tensor], Tensor] = lambda _, gradients: gradients,
    ) -> Tensor:
        columns, length = gradients.new_zeros(self.columns, targets), len(gradients)
        by_layer = columns[len(self.nodes) :].view(self.layers + 1, self.length, targets)

        def at_mlp(layer: int, gradients: Tensor) -> None:
            writers, joined = self.writers[layer], gradients.shape[1]
            for position, own, outputs in writers.by_position:
                if position < length:
                    columns[:, :joined].index_add_(0, own, outputs @ gradients[position].T)
            by_layer[layer, :length, :joined] = _dots(gradients, writers.errors)

        gradients = sweep(self.units, gradients, last_layer, at_mlp, joining)
        by_layer[-1, :length] = _dots(gradients, self.units.run.streams[0])
        return columns.T

    def into_logits(self, logits: Tensor) -> Tensor:
        """Return the [logit, column] rows of these [logit, d_model] gradients."""
        return self._rows(_at_last_position(self.units.run, logits), len(logits), self.layers)

    def _into(self, chosen: Tensor) -> Tensor:
        """`chosen` goes from the last layer to the first."""
        targets = self.nodes[chosen]
        length, by_layer = int(targets.positions.max()) + 1, dict(targets.by_layer())

        def joining(layer: int, gradients: Tensor) -> Tensor:
            if (own := by_layer.get(layer)) is None:
                return gradients
            new = gradients.new_zeros(length, len(own), gradients.shape[2])
            new[targets.positions[own], own - own[0]] = self.units.inputs(layer, targets[own])
            return torch.cat([gradients, new], 1)

        none_yet = targets.activations.new_zeros(length, 0, self.units.run.model.shape.d_model)
        return self._rows(none_yet, len(chosen), max(by_layer), joining)

    def into_nodes(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield some of the chosen nodes, and their [node, column] rows, until all are done."""
        positions, order = self.nodes.positions[chosen].sort(descending=True, stable=True)
        waiting, lengths = chosen[order], (positions + 1).tolist()
        while len(waiting):
            count = max(FEWEST_TARGETS, ROWS_AT_ONCE[chosen.device.type] // lengths[-len(waiting)])
            part, waiting = waiting[:count].sort(descending=True).values, waiting[count:]
            yield part, self._into(part)


def _dots(gradients: Tensor, vectors: Tensor) -> Tensor:
    """[position, target] from [position, target, d_model] and at least as many vectors."""
    return (gradients @ vectors[: len(gradients), :, None])[..., 0]
