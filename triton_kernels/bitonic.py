"""A bitonic sorting network in registers, for one thread block.

It compiles to fewer instructions than `tl.sort`, and the interpreter runs it far faster.
"""

import triton
import triton.language as tl


@triton.jit
def _exchange(words: tl.tensor, BITS: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """Order each pair of words whose indices differ in one bit."""
    pairs = tl.reshape(words, [1 << (BITS - BIT - 1), 2, 1 << BIT])
    other = tl.sum(pairs, 1, keep_dims=True) - pairs  # exact, even where the sum wraps
    upper = tl.reshape(tl.arange(0, 2), [1, 2, 1]) == 1
    pairs = tl.where(upper, tl.maximum(pairs, other), tl.minimum(pairs, other))
    return tl.reshape(pairs, [1 << BITS])


@triton.jit
def sort(words: tl.tensor, BITS: tl.constexpr, THREADS: tl.constexpr = 128) -> tl.tensor:
    """Sort 2**BITS integers, ascending. The program's number of THREADS is only a hint."""
    # Low index bits are exchanged most often. The words' order does not matter yet, so relabel
    # them, at no cost, to make neighbours of the words that a thread already holds.
    words = tl.reshape(tl.trans(tl.reshape(words, [(1 << BITS) // THREADS, THREADS])), [1 << BITS])
    index = tl.arange(0, 1 << BITS)
    for stage in tl.static_range(1, BITS + 1):
        # Complementing every other block makes it descend under ascending exchanges.
        flip = (0 - ((index >> stage) & 1)).to(words.dtype)
        words ^= flip
        for step in tl.static_range(stage):
            words = _exchange(words, BITS, stage - 1 - step)
        words ^= flip
    return words
