"""Minimality and completeness (Wang et al., 2022): the circuit with parts of it taken away.

A *part* is one node's kept components: the node itself, its neurons, or the edges that leave it.
Effects are in units of faithfulness, as shares of the gap from the empty circuit to the model.
"""

from typing import Any

import torch
from torch import Tensor

from circuitkit import Estimate, Evaluation, Finding
from circuitkit.data.sample import independent_groups
from circuitkit_algos.options import Completeness

MOST_PARTS = 200
NEGLIGIBLE = 0.01
GREEDY_CANDIDATES = 8
NAMED = 5


class _Parts:
    """The circuit's nodes that may be removed, strongest first."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation, self.graph = evaluation, evaluation.circuit.graph
        self.removable = evaluation.mask & evaluation.selectable
        has_part = self.graph.per_node(self.removable.float()) > 0
        has_part[0] = False  # without `input`, no circuit does anything
        strength = self.graph.per_node(evaluation.circuit.values.abs() * self.removable)
        order = strength.argsort(descending=True, stable=True)
        self.nodes = order[has_part[order]]
        self.names = [self.graph.nodes.names[node] for node in self.nodes.tolist()]

    def components(self, chosen: Tensor) -> Tensor:
        """Turn a [set, part] mask into the [set, component] one of what those parts hold."""
        nodes = torch.zeros(len(chosen), len(self.graph.nodes)).index_copy(
            1, self.nodes, chosen.float()
        )
        return torch.stack([self.graph.from_nodes(each) > 0 for each in nodes]) & self.removable

    def circuit_without(self, chosen: Tensor, evaluation: Evaluation | None = None) -> Tensor:
        """Return the [set, 1 + resample] faithfulness of the circuit less each set of parts."""
        return (evaluation or self.evaluation).faithfulness(
            self.evaluation.mask & ~self.components(chosen)
        )

    def incompleteness(self, chosen: Tensor, evaluation: Evaluation | None = None) -> Tensor:
        """Return [set, 1 + resample] the model less each set, minus the circuit less that set."""
        model = (evaluation or self.evaluation).faithfulness(~self.components(chosen))
        return model - self.circuit_without(chosen, evaluation)

    def names_of(self, chosen: Tensor) -> list[str]:
        """Return the names of the parts in a [part] mask."""
        return [self.names[part] for part in chosen.nonzero()[:, 0].tolist()]


def _refusal(parts: _Parts, label: str) -> Finding | None:
    if 0 < len(parts.nodes) <= MOST_PARTS:
        return None
    text = (
        f"not measured: it takes 1 to {MOST_PARTS} nodes, and the circuit has {len(parts.nodes):,}"
    )
    return Finding({}, {label: text})


def minimality(evaluation: Evaluation, options: object) -> Finding:
    """Measure what each node adds to the circuit, and to the circuit without that node's peers.

    A backup adds little until the nodes that it stands in for are gone. Wang et al. remove a node's
    class for that. Here its peers are the kept nodes of its kind, in its layer and the one before.
    """
    parts = _Parts(evaluation)
    if refusal := _refusal(parts, "Minimality"):
        return refusal
    itself = torch.eye(len(parts.nodes), dtype=torch.bool)
    layer, is_head = parts.graph.nodes.layer[parts.nodes], parts.graph.nodes.is_head[parts.nodes]
    earlier_by = layer[:, None] - layer
    peers = (is_head[:, None] == is_head) & (earlier_by >= 0) & (earlier_by <= 1) & ~itself
    alone = evaluation.faithfulness(evaluation.mask[None]) - parts.circuit_without(itself)
    as_backup = parts.circuit_without(peers) - parts.circuit_without(peers | itself)

    nodes: dict[str, Any] = {}
    idle = []
    for name, own, *effects in zip(parts.names, peers, alone, as_backup, strict=True):
        adds, without_peers = estimates = list(map(Estimate.of, effects))
        nodes[name] = {"adds": adds, "without_peers": without_peers, "peers": parts.names_of(own)}
        if all(abs(each.value) < NEGLIGIBLE or each.low <= 0 <= each.high for each in estimates):
            idle.append(name)
    most = sorted(nodes, key=lambda name: -abs(nodes[name]["adds"].value))[:NAMED]
    lines = {
        "Nodes that add most": (
            ", ".join(f"{n} {nodes[n]['adds'].value:+.3f}" for n in most),
            "The faithfulness that the circuit loses without each.",
        ),
        "Nodes that add nothing": (
            f"{len(idle)} of {len(nodes)}" + f": {', '.join(idle)}" * bool(idle),
            "The circuit does as well without each, even as a backup. Fewer is better.",
        ),
    }
    return Finding({"minimality": {"nodes": nodes, "idle": idle}}, lines)


def _search(parts: _Parts, evaluation: Evaluation, starts: Tensor, steps: int) -> Tensor:
    """The least complete [part] set on these rows: the worst of `starts`, changed greedily."""
    draws = torch.Generator().manual_seed(evaluation.experiment.seed)
    candidates = starts
    for _ in range(steps + 1):
        worst = candidates[parts.incompleteness(candidates, evaluation)[:, 0].abs().argmax()]
        tried = torch.randperm(len(worst), generator=draws)[:GREEDY_CANDIDATES]
        flips = torch.eye(len(worst), dtype=torch.bool)[tried]
        candidates = torch.cat([worst[None], worst ^ flips])
    return worst


def completeness(evaluation: Evaluation, options: Completeness) -> Finding:
    """Remove the same nodes from the circuit and from the model, and compare what is left.

    Where the model does better, it has backups that the circuit lacks. The sets are random ones,
    each layer's nodes, and one that is searched for on half of the rows and measured on the rest.
    """
    parts = _Parts(evaluation)
    if refusal := _refusal(parts, "Completeness"):
        return refusal
    draws = torch.Generator().manual_seed(evaluation.experiment.seed)
    shares = torch.rand(options.n_random_subsets, 1, generator=draws) / 2
    random = torch.rand(len(shares), len(parts.nodes), generator=draws) < shares
    site = parts.graph.nodes.site[parts.nodes]
    sets = torch.cat([random, site.unique()[:, None] == site])
    gaps = parts.incompleteness(sets)
    listed = [
        {"removed": parts.names_of(chosen), "gap": Estimate.of(gap)}
        for chosen, gap in zip(sets, gaps, strict=True)
    ]
    typical = Estimate.of(gaps[: len(random)].abs().mean(0))
    values: dict[str, Any] = {
        "random": typical,
        "sets": listed[: len(random)],
        "layers": listed[len(random) :],
        "worst": None,
    }
    meaning = "How far the model and the circuit differ once the same nodes are gone from both."
    lines = {"Incompleteness, random parts (0 is best)": (str(typical), meaning)}
    is_searched = torch.tensor(independent_groups(evaluation.sample.examples)) % 2 == 0
    if not is_searched.all():
        searched, other = (evaluation.where(rows) for rows in (is_searched, ~is_searched))
        worst = _search(parts, searched, sets, options.greedy_steps)
        gap, names = Estimate.of(parts.incompleteness(worst[None], other)[0]), parts.names_of(worst)
        values["worst"] = {"removed": names, "gap": gap}
        lines["Incompleteness, worst part found"] = (
            f"{gap} without {', '.join(names) or 'anything'}",
            "Above 0, the model has backups for these that the circuit lacks.",
        )
    return Finding({"completeness": values}, lines)
