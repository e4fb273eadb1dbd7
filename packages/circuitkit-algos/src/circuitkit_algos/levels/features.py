"""The feature level: dictionaries' features and errors, and the nodes that they leave."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circuitkit import ComponentSpace, Experiment, GradientSum, Masks, Model, Runs, UnitSpace, Walk
from circuitkit.engine.checks import require_close
from circuitkit.engine.space import Scalar
from circuitkit.errors import InputError
from circuitkit.plugins.offers import NoOptions
from circuitkit_algos.dictionaries.dictionary import Dictionary
from circuitkit_algos.dictionaries.fit import check_places, check_variance, errors
from circuitkit_algos.dictionaries.hooks import sublayer_at
from circuitkit_algos.dictionaries.loading import on_device
from circuitkit_algos.levels.feature_changes import FeatureRuns
from circuitkit_algos.levels.feature_graph import FeatureGraph
from circuitkit_algos.levels.feature_masks import FeatureMasking
from circuitkit_algos.levels.feature_scores import FeatureGradients

ROWS_FOR_VARIANCE, TOKENS_FOR_VARIANCE = 32, 1024


class Features(FeatureGraph, ComponentSpace):
    """Scores and masks features. Beyond encoding, the work follows those that are active."""

    has_scalars = True

    @cached_property
    def _loaded(self) -> tuple[Dictionary, ...]:
        return self.dictionaries()

    @cached_property
    def _of_nodes(self) -> UnitSpace:
        return UnitSpace(self.shape, "node", NoOptions())

    def _features(self, runs: Runs) -> FeatureRuns:
        return FeatureRuns(runs, on_device(self._loaded, runs.model.device))

    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return an empty sum of the gradients at the sites and the dictionaries' places."""
        return FeatureGradients(self, self._of_nodes, self._features(runs))

    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the walk that splices the dictionaries in."""
        return FeatureMasking(self, self._features(runs), masks)

    def scalar(self, runs: Runs, index: int) -> Scalar | None:
        """Return a feature's activations, and the sum of its decoder's rows."""
        (number,) = self.owners(torch.tensor([index]))
        if number < 0 or self.is_error[index]:
            return None
        features, feature = self._features(runs), index - self.firsts[number]
        active, dictionary = features.clean_amounts(number), features.dictionaries[number]
        own = active.where(active.features == feature)
        values = own.values.new_zeros(own.count).index_copy(0, own.tokens, own.values)
        direction = dictionary.decoder[feature].float().sum(0)
        if self.hooks[number].kind != "heads":
            return Scalar(values, direction)
        part: Any = sublayer_at(runs.model, self.hooks[number].site)
        return Scalar(values, part.out.matrix() @ direction, part.site)

    def weight_sizes(self, model: Model) -> Tensor:
        """Return each node's root mean square weight, and each feature's over its decoder."""
        sizes = [self._of_nodes.weight_sizes(model)[self.is_plain]]
        for dictionary in self._loaded:
            own = torch.cat(
                [p.flatten(1).float().square().mean(1) for p in dictionary.decoder.split(4096)]
            )
            sizes += [own.sqrt(), own.mean().sqrt()[None]]
        return torch.cat(sizes)

    def check_rows(self, experiment: Any) -> None:
        """Refuse dictionaries that explain little of their sites on these rows."""
        count = max(1, min(ROWS_FOR_VARIANCE, TOKENS_FOR_VARIANCE // experiment.examples[0].length))
        rows = range(len(experiment.examples))[:: max(1, len(experiment.examples) // count)]
        batch = experiment.but(everywhere=True, intervention="zero").batch(rows)
        features = self._features(batch)
        amounts = list(map(features.clean_amounts, range(len(self.hooks))))
        left = errors(batch, features.dictionaries, amounts)
        least = self.options.least_variance_explained
        check_variance(batch, features.dictionaries, left, least, experiment.monitor)


def check_features(probe: Experiment) -> None:
    """Refuse dictionaries that do not fit, or a model that they cannot be spliced into."""
    graph, batch = probe.graph, probe.batch([0])
    assert isinstance(graph, Features)
    dictionaries = graph.dictionaries()
    check_places(probe.model, dictionaries)
    if unowned := [d for d in dictionaries if not set(d.writes) <= set(graph.hooks)]:
        raise InputError(f"'{unowned[0].name}' writes to layers that have no transcoder")
    hidden = batch.masked(torch.tensor([[1.0], [0.0]]).expand(-1, graph.size))
    wanted = torch.cat([batch.clean.hidden, batch.corrupted.hidden])
    require_close(hidden, wanted, "its whole and empty circuits are not its own runs")
