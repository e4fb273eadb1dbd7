"""A graph's matrix of edges: its growth under a cap, and the influence that prunes it."""

from collections.abc import Callable, Iterator
from functools import cached_property

import attrs
import numpy as np
import torch
from torch import Tensor

from circuitkit_algos.prompt_graph.edges import Edges
from circuitkit_algos.prompt_graph.units import Nodes

ROUNDS = 8
"""Under a cap, influence is worked out again this often, to choose the next nodes to expand."""


def _shares(rows: Tensor) -> Tensor:
    """Â: the magnitudes, with each target's scaled to sum to 1."""
    sizes = rows.abs()
    return sizes.div_(sizes.sum(1, keepdim=True).clamp_min(1e-10))


def _influence(
    logit_rows: Tensor, weights: Tensor, layers: Iterator[tuple[Tensor | slice, Tensor]]
) -> Tensor:
    """w(Â + Â² + …) for each column. `layers` has nodes' columns and rows, the last layer first.

    No edge goes to the same layer or an earlier one, so one pass gives the whole series.
    """
    influence = weights @ _shares(logit_rows)
    for columns, rows in layers:
        sizes = rows.abs()
        influence += (influence[columns] / sizes.sum(1).clamp_min(1e-10)) @ sizes
    return influence


def _holding(scores: Tensor, share: float) -> float:
    """The least score among the fewest that hold this share of the sum."""
    ordered = np.sort(scores[scores > 0].cpu().numpy())[::-1]
    sums = ordered.cumsum(dtype=np.float64)
    if not len(sums):
        return np.inf
    return float(ordered[min(int(sums.searchsorted(share * sums[-1])), len(sums) - 1)])


@attrs.frozen(eq=False)
class Matrix:
    """All the edges. Rows are the nodes and then the logits; columns are as in `edges.py`."""

    nodes: Nodes
    values: Tensor
    weights: Tensor
    """[logit] Their probabilities."""
    length: int

    @classmethod
    def grown(
        cls,
        edges: Edges,
        logits: Tensor,
        weights: Tensor,
        cap: int,
        progress: Callable[[float], None],
    ) -> "Matrix":
        """Expand the candidates, the most influential first. Those left over join the errors."""
        nodes, logit_rows = edges.nodes, edges.into_logits(logits)
        cap = min(cap, len(nodes))
        rows = logit_rows.new_empty(cap, edges.columns)
        row_of, done = torch.full_like(nodes.layers, -1), 0
        last_first = list(nodes.by_layer())[::-1]
        while done < cap:
            chosen = (row_of < 0).nonzero()[:, 0]
            if cap < len(nodes):
                known = (own[row_of[own] >= 0] for _, own in last_first)
                influence = _influence(logit_rows, weights, ((k, rows[row_of[k]]) for k in known))
                chosen = chosen[influence[chosen].topk(min(-(-cap // ROUNDS), cap - done)).indices]
            for own, found in edges.into_nodes(chosen):
                rows[done : done + len(own)] = found
                row_of[own] = torch.arange(done, done := done + len(own), device=own.device)
                progress(done / cap)
        is_kept = row_of >= 0
        # Each column's place in the result: a node that was not expanded has that of its error.
        as_error = cap + nodes.layers * edges.length + nodes.positions
        others = torch.arange(cap, cap + edges.columns - len(nodes), device=as_error.device)
        places = torch.cat([torch.where(is_kept, is_kept.cumsum(0) - 1, as_error), others])
        values = rows.new_zeros(cap + len(logit_rows), cap + len(others))
        for part in torch.arange(cap, device=rows.device).split(256) if cap else ():
            own = rows[row_of[is_kept][part]]
            values[part[0] : part[-1] + 1].index_add_(1, places, own)
        values[cap:].index_add_(1, places, logit_rows)
        return cls(nodes[is_kept], values, weights, edges.length)

    @property
    def errors(self) -> slice:
        """Their columns."""
        return slice(len(self.nodes), self.values.shape[1] - self.length)

    @property
    def tokens(self) -> slice:
        """Their columns."""
        return slice(self.values.shape[1] - self.length, None)

    def _layers(self) -> list[slice]:
        return [slice(int(own[0]), int(own[-1]) + 1) for _, own in self.nodes.by_layer()]

    @cached_property
    def influence(self) -> Tensor:
        """[column]"""
        layers = ((own, self.values[own]) for own in reversed(self._layers()))
        return _influence(self.values[len(self.nodes) :], self.weights, layers)

    @cached_property
    def worth(self) -> Tensor:
        """[row] A target's influence over the total size of its edges."""
        sizes = torch.cat([part.abs().sum(1) for part in self.values.split(512)]).clamp_min(1e-10)
        return torch.cat([self.influence[: len(self.nodes)], self.weights]) / sizes

    def scores(self) -> dict[str, float]:
        """Return how much of the influence, and of each node's input, does not come from errors."""
        tokens, errors = (self.influence[own].sum() for own in (self.tokens, self.errors))
        unexplained = errors / (self.influence.sum() + self.weights.sum())
        return {
            "replacement": float(tokens / (tokens + errors)),
            "completeness": float(1 - unexplained),
        }

    def pruned(self, node_share: float, edge_share: float) -> tuple[Tensor, Tensor]:
        """Return the [column] mask of the kept nodes, and their edges' [2, edge] places."""
        count, is_kept = len(self.nodes), self.influence >= _holding(self.influence, node_share)
        is_kept[self.tokens] = True
        columns = is_kept.nonzero()[:, 0]
        nodes = columns[columns < count]
        rows = torch.cat([nodes, torch.arange(count, len(self.values), device=nodes.device)])
        small = Matrix(self.nodes[nodes], self.values[rows][:, columns], self.weights, self.length)
        scores = small.values.abs().mul_(small.worth[:, None])
        is_edge, is_live = scores >= _holding(scores, edge_share), torch.ones_like(columns).bool()
        while True:  # a node needs an output and, unless it is an error, an input
            stays = is_live & is_edge.any(0)
            stays[: len(nodes)] &= is_edge[: len(nodes)].any(1)
            stays[small.tokens] = True
            if torch.equal(stays, is_live):
                break
            is_live = stays
            is_edge &= is_live
            is_edge[: len(nodes)] &= is_live[: len(nodes), None]
        is_kept[columns] = is_live
        targets, sources = is_edge.nonzero().T
        return is_kept, torch.stack([rows[targets], columns[sources]])

    @cached_property
    def effects(self) -> Tensor:
        """[node] What each adds to the first logit by all paths, were the graph exact."""
        effects = self.values[len(self.nodes), : len(self.nodes)].clone()
        for own in reversed(self._layers()):
            effects += (effects[own] / self.nodes.activations[own]) @ self.values[
                own, : len(effects)
            ]
        return effects

    def predicted(self, factors: Tensor) -> Tensor:
        """Return the [copy] change in the first logit if nodes are multiplied by [copy, node]."""
        count, changes = len(self.nodes), torch.zeros_like(factors)
        for own in self._layers():  # `changes` are shares of the nodes' activations
            inflow = changes @ self.values[own, :count].T / self.nodes.activations[own]
            changes[:, own] = factors[:, own] * (1 + inflow) - 1
        return changes @ self.values[count, :count]
