"""`circuitkit.generate`: text under a circuit or an ablation, beside the plain model's."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import torch
from torch import Tensor

from circuitkit import Experiment, Graph, InputError, Masks, Model, Monitor, Runs, Walk, graph_at
from circuitkit.config.conversion import converter
from circuitkit.config.document import from_keywords
from circuitkit.config.names import Names, split_names
from circuitkit.data.task import PROMPT_FORMAT
from circuitkit.engine.constants import Constants
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.workflow.by_hand import level_of
from circuitkit.workflow.one_prompt import means_experiment, prompt_example, prompt_experiment
from circuitkit.workflow.plans.tasks import TaskLike
from circuitkit_algos.continuation import Continuation, side_by_side
from circuitkit_algos.options import Posing, Sampling
from circuitkit_algos.setting import CircuitLike, Setting, take_model_keys
from circuitkit_algos.steering.vector import SteeringVector

NAMED = 8


@attrs.frozen(kw_only=True, repr=False)
class Generation:
    """A prompt's continuation by the plain model, and by the changed one."""

    prompt: str
    change: str
    """What was done to the model, in words."""
    plain: Continuation
    changed: Continuation

    def __repr__(self) -> str:
        texts = {"Prompt": self.prompt, "Plain": self.plain.text, self.change: self.changed.text}
        return "\n".join(f"{label}: {text!r}" for label, text in texts.items())


@attrs.frozen
class _Change:
    """A factor for each component, between its ablation value at 0 and its own at 1."""

    graph: Graph
    factors: Tensor
    words: str
    takes_means: bool
    zeroed_nodes: Tensor | None = None
    """[node] True for those whose ablation value is zero, though others take their means."""


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:NAMED]) + ", …" * (len(names) > NAMED)


def _by_name(model: Model, mean: tuple[str, ...], factors: dict[str, float]) -> _Change:
    names = (*mean, *factors)
    graph = graph_at(level_of(names, model), model.shape)
    values, is_averaged = torch.ones(graph.size), graph.find(mean)
    is_scaled = graph.find(tuple(factors))
    zeroed_nodes = graph.per_node(is_scaled.float()) > 0
    if (clash := zeroed_nodes & (graph.per_node(is_averaged.float()) > 0)).any():
        name = graph.nodes.names[int(clash.nonzero()[0])]
        raise InputError(f"{name} cannot take its mean and also be zeroed or scaled")
    for name, factor in factors.items():
        values[graph.find(name)] = factor
    values[is_averaged] = 0
    groups = {"at the mean": mean} | {
        f"× {factor:g}" if factor else "at zero": tuple(n for n in factors if factors[n] == factor)
        for factor in factors.values()
    }
    words = "; ".join(f"{_listed(own)} {what}" for what, own in groups.items() if own)
    return _Change(graph, values, words, bool(mean), zeroed_nodes)


def _factors(zero: Names, scale: Mapping[Any, Any]) -> dict[str, float]:
    factors = dict.fromkeys(split_names(zero), 0.0)
    for names, typed in scale.items():
        if twice := factors.keys() & set(split_names(names)):
            raise InputError(f"{min(twice)} is given two factors; zero it or scale it, once")
        try:
            factors |= dict.fromkeys(split_names(names), converter.structure(typed, float))
        except ValueError as error:
            raise InputError(f"The factor for {names}: {error}") from None
    return factors


def _constants(change: _Change, means: Experiment | None) -> Constants | None:
    """The means, with zeros for the nodes that are zeroed or scaled."""
    if means is None or change.zeroed_nodes is None:
        return means.constants if means else None
    nodes, own = change.graph.nodes, means.constants
    widths = nodes.widths(means.graph.records_neurons)
    kept = (~change.zeroed_nodes).repeat_interleave(widths).to(own.model.device)
    parts = zip(own.tables, kept.split([table.shape[1] for table in own.tables]), strict=True)
    return attrs.evolve(own, tables=[table * is_kept for table, is_kept in parts])


def _steered(
    prompt: str, model: Model, vector: SteeringVector, posing: Posing, sampling: Sampling
) -> Generation:
    if posing.coefficient is not None:
        vector = attrs.evolve(vector, coefficient=posing.coefficient)
    mode = {"chat_template_mode": posing.chat_template_mode} if posing.chat_template_mode else {}
    example = prompt_example(model, vector.prompt_format | mode, prompt)
    experiment = prompt_experiment(model, graph_at("node", model.shape), example)
    plain, changed = side_by_side(experiment, lambda _: vector.walk(), sampling)
    words = f"{_listed(tuple(vector.heads))} steered by {vector.coefficient:g}"
    return Generation(prompt=prompt, change=words, plain=plain, changed=changed)


