"""Describe components that are one number times one direction, such as neurons."""

from typing import Any

import torch
from torch import Tensor

from circuitkit import Batch, Graph
from circuitkit.data.sample import Sample
from circuitkit.engine.attribution.units import over_tokens
from circuitkit.engine.checks import check_experiment
from circuitkit.engine.space import Scalar
from circuitkit_algos.explanation import wording
from circuitkit_algos.explanation.lead import Lead, favoured_tokens
from circuitkit_algos.explanation.study import Study, scores_by_place

ROWS_LISTED = 5


def _activity(study: Study, batch: Batch, indices: list[int]) -> dict[str, Any]:
    """Their peaks on each row, and sums over the batch."""
    scalars: list[Any] = [batch.graph.scalar(batch, index) for index in indices]
    values, packing = torch.stack([scalar.values for scalar in scalars], 1), batch.plan.packing
    place_of = batch.at_tokens(study.places.of_tokens[i] for i in batch.indices)
    # The first token is alike in every row, and its activations are often huge.
    is_candidate = (packing.positions > 0) | (place_of == study.end)
    rows = values.masked_fill(~is_candidate[:, None], -torch.inf).split(
        packing.prompt_of.bincount().tolist()
    )
    direct = torch.zeros(len(scalars))
    if not study.lead_fault:
        lead = Lead(batch)
        outputs = ((s.values[lead.reads, None] * s.direction, s.site) for s in scalars)
        direct = torch.stack([lead.effect(*output) for output in outputs])
    return {
        "peaks": torch.stack([row.amax(0) for row in rows]).cpu(),
        "positions": torch.stack([row.argmax(0) for row in rows]).cpu(),
        "by place": over_tokens(values, (place_of, len(study.places.names))).cpu(),
        "direct": direct.cpu(),
        "scalars": scalars,
    }


def _exciting_rows(
    sample: Sample, rows: list[int], peaks: Tensor, positions: Tensor
) -> list[dict[str, Any]]:
    listed = []
    for index in peaks.argsort(descending=True, stable=True)[:ROWS_LISTED].tolist():
        row, tokens = sample.rows[rows[index]], sample.examples[rows[index]].clean
        token = sample.encoder.tokenizer.decode([tokens[positions[index]]])
        listed.append(
            {
                "line": row.line,
                "prompt": row.prompt,
                "token": token,
                "activation": float(peaks[index]),
            }
        )
    return listed


def describe_scalars(
    study: Study, sample: Sample, graph: Graph, indices: list[int]
) -> dict[str, dict[str, Any]]:
    """Return an entry for each of these components that is a `Scalar`, by its name."""
    experiment, count = study.experiment.at(graph).but(reuse=False), len(sample.rows)
    check_experiment(experiment)
    probe = experiment.batch([0])
    indices = [index for index in indices if experiment.graph.scalar(probe, index)]
    if not indices:
        return {}
    stage = f"Explaining {graph.noun}"
    scores = experiment.total(lambda b: scores_by_place(b, study.places, 1)[:, indices], stage)
    batches = list(experiment.but(everywhere=True).every(lambda b: _activity(study, b, indices)))
    rows = [row for own, _ in batches for row in own]
    peaks, positions = (torch.cat([each[k] for _, each in batches]) for k in ("peaks", "positions"))
    by_place, direct = (
        torch.stack([each[k] for _, each in batches]).sum(0) for k in ("by place", "direct")
    )
    places = [int(own.abs().argmax()) if own.any() else study.end for own in scores.T]
    scalars: list[Scalar] = batches[0][1]["scalars"]
    tokens: list[dict[str, Any]] = [{"promotes": [], "suppresses": []}] * len(indices)
    if not study.lead_fault:  # for the sign that each has where it acts
        signs = [-1 if by_place[place, i] < 0 else 1 for i, place in enumerate(places)]
        outputs = [
            (sign * s.direction[None], s.site) for sign, s in zip(signs, scalars, strict=True)
        ]
        tokens = favoured_tokens(experiment.model, outputs)
    entries = {}
    for i, name in enumerate(graph.names(torch.tensor(indices))):
        own, place = scores[:, i] / count, study.places.names[places[i]]
        exciting = _exciting_rows(sample, rows, peaks[:, i], positions[:, i])
        acting = wording.acting(study, float(own.sum()), place) if own.any() else "has no effect"
        entries[name] = {
            "sentence": f"{name} {acting}, and is most excited by {exciting[0]['token']!r}.",
            "score": float(own.sum()),
            "acts_at": place,
            "positions": study.places.by_name(own),
            "direct_effect": None if study.lead_fault else float(direct[i]) / count,
            **tokens[i],
            "rows": exciting,
            "roles": [],
            "evidence": {},
        }
    return entries
