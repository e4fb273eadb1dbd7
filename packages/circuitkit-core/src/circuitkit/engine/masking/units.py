"""Run with some units replaced by their ablation values.

At each site the live value is mixed with the ablation value, unit by unit. Two savings apply when
the pass only measures: the layers before the first change are taken from the clean run, and a site
that every mask ablates is not computed.
"""

import attrs
import torch
from torch import Tensor

from circuitkit.engine.masking.masks import Masks
from circuitkit.engine.runs import Runs
from circuitkit.graph.nodes import INPUT_SITE, entering_site, layer_of
from circuitkit.models.block import Block
from circuitkit.models.walk import SiteWalk


class UnitMasking(SiteWalk):
    """Applies masks that have a value for each unit."""

    def __init__(self, runs: Runs, masks: Masks, units_per_site: list[int]) -> None:
        super().__init__(runs.records_neurons)
        if masks.may_skip and runs.lined_up:
            # With `input` patched, every node computes its corrupted value whether kept or not.
            keeps_input = masks.values[..., : units_per_site[INPUT_SITE]].any(-1, keepdim=True)
            masks = attrs.evolve(masks, values=masks.values * keeps_input)
        self.masks, self.ablated = masks, runs.ablated
        self.gates = masks.split(units_per_site)
        self.is_used = [bool(site.any()) for site in masks.used.split(units_per_site)]
        self.first_layer = max(0, layer_of(masks.first_changed(units_per_site)))
        self.clean_stream = None
        """[token, d_model] What enters `first_layer`, if that is not the first block."""
        if self.first_layer:
            self.clean_stream = runs.clean_streams[entering_site(self.first_layer)]

    def gate(self, site: int) -> Tensor:
        """Return a site's mask values as [copy, 1 or token, unit]."""
        gate = self.gates[site]
        return gate if gate.shape[1] == 1 else gate.index_select(1, self.masks.example_of)

    def visit(self, site: int, value: Tensor) -> Tensor:
        """Mix a site's live value with its ablation value."""
        gate = self.gate(site)
        by_unit = (gate.shape[-1], -1)
        ablated, live = self.ablated[site].unflatten(-1, by_unit), value.unflatten(-1, by_unit)
        return torch.lerp(ablated, live, gate[..., None]).flatten(-2)

    def block(self, block: Block) -> None:
        """Skip a block that comes before the first change."""
        if self.clean_stream is not None and block.index < self.first_layer:
            block.whole.skip(self.clean_stream.expand(len(self.masks.values), -1, -1))
        else:
            super().block(block)

    def heads(self, block: Block) -> None:
        """Mask a layer's heads, or skip them if all are ablated."""
        if self.is_used[block.heads_site]:
            super().heads(block)
        else:
            block.attention.skip((block.w_o(self.ablated[block.heads_site][None]), None))

    def mlp(self, block: Block) -> None:
        """Mask a layer's MLP, or skip it if it is wholly ablated."""
        ablated = self.ablated[block.mlp_site][None]
        if self.is_used[block.mlp_site]:
            super().mlp(block)
        elif self.neurons:
            block.mlp.skip(block.w_down(ablated))
        else:
            block.mlp.skip(ablated)
            block.mlp_end.output = ablated
