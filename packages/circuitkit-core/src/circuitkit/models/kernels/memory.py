"""How much memory a device has to spare, and what to do when it runs out."""

import contextlib
import gc
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import psutil
import torch

from circuitkit.errors import is_out_of_memory
from circuitkit.processes import on_this_machine

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
WORTH_COLLECTING = 2**26


def free_bytes(device: torch.device) -> int:
    """Return how much memory this process may still take on a device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    _, neighbours = on_this_machine()
    free = psutil.virtual_memory().available // neighbours
    with contextlib.suppress(OSError, ValueError):  # no container, or one with no limit
        share = int(CONTAINER_LIMIT.read_text()) // neighbours
        return max(0, min(free, share - psutil.Process().memory_info().rss))
    return free


@attrs.define
class MemoryPressure:
    """What running out of memory has taught us about one model on its device."""

    halvings: int = 0
    recompute: bool = False


@attrs.frozen
class OutOfMemory:
    """What `attempt` returns in place of a result when memory has run out."""


def attempt[T](work: Callable[[], T]) -> T | OutOfMemory:
    """Return the result of `work`, or `OutOfMemory` once what it held has been freed."""
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # only now is the traceback gone, which held the pass's tensors
    torch.cuda.empty_cache()
    return OutOfMemory()


@attrs.define
class Leftovers:
    """Frees models that are no longer used, before another takes memory.

    A twin's modules and hooks refer to each other, so only a full collection frees them. Python
    counts objects and not bytes, and may put that off for many models.
    """

    may_be_large: bool = False

    def note(self, weights: Iterable[torch.Tensor]) -> None:
        """Take note of a new model's weights."""
        self.may_be_large |= sum(weight.nbytes for weight in weights) > WORTH_COLLECTING

    def free(self) -> None:
        """Collect, if a large model has been made since the last time."""
        if self.may_be_large:
            self.may_be_large = False
            gc.collect()


LEFTOVERS = Leftovers()
