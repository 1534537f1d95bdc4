"""Calls that between them run every kernel. The GPU command and the compile tests share them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep.ops.scatter import CanvasOptions, scatter_pillars
from testkit import workloads
from testkit.check import Check, OpWithInputs
from testkit.discovery import import_matching


def _prepare_voxelize(
    preset: str, order: str, shares: tuple[float, ...], overrides: dict[str, Any], points: int
) -> OpWithInputs:
    config = gp.load_config(preset, **overrides)
    real = points > 100_000 and shares == (1,)
    size = int(points * max(shares))
    cloud = workloads.load_cloud(preset) if real else workloads.simulate_cloud(size, config.columns)
    cloud = workloads.reorder_points(cloud, order).copy()
    cloud[::97, 0], cloud[1::97, 1], cloud[2::97, -1] = np.nan, -1e-40, np.inf
    clouds = [cloud[: int(points * share)] for share in shares]
    return lambda backend, *arrays: gp.voxelize(arrays, config, backend=backend), clouds


def _run_with_gradients(op: Callable[..., Any], *inputs: torch.Tensor) -> list[torch.Tensor]:
    if not inputs[0].is_floating_point():
        return [op(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = op(*leaves)
    if not getattr(result, "requires_grad", False):
        return [result]
    return [result.detach(), *torch.autograd.grad(result, leaves, result.detach())]


def _prepare_dynamic(reduction: str, dtype: str, points: int) -> OpWithInputs:
    config = gp.load_config("centerpoint-nuscenes")

    def op(backend: str, cloud: torch.Tensor, values: torch.Tensor) -> Any:
        voxels = gp.dynamic_voxelize(cloud, config, backend)
        return voxels, _run_with_gradients(
            lambda v: gp.reduce_voxels(v, voxels, reduction, backend), values
        )

    return op, [
        workloads.simulate_cloud(points, config.columns),
        workloads.make_values((points, 10), dtype),
    ]


def _prepare_distinct_scatter(side: int, points: int) -> OpWithInputs:
    """The encoder's scatter, which does not sort its rows."""
    cells = np.random.default_rng(0).permutation(side * side)[: points // 16].astype(np.int32)
    options = CanvasOptions(side, side, 0, "nchw", check=False, distinct=True)
    features, count = (
        workloads.make_values((len(cells), 64), "float32"),
        np.array([len(cells)], np.int32),
    )
    return (
        lambda backend, *arrays: (
            scatter_pillars(backend, arrays[0], arrays[1], arrays[2], options).canvas
        ),
        [features, np.column_stack(np.divmod(cells, side)), count],
    )


def _prepare_scatter(dtype: str, layout: str, packed: bool, side: int, points: int) -> OpWithInputs:
    pillars = points // 16
    cells = np.random.default_rng(0).integers(0, side, (2, pillars, 4), np.int32)
    cells[..., 0], cells[..., 1] = [[0], [1]], 0
    features = workloads.make_values((2, pillars, 64), dtype)
    inputs = (
        [features.reshape(-1, 64), cells.reshape(-1, 4)] if packed else [features, cells[..., 2:]]
    )

    def op(backend: str, features: torch.Tensor, cells: torch.Tensor, count: torch.Tensor) -> Any:
        settings = side, side, None, layout, backend
        return _run_with_gradients(
            lambda f: gp.pillar_scatter(f, cells, count, *settings, check=False), features
        )

    return op, [*inputs, np.array([pillars, pillars // 2], np.int32)]


def _prepare_sweeps(points: int) -> OpWithInputs:
    poses = [gp.pose_matrix((np.cos(i), 0, 0, np.sin(i)), (i, 0, 0)) for i in range(3)]

    def op(backend: str, *clouds: torch.Tensor) -> Any:
        return gp.merge_sweeps(clouds, poses, (2, 1, 0), ego_radius=9, padded=True, backend=backend)

    return op, np.split(
        workloads.simulate_cloud(points, ("x", "y", "z")), [points // 2, points // 2]
    )


def _prepare_plan(view: gp.BevView, format: int, points: int) -> OpWithInputs:
    def op(backend: str, *matrices: torch.Tensor) -> Any:
        return workloads.build_plan(matrices, view, format, backend=backend, check=False)

    return op, workloads.load_calibration()


def _prepare_pool(
    view: gp.BevView, format: int, dtype: str, axes: str, channels: int, points: int
) -> OpWithInputs:
    plan = workloads.build_plan(workloads.load_calibration(), view, format)
    inputs = workloads.make_pool_inputs(plan, dtype, channels)
    options: dict[str, Any] = {"axes": axes, "channels_last": axes == "hwc"}
    if dtype == "int8":
        options |= {"quantization": gp.Quantization(multiplier=1e-3), "depth_zero_point": -128}

    def op(backend: str, *arrays: torch.Tensor) -> Any:
        return _run_with_gradients(
            lambda d, c: gp.bev_pool(d, c, plan, backend=backend, **options), *arrays
        )

    return op, inputs if axes == "hwc" else [np.moveaxis(a, 3, 1).copy() for a in inputs]


def list_checks(full_size: bool) -> Iterator[Check]:
    """At full size, with the presets' own shapes; otherwise small enough to interpret."""
    cap: dict[str, Any] = {} if full_size else {"max_voxels": 100}
    rounding = {"scale": 0.00771821, "zero_point": 3, "rounding": "toward-zero"}
    half: dict[str, Any] = {"quantization": None, "dtype": "bfloat16"}
    voxel_rows: list[tuple[str, str, tuple[float, ...], dict[str, Any]]] = [
        ("horizon-centerpoint", "scan", (1,), {}),
        ("horizon-centerpoint", "one cell", (1,), {}),
        (
            "horizon-centerpoint",
            "shuffled",
            (0.3, 0, 1),
            {"max_voxels": 90, "overflow": "merge-dsp"},
        ),
        ("horizon-pointpillars", "scan", (1,), {"quantization": rounding}),
        ("sima-pointpillars", "scan", (1,), {}),
        ("sima-pointpillars", "shuffled", (1,), half | {"encoding": "decorate-legacy"}),
        ("centerpoint-nuscenes", "shuffled", (10 if full_size else 2,), {"layout": "padded"}),
        ("voxelnet-nuscenes", "scan", (1,), {"layout": "packed"}),
        ("voxelnet-nuscenes", "shuffled", (1,), {"encoding": "mean", "dtype": "float16"}),
    ]
    for preset, order, shares, overrides in voxel_rows:
        prepare = functools.partial(_prepare_voxelize, preset, order, shares, cap | overrides)
        name = f"voxelize {preset}, {order}, sizes {shares} {overrides or ''}".strip()
        yield Check(name, prepare, waits=preset == "voxelnet-nuscenes")
    for reduction, dtype in (("mean", "float32"), ("max", "float16")):
        yield Check(
            f"dynamic {reduction}",
            functools.partial(_prepare_dynamic, reduction, dtype),
            waits=True,
        )
    for row in (
        ("float32", "nchw", True),
        ("int8", "nhwc", False),
        ("bfloat16", "mla-tiled", False),
    ):
        yield Check(
            f"scatter {row}", functools.partial(_prepare_scatter, *row, 512 if full_size else 8)
        )
    yield Check(
        "scatter distinct rows",
        functools.partial(_prepare_distinct_scatter, 512 if full_size else 8),
    )
    yield Check("merge sweeps", _prepare_sweeps)
    fusion, bevdet = (
        workloads.load_view(full_size),
        workloads.load_view(full_size, "bevdet-nuscenes"),
    )
    for format in (1, 2):
        yield Check(f"plan format {format}", functools.partial(_prepare_plan, fusion, format))
    for view, *request in (
        (fusion, 1, "float32", "hwc", 80),
        (fusion, 2, "bfloat16", "hwc", 80),
        (fusion, 2, "int8", "hwc", 80),
        (fusion, 1, "float32", "chw", 31),
        (bevdet, 1, "float16", "chw", 64),
    ):
        yield Check(f"pool {tuple(request)}", functools.partial(_prepare_pool, view, *request))  # type: ignore[arg-type]
    for module in import_matching("testkit/*_checks.py"):
        if module.__name__ != __name__:
            yield from module.list_checks(full_size)
