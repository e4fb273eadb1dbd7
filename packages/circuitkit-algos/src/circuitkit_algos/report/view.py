"""What the page and the figures show of one circuit: the part that is evaluated."""

from functools import cached_property
from typing import Any

import attrs
import torch

from circuitkit import Circuit, InputError, Report, Table
from circuitkit.engine.positions import PositionedSpace
from circuitkit.storage.files import shareable
from circuitkit_algos.explanation.result import Explanation
from circuitkit_algos.explanation.wording import in_words
from circuitkit_algos.levels.feature_graph import FeatureGraph
from circuitkit_algos.levels.wiring import EdgeGraph

MOST_FEATURES = 200
MOST_EDGES = 1000
"""More than this cannot be told apart in one picture."""
HELPS, OPPOSES, NEUTRAL = "#2878c8", "#d6453d", "#8a93a3"
ROLE_COLOURS = (
    "#cc5f9c",
    "#56b4e9",
    "#b79f00",
    "#009e73",
    "#9966dd",
    "#e67e00",
    "#4a7fa5",
    "#a0653c",
)


@attrs.frozen
class Edge:
    """One kept edge."""

    name: str
    source: str
    target: str
    """A node, `logits`, or the one input of several nodes, such as `E3.*`."""
    port: str
    """`q`, `k`, `v`, or nothing."""
    score: float


@attrs.frozen
class Group:
    """Kept nodes that have one role or, with none, that are of a kind and act at one place."""

    label: str
    members: list[str]
    role: str | None


