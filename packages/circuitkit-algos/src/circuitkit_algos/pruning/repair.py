"""Make up for removed components by refitting the output projections, with no training.

The original model and the pruned one run side by side, one sublayer at a time, on the task's
prompts and on general text. A *sublayer* is a block's attention or its MLP. For each, from the
first that lost something:

1. Run it in both models, as far as its output projection.
2. Find the error: how far the pruned model's residual stream would then be from the original's.
3. Where there is a choice, remove the inputs of that projection that the others can best stand in
   for. Fit, by ridge regression, the change to the other weights that best undoes the error.
4. Move both streams past the sublayer, the pruned one with its new weights.

The error includes all that earlier layers lost, so a sublayer that lost nothing is refitted too.
A mixture of experts is not refitted, and what it loses is made up for by later heads.
"""

from collections.abc import Sequence
from itertools import compress

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Block, Example, Experiment, InputError, Job, Readout, Target, Walk
from circuitkit.models.kernels.products import Projection, product
from circuitkit.models.parts.feed_forward import FeedForward
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.parts.routed import Routed
from circuitkit.models.parts.sites import ProjectedSite, Site, Value
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit_algos.applying.general_text import Passage
from circuitkit_algos.applying.regression import Fit, Regression
from circuitkit_algos.pruning.removal import Choice, Removal

ANSWER_WEIGHT = 10.0
"""How many tokens of general text one position of an answer counts for."""
ORIGINAL, PRUNED = 0, 1
"""Which copy of a pass each model is."""

Refit = tuple[Tensor, Tensor | None]
"""A projection's new [out, in] weight, and its bias."""
Weights = dict[Projection, Refit]


