"""Make up for removed components by refitting the output projections, with no training.

The original model and the pruned one run side by side, one sublayer at a time, on the task's
prompts and on general text. A *sublayer* is a block's attention or its MLP. For each, from the
first that lost something:

1. Run it in both models, as far as its output projection. In the pruned model, zero the inputs of
   that projection that were removed.
2. Find the error: how far the pruned model's residual stream would then be from the original's.
3. Fit, by ridge regression, a linear map from the inputs that remain to that error, and add it to
   the projection's weights.
4. Move both streams past the sublayer, the pruned one with its new weights.

The error includes all that earlier layers lost, so a sublayer that lost nothing is refitted too.
"""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Block, Example, Experiment, Job, Norm, Readout, Target, Walk
from circuitkit.models.kernels.products import Projection, product
from circuitkit_algos.pruning.general_text import Passage
from circuitkit_algos.pruning.removal import Removal

RIDGE = 2.0
"""The pull towards the original weights. It is as strong as this many tokens for each input would
be if they all asked for no change, so it fades as more text is fitted on."""
LEAST_RIDGE = 1e-3
"""As a share of each input's mean square. Below it, float32 may fail to factor the Gram matrix."""
SILENT_INPUT = 1e-3
"""An input that never fires is damped as if it had this share of the usual mean square."""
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


def zeroed(blocks: Sequence[Block], removal: Removal) -> Weights:
    """Return the weights after plain removal, with no repair.

    A whole MLP's bias goes with it. The attention bias belongs to no head, and stays.
    """
    weights: Weights = {}
    for block, heads, mlp in zip(blocks, removal.heads, removal.mlps, strict=True):
        for projection, removed in ((block.w_o, heads), (block.w_down, mlp)):
            if not removed.any():
                continue
            bias, is_whole_mlp = projection.bias, projection is block.w_down and len(mlp) == 1
            if bias is not None and is_whole_mlp:
                bias = torch.zeros_like(bias)
            weights[projection] = projection.source * kept_inputs(projection, removed), bias
    return weights


class _Regression:
    """Weighted ridge regression, from sums that are gathered a batch at a time."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        # A last input that is always 1 carries the total weight and the means.
        self.gram = torch.zeros(inputs + 1, inputs + 1, device=device)
        self.cross = torch.zeros(outputs, inputs + 1, device=device)
        self.tokens = 0

    def add(self, inputs: Tensor, errors: Tensor, importance: Tensor) -> None:
        """Take [token, in] inputs, the [token, out] errors to predict, and [token] weights."""
        root = importance.sqrt()
        columns = torch.cat([inputs.T * root, root[None]]).contiguous()
        for start in range(0, len(columns), 512):  # the lower triangle is enough
            end = start + 512
            self.gram[start:end, :end] += product(columns[start:end], columns[:end])
        self.cross += product(errors.T * root, columns)
        self.tokens += len(inputs)

    def solve(self, intercept: bool) -> tuple[Tensor, Tensor]:
        """Return the [out, in] weights and the [out] offset that best predict the errors."""
        total_weight = self.gram[-1, -1]
        gram, cross = self.gram / total_weight, self.cross / total_weight
        mean_squares = gram.diagonal()[:-1].clone()
        input_mean, error_mean = gram[-1, :-1], cross[:, -1]
        if not intercept:  # nothing could make up for the means, so they are not taken out
            input_mean, error_mean = torch.zeros_like(input_mean), torch.zeros_like(error_mean)
        gram = gram[:-1, :-1].addr(input_mean, input_mean, alpha=-1)
        cross = cross[:, :-1].addr(error_mean, input_mean, alpha=-1)
        # Relative to each input's own size, the ridge also keeps float32 well conditioned.
        ridge = max(RIDGE * len(gram) / self.tokens, LEAST_RIDGE)
        gram.diagonal().add_(ridge * (mean_squares + SILENT_INPUT * mean_squares.mean()) + 1e-30)
        weight = torch.cholesky_solve(cross.T, torch.linalg.cholesky(gram)).T
        return weight, error_mean - weight @ input_mean


@attrs.frozen
class _Sublayer:
    """A block's attention or its MLP, and what pruning does to it."""

    block: Block
    is_attention: bool
    removed: Tensor
    """Its row of the `Removal`."""
    drops_bias: bool
    """True in a block that has lost everything, which can then be left out of the checkpoint."""

    @property
    def projection(self) -> Projection:
        return self.block.w_o if self.is_attention else self.block.w_down

    @property
    def post_norm(self) -> Norm | None:
        return self.block.heads_post_norm if self.is_attention else self.block.mlp_post_norm


