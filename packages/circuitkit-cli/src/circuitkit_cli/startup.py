"""Tune the process for one job. A library must not, since the process is its host's."""

import ctypes
import gc
import importlib
import platform
import signal
import sys
import threading


def reuse_freed_memory() -> None:
    """Stop glibc from handing each pass's memory back, only to fault it in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def exit_on_termination() -> None:
    """Unwind when a scheduler ends the job, so that half-written files are removed."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def import_quickly(module: str) -> None:
    """Import torch and transformers with the garbage collector off.

    They make a million objects that last as long as the process. Looking for garbage among them,
    then and at exit, would take over a second.
    """
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()
