"""Is the circuit closer to the model than others of its size?"""

import math

import torch
from torch import Tensor

from circuitkit import Estimate, Evaluation, Finding
from circuitkit.workflow.uncertainty import interval
from circuitkit_algos.options import Baselines

SIGNIFICANCE = 0.05


def describe_draws(values: Tensor) -> str:
    """Describe [draw, 1 + resample] values. The draws differ far more than resamples do."""
    draws = values[:, 0]
    return f"{draws.mean():z.3f} on average, from {draws.min():z.3f} to {draws.max():z.3f}"


def still_in_the_race(values: Tensor) -> Tensor:
    """Say which of [circuit, 1 + resample] values may yet be among the few that are nearest 1.

    The first circuit is treated as the others are until it has lost. So if it is one more random
    draw, it wins no more often than they do, and the test's level holds.
    """
    distances, winners = (1 - values).abs(), math.ceil(SIGNIFICANCE * len(values)) - 1
    last_winner = distances[:, 0].argsort(stable=True)[winners - 1]
    is_in = ~(interval(distances - distances[last_winner])[0] > 0)
    return is_in & is_in[0] & (is_in.sum() > winners)


def baselines(evaluation: Evaluation, options: Baselines) -> Finding:
    """Test the circuit against the hypothesis that it is one more random draw."""
    count = options.n_random_circuits
    by_weight = evaluation.experiment.graph.weight_sizes(evaluation.experiment.model)
    (magnitude,), _ = evaluation.rough_faithfulness(evaluation.same_size(by_weight)[None])
    masks = torch.stack(
        [evaluation.mask, *map(evaluation.same_size, evaluation.random_scores(count))]
    )
    values, rows = evaluation.rough_faithfulness(masks, is_open=still_in_the_race)
    own, random = evaluation.faithfulness(masks[:1])[0], values[1:]
    # Overshooting the model is no more faithful than falling short of it.
    distances = (1 - values[:, 0]).abs()
    as_close = int((distances[1:] <= distances[0] + 1e-6).sum())
    p_value = (1 + as_close) / (1 + count)
    better = p_value < SIGNIFICANCE
    comparison = {
        "circuit": Estimate.of(own),
        "random": Estimate.over_draws(random),
        "random_draws": random[:, 0].tolist(),
        "random_rows": rows[1:].tolist(),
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
