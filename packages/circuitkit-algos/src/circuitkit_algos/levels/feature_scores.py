"""Score features by Δ of their activation times (their decoder's row · the gradient there).

No dictionary is spliced into the pass, so a gradient goes through a later one as through the
identity, and one backward pass serves every feature. An error's score is what its place's whole
change scores, less all that the features account for.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from circuitkit import Block, GradientSum, UnitSpace
from circuitkit.engine.attribution.units import SiteProbe, over_tokens
from circuitkit.graph.nodes import INPUT_SITE
from circuitkit.models.kernels.products import product
from circuitkit.models.parts.sites import Value
from circuitkit.models.walk import Groups, Values
from circuitkit_algos.dictionaries.dictionary import Active
from circuitkit_algos.dictionaries.fit import clean_activation
from circuitkit_algos.dictionaries.hooks import Hook, outlet, sublayer_at
from circuitkit_algos.levels.feature_changes import FeatureRuns
from circuitkit_algos.levels.feature_graph import FeatureGraph


class _Probe(SiteProbe):
    """Differentiates at the sites, and also at what some sublayers add to the stream."""

    def __init__(
        self, edit: Callable[[int, Value], Value], first_layer: int, sites: set[int]
    ) -> None:
        super().__init__(False, edit, first_layer)
        self.sites = sites
        self.outputs: dict[int, Tensor] = {}

    @property
    def taps(self) -> list[Tensor]:
        return [*super().taps, *self.outputs.values()]

    def block(self, block: Block) -> None:
        if block.index < self.first_layer:
            super().block(block)
            return
        for part in block.sublayers:
            self.at(part.site)
            if part.site.number in self.sites:
                self.outputs[part.site.number] = output = outlet(part).read()
                outlet(part).write(output)


class FeatureGradients(GradientSum):
    """Keeps one summed gradient for each site, and for each place that a dictionary writes."""

    def __init__(self, graph: FeatureGraph, nodes: UnitSpace, features: FeatureRuns) -> None:
        self.graph, self.features, self.runs = graph, features, features.runs
        self.of_nodes = nodes.gradient_sum(self.runs, False)
        self.outputs: dict[int, Tensor] = {}

    def probe(self, edit: Callable[[int, Value], Value], first_layer: int) -> _Probe:
        """Return a walk that differentiates at the sites and the sublayers' outputs."""
        return _Probe(edit, first_layer, {hook.site for hook in self.graph.hooks})

    def add(self, probe: _Probe, gradients: Sequence[Tensor], copy: int) -> None:
        """Add one copy's gradients."""
        self.of_nodes.add(probe, gradients[: len(probe.by_site)], copy)
        for site, gradient in zip(probe.outputs, gradients[len(probe.by_site) :], strict=True):
            self.outputs[site] = self.outputs.get(site, 0) + gradient[copy]

    def _gradient(self, hook: Hook) -> Tensor:
        """[token, width] at the clean prompts' tokens."""
        if hook.kind == "heads" or hook.site == INPUT_SITE:
            gradient = self.of_nodes.sums[hook.site]  # type: ignore[attr-defined]
        else:  # what a sublayer adds has the gradient of the stream that it is added to
            part = sublayer_at(self.runs.model, hook.site)
            assert part
            gradient = self.outputs[hook.site] / part.site.scale
        partners = self.runs.partners
        return gradient[partners] if self.on_corrupted and partners is not None else gradient

    def _of_features(self, number: int, rows: Tensor, gradient: Tensor, groups: Groups) -> Tensor:
        """[group, feature] for one place written, whose decoder has these rows."""
        group_of, count = groups
        scores = gradient.new_zeros(count, len(rows))

        def add(active: Active, sign: int) -> None:
            terms = sign * active.values * active.dots(gradient, rows)
            scores.index_put_((group_of[active.tokens], active.features), terms, accumulate=True)

        add(self.features.clean_amounts(number), 1)
        if patched := self.features.patched_amounts(number):
            add(patched, -1)
        if (means := self.features.mean_amounts(number)) is not None:
            used = means.nonzero()[:, 0]
            scores[:, used] -= means[used] * product(
                over_tokens(gradient, groups), rows[used].float()
            )
        return scores

    def multiply(self, delta: Values, groups: Groups | None) -> Tensor:
        """Return the scores of the plain nodes, and then of each dictionary."""
        graph, runs = self.graph, self.runs
        nodes = self.of_nodes.multiply(delta, groups).view(-1, len(graph.nodes))
        own = groups or (torch.zeros_like(runs.plan.packing.prompt_of), 1)
        if groups and self.on_corrupted and runs.partners is not None:
            own = groups[0][runs.partners], groups[1]
        gradients = {hook: self._gradient(hook) for hook in graph.hooks}
        errors = {}
        for hook, gradient in gradients.items():
            change = clean_activation(runs, hook) - self.features.ablated(hook)
            errors[hook] = over_tokens((change * gradient).sum(1), own)
        features = []
        for number, dictionary in enumerate(self.features.dictionaries):
            features.append(nodes.new_zeros(own[1], dictionary.width))
            for place, hook in enumerate(dictionary.writes):
                scores = self._of_features(
                    number, dictionary.decoder[:, place], gradients[hook], own
                )
                features[-1] += scores
                errors[hook] -= scores.sum(1)
        pairs = zip(features, (errors[hook][:, None] for hook in graph.hooks), strict=True)
        scores = torch.cat([nodes[:, graph.is_plain], *(x for pair in pairs for x in pair)], 1)
        return scores if groups else scores[0]