@default_torch_modes()
def generate(
    prompt: str,
    circuit: CircuitLike | None = None,
    *,
    model: Any = None,
    zero: Names = (),
    mean: Names = (),
    scale: Mapping[Any, Any] | None = None,
    corrupted_prompt: str | None = None,
    intervention: Literal["patching", "mean", "zero"] | None = None,
    invert: bool = False,
    steering: str | os.PathLike[str] | None = None,
    coefficient: float | None = None,
    task: TaskLike | None = None,
    spans: Mapping[str, str] | None = None,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Generation:
    """Continue a prompt under a circuit, a steering vector or an ablation, and also plainly.

    Args:
        circuit: all outside it is ablated or, with `invert`, all in it.
        zero: names of components, as are `mean` and the keys of `scale`. They need a `model`.
        intervention: a circuit's ablation. By default it is patching from `corrupted_prompt`, if
            there is one, and else the mean.
        steering: the file of a steering vector, with its own `coefficient` unless one is given.
        task: whose prompts the means are taken over. By default, the circuit's own.
        spans: the prompt's, for a circuit by named spans.
        settings: `max_new_tokens`, `temperature`, `top_p`, `seed`, `chat_template_mode`, and the
            keys of a config's `model` section.
    """
    of_model = take_model_keys(settings, precision="float32")
    mode = settings.pop("chat_template_mode", None)
    posing = from_keywords(
        Posing, chat_template_mode=mode, intervention=intervention, coefficient=coefficient
    )
    sampling, factors = from_keywords(Sampling, **settings), _factors(zero, scale or {})
    averaged = split_names(mean)
    if (circuit is not None) + bool(factors or averaged) + (steering is not None) != 1:
        raise InputError(
            "Give a circuit, or a steering vector, or else a model and components to zero, mean "
            "or scale"
        )
    if steering is None and coefficient is not None:
        raise InputError("A coefficient goes with a steering vector")
    if circuit is None and (corrupted_prompt or intervention or invert):
        raise InputError("A corrupted prompt, an intervention and `invert` go with a circuit")
    ablation = posing.intervention or ("mean" if corrupted_prompt is None else "patching")
    if (ablation == "patching") != (corrupted_prompt is not None):
        raise InputError("Patching needs a corrupted prompt, and no other intervention takes one")
    if steering is not None:
        vector = SteeringVector.load(steering)
        if task is not None or spans:
            raise InputError("A steering vector takes no task and no spans")
        if model is None:
            of_model = vector.model | of_model
            model = of_model.pop("name")
        engine = Setting.load(None, model, None, tokenizer, monitor, **of_model).bench.model
        vector.check_fit(engine, of_model.get("allow_other_weights", False))
        return _steered(prompt, engine, vector, posing, sampling)
    setting = Setting.load(circuit, model, task, tokenizer, monitor, **of_model)
    engine, found, monitor = setting.bench.model, setting.circuit, setting.bench.monitor
    if found is None:
        change, prompt_format = _by_name(engine, averaged, factors), {}
    else:
        kept = found.graph.without_dead_ends(found.mask)
        kept = ~(kept & found.graph.in_scope(found.selection.scope)) if invert else kept
        how = {"patching": "patched", "mean": "at the mean", "zero": "at zero"}[ablation]
        words = f"The circuit {how}" if invert else f"The circuit alone, the rest {how}"
        change = _Change(found.graph, kept.float(), words, ablation == "mean")
        prompt_format = dict(found.provenance.prompt_format)
    if setting.given_task:
        prompt_format = {key: getattr(setting.task, key) for key in PROMPT_FORMAT}
    if posing.chat_template_mode:
        prompt_format["chat_template_mode"] = posing.chat_template_mode
    example = prompt_example(engine, prompt_format, prompt, corrupted_prompt, spans)
    means = None
    if change.takes_means:
        means = means_experiment(engine, change.graph, setting.task, monitor)
    experiment = prompt_experiment(engine, change.graph, example, means).but(monitor=monitor)
    constants = _constants(change, means)

    def walk_of(step: Runs) -> Walk:
        masks = Masks(change.factors[None, None], step.plan.packing.prompt_of, "trace")
        return experiment.graph.masking(step, masks)

    plain, changed = side_by_side(experiment, walk_of, sampling, constants)
    return Generation(prompt=prompt, change=change.words, plain=plain, changed=changed)
