"""The reference tensors of one frame: the ops' inputs, given or random, and their outputs."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.core import checks
from gpu_prep.core.arrays import to_numpy
from gpu_prep.core.specs import PlanShape
from gpu_prep.io.reading import translate_read_errors
from gpu_prep.ops import bev_pool as pool_op
from gpu_prep.ops import scatter as scatter_op
from gpu_prep.ops.backend import to_backend_device
from gpu_prep.ops.bev_plan import MATRICES, bev_pool_plan
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.ops.scatter import pillar_scatter
from gpu_prep.ops.voxelize import voxelize_from_host
from gpu_prep.tools.export import get_stored_arrays
from gpu_prep.tools.verify.dump import Dump, DumpFormatError, Tensor
from gpu_prep.tools.verify.settings import Setup

OPS = ("voxelize", "scatter", "plan", "pool")
POOL_LAYOUTS = ("nhwc", "nchw")
PILLAR_CHANNELS, CONTEXT_CHANNELS = 64, 80


def compute_tensors(
    op: str, frame: Any, inputs: Dump, setup: Setup, backend: str
) -> dict[str, np.ndarray]:
    """Return the tensors of `op` and of the op before it. `frame` is a cloud or four matrices."""
    if op in ("voxelize", "scatter"):
        arrays = get_stored_arrays(voxelize_from_host([frame], setup.config, backend))
        return arrays | (_run_scatter(arrays, inputs, setup, backend) if op == "scatter" else {})
    if op == "plan":
        return {"plan": _as_array(build_plan(frame, setup, backend))}
    return _run_pool(frame, inputs, setup, backend)


def read_calibration(path: Path, frame: int) -> list[np.ndarray]:
    """Read the four matrices of `bev_pool_plan`, by name, from JSON or from a `.npz`."""
    if path.suffix.lower() not in (".json", ".npz"):
        raise ValueError(f"for a BEV view, INPUT is a calibration in .json or .npz, not {path}")
    with translate_read_errors(path):
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                document = dict(archive)
        else:
            document = json.loads(path.read_text("utf-8-sig"))
        frames = document if isinstance(document, list) else [document]
        if not 0 <= frame < len(frames):
            raise ValueError(f"it has no frame {frame}")
        table = {name.lower(): value for name, value in frames[frame].items()}
        if missing := [name for name in MATRICES if name not in table]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        return [np.array(table[name], np.float32) for name in MATRICES]


def get_input_dtype(tensor: Tensor | None, setup: Setup) -> str:
    """Return the dtype of the file or the options, or else the default for the other settings."""
    is_tiled = setup.options.layout == "mla-tiled"
    default = "bfloat16" if is_tiled else getattr(setup.config, "dtype", "float32")
    return (tensor.dtype if tensor else None) or setup.options.dtype or default


@contextlib.contextmanager
def _suggest_options() -> Iterator[None]:
    try:
        yield
    except DumpFormatError as error:
        raise DumpFormatError(f"{error}; --dtype and --channels say what an input holds") from None


@_suggest_options()
def read_pillars(tensor: Tensor, rows: int, setup: Setup) -> np.ndarray:
    """Return [rows, C], without any rows of padding after them."""
    config, dtype = setup.config, get_input_dtype(tensor, setup)
    _check_one_z_cell(setup)
    size = len(tensor.values(dtype))
    padded = rows if config.spec.packed else config.spec.feature_rows
    has_shape = tensor.format == "npy" and tensor.array.ndim > 1
    channels = tensor.array.shape[-1] if has_shape else setup.options.channels
    channels = channels or size // (padded if size % max(rows, 1) else max(rows, 1))
    stored = padded if size == padded * channels else rows
    return tensor.to_shape(dtype, (stored, channels or PILLAR_CHANNELS))[:rows]


@_suggest_options()
def read_pool_inputs(dump: Dump, shape: PlanShape, setup: Setup) -> list[np.ndarray]:
    """Return depth and context, with the axes that the options declare."""
    dtype = get_input_dtype(dump["depth"], setup)
    channels = setup.options.channels or len(dump["context"].values(dtype)) // shape.pixels
    sizes = ("depth", shape.depths), ("context", max(channels, 1))
    return [
        dump[name].to_shape(dtype, _get_input_shape(shape, size, setup)) for name, size in sizes
    ]


def scatter(
    pillars: np.ndarray, coordinates: np.ndarray, count: Any, setup: Setup, backend: str
) -> np.ndarray:
    arrays = (to_backend_device(array, backend) for array in (pillars, coordinates))
    settings = setup.options.zero_point, setup.options.layout, backend
    return to_numpy(pillar_scatter(*arrays, count, *setup.config.canvas_size, *settings))  # type: ignore[call-arg]


def build_plan(matrices: list[np.ndarray], setup: Setup, backend: str) -> BevPlan:
    options = setup.options
    pose, intrinsics, warp, lidar = (to_backend_device(matrix, backend) for matrix in matrices)
    format, channels = options.plan_format or 1, options.channels or CONTEXT_CHANNELS
    plan = bev_pool_plan(
        *(pose, intrinsics, warp, lidar, setup.config, format, channels, backend),
        dtype=get_input_dtype(None, setup),
    )
    if plan.samples > 1:
        raise ValueError(f"the calibration must hold one sample, not {plan.samples}")
    return plan


def pool(
    depth: np.ndarray, context: np.ndarray, plan: BevPlan, setup: Setup, backend: str
) -> np.ndarray:
    """Return [1, C, rows, columns], stored as the options' layout says."""
    options = setup.options
    bev = bev_pool(
        *(to_backend_device(depth, backend), to_backend_device(context, backend), plan),
        *(options.axes, options.depth_zero_point, options.context_zero_point),
        *(setup.quantization, backend),
        channels_last=get_pool_layout(setup) == "nhwc",
    )
    return to_numpy(getattr(bev, "codes", bev))


