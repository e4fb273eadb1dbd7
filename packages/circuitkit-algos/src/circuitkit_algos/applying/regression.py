"""Ridge regression from a projection's inputs, and which of those inputs it can best do without."""

import attrs
import torch
from torch import Tensor

from circuitkit.models.kernels.products import product

RIDGE = 2.0
"""The pull towards the original weights. It is as strong as this many tokens for each input would
be if they all asked for no change, so it fades as more text is fitted on."""
LEAST_RIDGE = 1e-3
"""As a share of each input's mean square. Below it, float32 may fail to factor the Gram matrix."""
SILENT_INPUT = 1e-3
"""An input that never fires is damped as if it had this share of the usual mean square."""
ROUNDS = 16
"""Inputs are chosen in this many rounds. Of two that are alike, each is cheap until one is gone."""


@attrs.frozen
class Fit:
    """The equations for the change to a projection's weights that best predicts its errors."""

    gram: Tensor
    """[in, in] with the ridge on its diagonal."""
    cross: Tensor
    """[out, in]"""
    input_mean: Tensor
    error_mean: Tensor

    def change(self, weight: Tensor, kept: Tensor) -> Tensor:
        """Return the [out, in] change that zeroes all of `weight` but the `kept` inputs."""
        change = -weight * ~kept
        wanted = self.cross[:, kept] - change[:, ~kept] @ self.gram[~kept][:, kept]
        factor = torch.linalg.cholesky(self.gram[kept][:, kept])
        change[:, kept] = torch.cholesky_solve(wanted.T, factor).T
        return change

    def offset(self, change: Tensor) -> Tensor:
        """Return the [out] change to the bias that goes with a change to the weights."""
        return self.error_mean - change @ self.input_mean

    def least_needed(self, weight: Tensor, groups: Tensor, count: int) -> Tensor:
        """Return which `count` of some [group, member] inputs the others can best stand in for.

        Removing a group g and refitting adds tr(W_g (G⁻¹_gg)⁻¹ W_gᵀ) to the squared error, as in
        Optimal Brain Surgeon (Hassibi and Stork, 1993).
        """
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self.gram.double()))
        best = weight.T + inverse @ self.cross.T.double()  # [in, out] with none removed
        is_gone = torch.zeros(len(groups), dtype=torch.bool, device=groups.device)
        for share in filter(len, torch.arange(count).tensor_split(ROUNDS)):
            left = (~is_gone).nonzero()[:, 0]
            own = groups[left]
            rows, blocks = best[own], inverse[own[:, :, None], own[:, None]]
            costs = (rows * torch.linalg.solve(blocks, rows)).sum((1, 2))
            cheapest = left[costs.topk(len(share), largest=False).indices]
            is_gone[cheapest] = True
            going = groups[cheapest].flatten()
            stand_ins = torch.linalg.solve(inverse[going][:, going], inverse[going]).T
            best.addmm_(stand_ins, best[going], alpha=-1)
            inverse.addmm_(stand_ins, inverse[going], alpha=-1)
        return is_gone


class Regression:
    """Weighted ridge regression, from sums that are gathered a batch at a time."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        # A last input that is always 1 carries the total weight and the means.
        self.gram = torch.zeros(inputs + 1, inputs + 1, device=device)
        self.cross = torch.zeros(outputs, inputs + 1, device=device)
        self.tokens = 0

    def add(self, inputs: Tensor, errors: Tensor, importance: Tensor) -> None:
        """Take [token, in] inputs, the [token, out] errors to predict, and [token] weights."""
        root = importance.sqrt()
        columns = torch.cat([inputs.T * root, root[None]]).contiguous()
        for start in range(0, len(columns), 512):  # the lower triangle is enough
            end = start + 512
            self.gram[start:end, :end] += product(columns[start:end], columns[:end])
        self.cross += product(errors.T * root, columns)
        self.tokens += len(inputs)

    def fit(self, intercept: bool) -> Fit:
        """Return the equations. `intercept` says whether the projection has a bias to change."""
        total_weight = self.gram[-1, -1]
        gram, cross = self.gram / total_weight, self.cross / total_weight
        mean_squares = gram.diagonal()[:-1].clone()
        input_mean, error_mean = gram[-1, :-1], cross[:, -1]
        if not intercept:  # nothing could make up for the means, so they are not taken out
            input_mean, error_mean = torch.zeros_like(input_mean), torch.zeros_like(error_mean)
        gram = gram[:-1, :-1].addr(input_mean, input_mean, alpha=-1)
        cross = cross[:, :-1].addr(error_mean, input_mean, alpha=-1)
        # Relative to each input's own size, the ridge also keeps float32 well conditioned.
        ridge = max(RIDGE * len(gram) / self.tokens, LEAST_RIDGE)
        gram.diagonal().add_(ridge * (mean_squares + SILENT_INPUT * mean_squares.mean()) + 1e-30)
        return Fit(gram.tril() + gram.tril(-1).T, cross, input_mean, error_mean)
