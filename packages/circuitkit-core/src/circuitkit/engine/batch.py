"""The operations that algorithms are written in: record, differentiate, run under a mask."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from circuitkit.engine.attention import AttentionPlan, Past
from circuitkit.engine.edge_masks import EdgeMasking
from circuitkit.engine.edge_scores import EdgeGradients
from circuitkit.engine.masks import Masks
from circuitkit.engine.packing import Packing, Span, share_starts
from circuitkit.engine.readout import Readout, Targets
from circuitkit.engine.unit_masks import UnitMasking
from circuitkit.engine.unit_scores import UnitGradients, per_component
from circuitkit.engine.walk import Activations, Edit, Embedding, Recording, Walk

if TYPE_CHECKING:
    from circuitkit.engine.experiment import Experiment


@attrs.frozen
class Run:
    activations: Activations
    hidden: Tensor
    """[1, read, d_model] after the final norm."""


@attrs.frozen
class Point:
    """Where to take a gradient: the clean run, with one site moved towards its ablation value."""

    alpha: float = 1.0
    """1 leaves the site clean, and 0 ablates it."""
    site: int = 0
    """0 is `input`; 1 + 2l is the heads of layer l, and 2 + 2l its MLP."""


class Batch:
    """Some examples, packed. Each run is made when it is first needed, and then kept.

    Under patching, the start that a clean and a corrupted prompt share is run once and is not
    among the tokens here: no component differs there.
    """

    def __init__(
        self,
        experiment: "Experiment",
        indices: Sequence[int],
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self.experiment, self.indices, self._progress = experiment, list(indices), progress
        self.model, self.graph = experiment.model, experiment.graph
        self.examples = [experiment.examples[index] for index in indices]
        self.targets = Targets.of(self.examples, self.model.device)
        self._starts = [experiment.starts[index] for index in indices]
        self._neurons = self.graph.level == "neuron"

    @cached_property
    def _shared(self) -> tuple[Past, list[list[int]]]:
        starts = [e.clean[:start] for e, start in zip(self.examples, self._starts, strict=True)]
        spans, paths = share_starts(starts)
        past: Past = {}
        if spans:
            with torch.no_grad():
                self.model.run(Walk(), AttentionPlan(Packing(spans, self.model.device), past, True))
        return past, paths

    def _plan(self, corrupted: bool) -> AttentionPlan:
        past, paths = self._shared
        spans = [
            Span(example.tokens(corrupted)[len(path) :], path, len(example.targets))
            for example, path in zip(self.examples, paths, strict=True)
        ]
        return AttentionPlan(Packing(spans, self.model.device), past)

    @cached_property
    def plan(self) -> AttentionPlan:
        """The clean prompts' layout; `plan.packing` gives each token's id, position and example."""
        return self._plan(corrupted=False)

    def _run(self, walk: Walk, plan: AttentionPlan, copies: int = 1) -> Tensor:
        return self.model.run(walk, plan, copies, self.experiment.everywhere)

    def walk(self, walk: Walk, copies: int = 1) -> Tensor:
        """[copy, read, d_model] Run the clean prompts with a walk of the caller's own."""
        return self._run(walk, self.plan, copies)

    def embedded(self) -> Tensor:
        """[1, token, d_model] The stream that enters the first block on the clean prompts."""
        walk = Embedding()
        self._run(walk, self.plan)
        return walk.stream

    def _record(self, plan: AttentionPlan) -> Run:
        walk = Recording(self._neurons)
        with torch.no_grad():
            hidden = self._run(walk, plan)
        return Run(walk.activations, hidden)

    @cached_property
    def clean(self) -> Run:
        return self._record(self.plan)

    @cached_property
    def corrupted(self) -> Run:
        """The corrupted prompts' run, at their own lengths."""
        return self._record(self._plan(corrupted=True))

    def finished_work(self) -> dict[str, Any]:
        """The values computed so far. Unlike the batch, they do not refer to the experiment."""
        cached = (
            name for name in vars(self) if isinstance(getattr(Batch, name, None), cached_property)
        )
        return {name: vars(self)[name] for name in cached}

    def has_run(self, name: str) -> bool:
        """Whether `clean` or `corrupted` can be read at no cost."""
        return name in vars(self)

    @cached_property
    def _partners(self) -> Tensor | None:
        """[token] The corrupted token that stands in for each clean one; None if they line up."""
        if not any(example.is_unequal for example in self.examples):
            return None
        pairs = list(zip(self.examples, self._starts, strict=True))
        offsets = accumulate((len(e.tokens(True)) - start for e, start in pairs), initial=0)
        partners = [
            offset + position - start
            for (example, start), offset in zip(pairs, offsets, strict=False)
            for position in example.alignment[start:]
        ]
        return torch.tensor(partners, device=self.model.device)

    @cached_property
    def ablated(self) -> Activations:
        """What each site is replaced by, at the clean prompts' tokens."""
        if self.experiment.intervention != "patching":
            return self.experiment.constants.at(self.plan.packing.positions)
        activations, partners = self.corrupted.activations, self._partners
        return activations if partners is None else [site[partners] for site in activations]

    @property
    def delta(self) -> Activations:
        """Clean minus ablated."""
        return [c - a for c, a in zip(self.clean.activations, self.ablated, strict=True)]

    def total(self, values: Activations) -> Tensor:
        """[token, width] for each site -> [component] sums, at node or neuron level."""
        return per_component(self.graph, values)

    def readout(self, hidden: Tensor) -> Readout:
        return Readout(hidden, self.targets, self.model.unembedding, lambda: self.clean.hidden)

    def metric(self, hidden: Tensor) -> Tensor:
        """[copy, read, d_model] -> [copy, example]"""
        return self.targets.per_example(self.experiment.metric(self.readout(hidden)))

    def attribution(self, points: Sequence[Point]) -> Tensor:
        """[component] ⟨Δ, the metric's mean gradient over `points`⟩, summed over the examples."""
        kind: Any = EdgeGradients if self.graph.level == "edge" else UnitGradients
        scores = torch.zeros(self.graph.size, device=self.model.device)
        gradients = kind(self.graph, self.model.blocks)
        for done, point in enumerate(points, 1):
            self._differentiate(point, gradients)
            if gradients.full or done == len(points):
                scores += gradients.multiply(self.delta)
                gradients = kind(self.graph, self.model.blocks)
            self._progress(done / len(points))
        return scores / len(points)

    def _differentiate(self, point: Point, gradients: Any) -> None:
        # A gradient at either end of the path records that end's run as it goes.
        same_run, plan, towards = None, self.plan, None
        patching = self.experiment.intervention == "patching"
        if point.alpha == 1:
            same_run = "clean"
        elif point == Point(alpha=0) and patching and self._partners is None:
            same_run, plan = "corrupted", self._plan(corrupted=True)
        else:
            towards = self.ablated[point.site]

        def edit(site: int, value: Tensor) -> Tensor:
            if towards is not None and site == point.site:
                value = torch.lerp(towards, value, point.alpha)
            return value.detach().requires_grad_() if site == 0 else value

        probe = gradients.probe(edit)
        with torch.enable_grad():
            hidden = self._run(probe, plan)
            if same_run:
                vars(self).setdefault(same_run, Run(probe.activations, hidden.detach()))
            objective = self.metric(hidden).sum()
        gradients.add(probe, objective)

    def edited(self, edit: Edit) -> Tensor:
        """[1, read, d_model] Run the clean prompts with `edit` applied at every site."""
        return self._run(Recording(self._neurons, edit), self.plan)

    @cached_property
    def _clean_streams(self) -> list[Tensor]:
        return self.model.streams(self.clean.activations, self._neurons)

    @cached_property
    def _ablated_streams(self) -> list[Tensor]:
        return self.model.streams(self.ablated, neurons=False)

    def masking(self, values: Tensor, lean: bool) -> Walk:
        """The walk that applies [copy, 1 or example, component] masks."""
        values = values.float()
        lined_up = self.experiment.intervention == "patching" and self._partners is None
        if lean and lined_up and self.graph.level != "edge":
            # With `input` patched, every node computes its corrupted value whether kept or not.
            values = values * values[..., : self.graph.group_sizes[0]].any(-1, keepdim=True)
        masks = Masks(self.graph, values, self.plan.packing.prompt_of, lean)
        restarts = masks.first_layer > 0
        if self.graph.level == "edge":
            clean = self.clean.activations if restarts else None
            return EdgeMasking(masks, self.ablated, self._ablated_streams if lean else None, clean)
        restart = self._clean_streams[2 * masks.first_layer] if restarts else None
        return UnitMasking(masks, self.ablated, restart)

    def masked(self, masks: Tensor) -> Tensor:
        """Run under each mask, stacking as many in a pass as fit.

        Args:
            masks: [mask, component] or [mask, example, component]. 1 keeps a component and 0
                ablates it. Gradients flow to masks that require them.

        Returns:
            [mask, read, d_model], for `metric` or `readout`.
        """
        masks = masks[:, None] if masks.ndim == 2 else masks
        packing = self.plan.packing
        sizes = len(packing.tokens), len(packing.reads), len(self.examples)
        stacks = masks.split(self.experiment.budget.copies(*sizes))
        hidden = []
        for done, stack in enumerate(stacks, 1):
            walk = self.masking(stack, lean=not (masks.requires_grad and torch.is_grad_enabled()))
            hidden.append(self._run(walk, self.plan, len(stack)))
            del walk  # its buffers would otherwise outlive the next pass's allocation
            self._progress(done / len(stacks))
        return torch.cat(hidden)

    def measure(self, masks: Tensor) -> Tensor:
        """[mask, example] The metric under each mask."""
        step = max(1, self.experiment.budget.reads // len(self.targets.example))
        return torch.cat([self.metric(part) for part in self.masked(masks).split(step)])
