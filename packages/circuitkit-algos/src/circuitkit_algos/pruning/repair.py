"""Make up for removed components by refitting the output projections, with no training.

From the first sublayer that lost something, each one's output projection is refitted on the
calibration. Where there is a choice, it first loses the inputs that the others can best stand in
for. A mixture of experts is not refitted, and what it loses is made up for by later heads.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from circuitkit import Block, InputError, Job
from circuitkit.models.kernels.products import Projection
from circuitkit.models.parts.feed_forward import FeedForward
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.parts.sites import ProjectedSite
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit_algos.applying.calibration import (
    Refitting,
    Step,
    Streams,
    calibration_batches,
    pass_through,
)
from circuitkit_algos.applying.general_text import Passage
from circuitkit_algos.pruning.removal import Choice, Removal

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
    weights = {projection: refit for part in parts for projection, refit in part.items()}
    for out in (part.out for layer in removal.dropped for part in blocks[layer].sublayers):
        if out and out.bias is not None:
            weights[out] = weights[out][0], torch.zeros_like(out.bias)
    return weights


def _choose(refitting: Refitting, choice: Choice, removed: Tensor) -> None:
    """Change a row of the `Removal` to as many of the open groups, but the least needed."""
    groups, offered = removed.view(-1, choice.together), refitting.offered
    is_open = choice.is_open.view_as(groups)[:, 0]
    inputs = (offered.cumsum(0) - 1).view(len(groups), -1)[is_open.to(offered.device)]
    count = int(groups[is_open, 0].sum())
    groups[is_open] = refitting.fit.least_needed(refitting.weight, inputs, count).cpu()[:, None]


def _refit(
    batches: list[Streams], step: Step, projection: Projection, removal: Removal, removed: Tensor
) -> Refit:
    choice = removal.choices.get(projection)
    offered = kept_inputs(projection, removed & ~choice.is_open if choice else removed)
    refitting = Refitting(batches, step, projection, offered)
    if choice:
        _choose(refitting, choice, removed)
    kept = kept_inputs(projection, removed)[offered]
    return refitting.finish(refitting.fit.change(refitting.weight, kept))


@torch.no_grad()
def repaired(job: Job, removal: Removal, passages: list[Passage]) -> Weights:
    """Return every output projection's new weights. `removal` is updated with what was chosen."""
    batches, weights = calibration_batches(job, passages), Weights()
    for block in job.model.blocks:
        job.monitor.progress("Repairing", block.index / len(removal.heads))
        parts = _sublayers(block, removal)
        is_empty = all(part.out and not kept_inputs(part.out, gone).any() for part, gone in parts)
        for sublayer, removed in parts:
            step = Step(block, sublayer, drops_bias=is_empty)
            projection = step.site.projection if isinstance(step.site, ProjectedSite) else None
            follows_a_change = len(weights) > 0
            refits = (follows_a_change or removed.any()) and block.index not in removal.protected
            if refits and projection:
                weights[projection] = _refit(batches, step, projection, removal, removed)
            else:
                kept = kept_inputs(projection, removed) if projection else ~removed
                pass_through(batches, step, kept)
                weights |= _zeroed(sublayer, removed)
    job.monitor.progress("Repairing", 1)
    return weights
