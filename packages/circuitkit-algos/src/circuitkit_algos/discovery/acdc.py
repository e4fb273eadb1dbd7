"""ACDC (Conmy et al., 2023): from the logits backwards, drop each edge that matters less than τ.

Most edges go, so the next several are tried in one pass on the guess that all of them do. The
results up to the first that stays are those of trying them one at a time.
"""

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Scores
from circuitkit_algos.options import Acdc


def visiting_order(batch: Batch) -> list[tuple[int | None, list[int]]]:
    """For each destination, last first: its node, and its incoming edges, latest source first."""
    graph = batch.graph
    if graph.level == "node":
        return [(None, list(reversed(range(graph.size))))]
    edges = torch.arange(graph.size).split(graph.wiring.sum(1).tolist())
    return [
        (node, into.flip(0).tolist())
        for node, into in zip(graph.node_of_destination.tolist(), edges, strict=True)
    ][::-1]


class Divergence:
    """The mean distance of each mask's logits from the whole model's."""

    def __init__(self, batch: Batch, kind: str) -> None:
        self.batch, self.kind = batch, kind
        self.logits = batch.readout(batch.clean.hidden).logits()
        self.log_p = self.logits.log_softmax(-1)

    def __call__(self, masks: Tensor) -> list[float]:
        values = []
        for hidden in self.batch.masked(masks).split(4):  # whole-vocabulary logits are large
            logits = self.batch.readout(hidden).logits()
            if self.kind == "mse":
                values += (logits - self.logits).square().mean((1, 2)).tolist()
            else:
                values += (
                    (self.log_p.exp() * (self.log_p - logits.log_softmax(-1)))
                    .sum(2)
                    .mean(1)
                    .tolist()
                )
        return values


@attrs.define
class Search:
    """One threshold's progress."""

    kept: Tensor
    costs: Tensor
    """[component] The rise in divergence when each was tried; -inf for those never tried."""
    divergence: float = 0.0
    destinations_done: int = 0


def advance(
    search: Search, edges: list[int], divergence: Divergence, threshold: float, most: int
) -> None:
    """Try each of `edges` in turn, on top of all earlier removals."""
    width = most
    while edges:
        tried, masks = edges[:width], search.kept.repeat(len(edges[:width]), 1)
        for row, edge in enumerate(tried):
            masks[row:, edge] = False
        settled = 0
        for edge, value in zip(tried, divergence(masks), strict=True):
            settled += 1
            search.costs[edge] = value - search.divergence
            if value - search.divergence >= threshold:
                break
            search.kept[edge], search.divergence = False, value
        # Edges that stay come in runs, and each wastes the guesses after it.
        edges, width = edges[settled:], min(most, 2 * settled)


@torch.no_grad()
def acdc(experiment: Experiment, options: Acdc) -> Scores:
    """A score's whole part counts the thresholds survived. Its fraction ranks by cost."""
    batch, graph = experiment.batch(range(len(experiment.examples))), experiment.graph
    divergence, order = Divergence(batch, options.faithfulness_target), visiting_order(batch)
    thresholds = options.thresholds
    fresh = [
        (torch.ones(graph.size, dtype=torch.bool), torch.full((graph.size,), -torch.inf))
        for _ in thresholds
    ]
    searches = [Search(*state) for state in experiment.checkpoint.load(fresh)]
    for number, (search, threshold) in enumerate(zip(searches, thresholds, strict=True)):
        for node, edges in order[search.destinations_done :]:
            # No edge into a node with no path to the logits can change them.
            if node is None or graph.reaching_logits(search.kept)[node]:
                advance(search, edges, divergence, threshold, options.speculation)
            else:
                search.kept[edges] = False
            search.destinations_done += 1
            experiment.checkpoint.save([attrs.astuple(each, recurse=False) for each in searches])
            experiment.monitor.progress(
                "Scoring", (number + search.destinations_done / len(order)) / len(searches)
            )
        experiment.monitor.note(
            f"At a threshold of {threshold:g}, ACDC keeps {int(search.kept.sum()):,} {graph.noun}, "
            f"with a divergence of {search.divergence:.3g}."
        )
    # A component is scored by the smallest threshold that removes it.
    survived = torch.stack([search.kept for search in searches]).cumprod(0).sum(0)
    costs = torch.stack([search.costs for search in searches])
    decisive = costs.gather(0, survived.clamp(max=len(searches) - 1)[None])[0]
    fraction = 0.5 + torch.atan(decisive.double() / thresholds[0]) / torch.pi
    return Scores(survived + 0.999 * fraction)
