"""The measurements that an explanation is made from, which role plugins are given too."""

from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuitkit import Batch, Experiment, Point, Role
from circuitkit.data.positions import END
from circuitkit.engine.attribution.units import over_tokens
from circuitkit.graph.nodes import Nodes
from circuitkit.models.parts.routed import dense
from circuitkit.models.parts.sites import Site, Value
from circuitkit.plugins.registry import registry
from circuitkit.workflow.performance import Performance
from circuitkit_algos.explanation.gaze import MOST_TOKENS, Gaze, Head, gazes, gazes_on_repeats
from circuitkit_algos.explanation.lead import Lead, lead_fault
from circuitkit_algos.places import Places, mentions

PATH_POINTS = 3
QUERIES_PER_ROW, ROWS_FOR_TOKENS = 8, 4
LEAST_SHARE = 0.02
"""A node with less of the direct change than this is not said to write the answer."""


@attrs.frozen
class Node:
    """One of a model's nodes."""

    name: str
    index: int
    """Its place among `experiment.graph.nodes`."""
    layer: int
    head: int | None
    """Its number in its layer, if it is a head."""

    @classmethod
    def at(cls, nodes: Nodes, index: int) -> "Node":
        """Return the node with this index."""
        head = nodes.place_in_site[index] if nodes.is_head[index] else None
        return cls(nodes.names[index], index, int(nodes.layer[index]), head)


@attrs.frozen
class Evidence:
    """The outcome of one role's test on one node."""

    holds: bool
    values: dict[str, Any]
    """What was measured, for the JSON file."""
    text: str
    """The same for people, as words that follow "it", such as "gives the last token 90%"."""
    on_this_task: bool = True
    """False if the node behaves so only on other prompts. Such roles are listed last."""


def scores_by_place(batch: Batch, places: Places, points: int) -> Tensor:
    """Return the [place, component] attribution. With pairs, it is integrated over the input."""
    alphas = [(step + 0.5) / points for step in range(points)]
    is_paired = batch.experiment.intervention == "patching"
    groups = batch.at_tokens(places.of_tokens[i] for i in batch.indices), len(places.names)
    return batch.attribution([Point(alpha) for alpha in (alphas if is_paired else [1.0])], groups)


