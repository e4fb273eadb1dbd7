"""Low-rank changes to a model's projections (Hu et al., 2022) that leave pruned weights at zero."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from circuitkit.models.kernels.products import Projection


class LowRank(nn.Module):
    """A change to one projection, which starts at zero."""

    def __init__(self, projection: Projection, rank: int, draws: torch.Generator) -> None:
        super().__init__()
        (outputs, inputs), device = projection.source.shape, projection.device
        self.is_read = projection.source.any(0).to(device)
        self.down = nn.Parameter(
            torch.randn(rank, inputs, generator=draws).to(device) / inputs**0.5
        )
        self.up = nn.Parameter(torch.zeros(outputs, rank, device=device))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return what it adds to the projection's outputs."""
        return inputs @ (self.down * self.is_read).T @ self.up.T

    def matrix(self) -> Tensor:
        """Return what it adds to the [out, in] weight."""
        return self.up @ (self.down * self.is_read)


class Adapters:
    """A `LowRank` for each of some projections."""

    def __init__(self, projections: Sequence[Projection], rank: int, seed: int) -> None:
        draws = torch.Generator().manual_seed(seed)
        self.changes = {projection: LowRank(projection, rank, draws) for projection in projections}

    def parameters(self) -> list[nn.Parameter]:
        """Return all that is trained."""
        return [weight for change in self.changes.values() for weight in change.parameters()]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Add the changes to the projections' outputs."""

        def add(projection: Projection, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
            return outputs + self.changes[projection](inputs[0])

        with contextlib.ExitStack() as hooks:
            for projection in self.changes:
                hooks.enter_context(projection.register_forward_hook(add))
            yield

    @torch.no_grad()
    def merged(self) -> dict[Projection, tuple[Tensor, None]]:
        """Return the new weights, for `Job.changed`."""
        return {
            projection: ((projection.matrix() + change.matrix()).to(projection.source.dtype), None)
            for projection, change in self.changes.items()
        }
