"""Build a BEV pool plan from calibration."""

import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_prep.bev_plan.format2_writer import make_tiling
from gpu_prep.bev_plan.header import check_shape
from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.config.bev_view import BevView
from gpu_prep.core import checks, streams
from gpu_prep.core.arrays import (
    Array,
    ArrayLike,
    ArraySpec,
    disable_inference_mode,
    get_device,
    get_dtype_name,
    to_numpy,
)
from gpu_prep.core.specs import PlanShape
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.matrices import IMAGE_MATRICES, pad_matrix, validate_matrices
from gpu_prep.ops.operator import define_operator, is_tracing

Matrix = ArrayLike | Sequence[Sequence[object]]

MATRICES = ("camera2lidar", "camera_intrinsics", "img_aug_matrix", "lidar_aug_matrix")
MAX_SAMPLES = 2**15
MAX_BATCH_POINTS = 2**28


class PlanTables(NamedTuple):
    """As `PlanShape` describes them."""

    spans: Array
    entries: Array


def bev_pool_plan(
    camera2lidar: Matrix,
    camera_intrinsics: Matrix,
    img_aug_matrix: Matrix,
    lidar_aug_matrix: Matrix,
    view: BevView,
    format: int = 1,
    context_channels: int | None = None,
    backend: str | None = None,
    *,
    dtype: str = "float32",
    workers: int = 4,
    tile: tuple[int, int] | None = None,
    check: bool = True,
) -> BevPlan:
    """Find the BEV cell of every frustum point, on the calibration's device.

    Each matrix may have a leading batch axis, and may leave out its last row. All but
    `camera2lidar` may be 3 x 3.

    Args:
        camera2lidar: [N,4,4], from each of N cameras to the LiDAR.
        camera_intrinsics: [N,4,4]. The fourth column holds a stereo baseline, as in KITTI's P2.
        img_aug_matrix: [N,4,4], from each original image to the network's input. The pixel offset
            is in the fourth column, or in the third of a 3 x 3 matrix.
        lidar_aug_matrix: [4,4], the augmentation of the points.
        view: from `load_config`, or a `BevView`.
        format: 1 sums a cell's points in frustum order; 2 by image column, depth and row.
        context_channels: for format 2, the pool's C.
        backend: "cpu" or "triton". By default, the one for the data's device.
        dtype: for format 2, the pool's input type.
        workers: for format 2, how many streams `to_bytes` writes.
        tile: for format 2, a tile's cells along x and y; 8 x 8 unless the z cells need less.
        check: raise on a singular, transposed or non-finite matrix. On a GPU that
            synchronizes, so it is skipped under graph capture. Unchecked, points with no finite
            position are left out.

    Returns:
        The plan, with one sample for each in the batch.
    """
    arguments = camera2lidar, camera_intrinsics, img_aug_matrix, lidar_aug_matrix
    matrices: list[Array] = [m if hasattr(m, "shape") else np.asarray(m) for m in arguments]
    format = checks.validate_int("format", format, 1, 2)
    if not isinstance(view, BevView):
        raise TypeError(f"view must be a BevView or a view from load_config, got {view!r}")
    tracing, view_size = is_tracing(), (len(view.ds), len(view.ys), len(view.xs), *view.nx)
    validate = validate_matrix_shapes if tracing else _validate_cached
    samples, shape = validate(tuple([matrix.shape for matrix in matrices]), view_size)
    tiling = make_tiling(shape, context_channels, dtype, workers, tile) if format == 2 else None
    # Calibration is small and often of mixed kinds, so it follows the first matrix on a GPU.
    if tracing:
        import torch

        matrices = [torch.as_tensor(matrix) for matrix in matrices]
        device = ([m.device for m in matrices if m.device.type != "cpu"] or [matrices[0].device])[0]
        # A cached copy of the view's numbers could be allocated in a CUDA graph's memory pool.
        numbers = torch.tensor(view.numbers, dtype=torch.float32, device=device)
        matrices = [matrix.to(device) for matrix in matrices]
        options = view, samples, shape, format, bool(check)
        tables = _bev_pool_plan(backend, numbers, matrices, *options)
        return BevPlan(shape, view.order, format, samples, {str(device): tuple(tables)}, tiling)
    leader = next((m for m in matrices if get_device(m) != "cpu"), matrices[0])
    # The plan keeps its tables in the backend's form, whatever kind of array the caller has.
    with BackendContext(backend, [leader]) as ctx:
        tables = _bev_pool_plan.function(ctx, None, matrices, view, samples, shape, format, check)
        if ctx.device != "cpu" and not ctx.is_capturing():
            streams.mark_constant(tables.spans)
    return BevPlan(shape, view.order, format, samples, {ctx.device: tuple(tables)}, tiling)