class Study:
    """What a role is given: a task's rows, and measurements of the nodes on them.

    `experiment` is at node level. A role may run passes of its own on it.
    """

    def __init__(
        self, experiment: Experiment, places: Places, performance: Performance, wanted: list[int]
    ) -> None:
        self.experiment, self.places, self.performance = experiment, places, performance
        self.nodes = [Node.at(experiment.graph.nodes, i) for i in range(experiment.graph.size)]
        """Every node of the model."""
        self.wanted = [self.nodes[index] for index in wanted]
        """Those that are being explained."""
        self.sites = {site.number: site for site in experiment.model.sites()}
        self.lead_fault = lead_fault(experiment.batch([0]))
        """Why there are no direct effects, if there are none."""
        self.results: dict[str, Any] = {}
        """Room for what a role works out for several nodes at once."""
        self._evidence: dict[tuple[str, int], Evidence | None] = {}
        batches = [sums for _, sums in experiment.every(self._measure, "Explaining")]
        self.lens_reads = [sums.pop("lens reads") for sums in batches if "lens reads" in sums]
        self.means: dict[Any, Any] = {
            key: sum(sums[key] for sums in batches) / len(experiment.examples) for key in batches[0]
        }

    def _measure(self, batch: Batch) -> dict[Any, Tensor]:
        """Sums over the batch, by name. A site's number names its `_by_row_and_place`."""
        sums: dict[Any, Tensor] = {"scores": scores_by_place(batch, self.places, PATH_POINTS)}
        if not self.lead_fault:
            lead = Lead(batch)
            sums |= {"lead": lead.total, "biases": lead.biases, "direct": lead.direct}
            sums["direct change"] = lead.direct_change
            sums["lens"], sums["lens reads"] = lead.lens()
            for site in {self.site_of(node).number for node in self.wanted}:
                sums[site] = self._by_row_and_place(batch, batch.clean.values[site])
        return {key: value.cpu() for key, value in sums.items()}

    def _by_row_and_place(self, batch: Batch, values: Value) -> Tensor:
        """[row, place, width] sums of a site's values, for the first few rows."""
        count, rows = len(self.places.names), min(ROWS_FOR_TOKENS, len(self.places.of_tokens))
        cells = batch.at_tokens(
            [row * count + place for place in self.places.of_tokens[row]] for row in batch.indices
        )
        tokens = (cells < rows * count).nonzero()[:, 0]
        sums = over_tokens(dense(values[tokens]), (cells[tokens], rows * count))
        return sums.unflatten(0, (rows, count))

    def site_of(self, node: Node) -> Site:
        """Return the site that holds a node."""
        return self.sites[int(self.experiment.graph.nodes.site[node.index])]

    @property
    def end(self) -> int:
        """The place of the scored tokens."""
        return self.places.names.index(END)

    @property
    def gap(self) -> float:
        """The metric on the clean prompts, less that on any corrupted ones."""
        return self.performance.clean - (self.performance.corrupted or 0)

    def scores(self, node: Node) -> Tensor:
        """Return the node's [place] scores."""
        return self.means["scores"][:, node.index]

    @cached_property
    def _place_of(self) -> Tensor:
        """[row, token], padded with -1."""
        rows = list(map(torch.tensor, self.places.of_tokens))
        return pad_sequence(rows, batch_first=True, padding_value=-1)

    @cached_property
    def _is_common(self) -> Tensor:
        places = torch.arange(len(self.places.names))
        return (self._place_of[..., None] == places).any(1).float().mean(0) >= 0.5

    def acts_at(self, node: Node) -> int:
        """Return the place with its largest score, of those that most rows have, or else `end`."""
        sizes = self.scores(node).abs() * self._is_common
        return int(sizes.argmax()) if sizes.any() else self.end

    def outputs(self, node: Node) -> Tensor:
        """Return a multiple of the node's [row, d_model] output where it acts, on a few rows."""
        site, model = self.site_of(node), self.experiment.model
        value = self.means[site.number][:, self.acts_at(node)].to(model.device)
        return site.by_node(value)[self.experiment.graph.nodes.place_in_site[node.index]]

    def direct_share(self, node: Node) -> float | None:
        """Return its share of the change in all nodes' direct effects, from ablated to clean."""
        if self.lead_fault or self.performance.problem:
            return None
        changes = self.means["direct change"]
        return float(changes[node.index] / changes.sum()) if changes.sum() > 0 else None

    @cached_property
    def _heads(self) -> dict[Head, Node]:
        """Those that are wanted, and any that write the answer."""
        writers = (node for node in self.nodes if abs(self.direct_share(node) or 0) >= LEAST_SHARE)
        return {(n.layer, n.head): n for n in (*self.wanted, *writers) if n.head is not None}

    def _queries(self, place: int) -> list[list[int]]:
        queries = []
        for row in self.places.of_tokens:
            own = [position for position, its in enumerate(row[:MOST_TOKENS]) if its == place]
            queries.append(own[:: -(-len(own) // QUERIES_PER_ROW) or 1])
        return queries

    @cached_property
    def _gazes(self) -> list[dict[Head, Gaze]]:
        prompts = [example.clean[:MOST_TOKENS] for example in self.experiment.examples]
        if any(len(example.clean) > MOST_TOKENS for example in self.experiment.examples):
            self.experiment.monitor.note(
                f"Attention is measured only within the first {MOST_TOKENS:,} tokens of a prompt."
            )
        queries = [self._queries(place) for place in range(len(self.places.names))]
        acting = {head: queries[self.acts_at(node)] for head, node in self._heads.items()}
        wanted = [acting, dict.fromkeys(self._heads, queries[self.end])]
        return gazes(self.experiment.model, prompts, wanted) if acting else [{}, {}]

    @cached_property
    def _repeats(self) -> dict[Head, Gaze]:
        return gazes_on_repeats(self.experiment.model, self._heads, self.experiment.seed)

    def gaze(self, node: Node, from_end: bool = False) -> Gaze | None:
        """Return a head's attention on the task: from where it acts, or from the scored tokens."""
        return None if node.head is None else self._gazes[from_end].get((node.layer, node.head))

    def gaze_on_repeats(self, node: Node) -> Gaze | None:
        """Return a head's attention from the second copy of some random tokens."""
        return None if node.head is None else self._repeats.get((node.layer, node.head))

    @cached_property
    def _mentions(self) -> list[Tensor]:
        """For the answer and for the foil, [read, key] True where the prompt has it."""
        examples, tokenizer = self.experiment.examples, self.experiment.model.tokenizer
        return [
            pad_sequence(
                [torch.tensor(read) for e in examples for read in mentions(e, tokenizer, foil)],
                batch_first=True,
            )[:, :MOST_TOKENS]
            for foil in (False, True)
        ]

    def attention_on_answer(self, node: Node, foil: bool = False) -> float | None:
        """Return the scored tokens' attention to the answer, or the foil, in the prompt."""
        if (gaze := self.gaze(node, from_end=True)) is None:
            return None
        sizes = [(len(example.clean), len(example.targets)) for example in self.experiment.examples]
        lengths, reads = torch.tensor(sizes).T
        return gaze.on(
            self._mentions[foil][(reads.cumsum(0) - lengths)[gaze.rows] + gaze.positions]
        )

    def attention(self, node: Node) -> dict[str, float] | None:
        """Return a head's mean attention to each place, from where it acts."""
        if (gaze := self.gaze(node)) is None:
            return None
        place_of = self._place_of[gaze.rows, : gaze.weights.shape[1]].clamp(min=0)
        sums = place_of.flatten().bincount(gaze.weights.flatten(), len(self.places.names))
        return self.places.by_name(sums / len(gaze.rows))

    def evidence(self, role: str, node: Node) -> Evidence | None:
        """Return the outcome of any installed role's test. Each is run once for a node."""
        if (role, node.index) not in self._evidence:
            self._evidence[role, node.index] = registry().find(Role, role).load()(self, node)
        return self._evidence[role, node.index]
