"""Refit each output projection by least squares, from the first layer to the last.

The original model and the pruned one run side by side. Each attention and MLP output projection
of the pruned model is fitted, on what the pruned model really feeds it, to bring the residual
stream back to the original's. So a layer also makes up for what the layers before it lost.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Block, Example, Experiment, Job, Readout, Target, Walk, product
from circuitkit_algos.pruning.general_text import Passage
from circuitkit_algos.pruning.selection import Removal

RIDGE = 2.0
"""The pull towards the original weights, in tokens' worth for each input."""
ANSWER_WEIGHT = 10.0
"""How many tokens of general text one position of an answer counts for."""

Weights = dict[Any, tuple[Tensor, Tensor | None]]
"""For each changed projection, its [out, in] weight and its bias."""


def kept_inputs(projection: Any, removed: Tensor) -> Tensor:
    """[in] from a layer's row of a `Removal`. What an earlier pruning zeroed stays gone."""
    width = projection.source.shape[1]
    kept = (~removed).repeat_interleave(width // len(removed)).to(projection.source.device)
    return kept & projection.source.any(0)


def zeroed(blocks: Sequence[Block], removal: Removal) -> Weights:
    """Plain removal. A whole MLP's bias goes with it; the attention bias belongs to no head."""
    weights: Weights = {}
    for block, heads, mlp in zip(blocks, removal.heads, removal.mlps, strict=True):
        for projection, removed in ((block.w_o, heads), (block.w_down, mlp)):
            if removed.any():
                bias = projection.bias
                if (
                    bias is not None
                    and projection is block.w_down
                    and removal.graph.level == "node"
                ):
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
        """[token, in], [token, out] and [token]."""
        root = importance.sqrt()
        columns = torch.cat([inputs.T * root, root[None]]).contiguous()
        for start in range(0, len(columns), 512):  # the lower triangle is enough
            end = start + 512
            self.gram[start:end, :end] += product(columns[start:end], columns[:end])
        self.cross += product(errors.T * root, columns)
        self.tokens += len(inputs)

    def solve(self, intercept: bool) -> tuple[Tensor, Tensor]:
        """The [out, in] weights and the [out] offset that best predict the errors."""
        gram, cross = self.gram / self.gram[-1, -1], self.cross / self.gram[-1, -1]
        input_mean, error_mean = intercept * gram[-1, :-1], intercept * cross[:, -1]
        size = gram.diagonal()[:-1].clone()
        gram = gram[:-1, :-1].addr(input_mean, input_mean, alpha=-1)
        cross = cross[:, :-1].addr(error_mean, input_mean, alpha=-1)
        # Relative to each input's own size, the ridge also keeps float32 well conditioned.
        ridge = max(RIDGE * len(gram) / self.tokens, 1e-3)
        gram.diagonal().add_(ridge * (size + 1e-3 * size.mean()) + 1e-30)
        weight = torch.cholesky_solve(cross.T, torch.linalg.cholesky(gram)).T
        return weight, error_mean - weight @ input_mean


class _ReadInputs(Walk):
    """Runs one attention or MLP on a given stream, as far as its output projection."""

    inputs: Tensor

    def __init__(self, index: int, attention: bool, stream: Tensor) -> None:
        self.index, self.attention, self.stream = index, attention, stream

    def block(self, block: Block) -> None:
        if block.index != self.index:
            block.whole.skip(self.stream)
            return
        block.whole.input = self.stream
        zeros = torch.zeros_like(self.stream)
        if self.attention:
            self.inputs = block.attention_out.input
            block.attention_out.skip(zeros)
            block.mlp.skip(zeros)
        else:
            block.attention.skip((zeros, None))
            self.inputs = block.mlp_out.input
            block.mlp_out.skip(zeros)


@attrs.define
class _Part:
    """A batch on its way through both models. Copy 0 is the original, and copy 1 the pruned."""

    batch: Batch
    emphasis: Tensor
    """[token]"""
    stream: Tensor
    """[copy, token, d_model]"""
    entering: Tensor
    """What the next attention or MLP reads, which lags `stream` in a parallel block."""


def _refit(
    parts: list[_Part], block: Block, attention: bool, removed: Tensor | None, empty: bool
) -> tuple[Tensor, Tensor | None] | None:
    """Move each part past one attention or MLP, refitting it unless `removed` is None."""
    projection, norm = (
        (block.w_o, block.heads_post_norm) if attention else (block.w_down, block.mlp_post_norm)
    )
    write = norm or (lambda output: output)
    kept = kept_inputs(projection, torch.zeros(1, dtype=torch.bool) if removed is None else removed)
    weight = projection.source.float() * kept
    has_bias = projection.bias is not None and not empty  # an empty block can then be dropped
    regression, pending = _Regression(int(kept.sum()), len(weight), weight.device), []
    for part in parts:
        walk = _ReadInputs(block.index, attention, part.entering)
        part.batch.walk(walk, copies=2)
        walk.inputs[1] *= kept
        output = projection.project(walk.inputs)
        if projection.bias is not None and empty:
            output[1] = 0
        if removed is not None:
            # A norm after the projection would undo any correction to the stream.
            original, pruned = output if norm else output + part.stream
            # Later norms divide by a token's size, so its error matters in proportion.
            importance = part.emphasis / original.square().sum(-1).clamp_min(1e-12)
            regression.add(inputs := walk.inputs[1][:, kept], original - pruned, importance)
        pending.append((output, None if removed is None else inputs))
    fit = None if removed is None else regression.solve(has_bias)
    for part, (output, own_inputs) in zip(parts, pending, strict=True):
        if fit and own_inputs is not None:
            output[1] += product(own_inputs, *fit) if kept.any() else fit[1]
        part.stream = part.stream + write(output)
        if not (attention and part.batch.graph.shape.parallel):
            part.entering = part.stream
    if fit is None:
        return None
    weight[:, kept] += fit[0]
    return weight, None if projection.bias is None else fit[1] + (
        projection.bias if has_bias else 0
    )


def _parts(job: Job, passages: list[Passage]) -> list[_Part]:
    """`passages`, and the task's prompts up to as many tokens."""
    examples, budget = [], sum(map(len, passages))
    for example in job.fitting_rows.examples:
        for tokens in filter(None, (example.clean, example.corrupted)):
            if budget > 0:
                examples.append(Example(tokens, None, example.targets))
                budget -= len(tokens)
    text = [Example(passage, None, (Target((0,), ()),)) for passage in passages]
    parts = []
    for group, answer_weight in ((examples, ANSWER_WEIGHT), (text, 1.0)):
        for batch in Experiment(job.model, group, Readout.right, everywhere=True).batches():
            packing = batch.plan.packing
            emphasis = (
                torch.ones_like(packing.tokens).float().index_fill(0, packing.reads, answer_weight)
            )
            stream = batch.embedded().expand(2, -1, -1)
            parts.append(_Part(batch, emphasis, stream, stream))
    return parts


@torch.no_grad()
def repaired(job: Job, removal: Removal, passages: list[Passage]) -> Weights:
    parts, weights = _parts(job, passages), Weights()
    for block, heads, mlp in zip(job.model.blocks, removal.heads, removal.mlps, strict=True):
        job.monitor.progress("Repairing", block.index / len(removal.heads))
        empty = not (kept_inputs(block.w_o, heads).any() or kept_inputs(block.w_down, mlp).any())
        for projection, removed in ((block.w_o, heads), (block.w_down, mlp)):
            fits = block.index not in removal.protected and (weights or removed.any())
            if fitted := _refit(
                parts, block, projection is block.w_o, removed if fits else None, empty
            ):
                weights[projection] = fitted
    job.monitor.progress("Repairing", 1)
    return weights
