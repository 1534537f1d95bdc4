import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep.core import checks, memory


def test_a_block_is_reused_only_when_every_view_is_gone():
    gp.release_memory()
    array = memory.empty((1000, 100), "float32")
    address, tensor = array.ctypes.data, torch.from_numpy(array[5:].view(np.int16))[::2]
    del array
    other = memory.empty((1000, 100), "float32")
    assert other.ctypes.data != address
    del tensor
    assert memory.empty((990, 100), "int32").ctypes.data == address


def count_retained_bytes():
    return sum(getattr(entry, "size", 0) for entry in memory._free_list)


@pytest.mark.parametrize(("size", "count"), [(2**26, 8), (2**17, 4000), (5 * 2**19, 200)])
def test_retained_memory_is_bounded(size, count):
    arrays = [memory.empty((size,), "uint8") for _ in range(count)]
    del arrays
    assert 0 < count_retained_bytes() <= memory.RETAINED_BYTES
    gp.release_memory()
    assert count_retained_bytes() == 0


def test_reusing_one_block_evicts_no_other():
    gp.release_memory()
    memory.empty((2**27,), "uint8")
    for _ in range(100):
        memory.empty((2**24,), "uint8")
    assert count_retained_bytes() > 2**27 + 2**24


def test_freeing_an_array_runs_no_python_code_that_could_discard_ctrl_c():
    gp.release_memory()
    array, events = memory.empty((2**20,), "uint8"), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events
    assert count_retained_bytes() > 2**20


def test_threads_never_share_a_block():
    def fill_and_check(value):
        for _ in range(200):
            array = memory.empty((2**20 + 1,), "uint8")
            array.fill(value)
            assert array.min() == array.max() == value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill_and_check, range(4)))


@given(st.floats(allow_nan=False) | st.floats(-1e-37, 1e-37) | st.floats(-100, 100))
@example(2.0**128 - 2.0**103)
@example(1 + 2.0**-24)
@example(-(2.0**-150))
def test_rounding_to_float32_equals_numpy(value):
    with np.errstate(over="ignore"):
        assert repr(checks.to_float32(value)) == repr(float(np.float32(value)))


def test_a_small_workspace_starts_on_a_cache_line():
    arrays = [memory.empty_aligned((2, length), np.float32) for length in range(1, 9)]
    assert [array.ctypes.data % 64 for array in arrays] == [0] * 8
    assert [array.shape for array in arrays] == [(2, length) for length in range(1, 9)]
