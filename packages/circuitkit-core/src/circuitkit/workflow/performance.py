"""How well the whole model does a task, and whether there is an effect to explain."""

from collections import Counter
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from circuitkit.data.example import Example
from circuitkit.data.sample import Sample, independent_groups
from circuitkit.engine.batch import Batch
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readout import Readout
from circuitkit.workflow.uncertainty import mean_and_margin

LEAST_PROBABILITY = 1e-3
HOPELESS_ACCURACY = 0.2
"""Below this the model is wrong on nearly every row, and faithfulness to it means nothing."""
RELIABLE_ACCURACY = 0.65
SELDOM_ON_TOP = 0.1
LEAST_FALL, LEAST_FALL_WITHOUT_FOIL = 0.2, 0.5
"""In nats. Any change to a prompt shifts the answer a little, and a template shifts all rows alike.
Against a foil, much of that shift cancels."""
DECISIVE_FALL = 1.0
"""In nats. A fall this large on every row is an effect, however few the rows are."""


@attrs.frozen(kw_only=True)
class Performance:
    """How well the whole model does a task on some rows."""

    metric: str
    clean: float
    """The metric's mean on the clean prompts."""
    corrupted: float | None
    accuracy: float | None
    """The share of rows whose answer beats its foil."""
    top_1: float
    """The share of rows whose answer is the likeliest token."""
    answer_probability: float
    flip_rate: float | None
    """The share of pairs, as they were before any choosing, on which the model prefers the answer
    on the clean prompt and the foil on the corrupted one."""
    predictions: list[str]
    """The tokens that are most often the likeliest."""
    problem: str | None
    """Why there is no effect to explain. Faithfulness is then undefined."""
    verdict: str
    """In one sentence, whether the model can do the task as posed."""


def answer_statistics(readout: Readout) -> Tensor:
    """Return four statistics for each example, as [4, example].

    They are the probability of the answer's least likely scored token; whether the answer beats the
    foil (NaN with none); whether it is the likeliest throughout; and the token that is likeliest at
    its weakest place.
    """
    targets, logits = readout.targets, readout.logits()[0]
    right, predicted = readout.right()[0], logits.argmax(-1)
    beats = torch.where(targets.wrong[:, 0] < 0, torch.nan, (right > readout.wrong()[0]).float())
    on_top = (targets.right == predicted[:, None]).any(-1)
    probability, owner = (right - logits.logsumexp(-1)).exp(), targets.example
    by_owner = probability.argsort(stable=True)
    by_owner = by_owner[owner[by_owner].argsort(stable=True)]
    weakest = by_owner[
        torch.searchsorted(owner, torch.arange(targets.examples, device=owner.device))
    ]
    wins, contests, misses = targets.per_example(
        torch.stack([beats.nan_to_num(), ~beats.isnan(), ~on_top])
    )
    return torch.stack([probability[weakest], wins / contests, misses == 0, predicted[weakest]])


def support(readout: Readout) -> Tensor:
    """[copy, read] In nats: the answer's log-odds against its foil, or else its log-probability."""
    has_foil = readout.targets.wrong[:, 0] >= 0
    if has_foil.all():
        return readout.right() - readout.wrong()
    return readout.right() - torch.where(has_foil, readout.wrong(), readout.logits().logsumexp(-1))


def _flips(clean: Readout, corrupted: Readout) -> Tensor:
    """[1, read] Whether the preference flips. With no foil, the token that gains most stands in."""
    leads = [run.right() - run.wrong() for run in (clean, corrupted)]
    lacks_foil = clean.targets.wrong[:, 0] < 0
    if lacks_foil.any():
        gainer = (corrupted.logits().softmax(-1) - clean.logits().softmax(-1))[0].argmax(-1)
        leads = [
            torch.where(lacks_foil, run.right() - run.pooled(gainer[:, None]), lead)
            for run, lead in zip((clean, corrupted), leads, strict=True)
        ]
    return (leads[0] > 0) & (leads[1] < 0)


@torch.no_grad()
def _falls_and_flips(experiment: Experiment, examples: Sequence[Example]) -> Tensor:
    """[2, example] How far the corruption lowers the answer's support, and whether it flips."""
    probe = experiment.but(examples=examples, metric=support)
    probe.cache.outputs.update(experiment.cache.outputs)

    def values(batch: Batch) -> Tensor:
        clean, corrupted = (probe.output(batch, name) for name in ("clean", "corrupted"))
        flips = _flips(batch.readout(clean), batch.readout(corrupted)).float()
        falls = batch.metric(clean) - batch.metric(corrupted)
        return torch.cat([falls, batch.targets.per_example(flips).clamp(max=1)])

    result = probe.per_example(values)
    experiment.cache.outputs.update(probe.cache.outputs)
    return result


def missing_effect(experiment: Experiment, sample: Sample, gaps: Tensor) -> str | None:
    """Return why there is no effect to explain, or None if there is one.

    Args:
        gaps: [example] The whole model's metric less the empty circuit's. Faithfulness divides by
            their mean. They cannot show an effect alone, because a foil may have been chosen for
            its rise, and a divergence is never negative.
    """
    falls = _falls_and_flips(experiment, sample.unchosen)[0] if experiment.paired else None
    return _missing_effect(sample, gaps, falls)


