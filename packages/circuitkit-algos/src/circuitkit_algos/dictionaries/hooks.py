"""The places that a dictionary reads and writes, and the names that other libraries give them."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

import attrs
from torch import Tensor

from circuitkit import InputError, Model
from circuitkit.graph.nodes import INPUT_SITE, entering_site, heads_site, layer_of, mlp_site
from circuitkit.models.parts.sites import ProjectedSite
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit.models.parts.taps import Tap
from circuitkit.models.walk import Values

Kind = Literal["normalized", "normed", "heads", "output", "stream"]
"""In the order in which they come at a site: an MLP's input before and after its norm's gain; the
heads before W_O; what the sublayer adds to the stream; and the stream after that."""


@attrs.frozen
class Hook:
    """One activation of a model."""

    site: int
    kind: Kind
    is_module: bool = attrs.field(default=False, eq=False)
    """Whether it was named as a module's output, which comes before any norm or multiplier."""


_LENS_NAMES = {
    "hook_resid_pre": (entering_site, "stream"),
    "hook_resid_mid": (heads_site, "stream"),
    "hook_resid_post": (mlp_site, "stream"),
    "attn.hook_z": (heads_site, "heads"),
    "hook_attn_out": (heads_site, "output"),
    "hook_mlp_out": (mlp_site, "output"),
    "mlp.hook_out": (mlp_site, "output"),
    "hook_mlp_in": (heads_site, "stream"),
    "ln2.hook_normalized": (mlp_site, "normalized"),
    "mlp.hook_in": (mlp_site, "normed"),
}
_MODULE = re.compile(r"(?:\w+\.)*(?:layers|h|blocks)\.(\d+)(?:\.(mlp|\w*attn|attention))?")


def hook_named(name: str) -> Hook:
    """Read a TransformerLens name, or the path of a block, its attention or its MLP."""
    if (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name)) and match[2] in _LENS_NAMES:
        site_of, kind = _LENS_NAMES[match[2]]
        return Hook(site_of(int(match[1])), kind)  # type: ignore[arg-type]
    if match := _MODULE.fullmatch(name):
        site = (mlp_site if match[2] in (None, "mlp") else heads_site)(int(match[1]))
        return Hook(site, "output", is_module=True) if match[2] else Hook(site, "stream")
    raise InputError(
        f"A dictionary cannot be placed at '{name[:80]}'. The sites are a block's, its attention's "
        f"or its MLP's module, and blocks.N. followed by: {', '.join(_LENS_NAMES)}"
    )


def sublayer_at(model: Model, site: int) -> Sublayer | None:
    """Return the sublayer whose site this is."""
    parts = model.blocks[layer_of(site)].sublayers if site != INPUT_SITE else ()
    return next((part for part in parts if part.site.number == site), None)


def hook_fault(model: Model, hook: Hook) -> str | None:
    """Return why a model has no such activation, if it has none."""
    if layer_of(hook.site) >= model.shape.layers:
        return f"it has only {model.shape.layers} layers"
    if hook.site == INPUT_SITE:
        return None
    if (part := sublayer_at(model, hook.site)) is None:
        return "that layer has no such part"
    if hook.kind == "stream" and model.shape.parallel and hook.site % 2:
        return "its attention and MLP run side by side, so no stream lies between them"
    if hook.is_module and (part.post_norm or part.layout.scale != 1):
        return "a norm or a multiplier comes between that module and the stream"
    return None


def width_at(model: Model, hook: Hook) -> int:
    """Return an activation's width."""
    layer = model.shape.by_layer[layer_of(hook.site)]
    return layer.heads * layer.d_head if hook.kind == "heads" else model.shape.d_model


def site_before(model: Model, site: int) -> int:
    """Return the site after which lies the stream that an MLP's site reads."""
    return site - 1 - model.shape.parallel


def norm_for(model: Model, hook: Hook) -> Callable[[Tensor], Tensor]:
    """Return what makes a `normalized` or `normed` activation of the stream that its MLP reads."""
    part = sublayer_at(model, hook.site)
    assert part
    norm = part.input_norm()
    return norm if hook.kind == "normed" else norm.unit


def recorded(model: Model, hook: Hook, values: Values, streams: Sequence[Tensor]) -> Tensor:
    """Return a [token, width] activation of a node-level run, from its values and its streams."""
    if hook.kind == "heads":
        return values[hook.site]
    if hook.kind == "stream":
        return streams[hook.site]
    if hook.kind == "output":
        return streams[hook.site] - streams[hook.site - 1]
    return norm_for(model, hook)(streams[site_before(model, hook.site)])


def outlet(part: Sublayer) -> Tap:
    """Return the last place where a sublayer's output can be changed. Its multiplier follows."""
    if part.site.post_norm and part.post_norm_input:
        return attrs.evolve(part.post_norm_input, side="output")
    if isinstance(part.site, ProjectedSite):
        return attrs.evolve(part.site.taps[0], side="output")
    return part.site.taps[-1]
