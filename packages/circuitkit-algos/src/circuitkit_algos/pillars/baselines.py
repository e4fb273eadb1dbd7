"""Is the circuit closer to the model than others of its size?"""

import torch
from torch import Tensor

from circuitkit import Estimate, Evaluation, Finding
from circuitkit_algos.options import Baselines

SIGNIFICANCE = 0.05


def describe_draws(values: Tensor) -> str:
    """Describe [draw, 1 + resample] values. The draws differ far more than resamples do."""
    draws = values[:, 0]
    return f"{draws.mean():z.3f} on average, from {draws.min():z.3f} to {draws.max():z.3f}"


def baselines(evaluation: Evaluation, options: Baselines) -> Finding:
    """Test the circuit against the hypothesis that it is one more random draw."""
    count = options.n_random_circuits
    by_weight = evaluation.experiment.graph.weight_sizes(evaluation.experiment.model)
    others = map(evaluation.same_size, (by_weight, *evaluation.random_scores(count)))
    values = evaluation.faithfulness(torch.stack([evaluation.mask, *others]))
    own, magnitude, random = values[0], values[1], values[2:]
    # Overshooting the model is no more faithful than falling short of it.
    as_close = int(((1 - random[:, 0]).abs() <= (1 - own[0]).abs() + 1e-6).sum())
    p_value = (1 + as_close) / (1 + count)
    better = p_value < SIGNIFICANCE
    comparison = {
        "circuit": Estimate.of(own),
        "random": Estimate.over_draws(random),
        "random_draws": random[:, 0].tolist(),
        "magnitude": Estimate.of(magnitude),
        "p_value": p_value,
        "better_than_random": better,
    }
    verdict = "better than random" if better else "not shown to be better than random"
    lines = {
        "Random circuits of its size": (
            describe_draws(random),
            "Their faithfulness. The circuit's own should be much nearer 1.",
        ),
        "Does it beat those random ones?": (
            f"{verdict}: {as_close} of {count} as close to 1, p = {p_value:.3f}",
            "p is the chance that a random circuit would do as well. Lower is better.",
        ),
        "Same size, chosen by weights alone": (
            str(comparison["magnitude"]),
            "The faithfulness of the parts with the largest weights, which it should beat too.",
        ),
    }
    return Finding({"baseline_comparison": comparison}, lines)
