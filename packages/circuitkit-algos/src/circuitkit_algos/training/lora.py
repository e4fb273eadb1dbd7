"""Low-rank changes to a model's projections (Hu et al., 2022) that leave pruned weights at zero."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor, nn

from circuitkit.models.kernels.products import Projection


@attrs.frozen(eq=False)
class Part:
    """The weights of a projection that join some of its inputs to some of its outputs."""

    projection: Projection
    inputs: Tensor = attrs.field(factory=lambda: torch.tensor([True]), kw_only=True)
    """[in] True for those that are trained. By default all are."""
    outputs: Tensor = attrs.field(factory=lambda: torch.tensor([True]), kw_only=True)
    """[out] The same."""


class LowRank(nn.Module):
    """A change to part of one projection, which starts at zero."""

    def __init__(self, part: Part, rank: int, draws: torch.Generator) -> None:
        super().__init__()
        source, device = part.projection.source, part.projection.device
        outputs, inputs = source.shape
        self.is_read = source.any(0).to(device) & part.inputs.to(device)
        self.is_written = part.outputs.to(device).view(-1, 1)
        self.down = nn.Parameter(
            torch.randn(rank, inputs, generator=draws).to(device) / inputs**0.5
        )
        self.up = nn.Parameter(torch.zeros(outputs, rank, device=device))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return what it adds to the projection's outputs."""
        return inputs @ (self.down * self.is_read).T @ (self.up * self.is_written).T

    def matrix(self) -> Tensor:
        """Return what it adds to the [out, in] weight."""
        return (self.up * self.is_written) @ (self.down * self.is_read)


class Adapters:
    """A `LowRank` for each of some parts, which are of different projections."""

    def __init__(self, parts: Sequence[Part], rank: int, seed: int) -> None:
        draws = torch.Generator().manual_seed(seed)
        self.changes = {part.projection: LowRank(part, rank, draws) for part in parts}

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
