"""Share a job's rows among the processes that `torchrun` started.

Only sums of scores and metric values cross between them. Those are small and on the CPU, so Gloo
carries them whatever the devices are.
"""

import atexit
import contextlib
import datetime
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec

import attrs

from circuitkit.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

P = ParamSpec("P")
PATIENCE = datetime.timedelta(days=7)
"""The others wait this long for one that is still at work. torchrun ends them if it dies."""


@attrs.frozen
class Processes:
    """The processes that share a job, and this one's number among them."""

    rank: int = 0
    count: int = 1
    group: Any = None

    def sum(self, values: "Tensor") -> "Tensor":
        """Return the sum of every process's values."""
        if self.count > 1:
            from torch import distributed

            distributed.all_reduce(values := values.cpu().contiguous().clone(), group=self.group)
        return values

    def first(self, values: "Tensor") -> "Tensor":
        """Return the first process's values, as work that each does whole may round differently."""
        return self.sum(values.new_zeros(values.shape) if self.rank else values).to(values.device)

    def all(self, holds: bool) -> bool:
        """Say whether something holds in every process. Each waits here for the others."""
        if self.count == 1:
            return holds
        import torch

        return int(self.sum(torch.tensor([int(holds)]))) == self.count

    def check_same(self, inputs: str) -> None:
        """Refuse to go on unless every process gives the same text."""
        import torch

        digest = torch.tensor(list(hashlib.sha256(inputs.encode()).digest()))
        if not self.all(torch.equal(self.first(digest), digest)):
            raise InputError(
                "The processes differ in their model, rows, precision or settings, so their "
                "results cannot be added up. Give each the same files and the same command."
            )


_ALONE = Processes()
_current = ContextVar("processes", default=_ALONE)


def processes() -> Processes:
    """Return those that share the present job: this one alone, except within `sharded`."""
    return _current.get()


def launched_rank() -> int | None:
    """Return this process's number, if torchrun started it."""
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def on_this_machine() -> tuple[int, int]:
    """Return this process's number among those here that share the job, and their count."""
    if processes().count == 1:
        return 0, 1
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@functools.cache
def _launched() -> Processes:
    from torch import distributed

    if not distributed.is_initialized():
        if launched_rank() is None:
            return _ALONE
        store, rank, count = next(distributed.rendezvous("env://"))  # type: ignore[attr-defined]
        # One launch may run several commands, and its store keeps the earlier ones' addresses.
        key = f"circuitkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        command = (store.add(key, 1) - 1) // count
        own = distributed.PrefixStore(f"{key}/{command}", store)  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=own, rank=rank, world_size=count)
        atexit.register(distributed.destroy_process_group)
    group = distributed.new_group(backend="gloo", timeout=PATIENCE)
    # A group's threads end with its last reference. One that outlives Python can abort the process.
    atexit.register(_launched.cache_clear)
    return Processes(distributed.get_rank(), distributed.get_world_size(), group)


@contextlib.contextmanager
def _among(chosen: Processes) -> Iterator[None]:
    token = _current.set(chosen)
    try:
        yield
    finally:
        _current.reset(token)


def sharded() -> contextlib.AbstractContextManager[None]:
    """Within it, each process runs its share of the rows, and only the first writes files.

    Every process must make the same calls. Without torchrun or a process group it does nothing.
    """
    return _among(_launched())


def alone() -> contextlib.AbstractContextManager[None]:
    """Work as if no other process shared the job, within the block."""
    return _among(_ALONE)


def first_process_only[**P](work: Callable[P, None]) -> Callable[P, None]:
    """Make a function run in the first process alone, while the others wait for it."""

    @functools.wraps(work)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            if not processes().rank:
                with alone():
                    work(*args, **kwargs)
        except Exception:
            processes().all(False)
            raise
        if not processes().all(True):
            raise InputError("The first process failed; see its error")

    return guarded
