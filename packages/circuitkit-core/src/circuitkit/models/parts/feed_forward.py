"""A layer's MLP, or its mixture of experts."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from circuitkit.graph.nodes import mlp_site
from circuitkit.models.anatomy.layout import FeedForwardLayout
from circuitkit.models.kernels.experts import Experts
from circuitkit.models.kernels.products import Projection
from circuitkit.models.parts.sites import ExpertSite, Site
from circuitkit.models.parts.sublayer import Modules, Sublayer


class FeedForward(Sublayer):
    """An MLP, or a mixture of experts."""

    layout: FeedForwardLayout

    def __init__(
        self, index: int, layout: FeedForwardLayout, modules: Modules, shares: bool
    ) -> None:
        super().__init__(layout, modules, shares)
        ends = [modules.tap(end, "output") for end in layout.ends]
        common: dict[str, Any] = {"number": mlp_site(index), "scale": layout.scale}
        if layout.experts:
            self.site = ExpertSite(
                taps=ends,
                nodes=layout.expert_count + layout.shared,
                whole=self._whole,
                post_norm=self.post_norm,
                experts=modules.envoy(layout.experts),
                expert_scale=layout.expert_scale,
                **common,
            )
        elif layout.post_norm:  # one node, so its value can be what it adds to the stream
            self.site = Site(
                taps=[modules.tap(layout.post_norm, "output")], whole=self._whole, **common
            )
        else:
            self.site = Site(
                taps=ends, whole=self._whole or (ends[0] if layout.out else None), **common
            )
        self.hidden = self._projected_site(mlp_site(index), 1) if layout.out else None
        """The site of its hidden units, if it has any."""

    @property
    def writers(self) -> list[Projection | None]:
        """For each node, the projection that writes it. A mixture that is one node has none."""
        if not isinstance(self.site, ExpertSite):
            return [self.out]
        shared = [part for part in self.projections if len(part.source) == self.modules.d_model]
        return [*self.site.module.down, *shared[-1:] * self.layout.shared]

    def rows_of(self, neurons: Tensor) -> dict[Projection, Tensor]:
        """Return these neurons' outputs in each projection. A fused one holds each twice."""
        width = self.layout.d_mlp
        return {
            part: torch.arange(len(part.source)).view(-1, width)[:, neurons].flatten()
            for part in self.projections
            if len(part.source) % width == 0
        }

    def weights_by_node(self) -> Iterable[Tensor]:
        """Yield the weights of `writers`. A mixture that is one node goes by its largest."""
        for writer in self.writers:
            if writer:
                yield writer.matrix().T
                continue
            mixture = self.modules[self.layout.ends[0].path]
            experts = (part for part in mixture.modules() if isinstance(part, Experts))
            weights = chain(mixture.parameters(), (part.down[0].matrix() for part in experts))
            yield max(weights, key=Tensor.numel)