class _ReadInputs(Walk):
    """Runs one sublayer on a given stream as far as its output projection, and skips all else."""

    inputs: Tensor
    """[copy, token, in] What the projection would read."""

    def __init__(self, sublayer: _Sublayer, stream: Tensor) -> None:
        self.sublayer, self.stream = sublayer, stream

    def block(self, block: Block) -> None:
        if block is not self.sublayer.block:
            block.whole.skip(self.stream)
            return
        block.whole.input = self.stream
        nothing = torch.zeros_like(self.stream)
        if self.sublayer.is_attention:
            self.inputs = block.attention_out.input
            block.attention_out.skip(nothing)
            block.mlp.skip(nothing)
        else:
            block.attention.skip((nothing, None))
            self.inputs = block.mlp_out.input
            block.mlp_out.skip(nothing)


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

    def run(self, sublayer: _Sublayer, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Step 1. Return the pruned model's [token, kept input], and both models' outputs."""
        walk = _ReadInputs(sublayer, self.entering)
        self.batch.walk(walk, copies=2)
        walk.inputs[PRUNED] *= kept
        outputs = sublayer.projection.project(walk.inputs)
        if sublayer.drops_bias:
            outputs[PRUNED] = 0
        return walk.inputs[PRUNED][:, kept], outputs

    def error(self, sublayer: _Sublayer, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Step 2. Return the [token, d_model] error, and each [token]'s weight in the fit."""
        # A norm after the projection would undo a correction to the stream, so there the aim is
        # only the projection's own original output.
        original, pruned = outputs if sublayer.post_norm else outputs + self.stream
        # Later norms divide by a token's size, so its error matters in proportion.
        return original - pruned, self.emphasis / original.square().sum(-1).clamp_min(1e-12)

    def advance(self, sublayer: _Sublayer, outputs: Tensor) -> None:
        """Step 4."""
        self.stream = self.stream + (sublayer.post_norm(outputs) if sublayer.post_norm else outputs)
        if not (sublayer.is_attention and self.batch.model.shape.parallel):
            self.entering = self.stream


def _pass_through(batches: list[_Streams], sublayer: _Sublayer) -> None:
    """Move both models past a sublayer that stays as it is."""
    kept = kept_inputs(sublayer.projection, sublayer.removed)
    for streams in batches:
        streams.advance(sublayer, streams.run(sublayer, kept)[1])


def _refit(batches: list[_Streams], sublayer: _Sublayer) -> Refit:
    """Steps 1 to 4 for one sublayer."""
    projection = sublayer.projection
    kept = kept_inputs(projection, sublayer.removed)
    has_bias = projection.bias is not None and not sublayer.drops_bias
    regression = _Regression(int(kept.sum()), len(projection.source), kept.device)
    runs = [streams.run(sublayer, kept) for streams in batches]
    for streams, (inputs, outputs) in zip(batches, runs, strict=True):
        regression.add(inputs, *streams.error(sublayer, outputs))
    correction, offset = regression.solve(intercept=has_bias)
    for streams, (inputs, outputs) in zip(batches, runs, strict=True):
        outputs[PRUNED] += product(inputs, correction, offset) if kept.any() else offset
        streams.advance(sublayer, outputs)
    weight = projection.source.float() * kept
    weight[:, kept] += correction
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
    for block, heads, mlp in zip(job.model.blocks, removal.heads, removal.mlps, strict=True):
        job.monitor.progress("Repairing", block.index / len(removal.heads))
        is_empty = not (kept_inputs(block.w_o, heads).any() or kept_inputs(block.w_down, mlp).any())
        for is_attention, removed in ((True, heads), (False, mlp)):
            sublayer = _Sublayer(block, is_attention, removed, drops_bias=is_empty)
            follows_a_change = len(weights) > 0
            has_error = follows_a_change or bool(removed.any())
            if has_error and block.index not in removal.protected:
                weights[sublayer.projection] = _refit(batches, sublayer)
            else:
                _pass_through(batches, sublayer)
    job.monitor.progress("Repairing", 1)
    return weights
