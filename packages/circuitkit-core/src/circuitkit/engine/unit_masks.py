"""Run with some nodes or neurons replaced by their ablation values."""

import torch
from torch import Tensor

from circuitkit.engine.block import Block
from circuitkit.engine.masks import Masks
from circuitkit.engine.walk import Activations, SiteWalk, heads_site, mlp_site


class UnitMasking(SiteWalk):
    def __init__(self, masks: Masks, ablated: Activations, restart: Tensor | None) -> None:
        """`restart` is the clean [token, d_model] stream that enters `masks.first_layer`."""
        super().__init__(neurons=masks.graph.level == "neuron")
        self.masks, self.ablated, self.restart = masks, ablated, restart
        self.used = [bool(part.any()) for part in masks.used.split(masks.graph.group_sizes)]
        self.gates = masks.groups

    def _gate(self, site: int) -> Tensor:
        """[copy, 1 or token, component]"""
        gate = self.gates[site]
        return gate if gate.shape[1] == 1 else gate.index_select(1, self.masks.example_of)

    def visit(self, site: int, value: Tensor) -> Tensor:
        gate = self._gate(site)
        parts = (gate.shape[-1], -1)
        ablated = self.ablated[site].unflatten(-1, parts)
        return torch.lerp(ablated, value.unflatten(-1, parts), gate[..., None]).flatten(-2)

    def block(self, block: Block) -> None:
        if self.restart is not None and block.index < self.masks.first_layer:
            block.whole.skip(self.restart.expand(len(self.masks.values), -1, -1))
        else:
            super().block(block)

    def heads(self, block: Block) -> None:
        site = heads_site(block)
        if not self.used[site]:
            block.attention.skip((block.w_o(self.ablated[site][None]), None))
        elif self.masks.graph.level == "coordinate":
            change = (self.ablated[site] - block.attention_out.input).unflatten(
                -1, (block.heads, -1)
            )
            written = torch.einsum("cthk,hkd->cthd", change, block.head_weights())
            dropped = 1 - self._gate(site).unflatten(-1, (block.heads, -1))
            block.attention_out.output = block.attention_out.output + (written * dropped).sum(2)
        else:
            super().heads(block)

    def mlp(self, block: Block) -> None:
        ablated = self.ablated[mlp_site(block)][None]
        if self.used[mlp_site(block)]:
            super().mlp(block)
        elif self.neurons:
            block.mlp.skip(block.w_down(ablated))
        else:
            block.mlp.skip(ablated)
            block.mlp_end.output = ablated
