"""Protect calls from process-wide state: SIGINT, `fork`, and the flush-to-zero mode."""

import contextlib
import logging  # noqa: F401  (a fork must take its lock after ours, and takes the latest first)
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from gpu_prep.core.internals import get_private_api

# A child would inherit half-done work, and locks that nobody will release. So a fork waits for
# this lock, and then for Numba's, which the user's own functions take too.
FORK_LOCK = threading.RLock()
_held_locks: list[Any] = []


def _acquire_fork_locks() -> None:
    FORK_LOCK.acquire()
    _held_locks.append(FORK_LOCK)
    if sys.modules.get("numba"):
        compiler = get_private_api("compiler lock")
        compiler.acquire()
        _held_locks.append(compiler)


def _release_fork_locks() -> None:
    for lock in [_held_locks.pop() for _ in range(len(_held_locks))]:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_fork_locks,
        after_in_parent=_release_fork_locks,
        after_in_child=_release_fork_locks,
    )


@contextlib.contextmanager
def defer_sigint() -> Iterator[None]:
    """Defer SIGINT until the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deferred = []
    signal.signal(signal.SIGINT, lambda *arguments: deferred.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred:
            handler(*deferred[0])


@contextlib.contextmanager
def guard_initialization() -> Iterator[None]:
    """Defer SIGINT and `fork` while a backend is imported or a kernel is compiled.

    Either would leave the import or the compilation incomplete.
    """
    with FORK_LOCK, defer_sigint():
        yield


def is_flushing_subnormals(smallest_normal: float = sys.float_info.min) -> bool:
    """Whether this thread has flush-to-zero set, as by `torch.set_flush_denormal(True)`."""
    return smallest_normal / 2 == 0


@contextlib.contextmanager
def preserve_subnormals() -> Iterator[None]:
    """IEEE arithmetic in this thread, whatever it was set to."""
    if not is_flushing_subnormals():
        yield
        return
    import torch

    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(True)
