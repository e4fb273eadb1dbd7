"""Path patching (Wang et al., 2022): change what some receivers read of some senders, and no more.

1. Work out the stream at each receiver with the senders' outputs taken from the source, and every
   other node's held as in the base run. With `through_mlps`, MLPs respond, as in that paper.
2. Run the base prompts with each receiver reading that stream. All that follows responds.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, InputError, Model
from circuitkit.config.names import Names, pattern_of, split_names
from circuitkit.engine.checks import check_level
from circuitkit.graph.nodes import INPUT_SITE, holds_heads, layer_of
from circuitkit.models.parts.routed import mixed
from circuitkit.models.parts.sites import Value
from circuitkit_algos.levels.wiring import EdgeGraph
from circuitkit_algos.options import Direction
from circuitkit_algos.patching.passes import LOGITS, AtPlace, Patched, Reading, Sides
from circuitkit_algos.places import Places

_BARE_INPUT = re.compile(r"(?i)(?<=[\d*])[.:_]?([qkv])$")
"""As in `9.9.q`, which a shell needs no quotes for."""


class Paths:
    """The paths into some receivers: heads' queries, keys or values, MLPs, or the logits."""

    def __init__(self, model: Model, receivers: Names, through_mlps: bool = False) -> None:
        check_level(model, "edge")
        self.model, self.through_mlps = model, through_mlps
        self.graph = graph = EdgeGraph(model.shape, "edge", None)
        chosen = self._find(receivers)
        self.receivers = [
            name for name, is_one in zip(graph.destinations, chosen, strict=True) if is_one
        ]
        self.by_site: dict[int, tuple[int, Tensor]] = {}
        """For each site with receivers: the last site that it reads, and its [destination] mask."""
        parts = zip(graph.groups, chosen.split(graph.destinations_per_group), strict=True)
        for site, (group, own) in enumerate(parts, 1):
            if own.any():
                key = LOGITS if site == len(graph.groups) else site
                self.by_site[key] = group.last_site, own.to(model.device)
        self.sites = {site.number: site for site in model.sites()}

    def _find(self, receivers: Names) -> Tensor:
        names = [name.lower() for name in self.graph.destinations]
        chosen = torch.zeros(len(names), dtype=torch.bool)
        for typed in split_names(receivers):
            pattern = pattern_of(_BARE_INPUT.sub(r"<\1>", typed))
            if not (own := [i for i, name in enumerate(names) if pattern.fullmatch(name)]):
                raise InputError(
                    f"There is no receiver '{typed[:80]}'; they have names such as "
                    f"'{self.graph.destinations[0]}', '{self.graph.destinations[-2]}' and 'logits'"
                )
            chosen[own] = True
        return chosen

    @property
    def can_send(self) -> Tensor:
        """[node] True for those that come before some receiver."""
        return self.graph.nodes.site <= max(last for last, _ in self.by_site.values())

    def _sent(self, at: AtPlace, senders: Tensor) -> dict[int, Value]:
        """Step 1: the [copy, token, width] value at each site that differs from the base run's."""
        own, source = at.runs.clean.values, at.sides.base.replacements
        by_site = enumerate(senders.split(self.graph.nodes.per_site, -1))
        gates = {s: (chosen[:, None] & at.is_here).float() for s, chosen in by_site if chosen.any()}

        def send(site: int, value: Value) -> Value:
            return mixed(value, source[site][at.tokens], gates[site]) if site in gates else value

        values = {site: send(site, own[site]) for site in gates}
        if not self.through_mlps:
            return values
        held = {site: values.get(site, own[site][None]) for site in self.sites if holds_heads(site)}
        first_layer = max(0, layer_of(min(gates)))
        walk = Patched(at.runs, first_layer, stream=values.get(INPUT_SITE), fixed=held)
        walk.edit = lambda site, value: value if site in walk.fixed else send(site, value)
        at.runs.walk(walk, len(senders))
        mlps = {s: v for s, v in walk.visited.items() if s != INPUT_SITE and not holds_heads(s)}
        return values | mlps

    def _changes(self, at: AtPlace, senders: Tensor) -> Tensor:
        """[copy, example] for [copy, node] sets of senders."""
        own, streams = at.runs.clean.values, at.runs.clean_streams
        added = {
            number: self.sites[number].written(value) - self.sites[number].written(own[number])
            for number, value in self._sent(at, senders).items()
        }
        readings = {
            site: Reading(
                streams[last][None] + sum(part for s, part in added.items() if s <= last),
                chosen.expand(1, len(at.tokens), -1),
            )
            for site, (last, chosen) in self.by_site.items()
        }
        layers = [self.model.shape.layers if s == LOGITS else layer_of(s) for s in readings]
        return at.change(Patched(at.runs, min(layers), readings=readings), len(senders))

    @torch.no_grad()
    def patched(
        self,
        experiment: Experiment,
        senders: Tensor,
        direction: Direction,
        places: Places,
        columns: Sequence[int] | None = None,
    ) -> Tensor:
        """Return the [set, place, example] change in the metric, for [set, node] senders.

        `columns` picks some of the places.
        """
        wanted = range(len(places.names)) if columns is None else columns

        def changes(batch: Batch) -> Tensor:
            sides = Sides(batch, direction, places.of_tokens)
            found = torch.zeros(len(senders), len(wanted), len(batch.examples))
            for column, place in enumerate(batch.steps(wanted)):
                if at := sides.at(place):
                    stacks = senders.to(self.model.device).split(at.runs.copies)
                    found[:, column] = torch.cat([self._changes(at, s) for s in stacks]).cpu()
            return found

        return experiment.per_example(changes, f"Patching paths, {direction}")
