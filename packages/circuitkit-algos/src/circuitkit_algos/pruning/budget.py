"""Meet a size or a speed, with narrower MLPs and fewer blocks: the cuts that a config can describe.

A *plan* drops some blocks, and narrows the others' MLPs as far as is still needed. Plans with more
and more blocks dropped are tried on a little text, until one is worse than the one before.
"""

import bisect
import math
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from circuitkit import Circuit, InputError, Job, graph_at
from circuitkit_algos.applying.baselines import sublayer_scores
from circuitkit_algos.applying.calibration import ORIGINAL, Step, calibration_batches, pass_through
from circuitkit_algos.applying.general_text import Passage
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.options import Prune
from circuitkit_algos.applying.predictions import (
    TASK_WEIGHT,
    at_answers,
    at_every_token,
    divergence,
)
from circuitkit_algos.export.packing import GRIDS
from circuitkit_algos.export.shrink import BLOCK_SIZES, Shrunk, is_empty, padded_width
from circuitkit_algos.levels.neurons import Neurons
from circuitkit_algos.pruning.removal import Removal, choose
from circuitkit_algos.pruning.repair import repaired, zeroed

TRIAL_PASSAGES = 16
"""A plan is repaired on this many, and judged on half as many others."""
SPARED_BLOCKS = 0.25
"""This share of the blocks, the circuit's strongest, is dropped last."""
TRIAL_ROWS = 16


@attrs.frozen
class _Plan:
    dropped: tuple[int, ...]
    width: int


def _costs(shrunk: Shrunk) -> Tensor:
    """A checkpoint's bytes, and the multiplications by its weights for one token."""
    model = shrunk.model
    blocks = model.layout.blocks[0].whole.path.rpartition(".")[0] + "."
    products = sum(own.numel() for name, own in shrunk.state.items() if name.startswith(blocks))
    products += model.unembedding.projection.source.numel()
    return torch.tensor([shrunk.nbytes, products], dtype=torch.double)


def _allowed(job: Job, options: Prune) -> Tensor:
    shares = [1 if options.size is None else options.size, 1 / (options.speedup or 1)]
    whole = Shrunk(job.original, narrows=False, drops_blocks=False)
    return _costs(whole) * torch.tensor(shares, dtype=torch.double)


def _drop_order(job: Job, options: Prune, passages: list[Passage]) -> list[int]:
    """The blocks that may go. Those that turn the stream least come first (Men et al., 2024)."""
    model, protected = job.model, protected_layers(job.model, options.protect_layers)
    if not model.can("stream"):
        return []
    batches, turns = calibration_batches(job, passages), torch.zeros(model.shape.layers)
    for block in model.blocks:
        entering = [streams.stream[ORIGINAL] for streams in batches]
        for sublayer in block.sublayers:
            pass_through(batches, Step(block, sublayer))
        for before, streams in zip(entering, batches, strict=True):
            likeness = torch.cosine_similarity(before, streams.stream[ORIGINAL])
            turns[block.index] += float((1 - likeness) @ streams.emphasis)
    if options.guide != "none":
        needs = sublayer_scores(job, options.guide)[1:].view(-1, 2).sum(1)
        count = math.ceil(SPARED_BLOCKS * len(needs)) if job.circuit.has_scores else len(needs)
        strongest = needs.topk(count).indices
        turns[strongest[needs[strongest] > 0]] += turns.max()
    live = [layer for layer in turns.argsort().tolist() if not is_empty(model.blocks[layer])]
    return [
        layer
        for layer in live
        if layer not in protected and all(part.out for part in model.blocks[layer].sublayers)
    ][: len(live) - 1]


