"""Learn a ranking for the sizes at which circuits are judged.

It starts from integrated-gradient scores, and trains them through soft top-k masks as MAttr does.
Each example of a step has its own budget, drawn from MIB's sizes by their weights, and the masks
harden as training goes on. On a small graph it ends with exact swaps.
"""

import itertools

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment, Point
from circuitkit.graph.selectors import floor_fraction
from circuitkit_algos.discovery.soft_top_k import soft_top_k, train
from circuitkit_algos.options import Integration, MaskSearch
from circuitkit_algos.pillars.curve import FRACTIONS, area

SMALL_GRAPH = 2000
PROPOSALS = 4
"""At each size, this many of the worst kept and of the best dropped components are paired."""


@attrs.frozen
class _Recipe:
    learning_rate: float
    temperatures: tuple[float, float]
    """At the first step and at the last."""
    weight_power: float
    """Sizes are drawn by this power of their weights."""
    steps: tuple[int, int]
    """On a small graph and on a large one."""


RECIPES = {
    # Large circuits are faithful from the start, so small ones get more than their weight.
    "faithful": _Recipe(0.05, (0.5, 0.15), 0.5, (150, 350)),
    "performance": _Recipe(0.3, (1.0, 0.4), 1, (300, 850)),
}


def judged_sizes(count: int) -> tuple[Tensor, Tensor]:
    """MIB's sizes at which a ranking matters, and the weight of each in its area."""
    sizes, weights = (
        torch.tensor([floor_fraction(f, count) for f in FRACTIONS]),
        area(torch.eye(len(FRACTIONS))),
    )
    matters = (sizes > 1) & (sizes < count)
    return sizes[matters], weights[matters]


def _start(experiment: Experiment, faithful: bool) -> Tensor:
    """Log-odds of rank, so that a budget's soft edge spans a like share of it at any size."""
    alphas = Integration().alphas if experiment.intervention == "patching" else [0.5]
    scores = experiment.total(lambda b: b.attribution([Point(a) for a in alphas]), "Starting")
    ranks = (abs(scores) if faithful else scores).argsort(descending=True).argsort()
    ranks = ranks.to(experiment.model.device)
    return -((ranks + 0.5) / len(ranks)).logit()


def _train(experiment: Experiment, scores: Tensor, options: MaskSearch) -> Tensor:
    sizes, weights = judged_sizes(len(scores))
    recipe = RECIPES[options.objective]
    steps = recipe.steps[len(scores) > SMALL_GRAPH] if options.steps is None else options.steps
    optimizer = torch.optim.Adam([scores.requires_grad_()], betas=(0.9, 0.99))
    faithful = options.objective == "faithful"
    rate = options.learning_rate or recipe.learning_rate
    hot, cold = recipe.temperatures

    def loss(batch: Batch, step: int, draws: torch.Generator) -> Tensor:
        done = step / steps
        optimizer.param_groups[0]["lr"] = rate * min(1, 3 * (1 - done))
        drawn, example_size = (
            (weights**recipe.weight_power)
            .multinomial(len(batch.examples), True, generator=draws)
            .unique(return_inverse=True)
        )
        temperature = hot * (cold / hot) ** done
        masks = soft_top_k(scores, sizes[drawn].to(scores.device), temperature)[example_size]
        values = batch.measure(masks[None])
        return (
            (values - batch.metric(batch.clean.hidden)).abs().mean() if faithful else -values.mean()
        )

    return train(experiment, scores, optimizer, loss, options.pairs_per_step, steps)


class _Swaps:
    """Local search on the measure itself. Gradients at the hard masks propose the swaps."""

    def __init__(self, experiment: Experiment, faithful: bool) -> None:
        self.experiment, self.faithful = experiment.but(reuse=True), faithful
        self.sizes, self.weights = judged_sizes(experiment.graph.size)
        self.full = float(
            self.experiment.per_example(lambda batch: batch.metric(batch.clean.hidden)).mean()
        )
        self._means: dict[bytes, float] = {}

    @torch.no_grad()
    def mean(self, mask: Tensor) -> float:
        if (key := mask.numpy().tobytes()) not in self._means:
            kept = self.experiment.graph.without_dead_ends(mask)[None]
            self._means[key] = float(
                self.experiment.per_example(lambda batch: batch.measure(kept)).mean()
            )
        return self._means[key]

    def loss(self, ranks: Tensor) -> float:
        means = torch.tensor([self.mean(ranks < size) for size in self.sizes])
        return float(self.weights @ ((means - self.full).abs() if self.faithful else -means))

    @torch.enable_grad()
    def improve(self, ranks: Tensor, size: Tensor) -> Tensor:
        kept = ranks < size
        # Just inside the corners, so that a dropped component's own inputs show in its gradient.
        mask = (0.1 + 0.85 * kept.float())[None].requires_grad_()
        wanted = -1 if self.faithful and self.mean(kept) > self.full else 1
        worth = wanted * self.experiment.total(
            lambda batch: torch.autograd.grad(batch.measure(mask).sum(), mask)[0][0]
        )
        worst = worth.masked_fill(~kept, torch.inf).argsort()[: min(PROPOSALS, size)]
        best = worth.masked_fill(kept, -torch.inf).argsort(descending=True)[:PROPOSALS]
        for leaving, entering in itertools.product(worst.tolist(), best.tolist()):
            if ranks[leaving] < size <= ranks[entering]:
                # Each moves only to the boundary, and those between shift by one.
                places = ranks.double().index_put(
                    (torch.tensor([leaving, entering]),), size - torch.tensor([0.25, 0.75]).double()
                )
                if self.loss(trial := places.argsort().argsort()) < self.loss(ranks):
                    ranks = trial
        return ranks


def mask_search(experiment: Experiment, options: MaskSearch) -> Tensor:
    """Start from attribution scores, and train the ranking on the circuits that it makes."""
    faithful, count = options.objective == "faithful", experiment.graph.size
    scores = _train(experiment, _start(experiment, faithful), options).cpu()
    ranks = scores.argsort(descending=True).argsort()
    if count <= SMALL_GRAPH and options.swap_rounds:
        search = _Swaps(experiment, faithful)
        turns = [size for _ in range(options.swap_rounds) for size in search.sizes]
        for turn, size in enumerate(turns, 1):
            ranks = search.improve(ranks, size)
            experiment.monitor.progress("Swapping", turn / len(turns))
    return (scores.sort(descending=True).values - scores.min())[ranks]
