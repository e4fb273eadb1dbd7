"""Round every attention and MLP projection, a sublayer at a time.

Each is first refitted on the calibration, so that it makes up for the rounding before it.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from circuitkit import InputError, Job, Model, Outcome
from circuitkit.models.kernels.products import Projection, product
from circuitkit.models.parts.sites import ProjectedSite
from circuitkit_algos.applying.baselines import with_baselines
from circuitkit_algos.applying.calibration import (
    CHANGED,
    Refitting,
    Step,
    Streams,
    calibration_batches,
    pass_through,
)
from circuitkit_algos.applying.extras import require
from circuitkit_algos.applying.general_text import check_text, effects_of, general_text, name_of
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.options import Quantize
from circuitkit_algos.applying.regression import Regression
from circuitkit_algos.export.packing import GRIDS, Grid, can_pack
from circuitkit_algos.export.shrink import Shrunk
from circuitkit_algos.quantizing.rounding import best_scales, rounded
from circuitkit_algos.quantizing.widths import bit_widths

SMALLEST_GROUP = 16
HEADER_BYTES = 640
"""More than a file's header takes to list a packed layer, with its share of all else."""


def check(model: Model, options: Quantize) -> None:
    """Refuse now the options that would fail after the work."""
    protected_layers(model, options.protect_layers)
    model.require("stream", "quantization")
    check_text(model, options.text)
    if can_pack(model.stock) and any(type(part) is nn.Linear for part in _block_modules(model)):
        require("compressed_tensors", "compressed-tensors", "Quantizing")
    elif options.size is not None:
        raise InputError(f"{model.name}'s layers cannot be packed, so rounding reaches no size")


def _block_modules(model: Model) -> Iterator[nn.Module]:
    return model.stock.get_submodule(model.layout.blocks[0].whole.path).modules()


class _Rounder:
    """Rounds projections in the groups that they will have once pruned inputs are left out."""

    def __init__(self, model: Model, group_size: int) -> None:
        shrunk, self.model, self.asked_size = Shrunk(model, shapes_only=True), model, group_size
        self.names = {
            m: name for name, m in model.twin.named_modules() if isinstance(m, Projection)
        }
        self.kept = {p: shrunk.kept(name, *p.source.shape) for p, name in self.names.items()}
        self.checkpoint_bytes = shrunk.nbytes
        self.grids: dict[Projection, Grid] = {}
        self.biases: dict[Projection, Tensor | None] = {}

    def count(self, projection: Projection) -> int:
        """How many of its weights the checkpoint has."""
        return math.prod(map(len, self.kept[projection]))

    def group_size(self, projection: Projection) -> int:
        """The largest that divides its inputs, up to the one asked for, or else all of them."""
        inputs = len(self.kept[projection][1])
        size = math.gcd(inputs, self.asked_size)
        return size if size >= min(SMALLEST_GROUP, self.asked_size) else inputs

    def _round(
        self,
        projections: list[Projection],
        weight: Tensor,
        gram: Tensor,
        is_read: Tensor,
        bits: int,
    ) -> None:
        """`weight` has the rows of projections with one input, and the columns that are read."""
        first = projections[0]
        columns, size = self.kept[first][1].to(weight.device), self.group_size(first)
        is_live = is_read[columns]
        padded, activity = weight.new_zeros(len(weight), len(columns)), gram.new_zeros(len(columns))
        padded[:, is_live], activity[is_live] = weight, gram.diagonal()
        dtype = first.source.dtype
        scales = best_scales(padded.unflatten(1, (-1, size)), activity.view(-1, size), bits, dtype)
        steps = scales.repeat_interleave(size, 1)[:, is_live]
        padded[:, is_live] = rounded(weight, gram, steps, bits)
        rows = [len(projection.source) for projection in projections]
        parts = zip(projections, padded.split(rows), scales.split(rows), strict=True)
        for projection, levels, own in parts:
            self.grids[projection] = Grid(bits, levels.char(), own.to(dtype), columns, is_read)

    def _round_inputs(self, batches: list[Streams], step: Step, bits: int) -> None:
        """Round the projections that read the stream, to give the outputs that they gave before."""
        norm, width = step.sublayer.input_norm(), self.model.shape.d_model
        regression = Regression(width, width, self.model.device)
        for streams in batches:
            original, changed = map(norm, streams.entering)
            regression.add(changed, original - changed, streams.emphasis)
        fit = regression.fit(intercept=False)
        everything = torch.ones(width, dtype=torch.bool, device=self.model.device)
        back = fit.change(torch.eye(width, device=self.model.device), everything)
        weight = torch.cat([projection.matrix() for projection in step.sublayer.projections])
        weight = weight + product(weight, back.T)
        self._round(step.sublayer.projections, weight, fit.gram, everything, bits)

    @contextlib.contextmanager
    def _standing_in(self, projections: list[Projection]) -> Iterator[None]:
        """Have the changed model's copy of each pass use these projections' rounded weights."""
        weights = {p: self.grids[p].weight().to(p.ready.dtype) for p in projections}

        def replace(projection: Projection, inputs: tuple[Tensor], outputs: Tensor) -> None:
            own = inputs[0].chunk(2)[CHANGED]
            outputs.chunk(2)[CHANGED].copy_(product(own, weights[projection], projection.bias))

        with contextlib.ExitStack() as hooks:
            for projection in projections:
                # It comes before the engine's own hook, which pads the outputs of some models.
                hooks.enter_context(projection.register_forward_hook(replace, prepend=True))
            yield

    def round_sublayer(self, batches: list[Streams], step: Step, bits: int) -> None:
        """Round its projections, and move the calibration past it."""
        out = step.sublayer.out
        assert out
        self._round_inputs(batches, step, bits)
        is_read = out.source.any(0)
        with self._standing_in(step.sublayer.projections):
            refitting = Refitting(batches, step, out, is_read)
        best = refitting.weight + refitting.fit.change(refitting.weight, is_read[is_read])
        self._round([out], best, refitting.fit.gram, is_read, bits)
        change = self.grids[out].weight()[:, is_read].float() - refitting.weight
        self.biases[out] = refitting.finish(change)[1]


