"""Compare two circuits: what they share, and how each does on the other's task."""

import math
import os
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from circuitkit import (
    Circuit,
    Estimate,
    InputError,
    Monitor,
    Task,
    Workbench,
    get_task,
    graph_at,
    load_circuit,
)
from circuitkit.config.conversion import to_plain
from circuitkit.data.positions import OtherSpans
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.workflow.circuit import task_for
from circuitkit.workflow.loading import model_config_for, name_and_stock
from circuitkit.workflow.plans.flat import MODEL_KEYS
from circuitkit.workflow.plans.tasks import UNNAMED, TaskLike
from circuitkit_algos.formats.names import lacks_model
from circuitkit_algos.pillars.stability import ranks

NAMED = 12


@attrs.frozen(kw_only=True)
class Transferred:
    """One circuit on one of the two tasks."""

    circuit: str
    """`first` or `second`."""
    task: str
    faithfulness: Estimate | None = None
    row_error: Estimate | None = None
    note: str = ""


@attrs.frozen(kw_only=True, repr=False)
class Difference:
    """How two circuits differ. `input` is not counted, since every circuit needs it."""

    noun: str
    """What is compared: the circuits' components or, if those are not the same, their nodes."""
    size: int
    both: list[str]
    only_first: list[str]
    only_second: list[str]
    jaccard: float
    shared_by_chance: float
    """The mean overlap of two random circuits with as many components of each kind."""
    p_value: float
    """The chance that they would share as many."""
    spearman: float | None
    """Of the rankings that they are selected by. None if one has no scores."""
    faithfulness: list[Transferred]

    @property
    def lines(self) -> dict[str, str]:
        """Labelled results for people."""

        def listed(names: list[str]) -> str:
            more = f", and {len(names) - NAMED:,} more" * (len(names) > NAMED)
            return f"{len(names):,}" + f": {', '.join(names[:NAMED])}{more}" * bool(names)

        lines = {
            "Overlap": f"{len(self.both):,} of {self.size:,} {self.noun}, against "
            f"{self.shared_by_chance:,.1f} by chance (p = {self.p_value:.2g}); "
            f"Jaccard {self.jaccard:.3f}",
            "Rank agreement": "undefined: one has no scores"
            if self.spearman is None
            else f"Spearman {self.spearman:.3f}",
            "In both": listed(self.both),
            "Only in the first": listed(self.only_first),
            "Only in the second": listed(self.only_second),
        }
        for each in self.faithfulness:
            text = f"{each.faithfulness}; row error {each.row_error}" if each.faithfulness else ""
            label = f"Faithfulness of the {each.circuit} on {each.task}"
            lines[label] = "; ".join(filter(None, (text, each.note)))
        return lines

    def __repr__(self) -> str:
        return "\n".join(f"{label}: {text}" for label, text in self.lines.items())


def _opened(given: dict[str, Any], model: Any, **settings: Any) -> dict[str, Circuit]:
    """Files that may say nothing of their model are opened last, and take the other's."""
    circuits: dict[str, Circuit] = {}
    for which in sorted(given, key=lambda key: str(given[key]).endswith((".txt", ".yaml", ".yml"))):
        circuit = given[which]
        if not isinstance(circuit, Circuit):
            other = next(iter(circuits.values()), None)
            if other is not None and model is None and lacks_model(Path(circuit)):
                found, model = other.provenance.found_with, other.model_name or None
                own = {"revision": found.revision, "adapter": found.adapter, "task": found.task}
                settings |= {key: settings[key] or value for key, value in own.items()}
            circuit = load_circuit(circuit, model, **settings)
        circuits[which] = circuit
    return {which: circuits[which] for which in given}


def _by_node(circuit: Circuit) -> Circuit:
    graph = circuit.graph
    kept = circuit.kept_nodes()
    values = graph.per_node(circuit.values) if circuit.has_scores else kept.float()
    return Circuit(
        graph=graph_at("node", graph.shape), values=values, mask=kept, provenance=circuit.provenance
    )


def _overlap_chances(size: int, first: int, second: int) -> Tensor:
    """[shared] The hypergeometric probability that two random sets share that many."""

    def log_choose(n: int, k: Tensor) -> Tensor:
        return math.lgamma(n + 1) - torch.lgamma(k + 1) - torch.lgamma(n - k + 1)

    shared = torch.arange(min(first, second) + 1, dtype=torch.float64)
    return (log_choose(first, shared) + log_choose(size - first, second - shared)).softmax(0)


def _against_chance(kinds: list[Tensor], first: Tensor, second: Tensor) -> tuple[float, float]:
    """The mean overlap by chance, and the p-value of the one found. Each kind is drawn apart."""
    least, chances = 0, torch.ones(1, dtype=torch.float64)
    for kind in kinds:
        own = _overlap_chances(*(int(mask.sum()) for mask in (kind, first & kind, second & kind)))
        possible = own.nonzero()[:, 0]  # far from the mean, a large graph's chances are 0
        least += int(possible[0])
        chances = torch.from_numpy(np.convolve(chances, own[possible]))
    shared = least + torch.arange(len(chances))
    return float(chances @ shared.double()), min(
        1.0, float(chances[shared >= (first & second).sum()].sum())
    )


