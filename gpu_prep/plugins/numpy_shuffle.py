"""`rows[np.random.permutation(len(rows))]`, with the same order and final generator state.

A framework draws its shuffle and all later augmentations from NumPy's global generator, and the
order decides which points a full voxel keeps. So another shuffle would change a seed's results.
NumPy freezes this stream: a Fisher-Yates shuffle from the last row down, whose indices are
MT19937 words under a bit mask, redrawn while they are too large.
"""

import functools
from typing import Any

import numba
import numpy as np

from gpu_prep.core import memory
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import prefetch

_STATE_WORDS, _TWIST_OFFSET = 624, 397
_PREFETCH_DISTANCE = 48  # rows


def shuffle_rows(rows: np.ndarray, indices: np.ndarray | None = None) -> np.ndarray:
    """A shuffled copy of the [N,F] `rows`, or of `rows[indices]`, by NumPy's global generator."""
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937" or rows.dtype != np.float32 or len(rows) >= 2**31:
        rows = rows if indices is None else rows[indices]
        return rows[np.random.permutation(len(rows))]
    order = np.arange(len(rows), dtype=np.int32) if indices is None else indices.astype(np.int32)
    key, position = state["state"]["key"], state["state"]["pos"]
    state["state"]["pos"] = _compile_shuffle()(key, position, order)
    np.random.set_state(state)
    shuffled = memory.empty((len(order), rows.shape[1]), "float32")
    _compile_gather(rows.shape[1])(np.ascontiguousarray(rows), order, shuffled)
    return shuffled


@functools.cache
def _compile_shuffle() -> Any:
    @kernel(make_output_type("uint32"), numba.int64, make_output_type("int32"))
    def shuffle(key: Any, position: int, order: Any) -> int:
        """Advance the generator's `key` and return its new position."""
        words, draws = np.empty(_STATE_WORDS, np.uint32), np.empty(_STATE_WORDS + 1, np.uint32)
        last, mask = len(order) - 1, 2**31 - 1
        while last > 0:
            if position == _STATE_WORDS:
                _twist_state(key)
                position = 0
            for index in range(_STATE_WORDS):
                word = np.uint32(key[index] ^ key[index] >> 11)
                word = np.uint32(word ^ word << 7 & 0x9D2C5680)
                word = np.uint32(word ^ word << 15 & 0xEFC60000)
                words[index] = word ^ word >> 18
            # The next draw overwrites a rejected one, which avoids an unpredictable branch.
            first = last
            while last > 0 and position < _STATE_WORDS:
                while mask >> 1 >= last:
                    mask >>= 1
                # Each word lowers `last` by at most 1, so `mask` holds up to this position.
                end = min(_STATE_WORDS, position + last - (mask >> 1))
                for index in range(position, end):
                    draw: Any = np.int64(words[np.uint64(index)]) & mask
                    draws[np.uint64(first - last)] = draw
                    last -= draw <= last
                position = end
            for index in range(first - last):
                row, other = np.uint64(first - index), draws[index]
                order[row], order[other] = order[other], order[row]
        return position

    return shuffle


@helper
def _twist_state(key: Any) -> None:
    # Three loops without a wrapping index, so that LLVM vectorizes them.
    split = _STATE_WORDS - _TWIST_OFFSET
    for index in range(split):
        key[index] = _twist_word(key[index], key[index + 1], key[index + _TWIST_OFFSET])
    for index in range(_TWIST_OFFSET - 1):
        key[index + split] = _twist_word(key[index + split], key[index + split + 1], key[index])
    key[-1] = _twist_word(key[-1], key[0], key[_TWIST_OFFSET - 1])


@helper
def _twist_word(word: int, next_word: int, distant_word: int) -> int:
    bits = word & 0x80000000 | next_word & 0x7FFFFFFF
    return distant_word ^ bits >> 1 ^ -(bits & 1) & 0x9908B0DF


@functools.lru_cache(maxsize=16)
def _compile_gather(column_count: int) -> Any:
    rows_type, output_type = make_input_type("float32", 2), make_output_type("float32", 2)

    @kernel(rows_type, make_input_type("int32"), output_type, variant=(column_count,))
    def gather(rows: Any, order: Any, output: Any) -> None:
        source, target = rows.reshape(-1), output.reshape(-1)
        for index in range(len(order)):
            upcoming = order[np.uint64(min(index + _PREFETCH_DISTANCE, len(order) - 1))]
            prefetch(source, np.int64(upcoming) * column_count)
            start = np.int64(order[index]) * column_count
            for column in range(column_count):
                target[index * column_count + column] = source[np.uint64(start + column)]

    return gather