def _projections(step: Step) -> list[Projection]:
    """Those of a sublayer that can be rounded. Experts and latent attention have none."""
    part, width = step.sublayer, step.sublayer.modules.d_model
    if not (isinstance(step.site, ProjectedSite) and part.out and part.out.source.any()):
        return []
    reads_the_stream = {projection.in_features for projection in part.projections} == {width}
    return [*part.projections, part.out] if reads_the_stream else []


def _widths(job: Job, options: Quantize, steps: list[Step], rounder: _Rounder) -> dict[int, int]:
    protected = protected_layers(job.model, options.protect_layers)
    by_site = {
        step.sublayer.site.number: _projections(step)
        for step in steps
        if _projections(step) and step.block.index not in protected
    }
    if not by_site:
        raise InputError(
            "There is nothing to quantize: every layer is protected, gone or a mixture"
        )
    saved = sum(
        rounder.count(p) * p.source.itemsize * (1 - 1 / rounder.group_size(p)) - HEADER_BYTES
        for own in by_site.values()
        for p in own
    )
    weights = {site: sum(map(rounder.count, own)) for site, own in by_site.items()}
    return bit_widths(job, options, weights, int(rounder.checkpoint_bytes - saved))


def _describe(rounder: _Rounder, steps: list[Step]) -> str:
    counts: Counter[int] = Counter()
    for projection, grid in rounder.grids.items():
        counts[grid.bits] += rounder.count(projection)
    shares = (f"{own / counts.total():.0%} at {bits} bits" for bits, own in sorted(counts.items()))
    left = sum(step.sublayer.out not in rounder.grids for step in steps)
    others = f", nor are {left} of the {len(steps)} attention and MLP layers" if left else ""
    return f"{counts.total():,} weights, {' and '.join(shares)}. The embeddings are not{others}"


@with_baselines
@torch.no_grad()
def quantize(job: Job, options: Quantize) -> Outcome:
    """Choose each sublayer's bits, round it, and measure."""
    model, rounder = job.model, _Rounder(job.model, options.group_size)
    steps = [Step(block, part) for block in model.blocks for part in block.sublayers]
    widths = _widths(job, options, steps, rounder)
    fitting, held_out = general_text(job, options.text, options.text_tokens)
    batches = calibration_batches(job, fitting)
    for number, step in enumerate(steps):
        job.monitor.progress("Rounding", number / len(steps))
        if bits := widths.get(step.sublayer.site.number):
            rounder.round_sublayer(batches, step, bits)
        else:
            pass_through(batches, step)
    job.monitor.progress("Rounding", 1)
    changed = job.changed(
        {p: (g.weight(), rounder.biases.get(p)) for p, g in rounder.grids.items()}
    )
    grids = {rounder.names[projection]: grid for projection, grid in rounder.grids.items()}
    tokens = f"{sum(map(len, fitting)):,} tokens of {name_of(options.text)}"
    return Outcome(
        model=changed,
        lines={
            "Rounded": _describe(rounder, steps),
            "Fitted on": f"the task's prompts and {tokens}",
        },
        effects=effects_of(job, changed, held_out, options.text),
        values={"bits": {name: grid.bits for name, grid in grids.items()}},
        for_export={GRIDS: grids},
    )
