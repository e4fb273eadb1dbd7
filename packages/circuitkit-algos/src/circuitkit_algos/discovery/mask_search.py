"""Learn a ranking for the sizes at which its circuits will be used.

It starts from integrated-gradient scores, and trains them through soft top-k masks as MAttr does.
The masks harden as each of two stages goes on:

1. *The curve.* Each example has its own budget, drawn from MIB's sizes by their weights.
2. *The circuit.* The budgets are the size that is asked for or, with none, those around the
   smallest faithful one. The loss is each row's error, and the divergence from the model.

On a small graph it ends with exact swaps.
"""

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Circuit, Example, Experiment, Provenance, Target, divergence
from circuitkit.graph.selectors import floor_fraction
from circuitkit_algos.discovery.path import Path
from circuitkit_algos.discovery.soft_top_k import Loss, soft_top_k, train
from circuitkit_algos.discovery.swaps import Swaps
from circuitkit_algos.faithful import smallest_size
from circuitkit_algos.options import Faithful, Integration, MaskSearch
from circuitkit_algos.pillars.curve import FRACTIONS, area

SMALL_GRAPH = 2000
AROUND_FAITHFUL = (0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.25)
"""With no size asked for: multiples of the one at which the starting scores are faithful."""
DIVERGENCE_WEIGHT = 0.4
"""The whole distribution is a richer target than the metric, so a circuit overfits it less."""
NEGLIGIBLE = 0.01
"""A mask value below this is taken as 0, so that a small circuit's pass skips most of the model."""


@attrs.frozen
class _Recipe:
    learning_rate: float
    temperatures: tuple[float, float]
    """At the first step and at the last."""
    weight_power: float
    """Sizes are drawn by this power of their weights."""
    steps: tuple[int, int]
    """On a small graph and on a large one."""


CURVE = {
    # Large circuits are faithful from the start, so small ones get more than their weight.
    "faithful": _Recipe(0.05, (0.5, 0.15), 0.5, (150, 350)),
    "performance": _Recipe(0.3, (1.0, 0.4), 1, (300, 850)),
}
CIRCUIT = _Recipe(0.1, (0.5, 0.15), 1, (150, 400))
CURVE_BEFORE_CIRCUIT = attrs.evolve(CURVE["faithful"], steps=(50, 120))


@attrs.frozen
class _Stage:
    recipe: _Recipe
    sizes: Tensor
    weights: Tensor
    by_row: bool
    """Whether it is the circuit's stage."""


def judged_sizes(count: int) -> tuple[Tensor, Tensor]:
    """Return MIB's sizes at which a ranking matters, and the weight of each in its area."""
    sizes = torch.tensor([floor_fraction(fraction, count) for fraction in FRACTIONS])
    matters = (sizes > 1) & (sizes < count)
    return sizes[matters], area(torch.eye(len(FRACTIONS)))[matters]


def _start(experiment: Experiment, faithful: bool) -> Circuit:
    """Log-odds of rank, so that a budget's soft edge spans a like share of it at any size."""
    path = Path(
        experiment, Integration(ig_steps=None if experiment.intervention == "patching" else 1)
    )
    scores = experiment.total(lambda batch: batch.attribution(path.points(batch)), "Starting")
    ranks = (abs(scores) if faithful else scores).argsort(descending=True).argsort()
    values = -((ranks + 0.5) / len(ranks)).logit()
    return Circuit(
        graph=experiment.graph,
        values=values,
        priority=values,
        mask=torch.ones(len(values), dtype=torch.bool),
        selection=experiment.selection,
        provenance=Provenance(model="", task="", algorithm=""),
    )


def _stages(experiment: Experiment, start: Circuit, options: MaskSearch) -> list[_Stage]:
    asked, count = experiment.selection, experiment.graph.size
    curve = _Stage(CURVE[options.objective], *judged_sizes(count), by_row=False)
    is_faithful = options.objective == "faithful"
    if options.aim == "curve":
        return [curve]
    if asked.selector in ("top", "sparsity"):
        size = asked.options.get("top") or len(start.selected(asked))
        sizes = torch.tensor([min(max(1, size), count - 1)])
        return [_Stage(CIRCUIT if is_faithful else curve.recipe, sizes, torch.ones(1), is_faithful)]
    wanted = asked.options.get("faithfulness", Faithful().faithfulness)
    if not (is_faithful and (size := smallest_size(start, experiment, wanted))):
        return [curve]
    sizes = (size * torch.tensor(AROUND_FAITHFUL)).long().clamp(2, count - 1).unique()
    small = _Stage(CIRCUIT, sizes, torch.ones(len(sizes)), by_row=True)
    return [attrs.evolve(curve, recipe=CURVE_BEFORE_CIRCUIT), small]


def _with_mirror_images(experiment: Experiment) -> Experiment:
    """Where foils are other rows' answers, a pair turned round is one more row of the task."""
    examples = experiment.examples
    answers = {example.targets[0].right for example in examples}
    fitting = [e for e in examples if e.corrupted and len(e.targets) == 1 and not e.is_unequal]
    symmetric = sum(example.targets[0].wrong in answers for example in fitting)
    if experiment.intervention != "patching" or 2 * symmetric < len(examples):
        return experiment
    turned = (
        Example(e.tokens(True), e.clean, (Target(t.wrong, t.right),), e.spans)
        for e in fitting
        for t in e.targets
        if t.wrong
    )
    return experiment.but(examples=list(dict.fromkeys([*examples, *turned])))