def get_pool_layout(setup: Setup) -> str:
    return checks.validate_choice("a pool's --layout", setup.options.layout, POOL_LAYOUTS)


def _run_scatter(
    voxels: dict[str, np.ndarray], inputs: Dump, setup: Setup, backend: str
) -> dict[str, np.ndarray]:
    _check_one_z_cell(setup)
    coordinates = voxels["coordinates"]
    rows = coordinates.size // coordinates.shape[-1]
    if "pillars" in inputs:
        pillars = read_pillars(inputs["pillars"], rows, setup)
    else:
        channels = setup.options.channels or PILLAR_CHANNELS
        checks.validate_int("--channels", channels, 1, scatter_op.MAX_CHANNELS)
        pillars = _make_random((rows, channels), get_input_dtype(None, setup), -1)
    canvas = scatter(pillars, coordinates, voxels["count"], setup, backend)
    return {"pillars": pillars, "canvas": canvas}


def _run_pool(
    matrices: list[np.ndarray], inputs: Dump, setup: Setup, backend: str
) -> dict[str, np.ndarray]:
    plan = build_plan(matrices, setup, backend)
    if {"depth", "context"} <= inputs.keys():
        depth, context = read_pool_inputs(inputs, plan.shape, setup)
        sizes = {"dtype": depth.dtype.name, "channels": context.size // plan.shape.pixels}
        plan = build_plan(matrices, setup.apply_changes(sizes), backend)  # format 2 depends on them
    elif inputs.keys() & {"depth", "context"}:
        raise ValueError("give both --depth and --context, or neither")
    else:
        channels = setup.options.channels or CONTEXT_CHANNELS
        checks.validate_int("--channels", channels, 1, pool_op.MAX_CHANNELS)
        depth, context = (
            _make_random(
                _get_input_shape(plan.shape, size, setup), get_input_dtype(None, setup), low
            )
            for size, low in ((plan.shape.depths, 0), (channels, -1))
        )
    if "plan" in inputs:
        plan = BevPlan.from_bytes(inputs["plan"].array.tobytes(), setup.config.order)
    bev = pool(depth, context, plan, setup, backend)
    bev = bev.transpose(0, 2, 3, 1) if get_pool_layout(setup) == "nhwc" else bev
    return {"plan": _as_array(plan), "depth": depth, "context": context, "bev": bev}


def _check_one_z_cell(setup: Setup) -> None:
    if setup.config.grid[2] > 1:
        raise ValueError(f"scatter needs one z cell, but voxel_size gives {setup.config.grid[2]}")


def _get_input_shape(shape: PlanShape, size: int, setup: Setup) -> tuple[int, ...]:
    image = shape.height, shape.width
    return shape.cameras, *((*image, size) if setup.options.axes == "hwc" else (size, *image))


def _as_array(plan: BevPlan) -> np.ndarray:
    return np.frombuffer(plan.to_bytes(), np.uint8)


def _make_random(shape: tuple[int, ...], dtype: str, low: int) -> np.ndarray:
    """Return seeded random INT8 codes, or floats from `low` to 1."""
    rng = np.random.default_rng(shape)
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    return rng.uniform(low, 1, shape).astype(np.float32).astype(dtype)
