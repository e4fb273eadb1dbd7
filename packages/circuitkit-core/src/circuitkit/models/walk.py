"""The code that runs alongside a forward pass, reading and writing activations through nnsight."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from circuitkit.models.block import Block

Activations = list[Tensor]
"""A [token, width] tensor for each site: the stream that enters the first block, then for each
layer its heads before W_O, and its MLP's output or, at neuron level, hidden units."""

Groups = tuple[Tensor, int]
"""The group of each [token], such as its example, and how many groups there are."""

Edit = Callable[[int, Tensor], Tensor]
"""(site, its live [copy, token, width] value) -> the value to go on with."""


class Walk:
    """Visits the sites in forward order. This one changes nothing and keeps only the output."""

    ungroups_keys = False
    """Whether it gives each query head a key and a value of its own."""
    output: Tensor
    """[copy, token, d_model] after the final norm."""

    def __call__(self, blocks: Sequence[Block], final_norm: Any) -> None:
        """Visit the input, each block and the final norm, within an nnsight trace."""
        self.enter(blocks[0])
        for block in blocks:
            self.block(block)
        self.leave(final_norm)
        self.output = final_norm.output

    def enter(self, first: Block) -> None:
        """Act on the stream that enters the first block."""

    def block(self, block: Block) -> None:
        """Act on one block, in the order in which its modules run."""

    def leave(self, final_norm: Any) -> None:
        """Act on the stream that enters the final norm."""


class SiteWalk(Walk):
    """Hands every site's value to `visit`, and goes on with what it returns."""

    def __init__(self, neurons: bool) -> None:
        self.neurons = neurons

    def visit(self, site: int, value: Tensor) -> Tensor:
        """Return what to go on with in place of a site's [copy, token, width] value."""
        raise NotImplementedError

    def enter(self, first: Block) -> None:
        """Visit the input."""
        first.whole.input = self.visit(0, first.whole.input)

    def block(self, block: Block) -> None:
        """Visit a block's two sites."""
        self.heads(block)
        self.mlp(block)

    def heads(self, block: Block) -> None:
        """Visit the heads, before W_O."""
        block.attention_out.input = self.visit(block.heads_site, block.attention_out.input)

    def mlp(self, block: Block) -> None:
        """Visit the MLP's output or its hidden units."""
        if self.neurons:
            block.mlp_out.input = self.visit(block.mlp_site, block.mlp_out.input)
        else:
            block.mlp_end.output = self.visit(block.mlp_site, block.mlp_end.output)


class Recording(SiteWalk):
    """Keeps every site's value, after an optional edit.

    Blocks before `first_layer` pass on what the edit of site 0 gave them.
    """

    def __init__(self, neurons: bool, edit: Edit | None = None, first_layer: int = 0) -> None:
        super().__init__(neurons)
        self.edit, self.first_layer = edit, first_layer
        self.values: list[Tensor] = []

    def visit(self, site: int, value: Tensor) -> Tensor:
        """Edit the value, and keep the result."""
        self.values.append(self.edit(site, value) if self.edit else value)
        return self.values[-1]

    def block(self, block: Block) -> None:
        """Visit a block, or skip it if it comes before `first_layer`."""
        if block.index < self.first_layer:
            block.whole.skip(self.values[0])
        else:
            super().block(block)

    @property
    def activations(self) -> Activations:
        """The first copy's value at each site."""
        return [value.detach()[0] for value in self.values]


class Probe(Recording):
    """A recording that also notes where the metric is to be differentiated."""

    @property
    def taps(self) -> list[Tensor]:
        """The [copy, token, ...] tensors whose gradients are wanted."""
        raise NotImplementedError