class _RowLoss:
    """How far a masked run is from the model's, as shares of how far the empty circuit is."""

    @torch.no_grad()
    def __init__(self, experiment: Experiment) -> None:
        def of_empty(batch: Batch) -> Tensor:
            if experiment.intervention == "patching":
                empty = experiment.output(batch, "corrupted")
            else:
                empty = batch.masked(torch.zeros(1, experiment.graph.size))
            return self._errors(batch, empty, experiment.output(batch, "clean"))

        means = experiment.per_example(of_empty).mean(1).clamp_min(1e-12)
        self._of_empty, self.gap = means.to(experiment.model.device), float(means[0].sqrt())

    @staticmethod
    def _errors(batch: Batch, hidden: Tensor, clean: Tensor) -> Tensor:
        """[2, example] The metric's squared error, and the divergence."""
        wanted, found = batch.readout(clean).logits(), batch.readout(hidden).logits()
        squares = (batch.metric(hidden) - batch.metric(clean)).square()
        return torch.cat([squares, batch.targets.per_example(divergence(wanted, found))])

    def terms(self, batch: Batch, masks: Tensor) -> Tensor:
        """Return a batch's [2, example] errors under its masks."""
        masks = masks * (masks > NEGLIGIBLE)
        return self._errors(batch, batch.masked(masks, trains=True), batch.clean.hidden)

    def of_means(self, errors: Tensor) -> Tensor:
        """Return the loss from the two errors' means."""
        row_error, distance = (errors / self._of_empty).clamp_min(1e-12).sqrt()
        return row_error + DIVERGENCE_WEIGHT * distance


def _train(
    experiment: Experiment, start: Circuit, stages: list[_Stage], options: MaskSearch
) -> Tensor:
    device, is_large = experiment.model.device, start.graph.size > SMALL_GRAPH
    scores = start.values.to(device, copy=True).requires_grad_()
    optimizer = torch.optim.Adam([scores], betas=(0.9, 0.99))
    lengths = [stage.recipe.steps[is_large] for stage in stages]
    if options.steps is not None:
        lengths = [options.steps * length // sum(lengths) for length in lengths]
        lengths[-1] += options.steps - sum(lengths)
    schedule = [(s, step / n) for s, n in zip(stages, lengths, strict=True) for step in range(n)]
    lowest, highest = (
        start.completed(mask).to(device).float() for mask in (~start.mask, start.mask)
    )
    row_loss = _RowLoss(experiment) if options.objective == "faithful" else None

    def loss(step: int, rows: int, draws: torch.Generator) -> Loss:
        stage, done = schedule[step]
        recipe, (hot, cold) = stage.recipe, stage.recipe.temperatures
        rate = options.learning_rate or recipe.learning_rate
        optimizer.param_groups[0]["lr"] = rate * min(1, 3 * (1 - done))
        drawn = (stage.weights**recipe.weight_power).multinomial(rows, True, generator=draws)

        def terms(batch: Batch, own: slice) -> Tensor:
            distinct, of_example = drawn[own].unique(return_inverse=True)
            masks = soft_top_k(scores, stage.sizes[distinct].to(device), hot * (cold / hot) ** done)
            masks = masks.clamp(lowest, highest)
            masks = (masks if len(distinct) == 1 else masks[of_example])[None]
            if row_loss is None:
                return -batch.measure(masks)
            if stage.by_row:
                return row_loss.terms(batch, masks)
            return (batch.measure(masks) - batch.metric(batch.clean.hidden)).abs() / row_loss.gap

        return Loss(terms, row_loss.of_means) if row_loss and stage.by_row else Loss(terms)

    if stages[-1].by_row:
        experiment = _with_mirror_images(experiment)
    return train(experiment, scores, optimizer, loss, options.pairs_per_step, len(schedule)).cpu()


def _swapped(
    experiment: Experiment, start: Circuit, ranks: Tensor, stage: _Stage, options: MaskSearch
) -> Tensor:
    full = experiment.metric_on("clean")

    def loss(metric: Tensor) -> Tensor:
        if options.objective == "performance":
            return -metric.mean()
        return (metric - full).abs().mean() if stage.by_row else (metric - full).mean().abs()

    search = Swaps(experiment, stage.sizes, stage.weights, loss, start.completed)
    turns = [size for _ in range(options.swap_rounds) for size in stage.sizes]
    for turn, size in enumerate(turns, 1):
        ranks = search.improve(ranks, size)
        experiment.monitor.progress("Swapping", turn / len(turns))
    return ranks


def mask_search(experiment: Experiment, options: MaskSearch) -> Tensor:
    """Start from attribution scores, and train the ranking on the circuits that it makes."""
    start = _start(experiment, options.objective == "faithful")
    stages = _stages(experiment, start, options)
    scores = _train(experiment, start, stages, options)
    ranks = scores.argsort(descending=True).argsort()
    if len(ranks) <= SMALL_GRAPH and options.swap_rounds:
        ranks = _swapped(experiment, start, ranks, stages[0], options)
    return (scores.sort(descending=True).values - scores.min())[ranks]
