"""Copy rows of channels: gather or scatter by an index, or transpose between rows and planes.

Rows are [N,C] and planes [B,C,H*W]. A thread block copies one tile of rows and channels, which the
compiler transposes through shared memory so that loads and stores are both coalesced.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.triton_kernels.convert import as_integers
from gpu_prep.triton_kernels.launch import cdiv, kernel, next_power_of_two
from gpu_prep.triton_kernels.tuning import TUNING

FILL_BYTES = 2**14
_FILL_BYTES = tl.constexpr(FILL_BYTES)


@triton.jit
def fill_block(target_ptr: tl.tensor, block: tl.tensor, size: tl.tensor, value: tl.tensor) -> None:
    """Fill FILL_BYTES of the target. A latency-bound kernel can run this in additional blocks."""
    BLOCK: tl.constexpr = 8 * _FILL_BYTES // target_ptr.dtype.element_ty.primitive_bitwidth
    start, index = block.to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    value = tl.cast(value, target_ptr.dtype.element_ty)
    if start + BLOCK <= size:
        tl.store(target_ptr + start + index, value)
    else:
        tl.store(target_ptr + start + index, value, index < (size - start).to(tl.int32))


@kernel()
def fill_kernel(target_ptr: tl.tensor, size: tl.int64, value: tl.tensor) -> None:
    fill_block(target_ptr, tl.program_id(0), size, value)


def fill(target: torch.Tensor, value: int) -> torch.Tensor:
    """`target.fill_(value)` for a contiguous integer tensor, as a launch that can be replayed."""
    grid = (cdiv(target.nbytes, FILL_BYTES),)
    fill_kernel(grid, 4, target_ptr=target, size=target.numel(), value=value)
    return target


@triton.jit
def _compute_plane_offset(
    row: tl.tensor, channel: tl.tensor, plane: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    return ((row // plane).to(tl.int64) * CHANNELS + channel) * plane + row % plane


@kernel("index_ptr")
def copy_rows_kernel(
    source_ptr: tl.tensor,
    index_ptr: tl.tensor,
    target_ptr: tl.tensor,
    rows: tl.tensor,  # in each plane, or in all where neither side has planes
    source_plane: tl.tensor,
    fill: tl.tensor,
    CHANNELS: tl.constexpr,
    SOURCE: tl.constexpr,  # "rows" or "planes"
    TARGET: tl.constexpr,  # those, or "indexed" rows
    ALIGNED: tl.constexpr,  # a divisor of `rows`
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = rows // ALIGNED * ALIGNED
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    tile, tiles = tl.program_id(0) // BLOCKS, tl.cdiv(rows, ROWS)
    sample = (tile // tiles).to(tl.int64)
    plane_row = tile % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = sample * rows + plane_row
    in_plane = (sample * CHANNELS + channel) * rows + plane_row
    mask = (plane_row < rows) & (channel < CHANNELS)
    has_source, from_row, to_row = mask, row, row
    if index_ptr is not None:
        index = tl.load(index_ptr + row, plane_row < rows, other=-1)
        has_source &= index >= 0
        if TARGET == "indexed":
            to_row, mask = index.to(tl.int64), has_source
        else:
            from_row = index.to(tl.int64)
    if SOURCE == "rows":
        load_ptr = source_ptr + from_row * CHANNELS + channel
    elif index_ptr is None:
        load_ptr = source_ptr + in_plane
    else:
        load_ptr = source_ptr + _compute_plane_offset(
            tl.maximum(index, 0), channel, source_plane, CHANNELS
        )
    value = tl.load(load_ptr, has_source, other=fill.to(source_ptr.dtype.element_ty))
    if TARGET == "planes":
        tl.store(target_ptr + in_plane, value, mask)
    elif target_ptr.dtype != source_ptr.dtype:
        store_ptr = target_ptr + to_row * (2 * CHANNELS) + channel
        tl.store(store_ptr, value.to(tl.int8), mask)
        tl.store(store_ptr + CHANNELS, (value >> 8).to(tl.int8), mask)
    else:
        tl.store(target_ptr + to_row * CHANNELS + channel, value, mask)


def copy_rows(
    source: torch.Tensor,
    target: torch.Tensor,
    channels: int,
    index: torch.Tensor | None = None,
    *,
    source_plane: int = 0,
    target_plane: int = 0,
    scatter: bool = False,
    fill: int = 0,
) -> None:
    """Row i of `target` becomes row `index[i]` of `source`, or `fill` where that is -1.

    With `scatter`, row i of `source` goes to row `index[i]`. A plane size of 0 means [rows, C]; any
    other means [rows / plane, C, plane]. A `target` of narrower elements than `source` takes each
    row's low bytes, then its high bytes.
    """
    total = source.numel() // channels if index is None else index.shape[0]
    plane = target_plane or (source_plane if index is None else 0)
    rows = plane or total
    block = min(next_power_of_two(channels), 64)
    if plane:
        block = min(block, 16 if channels % 32 == 16 else 32)
    tile = min(TUNING.scatter_tile_bytes // (block * source.element_size()), 512)
    copy_rows_kernel(
        (total and total // rows * cdiv(rows, tile) * cdiv(channels, block),),
        TUNING.scatter_warps,
        source_ptr=as_integers(source),
        index_ptr=index,
        target_ptr=as_integers(target),
        rows=rows,
        source_plane=source_plane,
        fill=fill,
        CHANNELS=channels,
        SOURCE="planes" if source_plane else "rows",
        TARGET="planes" if target_plane else "indexed" if scatter else "rows",
        ALIGNED=16 if plane and plane % 16 == 0 else 1,
        ROWS=tile,
        BLOCK=block,
    )
