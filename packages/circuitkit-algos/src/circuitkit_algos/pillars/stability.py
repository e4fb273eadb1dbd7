"""Would other rows have given the same circuit?"""

import itertools
import statistics

import torch
from torch import Tensor

from circuitkit import Circuit, Evaluation, Finding, InputError, Monitor
from circuitkit.data.sample import Draw
from circuitkit.workflow.circuit import request_for
from circuitkit.workflow.discovery import discovery_experiment, score_components
from circuitkit.workflow.rows import draw_rows, needs_spans
from circuitkit_algos.options import Stability


def ranks(values: Tensor) -> Tensor:
    """Tied values share their mean rank."""
    _, group, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - (counts - 1) / 2)[group]


def _spread(values: list[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(values), "deviation": statistics.pstdev(values)}


def _rediscover(evaluation: Evaluation, runs: int) -> tuple[list[Circuit], int]:
    """Circuits from `runs` sets of rows that have none in common, and the rows in each set."""
    request, model = request_for(evaluation.circuit), evaluation.experiment.model
    seed, quiet = request.settings.seed, Monitor(quiet=True)
    graph = evaluation.circuit.graph
    draw = Draw(runs * request.rows, seed + 1, needs_spans=needs_spans(graph))
    examples = draw_rows(request.task, model, draw, quiet).examples
    if not (size := len(examples) // runs):
        raise InputError(f"{runs} discoveries need {runs} rows, and the task has {len(examples)}")
    order = torch.randperm(size * runs, generator=torch.Generator().manual_seed(seed))
    circuits = []
    for run, part in enumerate(order.view(runs, size).tolist()):
        evaluation.experiment.monitor.progress(evaluation.stage, run / runs)
        experiment = discovery_experiment(request, model, [examples[i] for i in part], quiet)
        experiment = experiment.at(graph).but(seed=seed + 1 + run)
        scores = score_components(request, experiment)
        circuits.append(evaluation.circuit.rescored(scores, experiment))
    return circuits, size


def stability(evaluation: Evaluation, options: Stability) -> Finding:
    """Repeat discovery on other rows, and measure how far the circuits agree."""
    circuit, runs = evaluation.circuit, options.n_stability_runs
    circuits, rows = _rediscover(evaluation, runs)
    graph, selectable = circuit.graph, evaluation.selectable
    # What is always kept would count as agreement.
    kept = [other.mask & selectable for other in circuits]
    share = float(torch.stack(kept).sum() / runs / selectable.sum())
    correlations = (
        torch.stack([ranks(other.ranking()) for other in circuits]).corrcoef().nan_to_num()
    )
    pairs = list(itertools.combinations(range(runs), 2))
    overlaps = [(int((kept[a] & kept[b]).sum()), int((kept[a] | kept[b]).sum())) for a, b in pairs]
    spearman = _spread([float(correlations[pair]) for pair in pairs])
    jaccard = _spread([both / either if either else 1 for both, either in overlaps])
    always = int(torch.stack(kept).all(0).sum())
    values = {
        "runs": runs,
        "rows_per_run": rows,
        "spearman": spearman,
        "jaccard": jaccard,
        "dice": _spread([2 * both / (both + either) if either else 1 for both, either in overlaps]),
        "jaccard_by_chance": share / (2 - share),
        "kept_in_every_run": always,
    }
    text = (
        f"Spearman {spearman['mean']:.3f} ± {spearman['deviation']:.3f}, Jaccard "
        f"{jaccard['mean']:.3f} "
        f"± {jaccard['deviation']:.3f} (chance {share / (2 - share):.3f}); {always:,} {graph.noun} "
        "kept every time"
    )
    meaning = "How well discoveries on other rows agree in their ranks and members. 1 is best."
    label = f"Stability, {runs} runs on {rows:,} rows each"
    return Finding({"stability": values}, {label: (text, meaning)})
