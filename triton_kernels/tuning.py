"""Every constant that changes speed and never results.

`python -m bench.sweep` times the alternatives on a GPU. The values here were chosen from the
compiled code and a model of an H100, not from timings.
"""

from dataclasses import dataclass, field
from typing import Any


def _define_setting(default: int, *alternatives: int) -> Any:
    return field(default=default, metadata={"alternatives": alternatives})


@dataclass
class Tuning:
    group_sort_warps: int = _define_setting(4, 8)
    group_rank_warps: int = _define_setting(4, 8)
    group_registers: int = _define_setting(64, 80, 96, 128)
    group_place_warps: int = _define_setting(4, 8)
    voxelize_bucket_points: int = _define_setting(512, 256, 1024, 2048)
    voxelize_number_warps: int = _define_setting(4, 8)
    voxelize_emit_tile: int = _define_setting(256, 128, 512)
    voxelize_plane_elements: int = _define_setting(8, 4, 16)
    voxelize_plane_steps: int = _define_setting(4, 2, 8)
    layer_pillars: int = _define_setting(4, 2, 8, 16)
    plan_bucket_points: int = _define_setting(8192, 2048, 4096)
    reduce_tile_elements: int = _define_setting(512, 256, 1024)
    scatter_bucket_points: int = _define_setting(192, 96, 384)
    scatter_warps: int = _define_setting(8, 4)
    scatter_tile_bytes: int = _define_setting(16384, 4096, 8192, 32768)
    pool_waves: int = _define_setting(1, 2, 4)
    pool_long_cell: int = _define_setting(128, 64, 96)
    pool_ray_bits: int = _define_setting(2, 1, 3)
    pool_warps: int = _define_setting(4, 2, 8)
    pool_registers: int = _define_setting(128, 96, 168)
    pool_backward_warps: int = _define_setting(4, 2, 8)
    pool_backward_registers: int = _define_setting(128, 168)


TUNING = Tuning()
