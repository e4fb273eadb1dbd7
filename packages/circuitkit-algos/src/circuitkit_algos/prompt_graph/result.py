"""A prompt's pruned graph, with all that is known of it."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import attrs
import torch
from torch import Tensor

from circuitkit import InputError
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit_algos.prompt_graph.groups import like_nodes, promoted_tokens
from circuitkit_algos.prompt_graph.influence import Matrix
from circuitkit_algos.prompt_graph.interventions import Interventions

LABELLED = 200
"""How many of the most influential nodes are labelled and grouped."""


@attrs.frozen(kw_only=True)
class GraphNode:
    """One node of a prompt's graph."""

    name: str
    """Such as `L12/345@7` for a unit, `L12/error@7`, `token@7` or `logit 0`."""
    kind: Literal["unit", "error", "token", "logit"]
    layer: int
    """-1 for a token, and the number of layers for a logit."""
    position: int
    index: int
    """A unit's in its layer, the id of a token or a logit, or else -1."""
    influence: float
    """For a logit, its probability."""
    label: str = ""
    activation: float | None = None
    effect: float | None = None
    """What a unit adds to the first logit by all paths, as the graph has it."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class PrunedGraph:
    """The nodes and edges that hold most of the influence on a prompt's next token."""

    model: str
    prompt: str
    tokens: list[str]
    transcoders: list[str]
    active: int
    """How many units are active, of which `matrix` has the most influential."""
    matrix: Matrix
    node_threshold: float
    edge_threshold: float
    logit_tokens: list[int]
    interventions: Interventions

    @property
    def noun(self) -> str:
        """`neuron` or `feature`."""
        return self.interventions.units.noun

    @cached_property
    def scores(self) -> dict[str, float]:
        """`replacement` and `completeness`, before pruning. Both are 1 if errors have no part."""
        return self.matrix.scores()

    @cached_property
    def unit_names(self) -> list[str]:
        """The names of the matrix's nodes, pruned or not."""
        own = self.matrix.nodes
        columns = own.layers.tolist(), own.indices.tolist(), own.positions.tolist()
        return ["L{}/{}@{}".format(*row) for row in zip(*columns, strict=True)]

    @cached_property
    def _pruned(self) -> tuple[Tensor, Tensor]:
        return self.matrix.pruned(self.node_threshold, self.edge_threshold)

    @cached_property
    def _leading(self) -> Tensor:
        units = self._pruned[0][: len(self.matrix.nodes)].nonzero()[:, 0]
        return units[self.matrix.influence[units].argsort(descending=True)[:LABELLED]]

    def _unit(self, column: int, promoted: list[str]) -> GraphNode:
        matrix, own = self.matrix, self.matrix.nodes
        return GraphNode(
            name=self.unit_names[column],
            kind="unit",
            layer=int(own.layers[column]),
            position=int(own.positions[column]),
            index=int(own.indices[column]),
            influence=float(matrix.influence[column]),
            label=f"raises {', '.join(map(repr, promoted[:3]))}" if promoted else "",
            activation=float(own.activations[column]),
            effect=float(matrix.effects[column]),
        )

    def _error_or_token(self, column: int) -> GraphNode:
        layer, position = divmod(column - len(self.matrix.nodes), self.matrix.length)
        error = GraphNode(
            name=f"L{layer}/error@{position}",
            kind="error",
            layer=layer,
            position=position,
            index=-1,
            influence=float(self.matrix.influence[column]),
        )
        if column < self.matrix.tokens.start:
            return error
        token, text = self.interventions.units.run.tokens[position], self.tokens[position]
        name = f"token@{position}"
        return attrs.evolve(error, name=name, kind="token", layer=-1, index=token, label=text)

    @cached_property
    def _by_column(self) -> dict[int, GraphNode]:
        promoted = promoted_tokens(self.interventions.units, self.matrix, self._leading)
        return {
            column: self._unit(column, promoted.get(column, []))
            if column < len(self.matrix.nodes)
            else self._error_or_token(column)
            for column in self._pruned[0].nonzero()[:, 0].tolist()
        }

    @cached_property
    def logits(self) -> list[GraphNode]:
        """The next tokens that are explained. The first is the one that checks are about."""
        model, chances = self.interventions.units.run.model, self.matrix.weights.tolist()
        return [
            GraphNode(
                name=f"logit {number}",
                kind="logit",
                layer=model.shape.layers,
                position=len(self.tokens) - 1,
                index=token,
                influence=chance,
                label=model.tokenizer.decode([token]),
            )
            for number, (token, chance) in enumerate(zip(self.logit_tokens, chances, strict=True))
        ]

    @cached_property
    def nodes(self) -> dict[str, GraphNode]:
        """By name: the logits, and then the others with the most influential first."""
        others = sorted(self._by_column.values(), key=lambda node: -node.influence)
        return {node.name: node for node in (*self.logits, *others)}

    @cached_property
    def edges(self) -> list[tuple[str, str, float]]:
        """Each one's source, target and weight: what the source adds to the target's input."""
        rows, columns = self._pruned[1]
        targets = [*self.unit_names, *(logit.name for logit in self.logits)]
        found = zip(
            columns.tolist(), rows.tolist(), self.matrix.values[rows, columns].tolist(), strict=True
        )
        return [
            (self._by_column[column].name, targets[row], weight) for column, row, weight in found
        ]

    @cached_property
    def worth(self) -> dict[str, float]:
        """For each target, the influence that an edge into it carries for each unit of weight."""
        names = [*self.unit_names, *(logit.name for logit in self.logits)]
        return dict(zip(names, self.matrix.worth.tolist(), strict=True))

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """Like nodes, under the names `G1`, `G2` and so on."""
        groups = enumerate(like_nodes(self.matrix, self._leading), 1)
        return {f"G{number}": [self.unit_names[node] for node in own] for number, own in groups}

    @default_torch_modes()
    @torch.no_grad()
    def intervene(self, names: str | Iterable[str], factor: float = 0.0) -> dict[str, Any]:
        """Multiply some units or groups in the real model, and in the graph.

        Returns the `predicted` and the `real` change in the first logit less the mean of all, that
        token's `probability`, and the `top_token`.
        """
        if not (isinstance(factor, int | float) and math.isfinite(factor)):
            raise InputError(f"The factor must be a finite number; got {factor!r}")
        typed = names.replace(",", " ").split() if isinstance(names, str) else list(names)
        members = [name for each in typed for name in self.groups.get(each.upper(), [each.upper()])]
        index_of = {name: index for index, name in enumerate(self.unit_names)}
        if not members or (unknown := [name for name in members if name not in index_of]):
            example = f", such as {self.unit_names[-1]} or G1" if self.unit_names else ""
            wrong = unknown[0][:80] if members else ""
            raise InputError(f"'{wrong}' is none of this graph's {self.noun}s or groups{example}")
        (outcome,) = self.interventions.scaled([[index_of[name] for name in members]], factor)
        return {"nodes": members, "factor": factor} | outcome
