"""How far each feature is from its ablation value, which both scoring and masking start from."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from circuitkit import InputError, Runs
from circuitkit_algos.dictionaries.dictionary import Active, Dictionary
from circuitkit_algos.dictionaries.fit import clean_activation
from circuitkit_algos.dictionaries.hooks import Hook, recorded

_MEANS: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""By an experiment's constants, the mean of each dictionary's features."""


def _mean_amounts(experiment: Any, dictionaries: Sequence[Dictionary]) -> list[Tensor]:
    """Over the same tokens as the nodes' means. The features of a mean would be others."""
    if (constants := experiment.constants) not in _MEANS:
        while experiment.part_of and experiment.part_of.intervention == "mean":
            experiment = experiment.part_of
        sums, tokens = [d.encoder_bias.new_zeros(d.width) for d in dictionaries], 0
        for batch in experiment.but(everywhere=True).batches():
            tokens += len(batch.plan.packing.tokens)
            for total, dictionary in zip(sums, dictionaries, strict=True):
                active = dictionary.amounts(clean_activation(batch, dictionary.reads))
                total.index_add_(0, active.features, active.values)
        _MEANS[constants] = [total / tokens for total in sums]
    return _MEANS[constants]


@attrs.frozen(eq=False)
class FeatureRuns:
    """A batch's features. Each dictionary's are encoded once for a run."""

    runs: Runs
    dictionaries: Sequence[Dictionary]

    def __attrs_post_init__(self) -> None:
        if self.runs.experiment.intervention == "mean-positional":
            raise InputError("Features take the interventions patching, mean and zero")

    @cached_property
    def _ablated_streams(self) -> list[Tensor]:
        runs = self.runs
        return runs.cached("ablated streams", lambda: runs.model.streams(runs.replacements, False))

    def ablated(self, hook: Hook) -> Tensor:
        """Return an activation's [token, width] ablation value."""
        return recorded(self.runs.model, hook, self.runs.replacements, self._ablated_streams)

    def clean_amounts(self, number: int) -> Active:
        """Return a dictionary's features on the clean run."""
        own = self.dictionaries[number]
        return self.runs.cached(
            f"clean {own.name}", lambda: own.amounts(clean_activation(self.runs, own.reads))
        )

    def patched_amounts(self, number: int) -> Active | None:
        """Return its features on the corrupted run, if those are the ablation values."""
        if self.runs.experiment.intervention != "patching":
            return None
        own = self.dictionaries[number]
        return self.runs.cached(f"ablated {own.name}", lambda: own.amounts(self.ablated(own.reads)))

    def mean_amounts(self, number: int) -> Tensor | None:
        """Return its [feature] means, if those are the ablation values."""
        if self.runs.experiment.intervention != "mean":
            return None
        return _mean_amounts(self.runs.experiment, self.dictionaries)[number]
