"""Compile and launch kernels.

Triton's own launch inspects every argument's value to select a compilation, which costs more host
time than these kernels take to run, and recompiles when a size happens to be 1 or a multiple of
16. Here a compilation depends only on the constants, and on each pointer's type and alignment.
"""

import contextlib
import contextvars
import functools
import operator
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from gpu_prep.core.internals import get_private_api
from gpu_prep.core.process import FORK_LOCK, guard_initialization
from gpu_prep.triton_kernels.ptx import has_packed_multiply, split_packed_instructions

COMPILERS = "gcc", "clang"


@triton.jit
def _probe() -> None:
    pass


# Triton decides this when a kernel is defined, from TRITON_INTERPRET.
INTERPRETED = not isinstance(_probe, triton.JITFunction)

# While `replay` records a call, the list that each launch is appended to.
RECORDED_LAUNCHES: contextvars.ContextVar[Any] = contextvars.ContextVar("launches", default=None)


class Kernel:
    """`kernel(grid, warps, name=value, ...)` launches on the current stream.

    A parameter named `*_ptr` takes a tensor or None, and one typed `tl.constexpr` a constant. Any
    other takes a number or a tuple of numbers; integers are int32 unless typed `tl.int64`.
    The compiler is not told the alignment of the pointers in `unaligned`, so neighbouring lanes
    take neighbouring elements, which coalesces scattered accesses best.
    """

    def __init__(self, function: Callable[..., None], unaligned: tuple[str, ...] = ()) -> None:
        self.function = function
        self.jit = triton.jit(function, do_not_specialize=unaligned)
        # Fusing a multiply and an add changes the bytes, and hashes overflow on purpose.
        self.options = {"enable_fp_fusion": False, "sanitize_overflow": False}
        types = {k: v for k, v in function.__annotations__.items() if k != "return"}
        self.constants = [name for name, kind in types.items() if kind is tl.constexpr]
        self._pointer_indices = [i for i, name in enumerate(types) if name.endswith("_ptr")]
        self._names = tuple(types)
        self._get_values = operator.itemgetter(*types)
        self._first_constant = len(types) - len(self.constants)
        assert list(types)[self._first_constant :] == self.constants, "constants must come last"
        self._launchers: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(
        self, grid: tuple[int, ...], warps: int, registers: int | None = None, **arguments: Any
    ) -> None:
        if 0 not in grid:
            self.run((*grid, 1, 1)[:3], warps, registers, arguments)

    def run(
        self, grid: tuple[int, ...], warps: int, registers: int | None, arguments: dict[str, Any]
    ) -> None:
        """The launch itself. The kernel checks wrap this to record what Triton receives."""
        if INTERPRETED:
            # The interpreter keeps the running program in a global.
            with FORK_LOCK, np.errstate(all="ignore"):
                self.jit[grid](**arguments)
            return
        values = list(self._get_values(arguments))
        variant = values[self._first_constant :]
        for index in self._pointer_indices:
            tensor = values[index]
            if tensor is None:
                variant.append(None)
            else:
                values[index] = address = tensor.data_ptr()
                variant += tensor.dtype, not address & 15
                last_tensor = tensor
        device = last_tensor.get_device()
        key = device, warps, registers, *variant
        launcher = self._launchers.get(key)
        if launcher is None:
            with guard_initialization(), translate_toolchain_errors():
                compiled = self.compile(warps, registers, arguments)
                compiled[grid]  # loads the binary and builds its launcher
            # `compiled[grid]` passes these too, with metadata and hooks for a profiler.
            prefix = compiled.function, compiled.packed_metadata, None, None, None
            launcher = self._launchers[key] = compiled.run, prefix
        run, prefix = launcher
        run(*grid, get_private_api("stream handle")(device), *prefix, *values)
        if (recorded := RECORDED_LAUNCHES.get()) is not None:
            recorded.append((run, grid, prefix, [(name, arguments[name]) for name in self._names]))

    def compile(self, warps: int, registers: int | None, arguments: dict[str, Any]) -> Any:
        """Triton's compiled kernel, valid for any values of the run-time numbers."""
        options = {k: v if k in self.constants else _generalize(v) for k, v in arguments.items()}
        options |= {"grid": (1,), "num_warps": warps, "maxnreg": registers, **self.options}
        compiled = self.jit.warmup(**options)
        if not has_packed_multiply(ptx := compiled.asm["ptx"]):
            return compiled
        # The override's path is part of Triton's cache key, so it is the same in every process.
        directory = Path(next(iter(compiled.metadata_group.values()))).parent
        with tempfile.NamedTemporaryFile("w", dir=directory, delete=False) as file:
            file.write(split_packed_instructions(ptx))
        os.replace(file.name, directory / "scalar.ptx")
        return self.jit.warmup(**options, ir_override=str(directory / "scalar.ptx"))


def kernel(*unaligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Make a function a `Kernel`."""
    return lambda function: Kernel(function, unaligned)


def _generalize(value: Any) -> Any:
    """`value` with each integer replaced by one that Triton does not specialize on."""
    if isinstance(value, tuple):
        items = map(_generalize, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return 3 if type(value) is int else value


@contextlib.contextmanager
def translate_toolchain_errors() -> Iterator[None]:
    """Name a missing compiler or header, for which Triton raises from deep inside a build."""
    try:
        yield
    except Exception as error:
        includes = (sysconfig.get_path("include", name) for name in sysconfig.get_scheme_names())
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else COMPILERS)):
            missing = "a C compiler: install gcc, or name one in CC"
        elif not any(Path(directory, "Python.h").exists() for directory in includes):
            missing = "Python's headers: install python3-dev"
        else:
            raise
        raise ValueError(
            f"backend 'triton' builds a small launcher, and needs {missing}"
        ) from error


@functools.cache
def get_sm_count(device: torch.device) -> int:
    """The device's streaming multiprocessors. The interpreter counts as one."""
    return 1 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(minimum: int) -> int:
    return 1 << (max(minimum, 1) - 1).bit_length()