class _Planner:
    """Finds the widest MLPs that meet the budget, for any blocks that are dropped."""

    def __init__(self, job: Job, options: Prune) -> None:
        self.job, self.options, self.allowed = job, options, _allowed(job, options)
        blocks, self.full = job.model.blocks, job.model.shape.d_mlp
        self.is_even = all(layer.d_mlp == self.full > 0 for layer in job.model.shape.by_layer)
        self.live = [int(b.w_down.reads(self.full).sum()) for b in blocks] if self.is_even else [0]

    def _shrunk(self, plan: _Plan) -> Shrunk:
        """The checkpoint's shapes, which take no memory."""
        model, names = self.job.model, self.job.model.layout.blocks
        is_read = torch.arange(self.full) < plan.width
        outs = (block.feed_forward.out for block in names if block.feed_forward)
        narrowed = {name: is_read for name in outs if name and self.is_even}
        return Shrunk(model, is_read=narrowed, dropped=plan.dropped, shapes_only=True)

    def _fits(self, plan: _Plan) -> bool:
        return bool((_costs(self._shrunk(plan)) <= self.allowed).all())

    def widest(self, dropped: tuple[int, ...]) -> _Plan | None:
        """Return the plan, or None if no width is narrow enough."""
        now = max(self.live)
        step = BLOCK_SIZES[-1] if self.full >= 8 * BLOCK_SIZES[-1] else 1
        narrower = [] if self.options.protect_layers else range(step, now, step)
        widths = [*(w for w in narrower if padded_width(w, self.full) == w), now]
        place = bisect.bisect(widths, False, key=lambda w: not self._fits(_Plan(dropped, w)))
        return _Plan(dropped, widths[place - 1]) if place else None

    def _narrowing(self, width: int) -> Removal:
        """Choose the neurons as a sparsity does. A circuit that scores none has no say in them."""
        job, circuit = self.job, self.job.circuit
        going = sum(max(0, live - width) for live in self.live)
        # Half a neuron more, so that rounding the product down gives the count.
        sparsity = going and (going + 0.5) / (self.full * len(self.live))
        options = attrs.evolve(
            self.options, size=None, speedup=None, sparsity=sparsity, scope="mlp"
        )
        if isinstance(circuit.graph, Neurons):
            return choose(job, options)
        graph = graph_at("neuron" if going else "node", job.model.shape)
        values, mask = torch.zeros(graph.size), torch.ones(graph.size, dtype=torch.bool)
        unscored = Circuit(graph=graph, values=values, mask=mask, provenance=circuit.provenance)
        return choose(job, attrs.evolve(options, guide="none"), unscored)

    def removal(self, plan: _Plan) -> Removal:
        """Return what a plan takes out."""
        job, removal = self.job, self._narrowing(plan.width)
        for layer in plan.dropped:
            removal.heads[layer].fill_(True)
            removal.mlps[layer].fill_(True)
        gone = {part.out for layer in plan.dropped for part in job.model.blocks[layer].sublayers}
        choices = {out: choice for out, choice in removal.choices.items() if out not in gone}
        return attrs.evolve(removal, choices=choices, dropped=frozenset(plan.dropped))


def _plans(planner: _Planner, order: list[int]) -> Iterator[_Plan]:
    """From the fewest blocks dropped that can meet the budget, until no MLP is narrowed."""
    count, step = 0, 0.5
    while count <= len(order):
        if plan := planner.widest(tuple(order[:count])):
            yield plan
            if plan.width == max(planner.live):
                return
            step *= 2
        count += math.ceil(step)


def _trial_divergence(job: Job, options: Prune, removal: Removal, passages: list[Passage]) -> float:
    split = min(TRIAL_PASSAGES, 2 * len(passages) // 3)
    fitting, judging = passages[:split], passages[split : split + TRIAL_PASSAGES // 2]
    repairs = options.repair != "none"
    weights = repaired(job, removal, fitting) if repairs else zeroed(job.model.blocks, removal)
    pruned = job.changed(weights)
    on_text = divergence(job.teacher, pruned, at_every_token(judging))
    on_task = divergence(job.teacher, pruned, at_answers(job.fitting_rows.examples[:TRIAL_ROWS]))
    return float(on_text + TASK_WEIGHT * on_task)


@torch.no_grad()
def within_budget(job: Job, options: Prune, passages: list[Passage]) -> tuple[Removal, str]:
    """Return the removal that meets the budget at least cost, and what was tried."""
    if any(GRIDS in outcome.for_export for outcome in job.earlier):
        raise InputError(
            "Pruning would unpack the rounded weights; prune to a budget, then quantize"
        )
    planner, tried = _Planner(job, options), dict[_Plan, float]()
    plans = list(_plans(planner, _drop_order(job, options, passages[:TRIAL_PASSAGES])))
    if not plans:
        raise InputError(
            "No checkpoint that this model's config can describe is that small or fast. The "
            "embeddings stay, as do one block, protected layers and blocks with experts, and a "
            "protected layer keeps every MLP's width. Ask for less, or give a sparsity."
        )
    best = plans[0]
    for plan in plans if len(plans) > 1 else ():
        tried[plan] = _trial_divergence(job, options, planner.removal(plan), passages)
        if tried[plan] > tried[best]:
            break
        best = plan
    words = (
        f"{len(plan.dropped)} dropped at width {plan.width:,}, divergence {value:.2f}"
        for plan, value in tried.items()
    )
    return planner.removal(best), "; ".join(words)
