"""Patch one activation at one place, for every layer or head and every place."""

from collections.abc import Iterator
from functools import partial

import attrs
import torch
from torch import Tensor

from circuitkit import Attention, Batch, Block, Experiment, InputError, Overrides, Runs
from circuitkit.engine.checks import check_level
from circuitkit.graph.nodes import entering_site
from circuitkit.models.parts.routed import mixed
from circuitkit_algos.options import Direction, GridSite
from circuitkit_algos.patching.passes import AtPlace, Patched, Reading, Sides
from circuitkit_algos.places import Places

INPUTS = ("q", "k", "v")


@attrs.frozen
class Label:
    """What one row of a table patches."""

    name: str
    layer: int
    head: int | None = None


def _labels(site: GridSite, block: Block) -> list[Label]:
    layer, mixer = block.index, block.mixer
    if site == "stream":
        return [Label(f"stream {layer}", layer)]
    if site == "mlp":
        return [Label(f"MLP {layer}", layer)] if block.feed_forward else []
    if not mixer or (site in INPUTS and not mixer.qkv):
        return []
    if site == "attention":
        return [Label(f"attention {layer}", layer)]
    port = f"<{site}>" if site in INPUTS else ""
    return [Label(f"A{layer}.{head}{port}", layer, head) for head in range(mixer.heads)]


def check_grid(experiment: Experiment, site: GridSite) -> None:
    """Refuse a model or a task on which this site cannot be patched."""
    model, purpose = experiment.model, f"patching at '{site}'"
    if not any(_labels(site, block) for block in model.blocks):
        raise model.refusal(purpose, "no layer has that part")
    if site == "stream" or site in INPUTS:
        model.require("stream", purpose)
    if site in INPUTS:
        check_level(model, "edge")
    if site == "pattern":
        model.require("attention", purpose)
        if experiment.intervention != "patching":
            raise InputError("A pattern can be patched only from a corrupted prompt")


class _Remember(Overrides):
    def __init__(self) -> None:
        self.by_layer: dict[int, Attention] = {}

    def attention(self, attention: Attention) -> Tensor:
        self.by_layer[attention.layer] = attention
        return attention.fused()


def _under_source_patterns(base: Runs) -> dict[int, Tensor]:
    """By layer, the heads' [token, width] outputs with the source's patterns."""
    own, source = _Remember(), _Remember()
    base.edited(None, overrides=own)
    base.edited(None, overrides=source, corrupted=True)
    partners = slice(None) if base.partners is None else base.partners
    values = {}
    for layer, attention in own.by_layer.items():
        other = source.by_layer[layer]
        mixture = attrs.evolve(
            attention, query=other.query[:, partners], key=other.key[:, partners]
        )
        values[layer] = mixture.fused().flatten(2)[0]
    return values


def _walk(site: GridSite, block: Block, at: AtPlace, chosen: Tensor) -> Patched:
    """`chosen` is [copy, token, 1 or head], and True for what is patched."""
    runs, sides, layer = at.runs, at.sides, block.index
    if site == "stream" or site in INPUTS:
        source = sides.source_streams[entering_site(layer)][at.tokens][None]
        if site == "stream":
            own = runs.clean_streams[entering_site(layer)]
            return Patched(runs, layer, stream=torch.where(chosen, source, own))
        inputs = torch.cat([chosen & (site == name) for name in INPUTS], -1)
        return Patched(runs, layer, readings={block.heads_site: Reading(source, inputs)})
    number = block.mlp_site if site == "mlp" else block.heads_site
    if site == "pattern":
        source = sides.base.cached("patterns", partial(_under_source_patterns, sides.base))[layer]
    else:
        source = sides.base.replacements[number]
    value = mixed(runs.clean.values[number], source[at.tokens], chosen.float())
    return Patched(runs, layer, fixed={number: value})


def _changes(site: GridSite, at: AtPlace) -> Iterator[Tensor]:
    """Yield [row, example] changes in the order of the rows. A layer's heads run side by side."""
    for block in at.runs.model.blocks:
        if rows := len(_labels(site, block)):
            one_each = torch.eye(rows, dtype=torch.bool, device=at.is_here.device)
            for stack in one_each.split(at.runs.copies):
                yield at.change(_walk(site, block, at, stack[:, None] & at.is_here), len(stack))


@torch.no_grad()
def grid(
    experiment: Experiment, site: GridSite, direction: Direction, places: Places
) -> tuple[list[Label], Tensor]:
    """Return the rows, and the [row, place, example] change that each patch makes in the metric."""
    labels = [label for block in experiment.model.blocks for label in _labels(site, block)]

    def changes(batch: Batch) -> Tensor:
        sides = Sides(batch, direction, places.of_tokens)
        found = torch.zeros(len(labels), len(places.names), len(batch.examples))
        for place in batch.steps(range(len(places.names))):
            if at := sides.at(place):
                found[:, place] = torch.cat(list(_changes(site, at))).cpu()
        return found

    return labels, experiment.per_example(changes, f"Patching {site}, {direction}")
