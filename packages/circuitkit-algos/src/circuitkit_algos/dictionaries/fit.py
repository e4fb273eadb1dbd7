"""Refuse dictionaries that are not this model's. One at the wrong site still gives numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit import InputError, Model, Monitor, Runs
from circuitkit_algos.dictionaries.dictionary import Active, Dictionary
from circuitkit_algos.dictionaries.hooks import Hook, hook_fault, recorded, width_at


def check_places(model: Model, dictionaries: Sequence[Dictionary]) -> None:
    """Refuse a dictionary whose sites the model lacks, or has at another width."""
    model.require("stream", "dictionaries")
    for dictionary in dictionaries:
        widths = [
            dictionary.encoder.shape[1],
            *[dictionary.decoder.shape[2]] * len(dictionary.writes),
        ]
        for hook, width in zip((dictionary.reads, *dictionary.writes), widths, strict=True):
            fault = hook_fault(model, hook)
            if not fault and (own := width_at(model, hook)) != width:
                fault = f"its width there is {own:,}, and the dictionary's is {width:,}"
            if fault:
                raise InputError(f"'{dictionary.name}' does not fit {model.name}: {fault}")


def clean_activation(runs: Runs, hook: Hook) -> Tensor:
    """Return a [token, width] activation of a node-level batch's clean run."""
    return recorded(runs.model, hook, runs.clean.values, runs.clean_streams)


def errors(
    runs: Runs, dictionaries: Sequence[Dictionary], amounts: Sequence[Active]
) -> list[Tensor]:
    """Return for each the [token, width] clean activation at its first place, less all decoded."""
    left = {}
    for dictionary in dictionaries:
        own = dictionary.writes[0]
        left[own] = clean_activation(runs, own) - dictionary.rest(
            clean_activation(runs, dictionary.reads)
        )
    for dictionary, active in zip(dictionaries, amounts, strict=True):
        for place, hook in enumerate(dictionary.writes):
            left[hook] -= active.spread(dictionary.decoder[:, place])
    return list(left.values())


@torch.no_grad()
def check_variance(
    runs: Runs,
    dictionaries: Sequence[Dictionary],
    left: Sequence[Tensor],
    least: float,
    monitor: Monitor,
    text: str = "these prompts",
) -> dict[str, float]:
    """Return the share of variance that each explains, from its `errors`, or refuse a poor one.

    A prompt's first token is left out: it is huge, and dictionaries are seldom trained on it.
    """
    counted, shares = runs.plan.packing.positions > 0, {}
    if counted.sum() < 2:
        return {}
    for dictionary, error in zip(dictionaries, left, strict=True):
        wanted, error = clean_activation(runs, dictionary.writes[0])[counted], error[counted]
        if dictionary.centred:
            wanted, error = (each - each.mean(1, keepdim=True) for each in (wanted, error))
        variance = (wanted - wanted.mean(0)).square().sum()
        shares[dictionary.name] = float(1 - error.square().sum() / variance)
    worst = min(
        shares, key=lambda name: shares[name] if shares[name] == shares[name] else -torch.inf
    )
    if not shares[worst] >= least:
        raise InputError(
            f"The dictionary '{worst}' explains {shares[worst]:.0%} of the variance of its site on "
            f"{text}, so it is probably for another model or site. If it was trained on a "
            f"centred stream, set centred. To go on anyway, set least_variance_explained below "
            f"{shares[worst]:.2f}."
        )
    spread = " to ".join(dict.fromkeys(f"{f(shares.values()):.0%}" for f in (min, max)))
    monitor.note(f"The dictionaries explain {spread} of their sites' variance on {text}.")
    return shares