def validate_matrix_shapes(
    shapes: Sequence[Sequence[int]], view_size: Sequence[int]
) -> tuple[int, PlanShape]:
    """The number of samples and the plan's shape, from the matrices' shapes."""
    cameras = int(shapes[0][-3]) if len(shapes[0]) > 2 else 0
    samples = 1
    for name, matrix_shape in zip(MATRICES, shapes, strict=True):
        actual, camera_axis = tuple(matrix_shape), () if name == "lidar_aug_matrix" else (cameras,)
        sizes = [(4, 4), (3, 4), (3, 3)][: 2 if name == "camera2lidar" else 3]
        batch = actual[: -2 - len(camera_axis)]
        if actual[-2:] not in sizes or actual[len(batch) : -2] != camera_axis or len(batch) > 1:
            expected = " or ".join(
                f"[{'N, ' * len(camera_axis)}{rows}, {width}]" for rows, width in sizes
            )
            raise ValueError(
                f"{name} must have shape {expected}{', with the same N for all' * len(camera_axis)}"
                f", after an optional batch axis; got {list(actual)}"
                + (", which looks transposed" if actual[-2:] == (4, 3) else "")
            )
        if batch and batch[0] != 1:
            if samples not in (1, batch[0]):
                raise ValueError(f"{name} has {batch[0]} samples, but another matrix has {samples}")
            samples = batch[0]
    shape = PlanShape(cameras, *view_size)
    check_shape(shape)
    largest = max(shape.points + 1024 * cameras, shape.cells)
    max_samples = min(MAX_SAMPLES, MAX_BATCH_POINTS // largest)
    return checks.validate_int("the number of samples", int(samples), 1, max_samples), shape


_validate_cached = functools.lru_cache(maxsize=64)(validate_matrix_shapes)


def infer_tables(samples: int, shape: PlanShape) -> PlanTables:
    return PlanTables(
        ArraySpec((samples, shape.cells, 2), "int32"), ArraySpec((samples, shape.points), "int32")
    )


@define_operator(infer_tables, inputs=["numbers"])
def _bev_pool_plan(
    ctx: BackendContext,
    numbers: Array | None,
    matrices: list[Array],
    view: BevView,
    samples: int,
    shape: PlanShape,
    format: int,
    check: bool,
) -> PlanTables:
    """`numbers` is `view.numbers` on the device, or None for a cached copy."""
    for name, matrix in zip(MATRICES, matrices, strict=True):
        if not get_dtype_name(matrix).startswith(("float", "bfloat", "int", "uint")):
            raise TypeError(f"{name} must hold real numbers, got {get_dtype_name(matrix)}")
    is_capturing = ctx.is_capturing()
    matrices = list(map(ctx.copy_to_device, MATRICES, matrices))
    padded = [
        pad_matrix(name, ctx.to_contiguous(matrix, "float32"))
        for name, matrix in zip(MATRICES, matrices, strict=True)
    ]
    # The values are read before the launches, and validated while the kernels run.
    host_values = _read_matrices(padded) if check and not is_capturing else []
    numbers = ctx.get_constant(view.json, view.samples) if numbers is None else numbers
    with disable_inference_mode():
        spans, entries = ctx.run_cached(_launch_plan, numbers, samples, shape, format, *padded)
    for name, matrix, values in zip(MATRICES, matrices, host_values, strict=False):
        camera_count = 0 if name == "lidar_aug_matrix" else shape.cameras
        requirement = "invertible" if name in IMAGE_MATRICES else None
        validate_matrices(name, values, matrix.shape[-1] == 3, camera_count, requirement)
    if ctx.device != "cpu" and not is_capturing:
        streams.record_write(spans)
    return PlanTables(spans, entries)


def _read_matrices(matrices: list[Array]) -> list[np.ndarray]:
    """Host copies, with one synchronization."""
    if isinstance(matrices[0], np.ndarray):
        return matrices
    values = to_numpy(sys.modules["torch"].cat([matrix.view(-1) for matrix in matrices]))
    return np.split(values, np.cumsum([matrix.numel() for matrix in matrices[:-1]]))


def _launch_plan(
    ctx: BackendContext,
    numbers: Array,
    samples: int,
    shape: PlanShape,
    format: int,
    *matrices: Array,
) -> list[Array]:
    pairs = zip(matrices, (shape.cameras,) * 3 + (1,), strict=True)
    batched = [matrix.reshape(-1, camera_count, 4, 4) for matrix, camera_count in pairs]
    tables = ctx.allocate_all(infer_tables(samples, shape))
    ctx.get_kernels("bev_plan").build(batched, numbers, shape, format == 2, *tables)
    return tables
