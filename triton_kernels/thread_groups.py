"""Tiles in which a group of GROUP_SIZE neighbouring threads works on one item.

A tile is [threads of the block, elements per thread]. Triton versions disagree on the layout of a
tile with an axis for the groups, and then move every value through shared memory. With this shape
they all keep the values in registers, and exchange them by warp shuffles.
"""

import triton
import triton.language as tl


@triton.jit
def get_group_and_lane(PROGRAM: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tuple:
    """Each of a PROGRAM's threads: its group of GROUP_SIZE threads, and its lane there."""
    thread = tl.arange(0, PROGRAM)[:, None]
    return thread // GROUP_SIZE, thread % GROUP_SIZE


@triton.jit
def broadcast_lane(values: tl.tensor, LANE: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Broadcast the value of one lane to all threads of its group."""
    thread_groups = tl.reshape(values, [values.shape[0] // GROUP_SIZE, GROUP_SIZE])
    return tl.reshape(
        tl.gather(thread_groups, tl.full(thread_groups.shape, LANE, tl.int32), 1), values.shape
    )


@triton.jit
def reduce_group(values: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """All-reduce each group's values, added as a tree of neighbouring pairs."""
    for level in tl.static_range(13):
        if 2**level < GROUP_SIZE:
            pairs = tl.reshape(values, [values.shape[0] // 2 ** (level + 1), 2, 2**level])
            total = tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape)
            values = tl.reshape(total, values.shape)
    return values
