"""The places where nodes' values are read and written, and what each adds to the stream."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit.models.kernels.experts import Experts
from circuitkit.models.kernels.products import Projection
from circuitkit.models.parts.norm import Norm
from circuitkit.models.parts.routed import Routed, Slots, dense
from circuitkit.models.parts.taps import Tap

ALL = slice(None)
Value = Any
"""A site's [..., width] tensor or, at a site of routed experts, a `Routed`."""


@attrs.frozen(kw_only=True, eq=False)
class Site:
    """A site whose value is the sum of its taps': the first stream, or an MLP's output."""

    number: int
    taps: Sequence[Tap]
    nodes: int = 1
    whole: Tap | None = None
    """The module that computes the value, if that can be skipped."""
    post_norm: Norm | None = None
    """A norm that comes between the site and the stream."""
    scale: float = 1.0

    def read(self) -> Value:
        """Return the live [copy, token, width] value."""
        first, *rest = (tap.read() for tap in self.taps)
        return sum(rest, first)

    def write(self, value: Value, live: Value) -> Tensor:
        """Go on with `value` in place of the `live` one. Return the tensor to differentiate at."""
        last = self.taps[-1]
        # Only the last tap can still be changed, so it takes the whole difference.
        last.write(value if len(self.taps) == 1 else last.read() + (value - live))
        return value

    def skip(self, value: Value) -> None:
        """Go on with this [1 or copy, token, width] value, and do not compute the live one."""
        if self.whole:
            self.whole.skip(self.summed(value))
        if not self.whole or self.taps[-1].envoy is not self.whole.envoy:
            self.write(value, self.read())

    def summed(self, value: Value) -> Tensor:
        """Return the [..., d_model] sum of the nodes' outputs, before any post-norm."""
        return value

    def by_node(
        self, value: Value, nodes: Tensor | slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        """Turn a [token, width] value into these nodes' [node, token, d_model] outputs."""
        outputs = dense(value).unflatten(-1, (self.nodes, -1)).transpose(0, 1)[nodes]
        return outputs if out is None else out.copy_(outputs)

    def written(self, value: Value) -> Tensor:
        """Return the [..., d_model] that the site adds to the stream."""
        return self.finished(self.summed(value))

    def finished(self, summed: Tensor) -> Tensor:
        """Take the nodes' sum through the post-norm and the multiplier."""
        return self.scaled(self.post_norm(summed) if self.post_norm else summed)

    def scaled(self, outputs: Tensor) -> Tensor:
        """Apply the model's residual multiplier."""
        return outputs if self.scale == 1 else self.scale * outputs


@attrs.frozen(kw_only=True, eq=False)
class ProjectedSite(Site):
    """The input of an output projection: a layer's heads, or an MLP's hidden units."""

    projection: Projection

    def skip(self, value: Tensor) -> None:
        """Go on with this value, and do not compute the live one."""
        if self.whole:
            self.whole.skip(Projection.forward(self.projection, value))  # out of the trace's sight
        else:
            self.taps[0].write(value)

    def summed(self, value: Tensor) -> Tensor:
        """Apply the projection."""
        return self.projection.project(value)

    def weights(self) -> Tensor:
        """Return each node's slice of the projection, as float32 [node, width, d_model]."""
        return self.projection.matrix().T.unflatten(0, (self.nodes, -1))

    def by_node(
        self, value: Tensor, nodes: Tensor | slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        """Send each node through its own slice of the projection, which has no bias."""
        own = value.unflatten(-1, (self.nodes, -1)).transpose(0, 1)
        if out is None or out.dtype == value.dtype:
            return torch.bmm(own[nodes], self.weights()[nodes], out=out)
        weights = self.projection.source.to(out).T.unflatten(0, (self.nodes, -1))
        return torch.bmm(own[nodes].to(out.dtype), weights[nodes], out=out)


@attrs.frozen(kw_only=True, eq=False)
class ExpertSite(Site):
    """A mixture's routed experts and, as a last node, all else that its output holds."""

    experts: Any
    """The `Experts` module, as nnsight wraps it."""
    expert_scale: float

    @property
    def module(self) -> Experts:
        """The experts' weights."""
        return self.experts._module

    def read(self) -> Routed:
        """Return the live value. The router runs as ever, on whatever its layer reads."""
        (outputs, weights, chosen), _ = self.experts.routing.inputs
        packed = self.taps[0].packed
        slots = Slots(
            packed(outputs.flatten(1)).unflatten(-1, outputs.shape[1:]),
            packed(weights) * self.expert_scale,
            packed(chosen),
        )
        routed, total = Routed((slots,), self.nodes), super().read()
        if self.nodes == self.module.num_experts:
            return routed
        shared = Slots.in_order((total - routed.sum())[..., None, :], self.module.num_experts)
        return Routed((slots, shared), self.nodes)

    def write(self, value: Routed, live: Routed) -> Tensor:
        """Go on with the sum of these nodes' values."""
        return super().write(value.sum(), live.sum() if len(self.taps) > 1 else None)

    def summed(self, value: Routed) -> Tensor:
        """Add up the nodes."""
        return value.sum()
