"""The selectors that core offers. None of them needs a model."""

import math
from fractions import Fraction

import torch
from torch import Tensor

from circuitkit.builtin import Sparsity, Top
from circuitkit.errors import InputError
from circuitkit.graph.scored import ScoredGraph


def floor_fraction(fraction: float, count: int) -> int:
    """Return ⌊fraction · count⌋ for the fraction as typed: 0.29 of 100 is 29, not 28."""
    return math.floor(Fraction(str(fraction)) * count)


def by_sparsity(circuit: ScoredGraph, options: Sparsity, experiment: object) -> Tensor:
    """Remove a fraction of each kind in scope, weakest first."""
    ranking, kept = circuit.ranking(), torch.ones(circuit.graph.size, dtype=torch.bool)
    for kind in circuit.graph.kinds(circuit.selection.scope):
        members = kind.nonzero()[:, 0]
        weakest_first = members[ranking[members].argsort(stable=True)]
        kept[weakest_first[: floor_fraction(options.target_sparsity, len(members))]] = False
    return kept


def top(circuit: ScoredGraph, options: Top, experiment: object) -> Tensor:
    """Keep the strongest components of any kind, as MIB does. Ties go to the earlier one."""
    ranking = circuit.ranking(options.signed).masked_fill(~circuit.selectable, -torch.inf)
    return ranking.argsort(descending=True, stable=True).argsort() < options.top


def own(circuit: ScoredGraph, options: object, experiment: object) -> Tensor:
    """Keep the selection that came with the scores."""
    if circuit.own_mask is None:
        raise InputError(f"'{circuit.algorithm}' makes no selection of its own; give a sparsity")
    return circuit.own_mask
