"""Scatter, plan, pool, dynamic voxels and sweeps, against their peers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from bench.implementations import ImplementationList, Target, make_tolerant_verifier
from bench.peers import plain_torch, raw_kernels
from gpu_prep.config.loading import ViewPreset
from gpu_prep.core.checks import DTYPES
from gpu_prep.tools.timing.measure import Case
from testkit import workloads

MULTIPLIER = 1e-3


def _load_points(target: Target) -> np.ndarray:
    return workloads.load_cloud("centerpoint-nuscenes")[: None if target.full_size else 100]


def create_scatter_case(target: Target, name: str, dtype: str, layout: str) -> Case:
    """The real cloud's pillars, with 64 channels."""
    coarse: dict[str, Any] = {} if target.full_size else {"voxel_size": (12.8, 12.8, 8)}
    config = gp.load_config("centerpoint-nuscenes", **coarse)
    out, size = gp.voxelize(_load_points(target), config), config.canvas_size

    def op(backend: str, features: Any, cells: Any, count: Any) -> Any:
        return gp.pillar_scatter(features, cells, count, size[0], size[1], None, layout, backend)

    inputs = [workloads.make_values((len(out.features), 64), dtype), out.coordinates, out.count]
    implementations = ImplementationList(target, op, inputs)
    if layout != "mla-tiled":
        implementations.add_peer(
            "torch",
            lambda: lambda f, c, _: plain_torch.scatter(f, c, size, layout),
            implementations.verify,
        )
    return implementations.build_case(name)


def create_plan_case(target: Target, name: str, format: int) -> Case:
    view = workloads.load_view(target.full_size)

    def op(backend: str, *matrices: Any) -> gp.BevPlan:
        return workloads.build_plan(matrices, view, format, backend=backend)

    implementations = ImplementationList(target, op, workloads.load_calibration())
    lengths = implementations.expected.cell_lengths().ravel()

    def verify(actual: Any) -> None:  # its matrix products round differently
        if np.abs(actual[1].cpu().numpy() - lengths).sum() > 1e-3 * lengths.sum():
            raise AssertionError("its cells differ from the CPU reference")

    implementations.add_peer("torch", lambda: plain_torch.make_planner(view, target.device), verify)
    return implementations.build_case(name)


def create_pool_case(target: Target, name: str, dtype: str, format: int, axes: str = "hwc") -> Case:
    plan = workloads.build_plan(
        workloads.load_calibration(), workloads.load_view(target.full_size), format
    )
    quantization = gp.Quantization(multiplier=MULTIPLIER) if dtype == "int8" else None
    inputs = workloads.make_pool_inputs(plan, dtype)

    def op(backend: str, depth: Any, context: Any) -> Any:
        return gp.bev_pool(depth, context, plan, axes, None, None, quantization, backend)

    implementations = ImplementationList(
        target, op, inputs if axes == "hwc" else [np.moveaxis(a, 3, 1).copy() for a in inputs]
    )
    implementations.add_two_cores()

    def bag() -> Callable[..., Any]:
        pool = plain_torch.make_bag_pool(plan, target.device, MULTIPLIER)
        return pool if axes == "hwc" else lambda *arrays: pool(*(x.movedim(1, 3) for x in arrays))

    implementations.add_peer("embedding_bag", bag, make_tolerant_verifier(implementations.expected))
    if target.device != "cpu" and dtype != "int8" and axes == "hwc":
        intervals = functools.partial(raw_kernels.make_interval_pool, plan, 80)
        implementations.add_peer(
            "interval kernel, graph",
            intervals,
            make_tolerant_verifier(implementations.expected),
            graph=True,
        )
    return implementations.build_case(name)


