"""Threads for the CPU backend.

Numba's own thread pools do not survive `fork` on every platform, so kernels release the GIL and
run on plain Python threads, which a forked child starts afresh.
"""

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gpu_prep.core import checks
from gpu_prep.core.process import defer_sigint, preserve_subnormals

MAX_THREADS = 256

Result = TypeVar("Result")

_requested: int | None = None


def set_num_threads(threads: int | None) -> None:
    """Set how many threads one CPU call may use; None restores the default.

    Results do not depend on it.
    """
    global _requested
    _requested = (
        None if threads is None else checks.validate_int("threads", threads, 1, MAX_THREADS)
    )


@contextlib.contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    previous = _requested
    set_num_threads(threads)
    try:
        yield
    finally:
        set_num_threads(previous)


def get_num_threads() -> int:
    """One in a DataLoader worker; else as set; else torch's count if loaded; else every core."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.utils.data.get_worker_info() is not None:
        return 1
    if _requested is not None:
        return _requested
    if torch is not None:
        return torch.get_num_threads()
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_tasks(task: Callable[[int], Result], count: int, *, parallel: bool = True) -> list[Result]:
    """`[task(0), ..., task(count - 1)]`, shared between the calling thread and the pool.

    Pass `parallel=False` for work that is shorter than waking a thread, about 100 microseconds.
    """
    threads = min(count, get_num_threads()) if parallel and count > 1 else 1
    if threads == 1:
        return [task(index) for index in range(count)]
    results: dict[int, Result] = {}
    pending = iter(range(count))

    def run_pending() -> None:
        try:
            with preserve_subnormals():
                for index in pending:
                    results[index] = task(index)
        finally:
            collections.deque(pending, 0)  # after a failure, no thread starts another task

    # No helper may still be writing when this returns, or raises.
    futures = []
    with defer_sigint():
        try:
            with contextlib.suppress(RuntimeError):  # the main thread has ended: work alone
                for _ in range(threads - 1):
                    futures.append(_get_executor().submit(run_pending))
            run_pending()
        finally:
            errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error
    return [results[index] for index in range(count)]


def run_spans(
    task: Callable[[int, int], None], length: int, *, parallel: bool = True, share: int = 1
) -> None:
    """Call `task(begin, end)` on equal parts of `range(length)`, `share` of them per thread."""
    threads = get_num_threads() if parallel else 1
    if threads == 1:
        return task(0, length)
    parts = threads * share
    run_tasks(lambda part: task(length * part // parts, length * (part + 1) // parts), parts)


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gpu-prep")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)
