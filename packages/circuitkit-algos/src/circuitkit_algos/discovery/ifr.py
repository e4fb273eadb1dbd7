"""Information flow routes (Ferrando and Voita, 2024), as MIB adapts them.

An edge's score is its source's share of the destination's input, by L1 proximity. It needs no
pairs, answers or metric.
"""

import heapq

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Graph, Scores


@torch.no_grad()
def _shares(batch: Batch) -> Tensor:
    """[edge] Means over each example's positions, summed over the examples."""
    sources, streams = batch.source_outputs(), batch.clean_streams
    example_of, _ = batch.by_example
    weights, groups = 1 / example_of.bincount()[example_of], []
    for group, (destinations, reach) in enumerate(batch.graph.fan_in):
        stream = streams[group - (batch.graph.shape.parallel and group % 2)]
        distance = torch.cdist(stream[:, None], sources[:reach].transpose(0, 1), p=1)[:, 0]
        proximity = (stream.abs().sum(1, keepdim=True) - distance).clamp_min(0)
        # Where no source is near, they share alike.
        proximity += proximity.sum(1, keepdim=True) == 0
        groups.append((weights @ (proximity / proximity.sum(1, keepdim=True))).repeat(destinations))
    return torch.cat(groups)


def greedy_priority(graph: Graph, shares: Tensor) -> Tensor:
    """[edge] Shares compare only within a destination, so edges are taken from the logits back:
    always the best edge into a node that is already in."""
    into = graph.node_of_destination[graph.wiring.nonzero()[:, 0]]
    sources, values = graph.source_of.tolist(), shares.tolist()
    waiting: list[tuple[float, int]] = []
    order: list[int] = []
    reached, node = set(), len(graph.sources)
    while True:
        if node not in reached:
            reached.add(node)
            for edge in (into == node).nonzero()[:, 0].tolist():
                heapq.heappush(waiting, (-values[edge], edge))
        if not waiting:
            return torch.zeros(graph.size).index_put_(
                (torch.tensor(order),), torch.arange(len(order), 0, -1.0)
            )
        order.append(edge := heapq.heappop(waiting)[1])
        node = sources[edge]


def _flow(graph: Graph, shares: Tensor) -> Tensor:
    """[source] How much of a unit flow back from the logits passes through each node."""
    flow = torch.zeros(len(graph.sources) + 1)
    flow[-1] = 1
    inputs = graph.node_of_destination.bincount()
    for row, node in reversed(
        list(zip(graph.matrix(shares), graph.node_of_destination, strict=True))
    ):
        flow[:-1] += row * flow[node] / inputs[node]
    return flow[:-1]


def eap_ifr(experiment: Experiment, options: object) -> Scores:
    edges = experiment.but(level="edge", everywhere=True)
    shares = edges.mean(_shares)
    if experiment.level == "node":
        return Scores(_flow(edges.graph, shares))
    return Scores(shares, priority=greedy_priority(edges.graph, shares))
