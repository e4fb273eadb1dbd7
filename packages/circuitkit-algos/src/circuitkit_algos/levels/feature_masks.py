"""Run with some features, errors and nodes replaced by their ablation values.

With Δ for a live value less its ablation value, and m for mask values, an activation x becomes

    x − (1 − m_error) · Δx + Σ (m_feature − m_error) · Δfeature · its decoder's row.

So only the features whose mask value differs from their error's are ever decoded.
"""

from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Masks
from circuitkit.models.parts.routed import mixed
from circuitkit.models.parts.sites import Value
from circuitkit_algos.dictionaries.dictionary import Active
from circuitkit_algos.dictionaries.hooks import Hook
from circuitkit_algos.dictionaries.walk import HookWalk
from circuitkit_algos.levels.feature_changes import FeatureRuns
from circuitkit_algos.levels.feature_graph import FeatureGraph


class _Encoded(torch.autograd.Function):
    """Gives features that are already encoded the gradient of their pre-activations."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, active: Active, encoder: Tensor) -> Tensor:
        ctx.active, ctx.encoder = active, encoder
        return active.values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return attrs.evolve(ctx.active, values=gradient).spread(ctx.encoder), None, None


class FeatureMasking(HookWalk):
    """The walk that applies the formula above."""

    def __init__(self, graph: FeatureGraph, features: FeatureRuns, masks: Masks) -> None:
        dictionaries = features.dictionaries
        super().__init__(features.runs.model, {*graph.hooks, *(d.reads for d in dictionaries)})
        self.graph, self.features, self.masks = graph, features, masks
        plain, *own = masks.split([graph.firsts[0], *(d.width + 1 for d in dictionaries)])
        self.of_features = [part[..., :-1] for part in own]
        self.of_errors = {hook: part[..., -1:] for hook, part in zip(graph.hooks, own, strict=True)}
        nodes = plain.new_ones(*plain.shape[:2], len(graph.nodes))
        places = graph.is_plain.nonzero()[:, 0].to(plain.device)
        self.of_nodes = nodes.index_copy(2, places, plain).split(graph.nodes.per_site, -1)
        self.group_of = masks.token_groups * (plain.shape[1] > 1)
        # Whatever needs a pass of its own is made before this one begins.
        numbers = range(len(dictionaries))
        self.replacements = features.runs.replacements
        self.ablated = {hook: features.ablated(hook) for hook in graph.hooks}
        self.patched = list(map(features.patched_amounts, numbers))
        self.means = list(map(features.mean_amounts, numbers))
        self.live: dict[int, Active] = {}
        """By dictionary, its features over all the copies' tokens."""

    def visit(self, site: int, value: Value) -> Value:
        """Mask the plain nodes."""
        gates = self.of_nodes[site].index_select(1, self.group_of)
        return mixed(self.replacements[site], value, gates)

    def _needed(self, number: int) -> Tensor | None:
        """The features that can matter, or None for all."""
        if not self.masks.may_skip:
            return None
        own, writes = self.of_features[number], self.features.dictionaries[number].writes
        differs = torch.stack(
            [(own != self.of_errors[h]).flatten(0, 1).any(0) for h in writes]
        ).any(0)
        return differs.nonzero()[:, 0] if 2 * differs.sum() < len(differs) else None

    def _encode(self, number: int, live: Tensor) -> None:
        dictionary, inputs, needed = (
            self.features.dictionaries[number],
            live.flatten(0, 1),
            self._needed(number),
        )
        if needed is not None and not len(needed):
            return
        active = dictionary.amounts(inputs, needed)
        if inputs.requires_grad:
            active = attrs.evolve(active, values=_Encoded.apply(inputs, active, dictionary.encoder))
        self.live[number] = active

    def _decoded(self, number: int, hook: Hook) -> Tensor:
        """[copy, token, width] The sum over one dictionary's features."""
        dictionary, tokens = self.features.dictionaries[number], len(self.group_of)
        rows = dictionary.decoder[:, dictionary.writes.index(hook)]
        own, error = self.of_features[number], self.of_errors[hook][..., 0]

        def weighted(active: Active, copy: Tensor | int) -> Tensor:
            group = self.group_of[active.tokens % tokens]
            weights = own[copy, group, active.features] - error[copy, group]
            active = active.times(weights)
            return (
                active.where(weights != 0) if self.masks.purpose == "measure" else active
            ).spread(rows)

        live = self.live[number]
        total = weighted(live, live.tokens // tokens).unflatten(0, (-1, tokens))
        if patched := self.patched[number]:
            total = total - torch.stack([weighted(patched, copy) for copy in range(len(own))])
        if (means := self.means[number]) is not None:
            used = means.nonzero()[:, 0]
            constant = ((own[..., used] - error[..., None]) * means[used]) @ rows[used].float()
            total = total - constant.index_select(1, self.group_of)
        return total

    def addition(self, hook: Hook, live: Tensor) -> Tensor | None:
        """Encode what reads this activation, and correct it for what is ablated."""
        dictionaries = self.features.dictionaries
        for number, dictionary in enumerate(dictionaries):
            if dictionary.reads == hook and not dictionary.is_transcoder:
                self._encode(number, live)
        addition = None
        if hook in self.of_errors:
            dropped = 1 - self.of_errors[hook].index_select(1, self.group_of)
            addition = dropped * (self.ablated[hook] - live)
            for number in (n for n in self.live if hook in dictionaries[n].writes):
                addition = addition + self._decoded(number, hook)
        for number, dictionary in enumerate(dictionaries):
            if dictionary.reads == hook and dictionary.is_transcoder:  # it reads what its MLP does
                self._encode(number, live if addition is None else live + addition)
        return addition
