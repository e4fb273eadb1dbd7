"""The `steer` application: add the difference between two sets of texts at the circuit's heads."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Experiment, InputError, Job, Model, Outcome, Readout, graph_at
from circuitkit.config.conversion import to_plain
from circuitkit.data.task import PROMPT_FORMAT
from circuitkit.engine.checks import check_experiment
from circuitkit.storage.files import json_bytes
from circuitkit.workflow.one_prompt import prompt_examples, prompt_experiment
from circuitkit_algos.applying.baselines import GUIDES
from circuitkit_algos.applying.general_text import (
    Passage,
    check_text,
    effects_of,
    general_text,
    loss,
)
from circuitkit_algos.applying.options import Guide, Steer
from circuitkit_algos.applying.weight_parts import check_circuit
from circuitkit_algos.continuation import side_by_side
from circuitkit_algos.options import Sampling
from circuitkit_algos.steering.leaning import Leaning
from circuitkit_algos.steering.texts import read_texts
from circuitkit_algos.steering.vector import SteeringVector

PLACES: dict[Guide, str] = {
    "circuit": "The circuit's heads",
    "none": "Every head",
    "random": "Random heads",
}
CONTINUED = 3
CURVE_PASSAGES = 8


def check(model: Model, options: Steer) -> None:
    """Refuse now the options that would fail after the work."""
    read_texts(options)
    check_text(model, options.text)


def _circuit_heads(job: Job, options: Steer) -> Tensor:
    """Their numbers among the nodes, strongest first."""
    circuit, nodes = job.circuit, job.circuit.graph.nodes
    if options.heads:
        is_chosen = graph_at("node", job.model.shape).find(options.heads)
        if others := list(itertools.compress(nodes.names, is_chosen & ~nodes.is_head)):
            raise InputError(f"heads: {others[0]} is not a head")
        return is_chosen.nonzero()[:, 0]
    if not circuit.has_scores and (options.top or options.threshold):
        raise InputError("top and threshold go by scores, and this circuit has none; name `heads`")
    strength = circuit.graph.per_node(circuit.values).abs().nan_to_num(0)
    is_chosen = nodes.is_head & circuit.kept_nodes() & (strength >= options.threshold)
    if not is_chosen.any():
        why = f"none reaches {options.threshold:g}" if options.threshold else "it keeps none"
        raise InputError(f"The circuit has no head to steer: {why}")
    order = strength.argsort(descending=True, stable=True)
    return order[is_chosen[order]][: options.top]


def _heads(job: Job, options: Steer, guide: Guide) -> Tensor:
    own, every = _circuit_heads(job, options), job.circuit.graph.nodes.is_head.nonzero()[:, 0]
    draws = torch.Generator().manual_seed(job.seed if options.seed is None else options.seed)
    drawn = every[torch.randperm(len(every), generator=draws)[: len(own)]]
    return {"circuit": own, "none": every, "random": drawn}[guide]


def _mean_heads(texts: Experiment, options: Steer) -> Tensor:
    """The mean over texts of all the layers' heads' outputs, end to end."""

    def total(batch: Batch) -> Tensor:
        packing = batch.plan.packing
        heads = torch.cat(batch.clean.values[1::2], 1)
        if options.tokens == "last":
            return heads[packing.reads].sum(0)
        # The first token is where attention rests, and says nothing of the text.
        counts = (packing.positions > 0).float()
        lengths = counts.new_zeros(len(batch.examples)).index_add(0, packing.prompt_of, counts)
        return counts / lengths.clamp(min=1)[packing.prompt_of] @ heads

    return texts.total(total, "Taking means") / len(texts.examples)


class _Study:
    """Both sets of texts, posed to the job's model."""

    def __init__(self, job: Job, options: Steer) -> None:
        self.job, self.options = job, options
        self.prompt_format = to_plain({key: getattr(job.task, key) for key in PROMPT_FORMAT})
        self.source, target = read_texts(options)
        fitting = self.posed(self.source.fitting), self.posed(target.fitting)
        self.difference = _mean_heads(fitting[1], options) - _mean_heads(fitting[0], options)
        self.leaning, self.judged = Leaning.between(*fitting), self.posed(self.source.held_out)
        self.ends = self.leaning.of(self.judged), self.leaning.of(self.posed(target.held_out))
        """The plain model's leans on the held-out texts of the source and of the target."""

    def posed(self, texts: Sequence[str]) -> Experiment:
        """Return the experiment on some texts."""
        model, monitor = self.job.model, self.job.monitor
        examples = prompt_examples(model, self.prompt_format, texts)
        experiment = Experiment(model, examples, Readout.right, everywhere=True, monitor=monitor)
        check_experiment(experiment)
        return experiment.but(batch_size=self.options.batch_size)

    def _model_keys(self) -> dict[str, Any]:
        name, found_with = self.job.original.name, self.job.circuit.provenance.found_with
        if name != self.job.circuit.model_name:
            return {"name": name}
        return {"name": name, "revision": found_with.revision, "adapter": found_with.adapter}

    def vector(self, guide: Guide) -> SteeringVector:
        """Return the difference at some heads. Others' is scaled to the length of the circuit's."""
        job, heads = self.job, _heads(self.job, self.options, guide)
        nodes, model = graph_at("node", job.model.shape).nodes, job.model
        widths = nodes.widths(False) * nodes.is_head
        is_chosen = torch.isin(torch.arange(len(nodes)), heads).repeat_interleave(widths)
        by_site = (self.difference * is_chosen).split(
            [int(site.sum()) for site in widths.split(nodes.per_site)]
        )
        if not (pushes := {site: push.clone() for site, push in enumerate(by_site) if push.any()}):
            raise InputError(f"{PLACES[guide]} give the same outputs on both sets of texts")
        vector = SteeringVector(
            pushes=pushes,
            heads=[nodes.names[head] for head in heads.tolist()],
            coefficient=self.options.coefficient,
            model=self._model_keys(),
            model_fingerprint=None if job.is_changed else model.fingerprint,
            prompt_format=self.prompt_format,
        )
        if guide == "circuit":
            return vector
        scale = self.vector("circuit").length(model) / max(vector.length(model), 1e-30)
        return attrs.evolve(vector, pushes={site: scale * push for site, push in pushes.items()})

    def curve(self, vector: SteeringVector, passages: list[Passage]) -> list[dict[str, float]]:
        """Return the effect and the rise in loss at each strength."""
        source, target = self.ends
        start, was_source = float(source.mean()), source <= 0
        # With sets that are not told apart, there is no scale to measure an effect on.
        gap = float(target.mean()) - start if start <= 0 < target.mean() else math.nan
        plain, points = loss(self.job.model, passages), []
        for strength in sorted({*self.options.strengths, self.options.coefficient}):
            walk = attrs.evolve(vector, coefficient=strength).walk
            leans = self.leaning.of(self.judged, walk)
            points.append(
                {
                    "strength": strength,
                    "effect": (float(leans.mean()) - start) / gap,
                    "flipped": float((leans[was_source] > 0).float().mean()),
                    "rise_in_loss": loss(self.job.model, passages, walk) - plain,
                }
            )
        return points

    def continuations(self, vector: SteeringVector) -> list[dict[str, str]]:
        """Return what the plain model and the steered one write after a few prompts."""
        model, options, written = self.job.model, self.options, []
        prompts = [options.prompt] if options.prompt else self.source.held_out[:CONTINUED]
        for prompt, example in zip(prompts, self.posed(prompts).examples, strict=True):
            experiment = prompt_experiment(model, graph_at("node", model.shape), example)
            sampling = Sampling(max_new_tokens=options.max_new_tokens)
            plain, steered = side_by_side(experiment, lambda _: vector.walk(), sampling)
            written.append({"prompt": prompt, "plain": plain.text, "steered": steered.text})
        return written


