"""ACDC (Conmy et al., 2023): from the logits backwards, drop each edge that matters less than τ.

Most edges go, so the next several are tried in one pass on the guess that all of them do. The
results up to the first that stays are those of trying them one at a time.
"""

from functools import partial
from itertools import pairwise

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Graph, Scores, divergence
from circuitkit_algos.levels.wiring import EdgeGraph
from circuitkit_algos.options import Acdc


def visiting_order(graph: Graph) -> list[tuple[int | None, range]]:
    """Yield for each destination, last first, its number and its edges, latest source first."""
    backwards = range(graph.size)[::-1]
    if not isinstance(graph, EdgeGraph):
        return [(None, backwards[start : start + 32]) for start in range(0, graph.size, 32)]
    bounds = pairwise([0, *graph.wiring.sum(1).flip(0).cumsum(0).tolist()])
    numbers = range(len(graph.destinations))[::-1]
    return [(n, backwards[start:end]) for n, (start, end) in zip(numbers, bounds, strict=True)]


class Distance:
    """The mean distance of each mask's logits from the whole model's."""

    def __init__(self, experiment: Experiment, kind: str) -> None:
        runs = experiment.share(lambda batch: (batch, batch.readout(batch.clean.hidden).logits()))
        self.experiment, self.runs, self.kind = experiment, [run for _, run in runs], kind

    def _distances(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """-> [mask, read]"""
        if self.kind == "mse":
            return (logits - wanted).square().mean(2)
        return divergence(wanted, logits)

    def _on(self, batch: Batch, wanted: Tensor, masks: Tensor) -> Tensor:
        # A few masks at a time, since logits over the whole vocabulary are large.
        parts = batch.masked(masks).split(4)
        return torch.cat([self._distances(batch.readout(h).logits(), wanted) for h in parts])

    def __call__(self, masks: Tensor) -> list[float]:
        """Return how far each mask's circuit is from the whole model, as a mean over the rows."""
        parts = [
            self.experiment.patiently(partial(self._on, batch, wanted, masks), batch)
            for batch, wanted in self.runs
        ]
        reads = sum(len(example.targets) for example in self.experiment.examples)
        return (self.experiment.joined(torch.cat(parts, 1).sum(1).cpu()) / reads).tolist()


@attrs.define
class Search:
    """One threshold's progress."""

    kept: Tensor
    costs: Tensor
    """[component] The rise in divergence when each was tried; -inf for those never tried."""
    divergence: float = 0.0
    destinations_done: int = 0


def advance(search: Search, edges: range, distance: Distance, threshold: float, most: int) -> None:
    """Try each of `edges` in turn, on top of all earlier removals."""
    width = most
    while edges:
        tried, masks = edges[:width], search.kept.repeat(len(edges[:width]), 1)
        for row, edge in enumerate(tried):
            masks[row:, edge] = False
        settled = 0
        for edge, value in zip(tried, distance(masks), strict=True):
            settled += 1
            search.costs[edge] = value - search.divergence
            if value - search.divergence >= threshold:
                break
            search.kept[edge], search.divergence = False, value
        # Edges that stay come in runs, and each wastes the guesses after it.
        edges, width = edges[settled:], min(most, 2 * settled)


@torch.no_grad()
def acdc(experiment: Experiment, options: Acdc) -> Scores:
    """Score each component by the thresholds that it survives, plus a fraction for its cost."""
    graph = experiment.graph
    distance, order = Distance(experiment, options.faithfulness_target), visiting_order(graph)
    thresholds = options.thresholds
    fresh = [
        (torch.ones(graph.size, dtype=torch.bool), torch.full((graph.size,), -torch.inf))
        for _ in thresholds
    ]
    searches = [Search(*state) for state in experiment.checkpoint.load_in_step(fresh)]
    for number, (search, threshold) in enumerate(zip(searches, thresholds, strict=True)):
        for destination, edges in order[search.destinations_done :]:
            # No edge into a node with no path to the logits can change them.
            if (
                not isinstance(graph, EdgeGraph)
                or graph.at_fed_nodes(graph.reaching_logits(search.kept))[destination]
            ):
                advance(search, edges, distance, threshold, options.speculation)
            else:
                search.kept[edges] = False
            search.destinations_done += 1
            states = [attrs.astuple(each, recurse=False) for each in searches]
            experiment.checkpoint.save_in_step(states)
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
    return Scores(survived + 0.999 * fraction, kept=survived > 0)
