"""The `scale_heads` application: knock heads out or amplify them, as the model runs."""

import itertools

import torch
from torch import Tensor

from circuitkit import InputError, Job, Outcome
from circuitkit.graph.nodes import holds_heads
from circuitkit_algos.applying.options import ScaleHeads


def _chosen_heads(job: Job, options: ScaleHeads) -> list[str]:
    nodes = job.circuit.graph.nodes
    heads = list(itertools.compress(nodes.names, nodes.is_head))
    if unknown := [name for name in options.heads if name not in heads]:
        raise InputError(f"heads: there is no '{unknown[0]}'; they are {heads[0]} to {heads[-1]}")
    strongest = [name for name in job.circuit.top_nodes(len(nodes)) if name in heads]
    return list(options.heads) or strongest[: options.top]


def scale_heads(job: Job, options: ScaleHeads) -> Outcome:
    """Multiply the chosen heads' outputs by a factor, and measure the task before and after."""
    nodes, chosen = job.circuit.graph.nodes, _chosen_heads(job, options)
    factors = torch.tensor([options.factor if name in chosen else 1.0 for name in nodes.names])
    by_site = factors.split(nodes.per_site)

    def edit(site: int, value: Tensor) -> Tensor:
        if not holds_heads(site):
            return value
        return value * by_site[site].to(value).repeat_interleave(
            value.shape[-1] // len(by_site[site])
        )

    edited = job.edited(edit)
    lines = {"Scaled": f"{', '.join(chosen)} by {options.factor:g}"}
    return Outcome(model=edited, lines=lines, effects=job.effects(edited))
