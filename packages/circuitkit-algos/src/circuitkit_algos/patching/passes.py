"""One patched pass, and the two runs that it lies between.

The *base* prompts are run, and some activations are taken from the *source*. In noising the base
is clean and the source corrupted. In denoising it is the other way round. Nothing before the first
patched layer or token can change, so a pass starts there.
"""

from collections.abc import Sequence
from functools import cached_property

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Block, Example, Runs
from circuitkit.graph.nodes import INPUT_SITE, entering_site
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.parts.sites import Site, Value
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit.models.parts.taps import Tap
from circuitkit.models.walk import Recording
from circuitkit_algos.options import Direction

LOGITS = -1
"""Stands for a site, where the reader is the unembedding."""


@attrs.frozen
class Reading:
    """Another stream for some of a sublayer's inputs to read."""

    stream: Tensor
    """[1 or copy, token, d_model]"""
    chosen: Tensor
    """[1 or copy, token, destination] True for those that read it: each head's query, then its
    key, then its value. Any other sublayer has one destination."""


class Patched(Recording):
    """A pass from `first_layer` on, with some sites' values fixed and some inputs replaced."""

    def __init__(
        self,
        runs: Runs,
        first_layer: int,
        *,
        stream: Tensor | None = None,
        fixed: dict[int, Value] | None = None,
        readings: dict[int, Reading] | None = None,
    ) -> None:
        """`stream` enters the first layer, in place of the base run's."""
        super().__init__(False, first_layer=first_layer if runs.model.can("stream") else 0)
        if stream is None and self.first_layer:
            stream = runs.clean_streams[entering_site(first_layer)][None]
        self.fixed, self.readings = dict(fixed or {}), readings or {}
        if stream is not None:
            self.fixed[INPUT_SITE] = stream
        self.skips = runs.model.can("skipping")

    def visit(self, site: int, value: Value) -> Value:
        """Put in the fixed value, if the site has one."""
        return super().visit(site, self.fixed.get(site, value))

    def at(self, site: Site) -> None:
        """Visit a site. One whose value is fixed is not computed."""
        if self.skips and site.number in self.fixed and site.number != INPUT_SITE:
            site.skip(self.visit(site.number, None))
        else:
            super().at(site)

    def block(self, block: Block) -> None:
        """Give each sublayer its inputs, and visit its site."""
        if block.index < self.first_layer:
            super().block(block)
            return
        entering = block.entering()
        for sublayer in block.sublayers:
            if reading := self.readings.get(sublayer.site.number):
                _read(sublayer, reading, entering)
            self.at(sublayer.site)

    def leave(self, final_norm: Tap) -> None:
        """Give the logits their input."""
        if reading := self.readings.get(LOGITS):
            final_norm.write(torch.where(reading.chosen, reading.stream, final_norm.read()))


def _read(sublayer: Sublayer, reading: Reading, entering: Tensor | None) -> None:
    if not (isinstance(sublayer, Mixer) and sublayer.qkv):
        live = sublayer.read_stream(entering)
        sublayer.write_stream(torch.where(reading.chosen, reading.stream, live))
        return
    mixer = sublayer
    mixer.expect_kv_heads(mixer.heads)  # heads that share a key may be given different ones
    chosen = mixer.per_projection(reading.chosen[..., None].expand(-1, -1, -1, mixer.d_head))
    normed = mixer.norm(reading.stream)
    for part in mixer.qkv_order:
        tap = mixer.qkv[part]
        outputs = mixer.widen_output(tap.read())
        if chosen[part].any():
            other = mixer.widen_output(mixer.w_qkv[part].project(normed))
            outputs = torch.where(chosen[part], other, outputs)
        tap.write(outputs)


class Sides:
    """A batch's base run, whose `replacements` are the source's values."""

    def __init__(self, batch: Batch, direction: Direction, places: Sequence[Sequence[int]]) -> None:
        """`places` has the place of each clean token, for all the experiment's examples."""
        self.batch, self.model = batch, batch.model
        self.base: Runs = batch
        self.places = [places[index] for index in batch.indices]
        if direction == "denoising":
            turned = [Example(e.tokens(True), e.clean, e.targets) for e in batch.examples]
            experiment = batch.experiment.but(examples=turned)  # type: ignore[attr-defined]
            self.base = Runs(experiment, range(len(turned)), records_neurons=False)
            self.places = [
                [row[partner] for partner in example.alignment]
                for row, example in zip(self.places, turned, strict=True)
            ]

    @cached_property
    def unpatched(self) -> Tensor:
        """[1, example] The base run's metric."""
        return self.batch.metric(self.base.clean.hidden)

    @cached_property
    def source_streams(self) -> list[Tensor]:
        """The source's [token, d_model] stream after each site."""
        return self.model.streams(self.base.replacements, neurons=False)

    def at(self, place: int) -> "AtPlace | None":
        """Return the tokens from a place on, or None if both runs are the same all through it."""
        is_here = self.base.at_tokens(self.places) == place
        if not is_here.any():
            return None
        firsts = [row.index(place) if place in row else len(row) for row in self.places]
        runs, tokens = self.base.from_tokens(firsts)
        return AtPlace(self, runs, tokens, is_here[tokens, None])


@attrs.frozen
class AtPlace:
    """The base run, cut down to the tokens that a patch at one place can change."""

    sides: Sides
    runs: Runs
    tokens: Tensor
    """Which of the base run's tokens these are."""
    is_here: Tensor
    """[token, 1] True for those at the place."""

    def change(self, walk: Patched, copies: int) -> Tensor:
        """Run a patched pass, and return the [copy, example] change in the metric."""
        return self.sides.batch.metric(self.runs.walk(walk, copies)) - self.sides.unpatched