def _missing_effect(sample: Sample, gaps: Tensor, falls: Tensor | None) -> str | None:
    decisive = False
    if falls is not None:
        decisive = bool((falls > DECISIVE_FALL).all())
        fall, margin = mean_and_margin(falls, independent_groups(sample.unchosen))
        least = LEAST_FALL if sample.has_own_foils else LEAST_FALL_WITHOUT_FOIL
        if fall < -max(margin, least) or (falls < -DECISIVE_FALL).all():
            return f"the corrupted prompts raise the support for the answer, by {-fall:.2g} nats"
        if not fall > least:
            return f"the support for the answer falls by only {fall:z.2f} nats"
        if not decisive and not fall > margin:
            size = (
                f"{fall:.2g} ± {margin:.2g}" if margin < torch.inf else f"{fall:.2g}, on one pair"
            )
            return f"the fall in the support for the answer, {size}, cannot be told from zero"
    gap, margin = mean_and_margin(gaps, independent_groups(sample.examples))
    if not gap > max(0 if decisive or margin == torch.inf else margin, 1e-6):
        return f"the metric's gap, {gap:.2g} ± {margin:.2g}, is not clearly above zero"
    return None


def _inability(probability: float, accuracy: float | None, has_effect: bool) -> str | None:
    """Why the model is what fails, if it is."""
    if probability < LEAST_PROBABILITY:
        return f"it gives the answers a mean probability of {probability:.2g}"
    if accuracy is not None and accuracy < HOPELESS_ACCURACY:
        return f"it is wrong on nearly every row, and its answer beats the foil on {accuracy:.0%}"
    if accuracy is not None and accuracy < RELIABLE_ACCURACY and not has_effect:
        return f"its answer beats the foil on only {accuracy:.0%} of the rows"
    return None


def _doubt(accuracy: float | None, top_1: float, has_own_foils: bool) -> str | None:
    """Why the model is not to be relied on, though there is an effect to explain."""
    if accuracy is not None and accuracy < RELIABLE_ACCURACY:
        return f"its answer beats the foil on only {accuracy:.0%} of the rows"
    if not has_own_foils and top_1 < SELDOM_ON_TOP:
        return f"the answer is its likeliest token on only {top_1:.0%} of the rows"
    return None


@torch.no_grad()
def measure_performance(experiment: Experiment, metric: str, sample: Sample) -> Performance:
    """Measure an experiment that holds the sample's examples, and note what is amiss."""

    def values(batch: Batch) -> Tensor:
        hidden = experiment.output(batch, "clean")
        other = experiment.output(batch, "corrupted") if experiment.paired else hidden
        return torch.cat(
            [batch.metric(hidden), batch.metric(other), answer_statistics(batch.readout(hidden))]
        )

    clean, corrupted, probabilities, beats, on_top, predicted = experiment.per_example(values)
    commonest = Counter(predicted.long().tolist()).most_common(3)
    predictions = [experiment.model.tokenizer.decode([token]) for token, _ in commonest]
    instead = f"It most often predicts {', '.join(map(repr, predictions))}."
    probability, top_1 = float(probabilities.mean()), float(on_top.mean())
    accuracy = None if beats.isnan().all() else float(beats.nanmean())
    missing = flip_rate = None
    if experiment.paired:
        falls, flips = _falls_and_flips(experiment, sample.unchosen)
        missing, flip_rate = _missing_effect(sample, clean - corrupted, falls), float(flips.mean())
    problem, verdict = None, "The model can do this task as posed."
    misreading = sample.misreading
    if misreading and probability < misreading.most_probability and top_1 < SELDOM_ON_TOP:
        verdict = f"The answers may not be meant as text. {misreading.advice}"
        problem = (
            f"The answers, read as text, get a mean probability of {probability:.2g} from the "
            f"model. {instead} {misreading.advice} Until then, faithfulness is undefined."
        )
    elif inability := _inability(probability, accuracy, has_effect=not missing):
        advice = " Try a reply_prefix, or chat_template_mode: off." if sample.encoder.chat else ""
        verdict = "The model cannot do this task as posed."
        problem = (
            f"The model does not do this task as posed: {inability}. {instead} Faithfulness is "
            f"undefined.{advice}"
        )
    elif missing:
        verdict = "The corruption does not take the answer away, so there is nothing to explain."
        problem = (
            f"The corruption has no effect to explain: {missing}. Faithfulness is undefined. Use "
            "corrupted prompts on which the answer no longer holds, or more rows."
        )
    elif doubt := _doubt(accuracy, top_1, sample.has_own_foils):
        verdict = f"The model cannot do this task reliably: {doubt}. {instead}"
        experiment.monitor.note(verdict)
    if problem:
        experiment.monitor.note(problem)
    return Performance(
        metric=metric,
        clean=float(clean.mean()),
        corrupted=float(corrupted.mean()) if experiment.paired else None,
        accuracy=accuracy,
        top_1=top_1,
        answer_probability=probability,
        flip_rate=flip_rate,
        predictions=predictions,
        problem=problem,
        verdict=verdict,
    )
