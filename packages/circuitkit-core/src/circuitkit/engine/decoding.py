"""Continue one prompt a token at a time, with a walk alongside each pass.

The earlier tokens are held in the model's own cache, so a step runs one token. Under patching the
corrupted prompt is given the same continuation, and has a cache of its own.
"""

import inspect
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers import Cache

from circuitkit.data.example import Example
from circuitkit.engine.checks import fault_of, require_close
from circuitkit.engine.constants import Constants
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.runs import Runs
from circuitkit.models.kernels.attention import AttentionPlan
from circuitkit.models.kernels.packing import Packing, Span
from circuitkit.models.kernels.padding import Rows
from circuitkit.models.overrides import Overrides
from circuitkit.models.walk import Values, Walk

WalkOf = Callable[[Runs], Walk]


@attrs.define
class _Memory:
    """What the model keeps of one prompt's earlier tokens."""

    tokens: int = 0
    cache: dict[str, Cache] = attrs.Factory(dict)


class _Step(Runs):
    """The tokens of one example that no cache holds yet. Each prompt may be run only once."""

    def __init__(self, decoding: "Decoding") -> None:
        super().__init__(decoding.experiment, [0], decoding.records_neurons)
        self.decoding, self.examples = decoding, [decoding.example]
        self._starts = [decoding.memories[False].tokens]
        if self._starts[0]:  # past the prompts, both have the same tokens
            self.results["partners"] = None

    def _plan(self, corrupted: bool) -> AttentionPlan:
        def lay_out() -> AttentionPlan:
            memory, device = self.decoding.memories[corrupted], self.model.device
            tokens = self.examples[0].tokens(corrupted)[memory.tokens :]
            packing = Packing([Span(tokens, range(memory.tokens), reads=1)], device)
            keywords: dict[str, Any] = {"use_cache": self.decoding.caches, **memory.cache}
            if memory.tokens and self.decoding.takes_positions:
                keywords["position_ids"] = packing.positions[None]
            return AttentionPlan(packing, {}, rows=Rows([tokens], [()], device), keywords=keywords)

        return self.cached(f"plan {corrupted}", lay_out)

    def walk(
        self,
        walk: Walk,
        copies: int = 1,
        overrides: Overrides | None = None,
        corrupted: bool = False,
    ) -> Tensor:
        memory, plan = self.decoding.memories[corrupted], self._plan(corrupted)

        def keep_cache(_: Any, __: Any, output: Any) -> None:
            memory.cache = {key: v for key, v in output.items() if isinstance(v, Cache)}
            memory.tokens = len(self.examples[0].tokens(corrupted)) if memory.cache else 0

        with self.model.twin.register_forward_hook(keep_cache):
            return self.model.run(walk, plan, copies, True, overrides)

    def _ablation_values(self) -> Values:
        if self.decoding.constants:
            return self.decoding.constants.at(self.plan.packing.positions)
        return super()._ablation_values()


class Decoding:
    """An experiment's first example, as it is continued. Its model must be `unpacked`."""

    def __init__(
        self,
        experiment: Experiment,
        walk_of: WalkOf = lambda _: Walk(),
        caches: bool = True,
        constants: Constants | None = None,
    ) -> None:
        """`constants` stand in for the experiment's ablation values."""
        self.experiment, self.walk_of, self.constants = experiment, walk_of, constants
        self.example, self.caches = experiment.examples[0], caches
        self.records_neurons = experiment.graph.records_neurons
        self.memories = {corrupted: _Memory() for corrupted in (False, True)}
        parameters = inspect.signature(experiment.model.twin.forward).parameters
        self.takes_positions = "position_ids" in parameters

    @torch.no_grad()
    def logits(self) -> Tensor:
        """Return the next token's [vocabulary] logits. Call `append` before asking again."""
        step = _Step(self)
        return step.model.unembedding(step.walk(self.walk_of(step)))[0, 0]

    def append(self, token: int) -> None:
        """Add a token to both prompts. It is at the position `end`."""
        old = self.example
        self.example = Example(
            (*old.clean, token),
            old.corrupted and (*old.corrupted, token),
            (*old.targets, old.targets[-1]),
            old.spans,
        )


def cache_fault(experiment: Experiment) -> str | None:
    """Return why a step on the model's cache is not the same as a whole pass, if it is not."""
    first = experiment.examples[0]
    short = experiment.but(examples=[Example(first.clean[:4], None, first.targets)])

    def check() -> None:
        cached, whole = Decoding(short), Decoding(short, caches=False)
        cached.logits()
        for decoding in (cached, whole):
            decoding.append(first.clean[-1])
        found, expected = (decoding.logits().log_softmax(-1) for decoding in (cached, whole))
        require_close(found, expected, "its cache changes its logits")

    return fault_of(check, "its cache fails")
