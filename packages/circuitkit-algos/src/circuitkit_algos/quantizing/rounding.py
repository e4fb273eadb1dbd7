"""Round weights to a symmetric grid, with each error fed to the inputs not yet rounded.

This is GPTQ (Frantar et al., 2023), with the busiest inputs first.
"""

import torch
from torch import Tensor

BLOCK = 64
"""Errors reach the inputs outside a block in one product, when it is done."""
CLIPS = tuple(1 - step / 16 for step in range(9))
"""The shares of a group's largest weight that its grid may reach to."""


def _nearest(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (weight / scales).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def best_scales(weight: Tensor, activity: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Return the [out, group] steps that round [out, group, member] weights with least error.

    Args:
        activity: [group, member] each input's mean square.
        dtype: in which the steps will be stored.
    """
    widest = weight.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 0.5)
    tried = torch.stack([widest * clip for clip in CLIPS]).to(dtype)
    tried = tried.clamp_min(torch.finfo(dtype).tiny).float()
    errors = [
        ((_nearest(weight, own, bits) * own - weight).square_() * activity).sum(2) for own in tried
    ]
    return tried[..., 0].gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def rounded(weight: Tensor, gram: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return the [out, in] whole numbers which, times [out, in] `scales`, best act as `weight`."""
    order = gram.diagonal().argsort(descending=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram[order][:, order].double()))
    feedback = torch.linalg.cholesky(inverse, upper=True)
    feedback = (feedback / feedback.diagonal()[:, None]).float()
    columns, steps = weight.T[order].contiguous(), scales.T[order].contiguous()
    levels = torch.empty_like(columns)
    for start in range(0, len(columns), BLOCK):
        end = min(start + BLOCK, len(columns))
        for index in range(start, end):
            levels[index] = _nearest(columns[index], steps[index], bits)
            error = columns[index].addcmul_(levels[index], steps[index], value=-1)
            columns[index + 1 : end].addr_(feedback[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(feedback[start:end, end:].T, columns[start:end], alpha=-1)
    return levels[order.argsort()].T