def _lines(study: _Study, vector: SteeringVector, found: dict[str, Any]) -> dict[str, str]:
    options, (source, target) = study.options, study.ends
    unflipped = int((source <= 0).sum())
    named = ", ".join(vector.heads[: options.top_k]) + ", …" * (len(vector.heads) > options.top_k)
    lines = {
        "Guided by": GUIDES[options.guide],
        "Steered": f"{len(vector.heads):,} of the heads ({named}), by {vector.coefficient:g}",
        "Unsteered": f"{int((source > 0).sum())} of {len(source)} held-out source texts go on as "
        f"the target's do, and {int((target > 0).sum())} of {len(target)} target texts",
    }
    for guide, points in found["curves"].items():
        for point in points:
            effect = f"effect {point['effect']:.2f}, {point['flipped']:.0%} of {unflipped} flipped"
            if math.isnan(point["effect"]):
                effect = "effect undefined, as the next token does not tell the sets apart"
            label = f"{PLACES[guide]} × {point['strength']:g}"
            lines[label] = f"{effect}, loss {point['rise_in_loss']:+.3f}"
    for each in found["continuations"]:
        lines[f"After {each['prompt'][-60:]!r}"] = f"{each['plain']!r}, now {each['steered']!r}"
    return lines


@torch.no_grad()
def steer(job: Job, options: Steer) -> Outcome:
    """Build the vector, measure it over a range of strengths, and write some text with it."""
    check_circuit(job, "steer")
    if options.metric:
        job = attrs.evolve(job, task=attrs.evolve(job.task, metric=options.metric))
    _circuit_heads(job, options)  # a refusal comes before the work
    study, (_, held_out) = _Study(job, options), general_text(job, options.text, 0)
    guides = dict.fromkeys([options.guide, *(GUIDES if options.baselines else ())])
    vectors = {guide: study.vector(guide) for guide in guides}
    vector, passages = vectors[options.guide], held_out[:CURVE_PASSAGES]
    found = {
        "heads": vector.heads,
        "curves": {guide: study.curve(own, passages) for guide, own in vectors.items()},
        "continuations": study.continuations(vector),
    }
    steered = job.edited(vector.edit)
    return Outcome(
        model=steered,
        lines=_lines(study, vector, found),
        effects=effects_of(job, steered, held_out, options.text),
        values=found,
        files={"steering.pt": vector.as_bytes(), "steering.json": json_bytes(to_plain(found))},
    )
