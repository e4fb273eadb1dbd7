"""How much of the model's effect the circuit carries alone, and how much is left without it."""

import torch

from circuitkit import Estimate, Evaluation, Finding
from circuitkit_algos.options import Ablation
from circuitkit_algos.pillars.baselines import describe_draws

NECESSITY_CONTROLS = 3


def _closeness(evaluation: Evaluation) -> Finding:
    """What a mean can hide: how far single rows are off, and the rest of the distribution."""
    masks = evaluation.mask, torch.zeros_like(evaluation.mask)
    own, empty = (evaluation.resampled_means(evaluation.distances(mask)) for mask in masks)
    kl, agreement = Estimate.of(own[0].clamp(min=0)), Estimate.of(own[1].clamp(0, 1))
    error = Estimate.of(evaluation.row_error(evaluation.mask[None])[0].clamp(min=0))
    values = {"row_error": error, "kl_divergence": kl, "top_token_agreement": agreement}
    values_empty = {"kl_empty": float(empty[0, 0]), "top_token_empty": float(empty[1, 0])}
    lines = {
        "Row error (0 is best)": (
            str(error),
            "How far a single row is from the whole model, which a mean can hide.",
        ),
        "KL from the model": (
            f"{kl}; with an empty circuit, {empty[0, 0]:.3f}",
            "How much the whole next-token distribution differs, in nats. Lower is better.",
        ),
        "Same top token as the model": (
            f"{agreement}; with an empty circuit, {empty[1, 0]:.3f}",
            "How often both find the same token likeliest. Higher is better.",
        ),
    }
    return Finding(values | values_empty, lines)


def patching(evaluation: Evaluation, options: object) -> Finding:
    """Measure faithfulness with all outside the circuit patched from the corrupted prompts."""
    closeness = _closeness(evaluation)
    score = Estimate.of(evaluation.faithfulness(evaluation.mask[None])[0])
    meaning = "The share of the model's effect that the circuit gives alone. Nearer 1 is better."
    return Finding(
        {"patching_score": score} | closeness.values,
        {"Faithfulness, the rest patched": (str(score), meaning), **closeness.lines},
    )


def ablation(evaluation: Evaluation, options: Ablation) -> Finding:
    """Measure faithfulness with all outside the circuit zeroed or averaged.

    It is on patching's scale, where 0 is the corrupted run. A model with no preference at all lies
    between that and the clean run, so the empty circuit's score is given too.
    """
    name, masks = options.eval_intervention, torch.stack([evaluation.mask, ~evaluation.selectable])
    score, empty = map(Estimate.of, evaluation.rough_faithfulness(masks, name)[0])
    line = f"{score}; with an empty circuit, {empty.value:z.3f}"
    meaning = "A harsher test: the rest is wiped out, not swapped. Nearer 1 is better."
    # With pairs, `patching` gives these.
    closeness = Finding({}, {}) if evaluation.experiment.paired else _closeness(evaluation)
    return Finding(
        {"ablation_score": score, "ablation_empty": empty} | closeness.values,
        {f"Faithfulness, the rest at {name}": (line, meaning), **closeness.lines},
    )


def necessity(evaluation: Evaluation, options: object) -> Finding:
    """Removing enough of anything breaks a model, so random circuits are removed too."""
    random = map(evaluation.same_size, evaluation.random_scores(NECESSITY_CONTROLS))
    left, _ = evaluation.rough_faithfulness(
        ~(torch.stack([evaluation.mask, *random]) & evaluation.selectable)
    )
    own, control = Estimate.of(left[0]), Estimate.over_draws(left[1:])
    line = f"{own}; with a random one removed, {describe_draws(left[1:])}"
    meaning = "Near 0 means that the model cannot do the task without it. Lower is better."
    return Finding(
        {"necessity_remaining": own, "necessity_random": control},
        {"Effect left with the circuit removed": (line, meaning)},
    )
