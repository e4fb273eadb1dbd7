"""The keys that the built-in algorithms take under `discovery`."""

from typing import Literal

import attrs

from circuitkit import at_least


@attrs.frozen(kw_only=True)
class Integration:
    ig_steps: int = attrs.field(default=5, validator=[at_least(1), attrs.validators.le(10_000)])
    ig_rule: Literal["midpoint", "left", "right"] = "midpoint"

    @property
    def alphas(self) -> list[float]:
        """Where gradients are taken, from 0 (ablated) to 1 (clean)."""
        offset = {"left": 0, "midpoint": 0.5, "right": 1}[self.ig_rule]
        return [(step + offset) / self.ig_steps for step in range(self.ig_steps)]
