"""What a sample of rows can show: whether an effect is there, and how far a mean may be off.

Rows count by their `independent_groups`, since a pair and its mirror image say the same thing.
"""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

RESAMPLES = 2000
FIRST_ROWS = 16
NORMAL_QUANTILE = 1.96


def t_quantile(degrees: int) -> float:
    """Return Student's 97.5% point by Fisher's expansion, which is within 1% of the true one."""
    terms = (NORMAL_QUANTILE, 2.372, 2.823, 2.556, 1.59)
    return 12.706 if degrees == 1 else sum(c / degrees**power for power, c in enumerate(terms))


def widening(groups: int) -> float:
    """Return the factor by which a bootstrap of few rows is narrower than Student's interval."""
    if groups == 1:
        return math.nan
    return (groups / (groups - 1)) ** 0.5 * t_quantile(groups - 1) / NORMAL_QUANTILE


def block_ends(count: int) -> list[int]:
    """Return the ends of blocks of rows, each as large as all those before it."""
    ends = (FIRST_ROWS * 2**step for step in range(int(math.log2(1 + count / FIRST_ROWS))))
    return [*(end for end in ends if end < count), count]


def _group_sums(values: Tensor, groups: Sequence[int]) -> tuple[Tensor, Tensor]:
    """[..., example] -> [..., group] sums, and the [group] sizes."""
    index = torch.tensor(groups)
    sizes = index.bincount()
    sums = values.new_zeros(*values.shape[:-1], len(sizes), dtype=torch.float64)
    return sums.index_add_(-1, index, values.double()), sizes


def mean_and_margin(values: Tensor, groups: Sequence[int]) -> tuple[float, float]:
    """Return the mean of [example] values, and half the width of its 95% interval."""
    sums, sizes = _group_sums(values, groups)
    means = sums / sizes
    if (count := len(means)) == 1:
        return float(means), math.inf
    return float(means.mean()), t_quantile(count - 1) * float(means.std()) / count**0.5


def resampled_means(values: Tensor, groups: Sequence[int], seed: int) -> Tensor:
    """Turn [..., example] values into [..., 1 + resample]: the mean, then its bootstrap resamples.

    The same seed draws the same resamples, so ratios and differences of them are paired. With one
    group there is nothing to resample, and they are NaN.
    """
    sums, sizes = _group_sums(values, groups)
    count, draws = len(sizes), torch.Generator().manual_seed(seed)
    mean = values.double().mean(-1, keepdim=True)
    parts = []
    for _ in range(RESAMPLES // 100):
        picks = torch.randint(count, (100, count), generator=draws)
        times_picked = sums.new_zeros(100, count).scatter_add_(1, picks, sums.new_ones(100, count))
        parts.append(sums @ times_picked.T / sizes[picks].sum(-1))
    return torch.cat([mean, mean + widening(count) * (torch.cat(parts, -1) - mean)], -1)


def interval(resampled: Tensor) -> Tensor:
    """Return the [2, ...] ends of the 95% intervals of [..., 1 + resample] values."""
    return resampled[..., 1:].nanquantile(resampled.new_tensor([0.025, 0.975]), -1)


@attrs.frozen
class Estimate:
    """A value and its 95% bootstrap interval over rows, which is NaN if there is only one."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, resampled: Tensor) -> "Estimate":
        """Make one from [1 + resample] values, the first being that of the rows as they are."""
        low, high = interval(resampled)
        return cls(float(resampled[0]), float(low), float(high))

    @classmethod
    def over_draws(cls, resampled: Tensor) -> "Estimate":
        """Average [draw, 1 + resample] values over the draws, with an interval that holds each."""
        draws = resampled[:, 0]
        pooled = cls.of(torch.cat([draws.mean()[None], resampled[:, 1:].flatten()]))
        return cls(
            pooled.value, min(float(draws.min()), pooled.low), max(float(draws.max()), pooled.high)
        )

    def __str__(self) -> str:
        interval = "" if math.isnan(self.low) else f" [{self.low:z.3f}, {self.high:z.3f}]"
        return f"{self.value:z.3f}{interval}"
