"""Kernels with planted faults. `planted` has the one that it is asked for, or else none."""

import triton.language as tl

from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import kernel


@kernel()
def planted(in_ptr: tl.tensor, out_ptr: tl.tensor, FAULT: tl.constexpr):
    index = tl.program_id(0) * 32 + tl.arange(0, 32)
    value = tl.load(in_ptr + index)
    if FAULT == "atomic":
        tl.atomic_add(out_ptr + index, value)
    elif FAULT == "division":
        tl.store(out_ptr + index, 3.0 / value)
    elif FAULT == "fma":
        tl.store(out_ptr + index, tl.fma(value, value, value))
    elif FAULT == "spill":
        wide = tl.arange(0, 16384)
        held = tl.load(in_ptr + wide)
        tl.store(out_ptr + wide, held - tl.max(held, 0))
    elif FAULT == "outside":
        tl.store(out_ptr + index + 1, value)
    elif FAULT == "write race":
        tl.store(out_ptr + index % 32, value)
    elif FAULT == "read race":
        tl.store(out_ptr + index, tl.load(out_ptr + (index + 32) % 128))
    elif FAULT == "lane race":
        tl.store(out_ptr + index // 2, value)
    elif FAULT == "barrier":
        tl.store(out_ptr + index, value)
        tl.load(out_ptr + (index ^ 1))
    elif FAULT == "unwritten":
        tl.store(out_ptr + index, value, index != 77)
    else:
        tl.store(out_ptr + index, divide(value * value + value, 3.0))
        tl.debug_barrier()
        tl.load(out_ptr + (index ^ 1))


@kernel()
def only_interprets(in_ptr: tl.tensor, out_ptr: tl.tensor):
    value = tl.load(in_ptr)
    while value < 1.0:
        value = tl.full([2], 1.0, tl.float32)  # a loop may not change a variable's shape
        break


@kernel()
def packs(in_ptr: tl.tensor, out_ptr: tl.tensor):
    """Each thread has adjacent elements, which LLVM pairs into f32x2 on sm_100 and later."""
    index = tl.arange(0, 128)
    total, weight = tl.zeros([128], tl.float32), tl.load(out_ptr)
    while weight > 0.0:
        total += weight * tl.load(in_ptr + index)
        weight -= 1.0
    tl.store(out_ptr + index, total)


@kernel()
def fusing(in_ptr: tl.tensor, out_ptr: tl.tensor):
    value = tl.load(in_ptr)
    tl.store(out_ptr, value * value + value)


fusing.options = {}
