"""Faithfulness against size, as MIB measures it (Mueller et al., 2025)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from circuitkit import Estimate, Evaluation, Finding, Monitor
from circuitkit.config.conversion import to_plain
from circuitkit.config.selection import Selection
from circuitkit.data.sample import AllRowsSeen
from circuitkit.workflow.evaluation import MARGIN, within
from circuitkit.workflow.plans.tasks import UNNAMED
from circuitkit.workflow.selection import select_on_rows
from circuitkit_algos.faithful import FALLING_BACK
from circuitkit_algos.options import Curve

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
CMD_MARGIN = 0.005
"""The most that one size's interval adds to CMD's."""
MEMBERS_LISTED = 10_000


def area(values: Tensor) -> Tensor:
    """Return the trapezoid area of [size, ...] values over FRACTIONS, with no point at zero."""
    return torch.trapezoid(values, values.new_tensor(FRACTIONS), dim=0)


def ranking_curve(
    evaluation: Evaluation, scores: Tensor, for_cmd: bool = False
) -> tuple[Tensor, dict[str, list[int]]]:
    """Return [size, 1 + resample] faithfulness, and for each size its `kept` count and its `rows`.

    CMD is small, and noise only adds to it. So for it, the sizes that weigh most get more rows.
    """
    weights = area(torch.eye(len(FRACTIONS)))
    margins = (CMD_MARGIN / weights).clamp(max=MARGIN) if for_cmd else MARGIN
    masks = evaluation.top(scores, [evaluation.size_at(fraction) for fraction in FRACTIONS])
    values, rows = evaluation.rough_faithfulness(masks, is_open=lambda own: ~within(own, margins))
    return values, {"kept": (masks & evaluation.scored).sum(1).tolist(), "rows": rows.tolist()}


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


def _smallest_faithful(evaluation: Evaluation, target: float) -> Finding:
    """What `--faithfulness` selects. It is chosen on other rows than it is measured on."""
    circuit, label = evaluation.circuit, f"Smallest with --faithfulness {target:g}"
    wanted = Selection("faithful", {"faithfulness": target}, circuit.selection.scope)
    is_own_task = to_plain(evaluation.task) == circuit.provenance.found_with.task != UNNAMED
    if not (is_own_task and evaluation.held_out and circuit.selection == wanted):
        judged = frozenset(evaluation.sample.keys)
        model, quiet = evaluation.experiment.model, Monitor(quiet=True)
        try:
            circuit = select_on_rows(circuit, wanted, evaluation.task, model, quiet, judged)
        except AllRowsSeen:
            return Finding({}, {label: "not measured: the task has no other rows to choose it on"})
    if FALLING_BACK in circuit.selection.outcome:
        return Finding({}, {label: f"none: {circuit.selection.outcome.partition(FALLING_BACK)[0]}"})
    members = circuit.graph.without_dead_ends(circuit.mask)
    ranks = circuit.ranking().argsort(descending=True, stable=True).argsort()
    reached = Estimate.of(evaluation.faithfulness(members[None])[0])
    smallest: dict[str, Any] = {
        "target": target,
        "size": max(ranks[members & evaluation.selectable].tolist(), default=0) + 1,
        "kept": int(members.sum()),
        "ranking": "absolute",
        "faithfulness": reached,
    }
    if smallest["kept"] <= MEMBERS_LISTED:
        smallest["components"] = circuit.graph.names(members)
    text = f"{smallest['kept']:,} of {circuit.graph.size:,} {circuit.graph.noun}: {reached}"
    meaning = "The fewest of these scores' parts that are that faithful. Smaller is better."
    return Finding({"smallest_faithful": smallest}, {label: (text, meaning)})


def curve(evaluation: Evaluation, options: Curve) -> Finding:
    """Measure faithfulness at MIB's ten sizes, and find the smallest faithful circuit."""
    scores, target = evaluation.circuit.values, options.target_faithfulness
    graph, monitor = evaluation.circuit.graph, evaluation.experiment.monitor
    if not evaluation.circuit.has_scores:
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
    curves = {}
    for name, ranking in rankings.items():
        curves[name], counts = ranking_curve(evaluation, ranking, for_cmd=name == "absolute")
        details[name] = _described(map(Estimate.of, curves[name])) | counts
    cpr, cmd = map(Estimate.of, cpr_and_cmd(curves["signed"], curves["absolute"]))
    lines = {
        "Area under the curve (CPR)": (
            str(cpr),
            "Mean faithfulness over all sizes, most helpful parts first. Higher is better, but "
            "over 1 is overshoot.",
        ),
        "Distance from the model (CMD)": (
            str(cmd),
            "Its mean distance from 1 over all sizes, strongest parts first. 0 is best.",
        ),
    }
    if options.n_random_rankings:
        draws = evaluation.random_scores(options.n_random_rankings)
        random = torch.stack([ranking_curve(evaluation, draw)[0] for draw in draws], 1)
        means = (float(values[:, 0].mean()) for values in cpr_and_cmd(random, random))
        areas = dict(zip(("cpr", "cmd"), means, strict=True))
        details["random"] = _described(map(Estimate.over_draws, random)) | areas
        lines[f"Random rankings ({options.n_random_rankings})"] = (
            f"CPR {areas['cpr']:.3f}, CMD {areas['cmd']:.3f}",
            "The same two figures for parts taken in a random order.",
        )
    smallest = _smallest_faithful(evaluation, target) if target else Finding({}, {})
    values = {"cpr": cpr, "cmd": cmd, "curve": details}
    return Finding(values | smallest.values, {**lines, **smallest.lines})
