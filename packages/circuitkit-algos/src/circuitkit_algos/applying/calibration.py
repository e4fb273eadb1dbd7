"""Run a model and a changed copy of it side by side, one sublayer at a time.

A *sublayer* is a block's attention or its MLP. For each, on the task's prompts and on general text:

1. Run it in both models, as far as its output projection.
2. Find the error: how far the changed model's residual stream would then be from the original's.
3. Regress that error on the projection's inputs. The application chooses new weights from this.
4. Move both streams past the sublayer, the changed one with its new weights.

The error includes all that earlier layers lost, so each sublayer makes up for those before it.
"""

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Block, Example, Experiment, Job, Readout, Target, Walk
from circuitkit.models.kernels.products import Projection, product
from circuitkit.models.parts.feed_forward import FeedForward
from circuitkit.models.parts.routed import Routed
from circuitkit.models.parts.sites import ProjectedSite, Site, Value
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit_algos.applying.general_text import Passage
from circuitkit_algos.applying.regression import Regression

ANSWER_WEIGHT = 10.0
"""How many tokens of general text one position of an answer counts for."""
ORIGINAL, CHANGED = 0, 1
"""Which copy of a pass each model is."""


@attrs.frozen
class Step:
    """A block's mixer or its feed-forward part."""

    block: Block
    sublayer: Sublayer
    drops_bias: bool = False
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

    def __init__(self, step: Step, stream: Tensor) -> None:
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
class Streams:
    """One batch on its way through both models."""

    batch: Batch
    emphasis: Tensor
    """[token] How much each token's error counts."""
    stream: Tensor
    """[copy, token, d_model] The residual stream so far."""
    entering: Tensor
    """What the next sublayer reads. In a parallel block, the MLP reads an earlier stream."""

    def run(self, step: Step, kept: Tensor | None) -> tuple[Value, Tensor]:
        """Step 1. Return both models' values at the site, and their outputs."""
        walk = _ReadSite(step, self.entering)
        self.batch.walk(walk, copies=2)
        value = walk.value
        if kept is not None:
            gate = torch.stack([torch.ones_like(kept), kept]).to(self.stream)[:, None]
            value = value.times(gate) if isinstance(value, Routed) else value * gate
        outputs = step.site.summed(value)
        if step.drops_bias:
            outputs[CHANGED] = 0
        return value, outputs

    def error(self, step: Step, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Step 2. Return the [token, d_model] error, and each [token]'s weight in the fit."""
        # A norm after the projection would undo a correction to the stream, so there the aim is
        # only the projection's own original output.
        site = step.site
        original, changed = outputs if site.post_norm else outputs + self.stream / site.scale
        # Later norms divide by a token's size, so its error matters in proportion.
        return original - changed, self.emphasis / original.square().sum(-1).clamp_min(1e-12)

    def advance(self, step: Step, outputs: Tensor) -> None:
        """Step 4."""
        self.stream = self.stream + step.site.finished(outputs)
        if step.sublayer is step.block.sublayers[-1] or not self.batch.model.shape.parallel:
            self.entering = self.stream


def calibration_batches(job: Job, passages: list[Passage]) -> list[Streams]:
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
            batches.append(Streams(batch, emphasis, stream, stream))
    return batches


def pass_through(batches: list[Streams], step: Step, kept: Tensor | None = None) -> None:
    """Move both models past a sublayer that is not refitted. The changed one has only `kept`."""
    for streams in batches:
        streams.advance(step, streams.run(step, kept)[1])


class Refitting:
    """Steps 1 to 3 for one output projection, of which the changed model reads the `offered`."""

    def __init__(
        self, batches: list[Streams], step: Step, projection: Projection, offered: Tensor
    ) -> None:
        self.batches, self.step, self.projection, self.offered = batches, step, projection, offered
        both = (streams.run(step, offered) for streams in batches)
        self.runs = [(values[CHANGED][:, offered], outputs) for values, outputs in both]
        regression = Regression(int(offered.sum()), len(projection.source), offered.device)
        for streams, (inputs, outputs) in zip(batches, self.runs, strict=True):
            regression.add(inputs, *streams.error(step, outputs))
        self.has_bias = projection.bias is not None and not step.drops_bias
        self.fit = regression.fit(intercept=self.has_bias)
        self.weight = projection.source[:, offered].float()
        """[out, offered] As it was."""

    def finish(self, change: Tensor) -> tuple[Tensor, Tensor | None]:
        """Step 4, with this added to `weight`. Return the whole [out, in] weight, and the bias."""
        offset, bias = self.fit.offset(change), self.projection.bias
        for streams, (inputs, outputs) in zip(self.batches, self.runs, strict=True):
            outputs[CHANGED] += product(inputs, change, offset) if self.offered.any() else offset
            streams.advance(self.step, outputs)
        weight = torch.zeros_like(self.projection.source)
        weight[:, self.offered] = (self.weight + change).to(weight.dtype)
        if bias is None:
            return weight, None
        return weight, bias + offset if self.has_bias else offset
