"""Reusable shared memory for the arrays that a DataLoader worker sends to its parent.

Allocating, passing, mapping and freeing shared pages takes several times as long as filling them.
So a worker reuses a few blocks, and the parent keeps them mapped while that worker exists. The
receiver copies the arrays out while unpickling, so no tensor that a user sees is in a block.
"""

import math
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpu_prep.core.internals import get_private_api
from gpu_prep.core.memory import ALIGNMENT

MAX_BLOCKS = 4  # per worker; by default it has two batches in flight
IN_USE, MAPPED = 0, 1  # flag bytes of a block: it has not been read yet; the parent has mapped it

Layout = Sequence[tuple[tuple[int, ...], str]]  # each array's shape and dtype
BlockId = tuple[int, int, int]  # the sender's process, its thread, and the slot

# By thread: each queue pickles in its own thread, so one thread's messages arrive in order. The
# blocks must outlive that daemon thread, which would abort the process by freeing one at exit.
_sender_blocks: dict[int, dict[int, Tensor]] = {}
_mapped_blocks: dict[BlockId, Tensor] = {}


@dataclass
class SharedArrays:
    """Arrays in one block, to be sent once."""

    block: Tensor
    layout: Layout
    block_id: BlockId

    def get_arrays(self) -> list[np.ndarray]:
        entries = zip(self.layout, _compute_offsets(self.layout), strict=False)
        buffer = self.block.numpy()
        return [np.ndarray(shape, dtype, buffer, offset) for (shape, dtype), offset in entries]

    def release(self) -> None:
        """Allow the worker to reuse the block."""
        self.block.numpy()[IN_USE] = 0

    def __reduce__(self) -> tuple[Any, ...]:
        block = None if self.block.numpy()[MAPPED] else self.block
        return _rebuild_arrays, (block, self.layout, self.block_id)


def is_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def allocate_arrays(layout: Layout) -> SharedArrays:
    if not _sender_blocks:
        # A worker ends with `os._exit`, which would leave the file_system strategy's files behind.
        multiprocessing.util.Finalize(None, _sender_blocks.clear, exitpriority=-10)
    size, thread = _compute_offsets(layout)[-1], threading.get_native_id()
    blocks = _sender_blocks.setdefault(thread, {})
    free = [slot for slot, block in blocks.items() if not block.numpy()[IN_USE]]
    fitting = [slot for slot in free if size <= len(blocks[slot])]
    slot = (fitting or free or [min(len(blocks), MAX_BLOCKS - 1)])[0]
    if fitting:
        block = blocks[slot]
    else:  # with spare capacity for a larger batch; new memory is zero, so it is not MAPPED
        storage = get_private_api("shared storage")(size + size // 8)
        block = blocks[slot] = torch.empty(0, dtype=torch.uint8).set_(storage)
    block.numpy()[IN_USE] = 1
    return SharedArrays(block, layout, (os.getpid(), thread, slot))


def copy_arrays(arrays: Sequence[np.ndarray]) -> SharedArrays:
    shared = allocate_arrays([(array.shape, array.dtype.name) for array in arrays])
    for target, array in zip(shared.get_arrays(), arrays, strict=True):
        target[...] = array
    return shared


def _rebuild_arrays(block: Tensor | None, layout: Layout, block_id: BlockId) -> SharedArrays:
    process_id = block_id[0]
    if block is None:
        if (block := _mapped_blocks.get(block_id)) is None:
            raise RuntimeError(f"the batches of worker {process_id} must all be read by its parent")
    elif workers := [w for w in multiprocessing.active_children() if w.pid == process_id]:
        if block_id not in _mapped_blocks:
            weakref.finalize(workers[0], _mapped_blocks.pop, block_id, None)
        _mapped_blocks[block_id], block.numpy()[MAPPED] = block, 1
    return SharedArrays(block, layout, block_id)


def _compute_offsets(layout: Layout) -> list[int]:
    """Return each array's byte offset, and then the block's size."""
    offsets = [ALIGNMENT]
    for shape, dtype in layout:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mapped_blocks.clear)
    os.register_at_fork(after_in_child=_sender_blocks.clear)