def kept_inputs(projection: Projection, removed: Tensor) -> Tensor:
    """Return [in] the inputs that stay, from a layer's row of a `Removal`.

    What an earlier pruning zeroed stays gone.
    """
    width = projection.source.shape[1]
    kept = (~removed).repeat_interleave(width // len(removed)).to(projection.source.device)
    return kept & projection.source.any(0)


def _zeroed(sublayer: Sublayer, removed: Tensor) -> Weights:
    """A whole MLP's or expert's bias goes with it. That of attention belongs to no head."""
    if not removed.any():
        return {}
    if sublayer.out and (isinstance(sublayer, Mixer) or len(removed) > 1):
        out = sublayer.out
        return {out: (out.source * kept_inputs(out, removed), out.bias)}
    assert isinstance(sublayer, FeedForward)
    weights: Weights = {}
    for writer in compress(sublayer.writers, removed):
        if writer is None:
            raise InputError(
                f"The mixture of experts at {sublayer.layout.ends[0].path} cannot be pruned; set "
                "scope: heads"
            )
        # Zeros that take no room, since a mixture may lose thousands of experts.
        weights[writer] = (
            writer.source.new_zeros(()).expand_as(writer.source),
            (None if writer.bias is None else torch.zeros_like(writer.bias)),
        )
    return weights


def _sublayers(block: Block, removal: Removal) -> list[tuple[Sublayer, Tensor]]:
    rows = removal.heads[block.index], removal.mlps[block.index]
    pairs = zip((block.mixer, block.feed_forward), rows, strict=True)
    return [(sublayer, removed) for sublayer, removed in pairs if sublayer]


def zeroed(blocks: Sequence[Block], removal: Removal) -> Weights:
    """Return the weights after plain removal, with no repair."""
    parts = (_zeroed(*pair) for block in blocks for pair in _sublayers(block, removal))
    return {projection: refit for part in parts for projection, refit in part.items()}


@attrs.frozen
class _Step:
    """A block's mixer or its feed-forward part, and what pruning does to it."""

    block: Block
    sublayer: Sublayer
    removed: Tensor
    """Its row of the `Removal`."""
    choice: Choice
    drops_bias: bool
    """True in a block that has lost everything, which can then be left out of the checkpoint."""

    @property
    def site(self) -> Site:
        """The inputs of its output projection or, where there is none to refit, its nodes."""
        part = self.sublayer
        if isinstance(part, FeedForward) and part.hidden and part.layout.ends_at_out:
            return part.hidden
        return part.site


class _ReadSite(Walk):
    """Runs one sublayer on a given stream as far as its site, and skips all else."""

    value: Value

    def __init__(self, step: _Step, stream: Tensor) -> None:
        self.step, self.stream = step, stream

    def block(self, block: Block) -> None:
        if block is not self.step.block:
            block.whole.skip(self.stream)
            return
        block.whole.write(self.stream)
        for sublayer in block.sublayers:
            if sublayer is self.step.sublayer:
                sublayer.write_stream(self.stream)
                self.value = self.step.site.read()
                if isinstance(self.step.site, ProjectedSite):
                    self.step.site.taps[0].skip(self.stream)
            elif sublayer.site.whole:
                sublayer.site.whole.skip(self.stream)


@attrs.define
class _Streams:
    """One batch on its way through both models."""

    batch: Batch
    emphasis: Tensor
    """[token] How much each token's error counts."""
    stream: Tensor
    """[copy, token, d_model] The residual stream so far."""
    entering: Tensor
    """What the next sublayer reads. In a parallel block, the MLP reads an earlier stream."""

    def run(self, step: _Step, kept: Tensor) -> tuple[Value, Tensor]:
        """Step 1. Return both models' values at the site, and their outputs."""
        walk = _ReadSite(step, self.entering)
        self.batch.walk(walk, copies=2)
        gate = torch.stack([torch.ones_like(kept), kept]).to(self.stream)[:, None]
        value = walk.value.times(gate) if isinstance(walk.value, Routed) else walk.value * gate
        outputs = step.site.summed(value)
        if step.drops_bias:
            outputs[PRUNED] = 0
        return value, outputs

    def error(self, step: _Step, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Step 2. Return the [token, d_model] error, and each [token]'s weight in the fit."""
        # A norm after the projection would undo a correction to the stream, so there the aim is
        # only the projection's own original output.
        site = step.site
        original, pruned = outputs if site.post_norm else outputs + self.stream / site.scale
        # Later norms divide by a token's size, so its error matters in proportion.
        return original - pruned, self.emphasis / original.square().sum(-1).clamp_min(1e-12)

    def advance(self, step: _Step, outputs: Tensor) -> None:
        """Step 4."""
        self.stream = self.stream + step.site.finished(outputs)
        if step.sublayer is step.block.sublayers[-1] or not self.batch.model.shape.parallel:
            self.entering = self.stream


def _pass_through(batches: list[_Streams], step: _Step) -> None:
    """Move both models past a sublayer that is not refitted."""
    site = step.site
    kept = (
        kept_inputs(site.projection, step.removed)
        if isinstance(site, ProjectedSite)
        else ~step.removed
    )
    for streams in batches:
        streams.advance(step, streams.run(step, kept)[1])


def _choose(step: _Step, fit: Fit, weight: Tensor, offered: Tensor) -> None:
    """Remove as many of the open groups as before, but those that are least needed."""
    removed = step.removed.view(-1, step.choice.together)
    is_open = step.choice.is_open.view_as(removed)[:, 0]
    places = (offered.cumsum(0) - 1).view(len(removed), -1)[is_open.to(offered.device)]
    count = int(removed[is_open, 0].sum())
    removed[is_open] = fit.least_needed(weight, places, count).cpu()[:, None]


def _refit(batches: list[_Streams], step: _Step, projection: Projection) -> Refit:
    """Steps 1 to 4 for one sublayer. Any choice that it has is written to `step.removed`."""
    offered = kept_inputs(projection, step.removed & ~step.choice.is_open)
    has_bias = projection.bias is not None and not step.drops_bias
    regression = Regression(int(offered.sum()), len(projection.source), offered.device)
    both = (streams.run(step, offered) for streams in batches)
    runs = [(values[PRUNED][:, offered], outputs) for values, outputs in both]
    for streams, (inputs, outputs) in zip(batches, runs, strict=True):
        regression.add(inputs, *streams.error(step, outputs))
    fit, weight = regression.fit(intercept=has_bias), projection.source.float() * offered
    if step.choice.is_open.any():
        _choose(step, fit, weight[:, offered], offered)
    kept = kept_inputs(projection, step.removed)
    change, offset = fit.change(weight[:, offered], kept[offered])
    for streams, (inputs, outputs) in zip(batches, runs, strict=True):
        outputs[PRUNED] += product(inputs, change, offset) if offered.any() else offset
        streams.advance(step, outputs)
    weight[:, offered] += change
    if projection.bias is None:
        return weight, None
    return weight, projection.bias + offset if has_bias else offset


def _batches(job: Job, passages: list[Passage]) -> list[_Streams]:
    """The `passages`, and the task's prompts up to as many tokens, at the first block's input."""
    prompts, tokens_left = [], sum(map(len, passages))
    for example in job.fitting_rows.examples:
        for tokens in filter(None, (example.clean, example.corrupted)):
            if tokens_left > 0:
                prompts.append(Example(tokens, None, example.targets))
                tokens_left -= len(tokens)
    # An experiment needs a target and a metric, though no metric is read here.
    text = [Example(passage, None, (Target((0,), ()),)) for passage in passages]
    batches = []
    for examples, answer_weight in ((prompts, ANSWER_WEIGHT), (text, 1.0)):
        for batch in Experiment(job.model, examples, Readout.right, everywhere=True).batches():
            packing = batch.plan.packing
            emphasis = torch.ones_like(packing.tokens, dtype=torch.float)
            emphasis[packing.reads] = answer_weight
            stream = batch.embedded().expand(2, -1, -1)
            batches.append(_Streams(batch, emphasis, stream, stream))
    return batches


@torch.no_grad()
def repaired(job: Job, removal: Removal, passages: list[Passage]) -> Weights:
    """Return the new weights of every output projection from the first change on."""
    batches, weights = _batches(job, passages), Weights()
    for block in job.model.blocks:
        job.monitor.progress("Repairing", block.index / len(removal.heads))
        parts = _sublayers(block, removal)
        is_empty = all(part.out and not kept_inputs(part.out, gone).any() for part, gone in parts)
        for sublayer, removed in parts:
            choice = sublayer.out and removal.choices.get(sublayer.out)
            step = _Step(block, sublayer, removed, choice or Choice(removed & False), is_empty)
            follows_a_change = len(weights) > 0
            refits = (follows_a_change or removed.any()) and block.index not in removal.protected
            if refits and isinstance(site := step.site, ProjectedSite):
                weights[site.projection] = _refit(batches, step, site.projection)
            else:
                _pass_through(batches, step)
                weights |= _zeroed(sublayer, removed)
    job.monitor.progress("Repairing", 1)
    return weights
