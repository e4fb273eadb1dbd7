"""The code that runs alongside a forward pass, reading and writing activations through nnsight."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from circuitkit.engine.block import Block

Activations = list[Tensor]
"""A [token, width] tensor for each site: the stream that enters the first block, then for each
layer its heads before W_O, and its MLP's output or, at neuron level, hidden units."""

Edit = Callable[[int, Tensor], Tensor]
"""(site, its live [copy, token, width] value) -> the value to go on with."""


def heads_site(block: Block) -> int:
    return 1 + 2 * block.index


def mlp_site(block: Block) -> int:
    return 2 + 2 * block.index


class Walk:
    """Visits the sites in forward order. This one changes nothing and keeps only the output."""

    wide = False
    """Whether it gives each query head a key and a value of its own."""
    output: Tensor
    """[copy, token, d_model] after the final norm."""

    def __call__(self, blocks: Sequence[Block], final_norm: Any) -> None:
        self.enter(blocks[0])
        for block in blocks:
            self.block(block)
        self.leave(final_norm)
        self.output = final_norm.output

    def enter(self, first: Block) -> None: ...

    def block(self, block: Block) -> None: ...

    def leave(self, final_norm: Any) -> None: ...


class SiteWalk(Walk):
    """Hands every site's value to `visit`, and goes on with what it returns."""

    def __init__(self, neurons: bool) -> None:
        self.neurons = neurons

    def visit(self, site: int, value: Tensor) -> Tensor:
        raise NotImplementedError

    def enter(self, first: Block) -> None:
        first.whole.input = self.visit(0, first.whole.input)

    def block(self, block: Block) -> None:
        self.heads(block)
        self.mlp(block)

    def heads(self, block: Block) -> None:
        block.attention_out.input = self.visit(heads_site(block), block.attention_out.input)

    def mlp(self, block: Block) -> None:
        if self.neurons:
            block.mlp_out.input = self.visit(mlp_site(block), block.mlp_out.input)
        else:
            block.mlp_end.output = self.visit(mlp_site(block), block.mlp_end.output)


class Recording(SiteWalk):
    """Keeps every site's value, after an optional edit.

    Blocks before `first_layer` pass on what the edit of site 0 gave them.
    """

    def __init__(self, neurons: bool, edit: Edit | None = None, first_layer: int = 0) -> None:
        super().__init__(neurons)
        self.edit, self.first_layer = edit, first_layer
        self.values: list[Tensor] = []

    def visit(self, site: int, value: Tensor) -> Tensor:
        self.values.append(self.edit(site, value) if self.edit else value)
        return self.values[-1]

    def block(self, block: Block) -> None:
        if block.index < self.first_layer:
            block.whole.skip(self.values[0])
        else:
            super().block(block)

    @property
    def activations(self) -> Activations:
        return [value.detach()[0] for value in self.values]
