"""Making Triton's interpreter show the faults that only a GPU would.

Programs run in shuffled order, on memory that starts as garbage. A launch fails on an access
outside its buffers, on an address that one program writes and another touches, and on an address
that one program writes and touches again with no barrier between.
"""

import contextlib
import itertools
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from gpu_prep.ops.backend import BackendContext
from gpu_prep.triton_kernels import launch
from testkit.interpreter import speed_up_interpreter

NOBODY, SEVERAL = 0, -1


class KernelFault(AssertionError):
    pass


class _Buffer:
    """Who has touched each element, and between which barriers."""

    def __init__(self, tensor):
        extent = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.start, self.width = tensor.data_ptr(), tensor.element_size()
        self.end = self.start + (extent + 1) * self.width
        self.writer, self.reader, self.written_in, self.read_in = np.zeros((4, extent + 1), "i4")


class _Launch:
    def __init__(self, tensors, grid, rng):
        self.buffers = [_Buffer(tensor) for tensor in tensors if tensor.numel()]
        self.programs = list(itertools.product(*map(range, (*grid, 1, 1)[:3])))
        rng.shuffle(self.programs)
        self.program = self.interval = 0

    def next_program(self):
        self.program += 1
        self.interval += 1
        return self.programs[self.program - 1]

    def access(self, pointers, mask, values=None):
        is_active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[is_active].astype(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        buffer = next((b for b in self.buffers if b.start <= low and high < b.end), None)
        if buffer is None:
            raise KernelFault("an access is outside its buffer")
        width = pointers.get_element_ty().primitive_bitwidth // 8
        if high + width > buffer.end or (addresses % width).any():
            raise KernelFault("an access is outside its buffer, or misaligned")
        index = (addresses - buffer.start) // buffer.width
        index = (index[:, None] + np.arange(max(width // buffer.width, 1))).ravel()
        writer, reader = buffer.writer[index], buffer.reader[index]
        if ((writer != NOBODY) & (writer != self.program)).any():
            raise KernelFault("a race: another program writes this address")
        if (buffer.written_in[index] == self.interval).any():
            raise KernelFault("a missing barrier after a write")
        others_read = (reader != NOBODY) & (reader != self.program)
        if values is None:
            buffer.reader[index] = np.where(others_read, SEVERAL, self.program)
            buffer.read_in[index] = self.interval
            return
        if others_read.any():
            raise KernelFault("a race: another program reads this address")
        if (buffer.read_in[index] == self.interval).any():
            raise KernelFault("a missing barrier before a write")
        buffer.written_in[index] = lanes = np.arange(len(index))
        if (buffer.written_in[index] != lanes).any():
            raise KernelFault("a race: two lanes write one address")
        buffer.writer[index], buffer.written_in[index] = self.program, self.interval


def _watch(state):
    """Patches that report one launch's accesses to `state`."""
    builder = interpreter.interpreter_builder
    load, store, set_program = (
        builder.create_masked_load,
        builder.create_masked_store,
        builder.set_grid_idx,
    )

    def checked_load(pointers, mask, *rest):
        state.access(pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers, values, mask, *rest):
        state.access(pointers, mask, values)
        return store(pointers, values, mask, *rest)

    def barrier():
        state.interval += 1

    return mock.patch.multiple(
        builder,
        create_masked_load=checked_load,
        create_masked_store=checked_store,
        create_barrier=barrier,
        set_grid_idx=lambda *_: set_program(*state.next_program()),
    )


@contextlib.contextmanager
def sanitize_launches():
    with speed_up_interpreter(), _check_accesses():
        yield


@contextlib.contextmanager
def _check_accesses():
    rng = np.random.default_rng(0)
    run, empty, dense = launch.Kernel.run, torch.empty, BackendContext.to_contiguous
    new_empty = torch.Tensor.new_empty
    clouds = []  # a ragged batch's clouds are reached by offset, so are not kernel arguments

    def garbage(tensor):
        if type(tensor) is torch.Tensor and tensor.device.type == "cpu":
            flat = torch.tensor([], dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
            flat[:] = np.resize(rng.integers(0, 256, 4099, np.uint8), len(flat))
        return tensor

    def note_input(call, array, dtype):
        result = dense(call, array, dtype)
        if call.backend == "triton" and result.ndim == 2:
            clouds.append(result)
            del clouds[:-64]
        return result

    def checked_run(kernel, grid, warps, registers, arguments):
        tensors = [a for a in arguments.values() if isinstance(a, torch.Tensor)]
        with _watch(_Launch(tensors + clouds, grid, rng)):
            run(kernel, grid, warps, registers, arguments)

    with (
        mock.patch.object(launch.Kernel, "run", checked_run),
        mock.patch.object(torch, "empty", lambda *a, **k: garbage(empty(*a, **k))),
        mock.patch.object(torch.Tensor, "new_empty", lambda *a, **k: garbage(new_empty(*a, **k))),
        mock.patch.object(BackendContext, "to_contiguous", note_input),
    ):
        yield