@attrs.frozen(eq=False)
class View:
    """A circuit with its evaluation and its explanation, where it has them."""

    circuit: Circuit
    report: Report | None = None
    explanation: Explanation | None = None

    def __attrs_post_init__(self) -> None:
        if self.explanation is None:
            return
        if not isinstance(self.explanation, Explanation):
            raise InputError("`explanation` takes what `explain` returns")
        if self.explanation["circuit"] != self.circuit.fingerprint:
            raise InputError("The explanation is of another circuit, or another selection from it")

    @property
    def model(self) -> str:
        """The model's name, fit to publish."""
        named = (each["model"] for each in (self.report, self.explanation) if each)
        return shareable(self.circuit.model_name) or next(named, "")

    @cached_property
    def drawn(self) -> Circuit:
        """The circuit without its dead ends. One by position is summed, with a table of them."""
        circuit, graph = self.circuit, self.circuit.graph
        kept = graph.without_dead_ends(circuit.mask)
        if not isinstance(graph, PositionedSpace):
            return attrs.evolve(circuit, mask=kept)
        values, kept = graph.by_position(circuit.values), graph.by_position(kept)
        table = Table(
            "Scores of what is kept, by position", list(graph.positions.names), (values * kept).T
        )
        return Circuit(
            graph=graph.whole,
            values=torch.where(kept.any(0), (values * kept).sum(0), values.sum(0)),
            mask=kept.any(0),
            provenance=circuit.provenance,
            tables=(table, *circuit.tables),
        )

    @property
    def size(self) -> int:
        """How many components are evaluated."""
        return int(self.circuit.graph.without_dead_ends(self.circuit.mask).sum())

    @property
    def faithfulness(self) -> float | None:
        """Under patching or, on a task with no corrupted prompts, under the circuit's ablation."""
        if not self.report:
            return None
        is_paired = self.report["performance"]["corrupted"] is not None
        return self.report.get("patching_score" if is_paired else "ablation_score")

    @property
    def has_edges(self) -> bool:
        """Whether its components are edges."""
        return isinstance(self.drawn.graph, EdgeGraph)

    @cached_property
    def features(self) -> dict[str, float]:
        """At the feature level, the depths of the strongest kept components, which are drawn."""
        if not isinstance(graph := self.drawn.graph, FeatureGraph):
            return {}
        indices = self.drawn.kept_indices()[:MOST_FEATURES]
        return dict(zip(graph.names(indices), graph.depths_at(indices), strict=True))

    @property
    def drawable(self) -> list[str]:
        """What has a box, strongest first."""
        return list(self.features) or self.kept_nodes

    @cached_property
    def nodes(self) -> dict[str, dict[str, Any]]:
        """Every node's score, how many of its components are kept, and their total magnitude."""
        circuit, graph = self.drawn, self.drawn.graph
        is_scored = torch.ones(graph.size).index_fill(0, torch.tensor(circuit.unscored).long(), 0)
        columns = {
            "score": graph.per_node(circuit.values).tolist(),
            "kept": graph.per_node(circuit.mask.float()).tolist(),
            "parts": graph.per_node(torch.ones(graph.size)).tolist(),
            "strength": graph.per_node(circuit.values.abs() * circuit.mask).tolist(),
            "site": graph.nodes.site.tolist(),
            "layer": graph.nodes.layer.tolist(),
        }
        nodes = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        for node, scored in zip(nodes, graph.per_node(is_scored), strict=True):
            node["score"] = node["score"] if scored and circuit.has_scores else None
        return dict(zip(graph.nodes.names, nodes, strict=True))

    @cached_property
    def kept_nodes(self) -> list[str]:
        """The nodes that hold or send any kept component, strongest first."""
        kept = [name for name, node in self.nodes.items() if node["kept"]]
        return sorted(kept, key=lambda name: -self.nodes[name]["strength"])

    @cached_property
    def colour_limit(self) -> float:
        """The strongest head's score. `input` and the first MLP would wash every head out."""
        sizes = {name: abs(node["score"] or 0) for name, node in self.nodes.items()}
        heads = (size for name, size in sizes.items() if name.startswith("A"))
        return max(heads, default=0) or max(sizes.values()) or 1

    def edges(self, count: int = MOST_EDGES) -> list[Edge]:
        """Return the strongest kept edges."""
        if not self.has_edges:
            return []
        indices, edges = self.drawn.kept_indices()[:count], []
        names, scores = self.drawn.graph.names(indices), self.drawn.values[indices].tolist()
        for name, score in zip(names, scores, strict=True):
            source, _, destination = name.partition("->")
            target, _, port = destination.removesuffix(">").partition("<")
            edges.append(Edge(name, source, target, port, score))
        return edges

    def depth(self, name: str) -> float:
        """Return where a node or an edge's target comes in the forward pass."""
        if name in self.features:
            return self.features[name]
        if name == "logits":
            return len(self.drawn.graph.nodes.per_site)
        if name.endswith("*"):
            return self.nodes[name.replace("*", "0")]["site"] - 0.5
        return self.nodes[name]["site"]

    def role_of(self, name: str) -> str | None:
        """Return the role that a node plays on the task."""
        return self.explanation.role_here(name) if self.explanation else None

    @cached_property
    def role_colours(self) -> dict[str, str]:
        """A colour for each installed role."""
        roles = self.explanation["roles"] if self.explanation else ()
        return {role: ROLE_COLOURS[i % len(ROLE_COLOURS)] for i, role in enumerate(roles)}

    def _label(self, name: str) -> str:
        if name not in self.nodes:
            site, _, feature = name.rpartition(":")
            return "errors" if feature == "error" else f"features of {site}"
        kind = "heads" if name.startswith("A") else "MLPs"
        if role := self.role_of(name):
            words = role.replace("_", " ")
            return f"{words}s" if role.endswith(("er", "or")) else f"{words} {kind}"
        entry = self.explanation.nodes.get(name) if self.explanation else None
        return (
            f"other {kind} at {in_words(entry['acts_at'])}"
            if entry
            else f"{kind} not yet explained"
        )

    @cached_property
    def groups(self) -> list[Group]:
        """The kept nodes by role, in forward order. `input` is in none."""
        members: dict[str, list[str]] = {}
        for name in self.drawable if self.explanation else ():
            if name != "input":
                members.setdefault(self._label(name), []).append(name)

        def mean_depth(names: list[str]) -> float:
            weights = [self.nodes.get(name, {}).get("strength", 0) + 1e-12 for name in names]
            return sum(w * self.depth(n) for w, n in zip(weights, names, strict=True)) / sum(
                weights
            )

        groups = (Group(label, names, self.role_of(names[0])) for label, names in members.items())
        return sorted(groups, key=lambda group: mean_depth(group.members))
