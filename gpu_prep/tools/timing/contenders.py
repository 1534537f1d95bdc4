"""An op's calling conventions, as implementations to time: CPU, GPU eager, upload and graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_prep.core.arrays import to_torch
from gpu_prep.core.threads import limit_threads
from gpu_prep.tools.timing.measure import Implementation, count_result_bytes, make_graph_replay

GPU_MODES = ("gpu eager", "gpu with upload", "gpu graph replay")
ROTATED_BYTES = 2**27  # larger than the last-level cache of current CPUs and GPUs
MAX_COPIES = 32


def make_rotating_copies(
    inputs: Sequence[np.ndarray], convert: Callable[[np.ndarray], Any]
) -> list[list[Any]]:
    """Enough converted copies of the inputs that each has left the cache before its reuse."""
    copy_count = min(max(-(-ROTATED_BYTES // max(count_result_bytes(inputs), 1)), 2), MAX_COPIES)
    return [[convert(array.copy()) for array in inputs] for _ in range(copy_count)]


def bind_copies(copies: list[list[Any]], op: Callable[..., Any]) -> Callable[[int], Any]:
    return lambda iteration: op(*copies[iteration % len(copies)])


def make_cpu_implementation(
    name: str,
    op: Callable[..., Any],
    copies: list[list[Any]],
    verify: Callable[[Any], object],
    threads: int = 1,
) -> Implementation:
    return Implementation(name, limit_threads(threads)(bind_copies(copies, op)), verify)


def make_gpu_implementations(
    op: Callable[..., Any],
    inputs: Sequence[np.ndarray],
    verify: Callable[[Any], object],
    capturable: bool,
) -> list[Implementation]:
    """A call on GPU data; the same after a copy from pinned memory; and its CUDA graph."""
    resident = make_rotating_copies(inputs, lambda array: to_torch(array).cuda())
    pinned = [to_torch(array).pin_memory() for array in inputs]
    runs = [
        bind_copies(resident, op),
        lambda _: op(*(host.cuda(non_blocking=True) for host in pinned)),
    ]
    if capturable:
        runs.append(make_graph_replay(runs[0], len(resident)))
    return [
        Implementation(name, run, verify, "cuda")
        for name, run in zip(GPU_MODES, runs, strict=False)
    ]
