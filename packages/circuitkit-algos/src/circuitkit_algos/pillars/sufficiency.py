"""How much of the model's effect the circuit carries alone, and how much is left without it."""

import torch

from circuitkit import Estimate, Evaluation, Finding
from circuitkit_algos.options import Ablation


def patching(evaluation: Evaluation, options: object) -> Finding:
    score = Estimate.of(evaluation.faithfulness(evaluation.mask[None])[0])
    return Finding({"patching_score": score}, {"Faithfulness, the rest patched": str(score)})


def ablation(evaluation: Evaluation, options: Ablation) -> Finding:
    """On the same scale as patching: 0 is the corrupted run, not the wholly ablated model."""
    name = options.eval_intervention
    score = Estimate.of(evaluation.faithfulness(evaluation.mask[None], name)[0])
    return Finding({"ablation_score": score}, {f"Faithfulness, the rest at {name}": str(score)})


def necessity(evaluation: Evaluation, options: object) -> Finding:
    """What was never up for selection stays: removing `input` would leave nothing, trivially."""
    circuit = evaluation.circuit
    selectable = torch.stack(circuit.graph.kinds(circuit.pruning.scope)).any(0) & evaluation.scored
    left = Estimate.of(evaluation.faithfulness(~(evaluation.mask & selectable)[None])[0])
    return Finding({"necessity_remaining": left}, {"Left without the circuit": str(left)})
