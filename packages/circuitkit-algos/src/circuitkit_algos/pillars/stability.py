"""Would other rows have given the same circuit?"""

import itertools
import statistics

import torch
from torch import Tensor

from circuitkit import Evaluation, Finding
from circuitkit_algos.options import Stability


def ranks(values: Tensor) -> Tensor:
    """Tied values share their mean rank."""
    _, group, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - (counts - 1) / 2)[group]


def _spread(values: list[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(values), "deviation": statistics.pstdev(values)}


def stability(evaluation: Evaluation, options: Stability) -> Finding:
    circuit, runs = evaluation.circuit, options.n_stability_runs
    scores, rows = evaluation.rediscover(runs)
    graph, selectable = circuit.graph, evaluation.selectable
    # What is always kept would count as agreement.
    circuits = [circuit.rescored(run) for run in scores]
    kept = [other.mask & selectable for other in circuits]
    share = float(kept[0].sum() / selectable.sum())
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
    return Finding({"stability": values}, {f"Stability, {runs} runs on {rows:,} rows each": text})
