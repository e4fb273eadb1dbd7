"""What a block's mixer and its feed-forward part have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import attrs
import torch
from torch import Tensor

from circuitkit.models.anatomy.layout import Place, SublayerLayout
from circuitkit.models.kernels.attention import CurrentPass
from circuitkit.models.kernels.products import Projection
from circuitkit.models.parts.norm import NoNorm, Norm
from circuitkit.models.parts.sites import ProjectedSite, Site
from circuitkit.models.parts.taps import Tap


@attrs.frozen
class Modules:
    """The twin's modules by path."""

    envoy: Callable[[str], Any]
    current: CurrentPass
    d_model: int
    device: torch.device
    in_place: bool

    def __getitem__(self, path: str) -> Any:
        return self.envoy(path)._module

    def tap(self, place: Place | str, side: Literal["input", "output"]) -> Tap:
        """Return a tap on one side of a module."""
        place = Place(place) if isinstance(place, str) else place
        return Tap(self.envoy(place.path), side, self.current, place.returns, self.in_place)

    def formula(self, path: str) -> Norm:
        """Return one of the stream's norms as a formula."""
        return Norm.of(self[path], self.d_model, self.device)


class Sublayer:
    """A block's mixer or its feed-forward part: it reads the stream, and adds to it."""

    site: Site
    qkv: Sequence[Tap] = ()
    """The outputs of the projections that give each head its own inputs, if it has such."""

    def __init__(self, layout: SublayerLayout, modules: Modules, shares_norm: bool) -> None:
        self.layout, self.modules, self.shares_norm = layout, modules, shares_norm
        self.projections: list[Projection] = [modules[path] for path in layout.projections]
        self.out: Projection | None = modules[layout.out] if layout.out else None
        self.post_norm = modules.formula(layout.post_norm) if layout.post_norm else None
        self.post_norm_input = modules.tap(layout.post_norm, "input") if layout.post_norm else None
        self._whole = modules.tap(layout.whole, "output") if layout.whole else None
        self._entry = modules.tap(layout.entry, "input")
        self._norm = modules.tap(layout.norm, "input") if layout.norm else None

    def _projected_site(self, number: int, nodes: int) -> ProjectedSite:
        assert self.out and self.layout.out
        return ProjectedSite(
            number=number,
            taps=[self.modules.tap(self.layout.out, "input")],
            nodes=nodes,
            whole=self._whole,
            post_norm=self.post_norm,
            scale=self.layout.scale,
            projection=self.out,
        )

    def weights_by_node(self) -> Iterable[Tensor]:
        """Yield for each node the [width, d_model] weights that write it to the stream."""
        raise NotImplementedError

    def input_norm(self) -> Norm:
        """Return the norm through which it reads the stream, as a formula."""
        if self.layout.norm:
            return self.modules.formula(self.layout.norm)
        return NoNorm.of_width(self.modules.d_model, self.modules.device)

    def read_stream(self, entering: Tensor | None) -> Tensor:
        """Return the stream that it reads. `entering` is from `Block.entering`."""
        if self.shares_norm:
            assert entering is not None
            return entering
        return (self._norm or self._entry).read()

    def write_stream(self, stream: Tensor) -> None:
        """Have it read this stream. What it adds to is still the live one."""
        if self._norm and self.shares_norm:
            self._entry.write(self._norm.envoy(stream))
        else:
            (self._norm or self._entry).write(stream)
