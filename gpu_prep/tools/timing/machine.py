"""The benchmark machine: its description, its memory bandwidth and its peak memory."""

import ctypes
import functools
import platform
import re
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from gpu_prep.core.memory import release_memory
from gpu_prep.core.threads import get_num_threads
from gpu_prep.ops.backend import has_gpu

LARGE_TRANSFER_BYTES = 2**28  # several times a CPU's last-level cache
_PACKAGES = ("gpu-prep", "numpy", "numba", "torch", "triton", "spconv")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def describe() -> dict[str, Any]:
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    description = {
        "cpu": names[0] if names else platform.machine(),
        "threads": get_num_threads(),
        "cpu_gb_per_s": round(measure_bandwidth("cpu") / 1e9, 1),
        "gpu": None,
        "versions": versions | {"torch": torch.__version__, "cuda": torch.version.cuda},
    }
    if has_gpu():
        description["gpu"] = torch.cuda.get_device_name()
        description["gpu_gb_per_s"] = round(measure_bandwidth("cuda") / 1e9)
    return description


def keep_freed_memory() -> None:
    """Stop glibc from returning memory, which spares a peer the page faults that we avoid."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def synchronize(device: str) -> None:
    if device != "cpu":
        sys.modules["torch"].cuda.synchronize()


@functools.cache
def measure_bandwidth(device: str, size: int = LARGE_TRANSFER_BYTES) -> float:
    """The most bytes per second that a GPU or one CPU core reads and writes in `size` bytes.

    A GPU is timed on a copy. On a CPU a fill can be twice as fast as a copy, so both are timed.
    """
    import torch

    operations: list[Callable[[], object]]
    if device == "cpu":
        from gpu_prep.cpu.fill import stream_zeros

        data = np.ones(size := size + size % 2, np.uint8)
        operations = [
            functools.partial(np.copyto, data[: size // 2], data[size // 2 :]),
            functools.partial(data.fill, 0),
            functools.partial(stream_zeros, data),
        ]
    else:
        source, target = torch.ones(2, (size := 2**31) // 2, dtype=torch.uint8, device=device)
        operations = [functools.partial(target.copy_, source)]
    best = float("inf")
    for operation in operations:
        for _ in range(5):
            synchronize(device)
            start = time.perf_counter()
            operation()
            synchronize(device)
            best = min(best, time.perf_counter() - start)
    return size / best


def measure_peak_megabytes(device: str, run: Callable[[int], Any]) -> float | None:
    """What one call adds to the memory in use, its result included. On the CPU, Linux only."""
    if device != "cpu":
        cuda = sys.modules["torch"].cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        run(0)
        return round((cuda.max_memory_allocated() - before) / 1e6, 1)
    try:
        release_memory()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = read_high_water_mark()
    except (OSError, AttributeError, TypeError):
        return None
    _result = run(0)
    return round((read_high_water_mark() - before) / 1e6, 1)


def read_high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
