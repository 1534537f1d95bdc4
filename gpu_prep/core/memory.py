"""A pool of large host arrays.

The system allocator returns large blocks to the kernel, and faulting their pages in again can take
as long as the op that fills them. A block is reused only after its last array or tensor is freed.
"""

import contextlib
import functools
import math
import operator
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

MIN_POOLED_BYTES = 2**17  # the system allocator recycles smaller blocks itself
RETAINED_BYTES = 2**28
ENTRY_BYTES = 2**20
ALIGNMENT = 64

# The free blocks, newest first. A block takes one entry per ENTRY_BYTES: its address as a
# placeholder, and lastly itself. So `maxlen` evicts the oldest blocks beyond RETAINED_BYTES.
# Single deque operations are atomic, so no lock is needed.
_free_list: deque[Any] = deque(maxlen=RETAINED_BYTES // ENTRY_BYTES)
# The schedules of the latest BEV plans; see `cpu.rays`.
ray_schedules: deque[Any] = deque(maxlen=4)


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.buffer = size, np.empty(size, np.uint8)
        self.address = -(-self.buffer.ctypes.data // ALIGNMENT) * ALIGNMENT
        self.placeholders = (self.address,) * ((size - 1) // ENTRY_BYTES)


class _Lease:
    """The `base` of a pooled array. Its finalizer returns the block to the free list."""

    # Python discards a KeyboardInterrupt that is raised in a finalizer. Signal handlers only run
    # between bytecodes, so this finalizer consists of built-in callables alone.
    __del__ = property(operator.attrgetter("release"))

    def __init__(self, block: _Block, size: int) -> None:
        self.release = functools.partial(_free_list.extendleft, (block, *block.placeholders))
        self.__array_interface__ = {
            "data": (block.address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Like `np.empty`."""
    array_type = np.dtype(dtype)
    size = math.prod(shape) * array_type.itemsize
    if not MIN_POOLED_BYTES <= size <= RETAINED_BYTES * 7 // 8:
        return np.empty(shape, array_type)
    lease = _Lease(_acquire_block(size + ALIGNMENT), size)
    return np.asarray(lease).view(array_type).reshape(shape)


def empty_aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """`empty` for a workspace that must start on a cache line however small it is."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = empty((size + ALIGNMENT,), np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _acquire_block(size: int) -> _Block:
    max_size = size + size // 2
    for entry in tuple(_free_list):
        if type(entry) is _Block and size <= entry.size <= max_size:
            with contextlib.suppress(ValueError):  # another thread has acquired or evicted it
                _free_list.remove(entry)
                for placeholder in entry.placeholders:
                    _free_list.remove(placeholder)
                return entry
    return _Block(size + size // 8)  # with capacity for the next, slightly larger cloud


def release_memory() -> None:
    """Free the pooled host memory, at most 256 MiB, and the cached schedules of BEV plans."""
    ray_schedules.clear()
    _free_list.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release_memory)
