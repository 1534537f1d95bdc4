"""The CUDA baselines in `baselines.cu`, as CuPy `RawKernel`s on torch's memory and stream."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.peers.plain_torch import compute_ranks
from gpu_prep import BevPlan, VoxelConfig, load_config

THREADS = 256


def format_source(config: VoxelConfig, channels: int) -> str:
    spec = config.spec
    macros: dict[str, Any] = {"COLUMNS": spec.columns, "SLOTS": spec.slots, "CHANNELS": channels}
    macros["MAX_VOXELS"] = spec.max_voxels
    for axis, lo, size, cells in zip("XYZ", spec.lo, spec.size, spec.grid, strict=True):
        macros |= {f"LO_{axis}": f"({lo}f)", f"SIZE_{axis}": f"{size}f", f"GRID_{axis}": cells}
    defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return defines + Path(__file__).with_name("baselines.cu").read_text()


def _compile_kernel(code: str, name: str) -> Callable[..., None]:
    import cupy

    kernel = cupy.RawKernel(code, name)

    def launch(threads: int, *arguments: Tensor | int) -> None:
        raw = [np.uint64(a.data_ptr()) if isinstance(a, Tensor) else np.int32(a) for a in arguments]
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            kernel((-(-threads // THREADS),), (THREADS,), tuple(raw))

    return launch


def make_atomic_voxelizer(config: VoxelConfig) -> Callable[[Tensor], Any]:
    """Padded raw features, (z, y, x) and sizes, in no fixed order, with no host sync."""
    spec, code = config.spec, format_source(config, 1)
    claim, fill = _compile_kernel(code, "claim_slots"), _compile_kernel(code, "fill_slots")
    cells, m = int(np.prod(spec.grid)), spec.max_voxels

    def voxelize(points: Tensor) -> Any:
        cleared = points.new_zeros(cells + 1 + 4 * m, dtype=torch.int32)
        arrivals, coordinates, sizes = cleared.split([cells + 1, 3 * m, m])
        voxel_of_cell, claims = cleared.new_empty(cells), cleared.new_empty(len(points), 2)
        features = points.new_zeros(m, spec.slots, spec.columns)
        shared = points, len(points), arrivals, voxel_of_cell, claims
        claim(len(points), *shared, coordinates)
        fill(points.numel(), *shared, features, sizes)
        return features, coordinates.view(m, 3), sizes

    return voxelize


def make_interval_pool(plan: BevPlan, channels: int) -> Callable[[Tensor, Tensor], Tensor]:
    """float32 only, as BEVPoolv2 is; other types are widened first, as its wrapper does."""
    sum_intervals = _compile_kernel(
        format_source(load_config("second-kitti"), channels), "pool_intervals"
    )
    pixels, depth_index, lengths = compute_ranks(plan, "cuda")
    cells = lengths.argsort(descending=True)[: int(lengths.count_nonzero())]  # longest first
    starts = lengths.cumsum(0) - lengths
    intervals = torch.stack([starts[cells], lengths[cells].long(), cells, cells], 1).int()

    def pool(depth: Tensor, context: Tensor) -> Tensor:
        depth, context = depth.float(), context.float()
        bev = context.new_zeros(1, plan.shape.nx, plan.shape.ny, plan.shape.nz * channels)
        tables = depth_index, pixels, intervals, len(intervals)
        sum_intervals(len(intervals) * channels, depth, context, *tables, bev)
        return bev.permute(0, 3, 1, 2)

    return pool