def create_training_case(target: Target, name: str, dtype: str) -> Case:
    """The pool and both of its gradients."""
    plan = workloads.build_plan(workloads.load_calibration(), workloads.load_view(target.full_size))

    def step(pool: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        bev = pool(*leaves)
        return torch.autograd.grad(bev, leaves, bev.detach())

    def op(backend: str, *inputs: torch.Tensor) -> Any:
        return step(
            lambda depth, context: gp.bev_pool(depth, context, plan, backend=backend), *inputs
        )

    implementations = ImplementationList(target, op, workloads.make_pool_inputs(plan, dtype))
    if dtype == "float32":
        bag, close = (
            plain_torch.make_bag_pool(plan, target.device, 1),
            make_tolerant_verifier(implementations.expected[1]),
        )
        implementations.add_peer(
            "embedding_bag", lambda: functools.partial(step, bag), lambda g: close(g[1])
        )
    return implementations.build_case(name)


def create_dynamic_case(target: Target, name: str) -> Case:
    config, points = gp.load_config("centerpoint-nuscenes"), _load_points(target)

    def op(backend: str, cloud: Any, values: Any) -> Any:
        return gp.reduce_voxels(values, gp.dynamic_voxelize(cloud, config, backend), "max", backend)

    inputs = [points, workloads.make_values((len(points), 64), "float32")]
    return ImplementationList(target, op, inputs, capturable=False).build_case(name)


def create_sweep_case(target: Target, name: str) -> Case:
    """The real cloud in ten parts, seen from a vehicle that moves and turns."""
    clouds = [part[:, :4].copy() for part in np.array_split(_load_points(target), 10)]
    poses = [gp.pose_matrix((np.cos(i / 99), 0, 0, np.sin(i / 99)), (i, 0, 0)) for i in range(10)]

    def op(backend: str, *arrays: Any) -> Any:
        return gp.merge_sweeps(arrays, poses, range(0, -10, -1), time_unit=0.05, backend=backend)

    return ImplementationList(target, op, clouds, capturable=False).build_case(name)


def create_batch_case(
    target: Target, name: str, preset: ViewPreset, samples: int, format: int, reused: bool
) -> Case:
    """float32, with a plan for each sample: kept from call to call, or built in each."""
    view, matrices = workloads.load_view(target.full_size, preset), workloads.load_calibration()
    matrices[3] = np.stack([gp.random_matrix(seed) for seed in range(samples)])
    plan = workloads.build_plan(matrices, view, format)

    def op(backend: str, depth: Any, context: Any, *arrays: Any) -> Any:
        used = (
            plan
            if reused
            else workloads.build_plan(arrays, view, format, backend=backend, check=False)
        )
        return gp.bev_pool(depth, context, used, backend=backend)

    inputs = [np.stack([array] * samples) for array in workloads.make_pool_inputs(plan, "float32")]
    return ImplementationList(target, op, [*inputs, *matrices]).build_case(name)


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    rows: list[tuple[Any, ...]] = [
        *(
            (create_pool_case, f"pool {t}, format {f}", t, f)
            for f, t in itertools.product((1, 2), DTYPES)
        ),
        *((create_plan_case, f"plan, format {format}", format) for format in (1, 2)),
        *((create_training_case, f"pool with gradients, {t}", t) for t in ("float32", "bfloat16")),
        *(
            (create_pool_case, f"pool {t}, dense chw inputs", t, 1, "chw")
            for t in ("float32", "bfloat16")
        ),
        *(
            (create_scatter_case, f"scatter {t}, {o}", t, o)
            for o in ("nhwc", "nchw")
            for t in DTYPES
        ),
        (create_scatter_case, "scatter bfloat16, mla-tiled", "bfloat16", "mla-tiled"),
        (create_dynamic_case, "dynamic voxels and max of 64 channels"),
        (create_sweep_case, "merge ten sweeps"),
    ]
    views = "bevfusion-nuscenes", "bevdet-nuscenes"
    for view, samples, format, reused in itertools.product(views, (1, 4), (1, 2), (True, False)):
        name = (
            f"pooling {view}, batch {samples}, format {format}, {'kept' if reused else 'new'} plan"
        )
        rows.append((create_batch_case, name, view, samples, format, reused))
    for build, name, *arguments in rows:
        yield name, functools.partial(build, target, name, *arguments)
