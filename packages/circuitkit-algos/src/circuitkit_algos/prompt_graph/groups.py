"""Label a graph's most influential nodes, and group those that are alike."""

import torch
from torch import Tensor

from circuitkit_algos.explanation.lead import favoured_tokens
from circuitkit_algos.prompt_graph.influence import Matrix
from circuitkit_algos.prompt_graph.units import Units

LIKENESS = 0.7
"""The cosine that two nodes' incoming edges must have, and their outgoing ones too."""


def promoted_tokens(units: Units, matrix: Matrix, chosen: Tensor) -> dict[int, list[str]]:
    """Return the tokens whose logits each of these nodes raises most, by its direct path.

    A node that works mostly through later ones is left out, as those tokens would mean nothing.
    """
    logits = slice(len(matrix.nodes), None)
    direct = matrix.worth[logits] @ matrix.values[logits, chosen].abs()
    chosen = chosen[2 * direct >= matrix.influence[chosen]].sort().values
    nodes, outputs = matrix.nodes[chosen], []
    for layer, own in nodes.by_layer():
        outputs += (
            torch.stack([part for _, part in units.outputs(layer, nodes[own])]).sum(0).split(1)
        )
    found = favoured_tokens(units.run.model, [(output, None) for output in outputs])
    return {node: each["promotes"] for node, each in zip(chosen.tolist(), found, strict=True)}


def like_nodes(matrix: Matrix, chosen: Tensor) -> list[list[int]]:
    """Return groups of two or more. `chosen` has the most influential first, and each leads one.

    Nodes are alike if they are at one position, read the same from earlier nodes, and send the
    same to later ones. Under a single logit, what they send would tell only who helps it.
    """
    positions = matrix.nodes.positions[chosen]
    is_alike = positions[:, None] == positions
    read = matrix.values[chosen] * matrix.nodes.activations[chosen, None].sign()
    for edges in (read, matrix.values[:, chosen].T * matrix.worth):
        directions = torch.nn.functional.normalize(edges, dim=1)
        is_alike &= directions @ directions.T >= LIKENESS
    is_free, groups = torch.ones_like(chosen).bool(), []
    for leader in range(len(chosen)):
        if is_free[leader] and (members := is_alike[leader] & is_free).sum() > 1:
            groups.append(chosen[members].tolist())
            is_free &= ~members
        is_free[leader] = False
    return groups
