"""Trade time for memory: compute an MLP's hidden units again in the backward pass.

Recomputing a whole block would run it without the walk's edits, and give wrong gradients. So only
stretches in which no walk edits anything are recomputed: an MLP up to its output projection, here,
and the attention function, in `attention.py`.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call a function, and keep only its inputs for the backward pass."""
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


class MlpForward:
    """Takes the place of the `forward` of one of the twin's MLPs."""

    def __init__(self, mlp: Any, out: nn.Module) -> None:
        self.recompute, self.out = False, out
        self.whole, self.front = mlp.forward, copy.copy(mlp)
        self.front._modules = {k: nn.Identity() if v is out else v for k, v in mlp._modules.items()}

    def __call__(self, inputs: Tensor) -> Tensor:
        """Run the MLP, keeping none of its hidden units if they are to be recomputed."""
        if not self.recompute:
            return self.whole(inputs)
        return self.out(recomputed(self.front.forward, inputs))
