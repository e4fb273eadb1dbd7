"""Faithfulness against size, as MIB measures it (Mueller et al., 2025)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from circuitkit import Estimate, Evaluation, Finding
from circuitkit_algos.options import Curve

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
MEMBERS_LISTED = 10_000
SEARCH_RESOLUTION = 0.03
"""The smallest faithful circuit is located to within this share of its size."""


def area(values: Tensor) -> Tensor:
    """Return the trapezoid area of [size, ...] values over FRACTIONS, with no point at zero."""
    return torch.trapezoid(values, values.new_tensor(FRACTIONS), dim=0)


def ranking_curve(evaluation: Evaluation, scores: Tensor) -> tuple[Tensor, list[int]]:
    """Return [size, 1 + resample] faithfulness, and each size once its dead ends are gone."""
    masks = evaluation.top(scores, [evaluation.size_at(fraction) for fraction in FRACTIONS])
    return evaluation.faithfulness(masks), (masks & evaluation.scored).sum(1).tolist()


def cpr_and_cmd(signed: Tensor, absolute: Tensor) -> tuple[Tensor, Tensor]:
    """Return MIB's two areas, from the [size, ...] curves by signed score and by magnitude."""
    return area(signed), area((1 - absolute).abs())


def _described(estimates: Iterable[Estimate]) -> dict[str, list[float]]:
    points = list(estimates)
    return {
        "faithfulness": [point.value for point in points],
        "low": [point.low for point in points],
        "high": [point.high for point in points],
    }


def _smallest(
    evaluation: Evaluation, scores: Tensor, low: int, high: int, target: float
) -> tuple[int, Estimate]:
    """Bisect between a size that falls short of `target` and one that reaches it."""

    def at(size: int) -> Tensor:
        return evaluation.faithfulness(evaluation.top(scores, [size]))[0]

    while high - low > max(1, SEARCH_RESOLUTION * high):
        middle = (low + high) // 2
        low, high = (low, middle) if at(middle)[0] >= target - 1e-9 else (middle, high)
    return high, Estimate.of(at(high))


def curve(evaluation: Evaluation, options: Curve) -> Finding:
    """Measure faithfulness at MIB's ten sizes, and find the smallest faithful circuit."""
    scores, target = evaluation.circuit.values, options.target_faithfulness
    graph, monitor = evaluation.circuit.graph, evaluation.experiment.monitor
    if torch.equal(scores, evaluation.circuit.mask.float()):
        return Finding({}, {"Curve": "undefined: this circuit is a selection with no scores"})
    if graph.names(torch.tensor([0])) == ["input"] and scores[0] < 0:
        monitor.note(
            "`input` has a negative score, so the signed ranking leaves it out and CPR is that of "
            "random."
        )
    sizes = [evaluation.size_at(fraction) for fraction in FRACTIONS]
    rankings = {
        "absolute": evaluation.circuit.ranking(),
        "signed": evaluation.circuit.ranking(signed=True),
    }
    details: dict[str, Any] = {"fractions": FRACTIONS, "sizes": sizes, "random": None}
    curves, crossing = {}, {}
    for name, ranking in rankings.items():
        curves[name], kept = ranking_curve(evaluation, ranking)
        details[name] = _described(map(Estimate.of, curves[name])) | {"kept": kept}
        crossing[name] = int((curves[name][:, 0] >= target - 1e-9).nonzero()[0])
    cpr, cmd = map(Estimate.of, cpr_and_cmd(curves["signed"], curves["absolute"]))
    lines = {
        "CPR (over 1 is overshoot)": str(cpr),
        "CMD (0 is best)": str(cmd),
    }
    if options.n_random_rankings:
        draws = evaluation.random_scores(options.n_random_rankings)
        random = torch.stack([ranking_curve(evaluation, draw)[0] for draw in draws], 1)
        means = (float(values[:, 0].mean()) for values in cpr_and_cmd(random, random))
        areas = dict(zip(("cpr", "cmd"), means, strict=True))
        details["random"] = _described(map(Estimate.over_draws, random)) | areas
        lines[f"Random rankings ({options.n_random_rankings})"] = (
            f"CPR {areas['cpr']:.3f}, CMD {areas['cmd']:.3f}"
        )
    found = {
        name: _smallest(
            evaluation, rankings[name], sizes[step - 1] if step else 0, sizes[step], target
        )
        for name, step in crossing.items()
        if step == min(crossing.values())
    }
    best = min(found, key=lambda name: found[name][0])
    size, reached = found[best]
    members = evaluation.top(rankings[best], [size])[0]
    measured = int((members & evaluation.scored).sum())
    pruned = f" (the top {size:,}, less dead ends)" if measured < size else ""
    lines[f"Smallest to reach {target:.0%}"] = (
        f"{measured:,} of {sizes[-1]:,} {graph.noun}{pruned} by {best} score, chosen on these "
        f"rows: {reached.value:.3f}"
    )
    smallest = {"target": target, "size": size, "kept": measured, "ranking": best}
    smallest["faithfulness"] = reached
    if size <= MEMBERS_LISTED:
        smallest["components"] = graph.names(members)
    return Finding({"cpr": cpr, "cmd": cmd, "curve": details, "smallest_faithful": smallest}, lines)
