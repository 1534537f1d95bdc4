"""Writing format 2: the grid in tiles, each tile's image columns in chunks that fit a cache."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gpu_prep.bev_plan.header import HEADER_WORDS, write_header
from gpu_prep.core import checks, memory
from gpu_prep.core.specs import PlanShape

# SiMa does not publish how much of a vector core's memory holds context columns.
CACHE_BYTES = 32 * 1024
MAX_CHANNELS = 1024
MAX_SLOTS = 256
MAX_TILE_CELLS = 1024
WINDOW_SPACE = 2**14  # the range of a point word's offset field
ROW_SPACE = 2**18  # likewise for `slot * fH + h`
MAX_DEPTHS = 2**12 - 1
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


class Tiling(NamedTuple):
    workers: int
    tile_h: int
    tile_w: int
    slots: int  # image columns that fit the cache


def count_cache_slots(shape: PlanShape, channels: int, dtype: str) -> int:
    """Return the number of image columns of context that fit the cache."""
    column_bytes = shape.height * channels * ITEM_BYTES[dtype]
    return max(1, min(CACHE_BYTES // column_bytes, MAX_SLOTS, ROW_SPACE // shape.height))


def make_tiling(shape: PlanShape, channels: Any, dtype: str, workers: int, tile: Any) -> Tiling:
    """Check that format 2 can hold a plan of this shape. `tile` may be None for the default."""
    if channels is None:
        raise ValueError("format 2 needs context_channels, the C of the pool's context")
    channels = checks.validate_int("context_channels", channels, 1, MAX_CHANNELS)
    dtype = checks.validate_choice("dtype", dtype, ITEM_BYTES)
    if tile is None:
        side = max([1] + [n for n in (2, 4, 8) if n * n * shape.nz <= MAX_TILE_CELLS])
        tile = side, side
    tile_h, tile_w = (
        checks.validate_int("tile", n, 1) for n in checks.validate_sequence("tile", tile, 2)
    )
    checks.validate_int(
        "in format 2, a tile's cells", tile_h * tile_w * shape.nz, 1, MAX_TILE_CELLS
    )
    checks.validate_int("in format 2, the feature height", shape.height, 1, WINDOW_SPACE)
    checks.validate_int("in format 2, the number of depths", shape.depths, 1, MAX_DEPTHS)
    checks.validate_int("in format 2, cameras times columns", shape.cameras * shape.width, 1, 2**24)
    tiles = max(-(-shape.nx // tile_h), -(-shape.ny // tile_w))
    checks.validate_int("in format 2, the tiles along an axis", tiles, 1, 2**16)
    slots = count_cache_slots(shape, channels, dtype)
    return Tiling(checks.validate_int("workers", workers, 1, 16), tile_h, tile_w, slots)


def compute_capacity(shape: PlanShape, workers: int, tile_h: int, tile_w: int) -> int:
    """Return an upper bound on the bytes of `write` for any calibration and any cache.

    At worst each point has a run of its own, and each window a load and a chunk of its own.
    """
    tiles = -(-shape.nx // tile_h) * -(-shape.ny // tile_w)
    windows = min(tiles * shape.cameras * shape.width * _count_slabs(shape), shape.points)
    return 4 * (HEADER_WORDS + 2 * workers + 2 * tiles + 5 * windows + 2 * shape.points)


def write(shape: PlanShape, spans: np.ndarray, entries: np.ndarray, tiling: Tiling) -> bytes:
    """Serialize one sample's tables, preserving each cell's order by column, depth and row."""
    from gpu_prep.bev_plan.format2_stream import get_stream_kernel  # it imports Numba

    workers, tile_h, tile_w, _ = tiling
    lengths, slabs = (spans[:, 1] - spans[:, 0]).reshape(shape[4:]), _count_slabs(shape)
    camera, row, column = np.indices((shape.cameras, shape.height, shape.width), np.int32)
    pixels = np.column_stack([(camera * shape.width + column).ravel() * slabs, row.ravel()])
    depth_slabs = np.arange(shape.depths, dtype=np.int32) // (WINDOW_SPACE // shape.height)
    sizes = *shape[4:], shape.height, shape.depth_bits, slabs, *tiling[1:], WINDOW_SPACE
    inputs = np.ascontiguousarray(spans), np.ascontiguousarray(entries), pixels, depth_slabs, sizes
    windows = np.full((shape.cameras * shape.width * slabs, 4), -1, np.int32)

    # Each worker takes neighbouring tiles, which share columns, and an equal share of the points.
    strips = np.add.reduceat(lengths.sum(axis=2), np.arange(0, shape.nx, tile_h))
    work = np.add.reduceat(strips, np.arange(0, shape.ny, tile_w), axis=1).ravel() + 1
    tile_workers = (np.cumsum(work) - work) * workers // work.sum()
    tile_offsets = np.searchsorted(tile_workers, np.arange(workers + 1)).tolist()

    words = memory.empty((compute_capacity(shape, *tiling[:3]) // 4,), np.uint32)
    words[:HEADER_WORDS] = write_header(2, shape, lengths)
    words[[11, 13, 14]], position = tiling[:3], HEADER_WORDS + 2 * workers
    directory = words[HEADER_WORDS:position].reshape(workers, 2)
    for worker, (first, end) in enumerate(itertools.pairwise(tile_offsets)):
        directory[worker] = position, end - first
        position = get_stream_kernel()(*inputs, first, end, windows, words, position)
    return words[:position].astype("<u4", copy=False).tobytes()


def _count_slabs(shape: PlanShape) -> int:
    """Return the number of depth slabs, each small enough for one chunk to address."""
    return -(-shape.depths // max(WINDOW_SPACE // shape.height, 1))
