"""Which inputs of each attention and MLP output projection go."""

from collections.abc import Mapping
from typing import cast

import attrs
import torch
from torch import Tensor

from circuitkit import Circuit, Job, UnitSpace
from circuitkit.config.selection import Selection
from circuitkit.graph.scored import EDITED
from circuitkit.models.kernels.products import Projection
from circuitkit.models.parts.mixer import Mixer
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit_algos.applying.baselines import random_scores
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.options import Prune
from circuitkit_algos.applying.weight_parts import (
    WeightParts,
    as_parts_of_weights,
    by_layer,
    is_built_in,
)

SPARED = 0.02
"""The repair never removes this share of each kind, the circuit's strongest, to keep another."""


@attrs.frozen
class Choice:
    """The units of a sublayer among which the repair may pick others to remove, but as many."""

    is_open: Tensor
    """[unit], as its row of the `Removal`."""
    together: int = 1
    """How many neighbouring units stay or go as one."""

    @classmethod
    def among(cls, projection: Projection, is_free: Tensor, together: int) -> "Choice":
        """Open the groups whose every unit is free, and has lost no input to an earlier pruning."""
        is_whole = projection.reads(projection.in_features).view(len(is_free), -1).all(1)
        is_open = (is_free & is_whole).view(-1, together).all(1)
        return cls(is_open.repeat_interleave(together), together)


@attrs.frozen
class Removal(WeightParts):
    """The heads and MLP neurons that pruning takes out."""

    protected: frozenset[int]
    choices: Mapping[Projection, Choice] = attrs.Factory(dict)
    """By output projection."""
    dropped: frozenset[int] = frozenset()
    """The layers that lose their biases too, so that the checkpoint can leave them out."""


def _sparing_what_is_kept(parts: Circuit, job: Job) -> Circuit:
    """Rank all that a circuit keeps above all else, where its scores alone would not."""
    strength = parts.ranking()
    if not job.circuit.has_scores:
        job.monitor.note("The circuit has no scores, so outside it the smallest weights go first.")
        strength = cast(UnitSpace, parts.graph).weight_sizes(job.model)
    ranks = strength.argsort(stable=True).argsort()
    return attrs.evolve(parts, priority=(ranks + len(ranks) * parts.mask).double())


def _strongest(parts: Circuit) -> Tensor:
    """[component] True for those that are `SPARED`."""
    is_strong = torch.zeros_like(parts.mask)
    for kind in parts.graph.kinds("both"):
        members = kind.nonzero()[:, 0]
        strongest = parts.ranking()[members].topk(int(SPARED * len(members))).indices
        is_strong[members[strongest]] = True
    return is_strong


def _without_scores(parts: Circuit, job: Job) -> Circuit:
    """Rank each layer's by the size of their weights, so that every layer loses as many."""
    graph = cast(UnitSpace, parts.graph)
    by_site = graph.weight_sizes(job.model).split(graph.units_per_site)
    ranks = [(own.argsort(stable=True).argsort() + own / (1 + own)) / len(own) for own in by_site]
    return attrs.evolve(parts, priority=torch.cat(ranks).double())


def _choice(
    part: Sublayer | None, removed: Tensor, spared: Tensor, even_heads: bool
) -> dict[Projection, Choice]:
    """A sublayer's choice under its output projection, if it has any."""
    if not (part and part.out and removed.any() and not removed.all()):
        return {}
    # Heads that share a key and a value can leave a checkpoint only together.
    together = len(spared) // part.kv_heads if isinstance(part, Mixer) and even_heads else 1
    choice = Choice.among(part.out, ~spared, together)
    return {part.out: choice} if choice.is_open.any() else {}


def choose(job: Job, options: Prune, parts: Circuit | None = None) -> Removal:
    """Decide what goes, by the selector that the options name or else by `even`.

    `parts` has the scores to go by, in place of the job's circuit.
    """
    circuit, scope = job.circuit, options.scope or job.circuit.selection.scope
    parts = as_parts_of_weights(circuit) if parts is None else parts
    rule = circuit.selection
    is_by_name = options.guide == "circuit" and bool(
        rule.keep or rule.drop or rule.selector in ("own", EDITED)
    )
    if is_by_name:
        parts = _sparing_what_is_kept(parts, job)
    elif options.guide == "none":
        parts = _without_scores(parts, job)
    elif options.guide == "random":
        parts = attrs.evolve(parts, priority=random_scores(job, parts.graph.size))
    if options.selector:
        selection = Selection(options.selector, options.selector_options, scope)
    else:
        sparsity = circuit.sparsity if options.sparsity is None else options.sparsity
        if options.sparsity is None and circuit.selection.selector != "sparsity":
            job.monitor.note(
                f"The circuit has no sparsity of its own, so {sparsity:.0%} is removed. Set "
                "selector: own to remove just what it leaves out."
            )
        keys = {
            key: getattr(options, key) for key in ("protect_layers", "even_neurons", "even_heads")
        }
        selection = Selection("even", {"even_sparsity": sparsity, **keys}, scope)
        if not is_built_in(parts.graph):  # its components go whole, in no even pattern
            selection = Selection("sparsity", {"target_sparsity": sparsity}, scope)
    graph, gone = parts.graph, ~parts.selected(selection, job.experiment).mask
    if is_by_name and (lost := graph.names(gone & parts.mask)):
        job.monitor.note(
            f"Pruning this much removes {len(lost):,} of the circuit's own {graph.noun}, such as "
            f"{lost[0]}. To spare them, narrow the scope or set selector: own."
        )
    protected = protected_layers(job.model, options.protect_layers)
    graph, heads, mlps = attrs.astuple(WeightParts.of(graph, gone), recurse=False)
    for layer in protected:
        heads[layer].fill_(False)
        mlps[layer].fill_(False)
    if options.selector or options.repair == "none" or graph is not parts.graph:
        return Removal(graph, heads, mlps, protected)
    spared = parts.mask if is_by_name else _strongest(parts)
    spared = spared & ~gone & (options.guide != "none")
    rows = zip(job.model.blocks, heads, mlps, *by_layer(graph, spared), strict=True)
    choices: dict[Projection, Choice] = {}
    for block, gone_heads, gone_mlp, spared_heads, spared_mlp in rows:
        choices |= _choice(block.mixer, gone_heads, spared_heads, options.even_heads)
        choices |= _choice(block.feed_forward, gone_mlp, spared_mlp, options.even_heads)
    return Removal(graph, heads, mlps, protected, choices)
