"""`circuitkit.explain`."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from circuitkit import Circuit, InputError, Monitor, Role, graph_at
from circuitkit.config.conversion import to_plain
from circuitkit.config.document import from_keywords
from circuitkit.config.names import Names, split_names
from circuitkit.engine.positions import PositionedSpace
from circuitkit.models.kernels.products import default_torch_modes, dtype_name
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import shareable
from circuitkit.storage.keys import content_key, digest
from circuitkit.workflow.loading import model_difference
from circuitkit.workflow.performance import measure_performance
from circuitkit.workflow.plans.tasks import TaskLike
from circuitkit_algos.explanation.nodes import EXAMPLES, describe_nodes
from circuitkit_algos.explanation.result import Explanation
from circuitkit_algos.explanation.scalars import describe_scalars
from circuitkit_algos.explanation.study import Study
from circuitkit_algos.options import Explain
from circuitkit_algos.places import by_meaning
from circuitkit_algos.setting import CircuitLike, Setting, take_model_keys

FEWEST_ROWS, MOST_ROWS = 16, 64
MOST_ENTRIES = 5000


def _strongest(strengths: Tensor, allowed: Tensor, top: int, named: Tensor) -> list[int]:
    order = strengths.argsort(descending=True, stable=True)
    return list(
        dict.fromkeys([*order[allowed[order]][:top].tolist(), *named.nonzero()[:, 0].tolist()])
    )


def _wanted(circuit: Circuit, options: Explain) -> tuple[list[int], list[int]]:
    """The nodes to describe, and the components at the circuit's own level if they are scalars."""
    graph, nodes = circuit.graph, graph_at("node", circuit.graph.shape)
    kept = graph.without_dead_ends(circuit.mask) & graph.in_scope("both")
    strengths = circuit.values.abs() * kept
    by_node, is_kept = graph.per_node(strengths), circuit.kept_nodes() & nodes.in_scope("both")
    if isinstance(graph, PositionedSpace):
        strengths, kept = graph.by_position(strengths).sum(0), graph.by_position(kept).any(0)
        graph = graph.whole
    has_scalars = getattr(graph, "has_scalars", False)
    finer = [name for name in options.nodes if has_scalars and not len(nodes.named(name))]
    named = nodes.find([name for name in options.nodes if name not in finer])
    scalars = _strongest(strengths, kept, options.top, graph.find(finer)) if has_scalars else []
    return _strongest(by_node, is_kept, options.top, named), scalars


def _logit_lens(study: Study) -> list[dict[str, Any]]:
    if study.lead_fault:
        return []
    decode, layers = study.experiment.model.tokenizer.decode, []
    by_layer = zip(study.means["lens"].tolist(), torch.cat(study.lens_reads, -1), strict=True)
    for layer, (lead, (probabilities, ranks, tokens)) in enumerate(by_layer, -1):
        commonest = Counter(tokens.long().tolist()).most_common(3)
        layers.append(
            {
                "after": "input" if layer < 0 else f"layer {layer}",
                "lead": lead,
                "probability": float(probabilities.mean()),
                "median_rank": int(ranks.median()),
                "top_tokens": [decode([token]) for token, _ in commonest],
            }
        )
    return layers


def _direct_effects(study: Study) -> dict[str, Any] | None:
    if study.lead_fault:
        return None
    direct, biases, lead = (study.means[key] for key in ("direct", "biases", "lead"))
    return {
        "lead": float(lead),
        "nodes": dict(zip(study.experiment.graph.nodes.names, direct.tolist(), strict=True)),
        "biases": float(biases),
        "remainder": float(lead - direct.sum() - biases),
    }


@default_torch_modes()
@torch.no_grad()
def explain_in(setting: Setting, options: Explain) -> Explanation:
    """Explain the setting's circuit on its loaded model."""
    circuit, task, model = setting.circuit, setting.task, setting.bench.model
    assert circuit is not None
    nodes, scalars = _wanted(circuit, options)
    if len(nodes) + len(scalars) > MOST_ENTRIES:
        raise InputError(f"At most {MOST_ENTRIES:,} components can be explained at once")
    half = len(circuit.provenance.lines) // 2 or MOST_ROWS
    count = options.num_examples or min(max(half, FEWEST_ROWS), MOST_ROWS)
    experiment, sample = setting.experiment(count, options.seed)
    experiment = experiment.but(reuse=True)
    performance = measure_performance(experiment, task.metric, sample)
    places = by_meaning(sample.examples, model.tokenizer)
    study = Study(experiment, places, performance, nodes)
    if study.lead_fault:
        experiment.monitor.note(f"There are no direct effects or logit lens: {study.lead_fault}.")
    if not nodes:
        experiment.monitor.note("No head or MLP was chosen: the circuit has none, or `top` is 0.")
    entries = describe_nodes(study)
    if scalars:
        whole = getattr(circuit.graph, "whole", circuit.graph)
        entries |= describe_scalars(study, sample, whole, scalars)
    roles = {role.name: role.summary for role in registry().all(Role)}
    examples = [
        shown | {"places": [places.names[place] for place in row]}
        for shown, row in zip(sample.shown(EXAMPLES), places.of_tokens, strict=False)
    ]
    asked = circuit.fingerprint, sample.fingerprint, to_plain(options), task.metric, list(roles)
    results = {
        "nodes": entries,
        "logit_lens": _logit_lens(study),
        "direct_effects": _direct_effects(study),
        "roles": roles,
        "places": places.names,
        "examples": examples,
        "circuit": circuit.fingerprint,
        "request": digest([asked, model.fingerprint, str(model.asked_precision)]),
        "inputs": content_key([task, list(roles)]),
        "model": shareable(model.name),
        "model_difference": model_difference(circuit, model),
        "task": task.name,
        "precision": dtype_name(model.precision),
        "num_examples": len(sample.rows),
        "lines": [row.line for row in sample.rows],
        "performance": performance,
        "notes": experiment.monitor.notes,
    }
    return Explanation(circuit, to_plain(results))


def explain(
    circuit: CircuitLike,
    task: TaskLike | None = None,
    *,
    nodes: Names = (),
    model: Any = None,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Explanation:
    """Say what a circuit's strongest nodes do, on rows that discovery did not see.

    Args:
        circuit: a `Circuit` or its file.
        task: by default the circuit's own, as is `model`.
        nodes: names of others to explain too, in the circuit or not.
        settings: `top` (40), `num_examples`, `seed`, `allow_other_weights`, and the keys of a
            config's `model` section.
    """
    of_model = take_model_keys(settings)
    options = from_keywords(Explain, nodes=split_names(nodes), **settings)
    return explain_in(Setting.load(circuit, model, task, tokenizer, monitor, **of_model), options)