def _on_each_task(
    circuits: dict[str, Circuit],
    given: Task | None,
    model: Any,
    tokenizer: Any,
    monitor: Monitor,
    settings: dict[str, Any],
) -> list[Transferred]:
    """Each circuit runs on its own model, on rows that neither has seen."""
    options = {
        key: settings.pop(key, None) for key in ("num_examples", "seed", "allow_other_weights")
    }
    named = [circuit for circuit in circuits.values() if given or circuit.task]
    if not named:
        monitor.note("Neither circuit says its task, so give one with `task=` for faithfulness.")
        return []
    tasks = [task_for(circuit, given) for circuit in named]
    if given or (to_plain(tasks[0]) == to_plain(tasks[-1]) != UNNAMED):
        tasks = tasks[:1]
    labels = [task.name for task in tasks]
    if len(set(labels)) < len(labels):
        labels = [f"the {which}'s {name}" for which, name in zip(circuits, labels, strict=True)]
    seen = [key for circuit in circuits.values() for key in circuit.provenance.row_keys]
    results, bench, loaded = [], None, None
    for which, circuit in circuits.items():
        own, words = circuit.model_or(model, tokenizer)
        config = model_config_for(circuit, own, **settings)
        _, stock = name_and_stock(own)
        if bench is None or loaded != (config, id(stock)):
            bench, loaded = Workbench(config, monitor, stock, words), (config, id(stock))
        unseen = attrs.evolve(circuit, provenance=attrs.evolve(circuit.provenance, row_keys=seen))
        for label, task in zip(labels, tasks, strict=True):
            results.append(
                Transferred(circuit=which, task=label, **_judged(bench, unseen, task, options))
            )
    return results


def _judged(
    bench: Workbench, circuit: Circuit, task: Task, options: dict[str, Any]
) -> dict[str, Any]:
    """The figures of a `Transferred`."""
    try:
        evaluation = bench.evaluation(circuit, task=task, pillars="ablation", **options)
    except OtherSpans as error:
        return {"note": f"not measured. {error}"}
    if not evaluation.has_signal:
        return {"note": "undefined: there is no effect to explain"}
    mask = evaluation.mask[None]
    return {
        "faithfulness": Estimate.of(evaluation.faithfulness(mask)[0]),
        "row_error": Estimate.of(evaluation.row_error(mask)[0]),
        "note": "on rows that discovery saw" * (evaluation.held_out is False),
    }


@default_torch_modes()
def diff(
    first: Circuit | str | os.PathLike[str],
    second: Circuit | str | os.PathLike[str],
    *,
    evaluate: bool = True,
    task: TaskLike | None = None,
    model: Any = None,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Difference:
    """Compare two circuits of one model, or of two with the same shape.

    Args:
        first: a `Circuit` or its file, as is `second`. A list of names takes the other's model.
        evaluate: False leaves out faithfulness, and so loads no model.
        task: in place of the circuits' own tasks.
        settings: `num_examples`, `seed`, `allow_other_weights` and the keys of a config's `model`.
    """
    of_model = {key: settings.get(key) for key in MODEL_KEYS}
    circuits = _opened(
        {"first": first, "second": second}, model, task=task, tokenizer=tokenizer, **of_model
    )
    (a, b), monitor = circuits.values(), monitor or Monitor()
    if a.graph.nodes.names != b.graph.nodes.names:
        raise InputError(
            f"The circuits' models, '{a.model_name}' and '{b.model_name}', have different nodes"
        )
    if not a.graph.lines_up_with(b.graph):
        monitor.note("The circuits' components differ, so they are compared by node.")
        a, b = _by_node(a), _by_node(b)
    graph, counted = a.graph, a.graph.in_scope("both")
    in_a, in_b = (graph.without_dead_ends(circuit.mask) & counted for circuit in (a, b))
    by_chance, p_value = _against_chance(graph.kinds("both"), in_a, in_b)
    spearman = None
    if a.has_scores and b.has_scores:
        spearman = float(
            torch.stack([ranks(c.ranking()[counted]) for c in (a, b)]).corrcoef()[0, 1]
        )

    def names(circuit: Circuit, chosen: Tensor) -> list[str]:
        order = circuit.kept_indices()
        return graph.names(order[chosen[order]])

    given = None if task is None else get_task(task)
    return Difference(
        noun=graph.noun,
        size=int(counted.sum()),
        both=names(a, in_a & in_b),
        only_first=names(a, in_a & ~in_b),
        only_second=names(b, in_b & ~in_a),
        jaccard=float((in_a & in_b).sum() / (in_a | in_b).sum()) if (in_a | in_b).any() else 1.0,
        shared_by_chance=by_chance,
        p_value=p_value,
        spearman=spearman,
        faithfulness=_on_each_task(circuits, given, model, tokenizer, monitor, settings)
        if evaluate
        else [],
    )
