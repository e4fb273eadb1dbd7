"""What core offers through the same hooks as any plugin: what it could not work without."""

import attrs

from circuitkit.config.conversion import at_least, is_fraction
from circuitkit.plugins.hookspecs import hookimpl
from circuitkit.plugins.offers import Format, Level, Selector

DEFAULT_SPARSITY = 0.3
BY_POSITION = "circuitkit.engine.positions:PositionedSpace"
"""What divides any level's components by position."""


@attrs.frozen(kw_only=True)
class Sparsity:
    """The options of the `sparsity` selector."""

    target_sparsity: float = attrs.field(default=DEFAULT_SPARSITY, validator=is_fraction)
    """The fraction of each kind that is removed."""


@attrs.frozen(kw_only=True)
class Top:
    """The options of the `top` selector."""

    top: int = attrs.field(validator=at_least(0))
    signed: bool = False
    """Rank by signed score, not by magnitude."""


@hookimpl
def circuitkit_levels() -> list[Level]:
    """Offer the level that every pass can be made at."""
    summary = "The embedding, heads and MLPs"
    return [Level("node", "circuitkit.engine.unit_space:UnitSpace", summary=summary)]


@hookimpl
def circuitkit_selectors() -> list[Selector]:
    """Offer the rules behind `Circuit.select` and `Circuit.keep_top`, and an algorithm's own."""
    home = "circuitkit.graph.selectors"
    return [
        Selector(
            "sparsity",
            f"{home}:by_sparsity",
            summary="Remove the weakest of each kind",
            options=Sparsity,
        ),
        Selector("top", f"{home}:top", summary="Keep the strongest of any kind", options=Top),
        Selector("own", f"{home}:own", summary="Keep what the algorithm or the file selected"),
    ]


@hookimpl
def circuitkit_formats() -> list[Format]:
    """Offer the native format."""
    home = "circuitkit.storage.native"
    return [
        Format(
            "circuitkit",
            f"{home}:read",
            summary="Our own, with scores, selection and provenance",
            suffixes=(".pt", ".json"),
            writer=f"{home}:save_circuit",
        ),
        Format(
            "scores",
            f"{home}:read",
            summary="Every score by name, as JSON",
            suffixes=("_scores.json",),
            writer=f"{home}:write_scores",
        ),
    ]
