"""How CPU kernels are compiled: exact arithmetic, no GIL, cached on disk, safe across `fork`."""

import contextlib
import functools
import gc
import pickle
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from gpu_prep.core.process import guard_initialization

# `fastmath` would allow reciprocals and fused multiply-adds, which change the bytes.
_OPTIONS = {"nogil": True, "error_model": "numpy", "boundscheck": False, "no_cfunc_wrapper": True}
# What `pickle.loads` raises for a truncated or corrupt cache file.
_UNPICKLING_ERRORS = (
    pickle.PickleError,
    AttributeError,
    EOFError,
    ImportError,
    IndexError,
    ValueError,
)
_IMPORT_STATEMENT = re.compile(r"^from (gpu_prep\S*) import (\([^)]*|.*)", re.MULTILINE)
# The modules whose functions and constants can be compiled into a kernel.
_KERNEL_SOURCE = re.compile(r"gpu_prep\.(cpu\..+|core\.\w*specs)")

FLOAT_TRIPLE = numba.types.UniTuple(numba.types.float64, 3)
INTEGER_TRIPLE = numba.types.UniTuple(numba.types.int64, 3)

# Decorates a function that only kernels call. LLVM inlines it into them.
helper: Callable[..., Any] = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def make_input_type(dtype: str, dimensions: int = 1) -> Any:
    """The type of a C-contiguous array argument that is only read, so may be read-only."""
    return numba.types.Array(getattr(numba.types, dtype), dimensions, "C", readonly=True)


def make_output_type(dtype: str, dimensions: int = 1) -> Any:
    """The type of a C-contiguous array argument that is written."""
    return numba.types.Array(getattr(numba.types, dtype), dimensions, "C")


def kernel(*argument_types: Any, variant: tuple[Any, ...] = ()) -> Callable[..., Any]:
    """Compile a function for exactly these argument types, or load it from the disk cache.

    Use it inside a `functools.cache` factory whose arguments are the compile-time constants, and
    pass those as `variant`. The function may close over plain values only, not other kernels.
    """

    def build_dispatcher(function: Any) -> Any:
        # Numba's cache index is not safe against two processes adding different entries to it,
        # and does not notice edits to helpers in other files. One name per variant and per
        # source version gives each its own index.
        checksum = zlib.crc32(repr(variant).encode(), _hash_sources(function.__module__))
        function.__qualname__ = f"{function.__name__}_{checksum:08x}"
        with guard_initialization(), _disable_garbage_collection():
            dispatcher = numba.njit(**_OPTIONS)(function)
            # RuntimeError: no cache directory is writable. OSError: a cache file is inaccessible.
            with contextlib.suppress(RuntimeError, OSError):
                _compile_with_cache(dispatcher, argument_types)
            if not dispatcher.signatures:
                dispatcher = numba.njit(**_OPTIONS)(function)
                dispatcher.compile(argument_types)
        dispatcher.disable_compile()
        return dispatcher

    return build_dispatcher


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Numba allocates so many objects that the collector would traverse the heap repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compile_with_cache(dispatcher: Any, argument_types: tuple[Any, ...]) -> None:
    dispatcher.enable_caching()
    try:
        dispatcher.compile(argument_types)
    except _UNPICKLING_ERRORS:
        dispatcher.recompile()  # empties the function's cache index
        dispatcher.compile(argument_types)


def find_sources(module_name: str) -> dict[str, str]:
    """The source text of a module and of the kernel modules that it imports, transitively."""
    sources: dict[str, str] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name not in sources:
            sources[name] = Path(path).read_text("utf-8")
            for parent, members in _IMPORT_STATEMENT.findall(sources[name]):
                children = [f"{parent}.{member}" for member in re.findall(r"\w+", members)]
                pending += filter(_KERNEL_SOURCE.fullmatch, [parent, *children])
    return sources


@functools.cache
def _hash_sources(module_name: str) -> int:
    return zlib.crc32("".join(find_sources(module_name).values()).encode())
