"""One prompt's run as a linear map, which many gradients can be taken back through at once.

Gradients are [position, target, d_model]. They may stop short of the prompt's end, as nothing after
a target's own position matters to it.
"""

import attrs
import torch
from torch import Tensor

from circuitkit import Block, Model, Norm, Runs
from circuitkit.engine.checks import require_close
from circuitkit.models.anatomy.layout import Unsuited
from circuitkit.models.kernels.products import product
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.patterns import visit_patterns
from circuitkit_algos.dictionaries.hooks import site_before
from circuitkit_algos.explanation.lead import final_norm, lead_fault

ROW_STEP = 128


@attrs.frozen
class FrozenNorm:
    """A norm whose scale at each position is a constant."""

    norm: Norm
    inverse_scales: Tensor
    """[position, 1]"""

    @classmethod
    def at(cls, norm: Norm, inputs: Tensor) -> "FrozenNorm":
        """Freeze a norm at these [position, d_model] inputs."""
        return cls(norm, norm.standardize(inputs)[1])

    def back(self, gradients: Tensor, positions: Tensor) -> Tensor:
        """Take [row, d_model] gradients at these positions from its output to its input."""
        return self.norm.centre(gradients * self.norm.gain) * self.inverse_scales[positions]

    def forward(self, changes: Tensor, positions: Tensor) -> Tensor:
        """Take [row, d_model] changes from its input to its output."""
        return self.norm.centre(changes) * self.inverse_scales[positions] * self.norm.gain


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Rows grow at each layer, and oneDNN keeps a megabyte for each count that it sees."""
    rows = inputs.flatten(0, 1)
    if spare := -len(rows) % ROW_STEP:
        rows = torch.cat([rows, rows.new_zeros(spare, rows.shape[1])])
    return product(rows, weight)[: len(rows) - spare].unflatten(0, inputs.shape[:2])


class FrozenAttention:
    """A layer's heads, as a map that reads and writes the stream only through their values."""

    def __init__(self, mixer: Mixer, pattern: Tensor, stream: Tensor, heads: Tensor) -> None:
        """`pattern` is [head, query, key], and `heads` the [position, width] that it gave."""
        self.pattern, self.kv_heads, site = pattern, mixer.kv_heads, mixer.site
        values = mixer.split([part.project(mixer.norm(stream)) for part in mixer.w_qkv])[2]
        mixed = (pattern @ mixer.widen(values).transpose(0, 1)).transpose(0, 1).flatten(1)
        require_close(mixed, heads, "its heads' outputs are not their values, mixed by attention")
        # The norms' gains and centring are folded in, which leaves one factor for each position.
        reading = mixer.split([part.matrix().T for part in mixer.w_qkv])[2].flatten(1).T
        reading = mixer.norm.centre(reading * mixer.norm.gain)
        writing, self.scales = (
            site.scaled(site.projection.matrix().T),
            mixer.norm.standardize(stream)[1],
        )
        if site.post_norm:
            writing = site.post_norm.centre(writing) * site.post_norm.gain
            self.pattern = pattern * site.post_norm.standardize(site.summed(heads))[1]
        self.pattern.mul_(self.scales.T)
        self.into_heads, self.into_stream = writing.contiguous(), reading.T.contiguous()

    def back(self, gradients: Tensor) -> None:
        """Turn the gradients after the heads into those before them, in place."""
        length, targets, _ = gradients.shape
        at_heads = _product(gradients, self.into_heads).unflatten(2, (len(self.pattern), -1))
        # [kv head, its query heads × query, target × d_head], so that one product sums over both.
        by_head = at_heads.permute(2, 0, 1, 3).reshape(self.kv_heads, -1, at_heads[0, :, 0].numel())
        pattern = self.pattern[:, :length, :length].reshape(self.kv_heads, -1, length)
        at_values = (pattern.mT @ by_head).unflatten(2, (targets, -1)).permute(1, 2, 0, 3)
        gradients += _product(at_values.reshape(length, targets, -1), self.into_stream)


class FrozenRun:
    """What the graph needs of a node-level batch of one prompt."""

    def __init__(self, runs: Runs) -> None:
        self.runs, self.model = runs, runs.model
        model, self.tokens = runs.model, runs.examples[0].clean
        if fault := lead_fault(runs):
            raise Unsuited(fault)
        self.streams, patterns = runs.clean_streams, {}
        visit_patterns(model, [self.tokens], lambda layer, own: patterns.update({layer: own[0]}))
        self.attention: dict[int, FrozenAttention] = {}
        for block in model.blocks:
            if mixer := block.mixer:
                if not mixer.qkv or block.index not in patterns:
                    raise Unsuited("some of its layers mix tokens by other means than attention")
                stream, heads = (
                    self.streams[block.heads_site - 1],
                    runs.clean.values[block.heads_site],
                )
                pattern = patterns.pop(block.index)
                self.attention[block.index] = FrozenAttention(mixer, pattern, stream, heads)
        self.final_norm = FrozenNorm.at(final_norm(model), self.streams[-1])

    def mlp_stream(self, block: Block) -> Tensor:
        """Return the [position, d_model] stream that a block's MLP reads."""
        return self.streams[site_before(self.model, block.mlp_site)]

    def mlp_norm(self, block: Block) -> FrozenNorm:
        """Return the norm in front of a block's MLP."""
        assert block.feed_forward
        return FrozenNorm.at(block.feed_forward.input_norm(), self.mlp_stream(block))

    def mlp_output(self, block: Block) -> Tensor:
        """Return what a block's MLP adds to the stream."""
        return self.streams[block.mlp_site] - self.streams[block.mlp_site - 1]

    def logit_gradients(self, tokens: Tensor) -> Tensor:
        """Return [token, d_model] for their last logits, less the mean, before any cap."""
        unembedding, last = self.model.unembedding, len(self.tokens) - 1
        rows = unembedding.projection.source[: unembedding.vocabulary]
        directions = unembedding.scale * (rows[tokens] - rows.mean(0))
        return self.final_norm.back(directions, torch.full_like(tokens, last))


def blocks_with_mlps(model: Model) -> list[Block]:
    """Return the blocks that have a feed-forward part."""
    return [block for block in model.blocks if block.feed_forward]
