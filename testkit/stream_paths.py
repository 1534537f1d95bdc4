"""CuPy arrays on a non-blocking stream that is still busy. Each check raises on a race."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep.core import streams
from gpu_prep.tools.timing.measure import make_byte_verifier
from testkit import workloads
from testkit.gpu_paths import CONFIG, Unavailable, delay_stream, import_cupy, make_cloud

VIEW = workloads.load_view(False)


@contextlib.contextmanager
def _write_late(*host_arrays: np.ndarray) -> Iterator[list[Any]]:
    """CuPy copies of the arrays, whose writes are still queued on the current stream."""
    cupy = import_cupy()
    sources = list(map(cupy.asarray, host_arrays))
    targets = list(map(cupy.zeros_like, sources))
    for source in sources:
        source.copy().fill(0)  # compiles CuPy's kernels before the delay
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            delay_stream()
        for target, source in zip(targets, sources, strict=True):
            target[...] = source
        yield targets
        stream.synchronize()


def _make_pool_inputs() -> tuple[list[np.ndarray], gp.BevPlan, list[np.ndarray]]:
    matrices = workloads.load_calibration()
    plan = workloads.build_plan(matrices, VIEW)
    inputs = workloads.make_pool_inputs(plan, "float32")
    device_plan = workloads.build_plan(
        [torch.from_numpy(matrix).cuda() for matrix in matrices], VIEW
    )
    gp.bev_pool(torch.tensor(inputs[0]).cuda(), torch.tensor(inputs[1]).cuda(), device_plan)
    return matrices, plan, inputs


def check_unchecked_plan_from_mixed_matrices() -> None:
    matrices, expected, inputs = _make_pool_inputs()
    with _write_late(matrices[1], *inputs) as (intrinsics, depth, context):
        plan = workloads.build_plan([matrices[0], intrinsics, *matrices[2:]], VIEW, check=False)
        bev = gp.bev_pool(depth, context, plan)
        assert plan.to_bytes() == expected.to_bytes()
        assert gp.device_bytes(bev) == gp.device_bytes(gp.bev_pool(inputs[0], inputs[1], expected))


def check_unchecked_plan_on_another_stream() -> None:
    matrices, expected, inputs = _make_pool_inputs()
    depth, context = (torch.from_numpy(array).cuda() for array in inputs)
    with _write_late(*matrices) as delayed:
        bev = gp.bev_pool(depth, context, workloads.build_plan(delayed, VIEW, check=False))
        make_byte_verifier(gp.bev_pool(inputs[0], inputs[1], expected))(bev)


def check_conversions_of_cupy_voxels() -> None:
    host = make_cloud(5000).numpy()
    for config in (CONFIG, gp.load_config("centerpoint-nuscenes")):
        expected = gp.voxelize(host, config)
        gp.voxelize(torch.from_numpy(host).cuda(), config)
        with _write_late(host) as (points,):
            out = gp.voxelize(points, config)
            packed, moved, batch = out.packed(), out.to("cuda"), out.to_openpcdet()
            out.features.fill(0)  # the conversions have read it first
            make_byte_verifier([expected.packed(), expected])([packed, moved])
            make_byte_verifier(expected.packed().features)(batch["voxels"])


def check_runner_reads_cupy_points() -> None:
    host = make_cloud(5000)
    runner = gp.nn.VoxelizeRunner(gp.voxelize(host.cuda(), CONFIG), capacity=6000)
    with _write_late(host.numpy()) as (points,):
        out = runner(points)
        points.fill(0)
        make_byte_verifier(gp.voxelize(host, CONFIG))(out)


def check_cupy_array_on_another_device() -> None:
    if torch.cuda.device_count() < 2:
        raise Unavailable("one GPU")
    cupy, host = import_cupy(), workloads.make_values((1, 4, 8, 8), "float32")
    with cupy.cuda.Device(1), _write_late(host) as (bev,), cupy.cuda.Device(0):
        assert gp.device_bytes(bev) == gp.device_bytes(host)


def check_plan_outlives_a_cupy_stream() -> None:
    cupy, (_, plan, inputs) = import_cupy(), _make_pool_inputs()
    depth, context = map(cupy.asarray, inputs)
    cupy.cuda.Device().synchronize()
    owner = cupy.cuda.Stream(non_blocking=True)
    for stream in (cupy.cuda.ExternalStream(owner.ptr), owner):
        with stream:
            make_byte_verifier(gp.bev_pool(inputs[0], inputs[1], plan))(
                gp.bev_pool(depth, context, plan)
            )
    del stream, owner
    gc.collect()
    del plan
    gc.collect()
    assert torch.ones(2**20, device="cuda").sum() == 2**20


def check_memory_is_bounded_with_a_new_stream_for_each_call() -> None:
    cupy, (_, plan, inputs) = import_cupy(), _make_pool_inputs()
    depth, context = map(cupy.asarray, inputs)
    cupy.cuda.Device().synchronize()
    reserved = []
    for _ in range(3 * streams.MAX_FOREIGN_STREAMS + 3):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            gp.bev_pool(depth, context, plan)
            stream.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    third = len(reserved) // 3
    assert max(reserved[-third:]) <= max(reserved[:-third])


def check_cupy_views_that_torch_cannot_describe() -> None:
    cupy, host = import_cupy(), make_cloud(3000).numpy()
    records = np.zeros((len(host), 22), np.uint8)
    records[:, :20] = host.view(np.uint8)
    memory = cupy.asarray(records)
    points = cupy.ndarray(host.shape, np.float32, memory.data, (22, 4))
    out = gp.voxelize(points, CONFIG)
    make_byte_verifier(gp.voxelize(host, CONFIG))(out)
    make_byte_verifier(gp.voxelize(host[::-1], CONFIG))(
        gp.voxelize(cupy.asarray(host)[::-1], CONFIG)
    )
    reversed_out = out.with_arrays([out.features[..., ::-1], *list(out.arrays().values())[1:]])
    try:
        gp.voxelize(points, CONFIG, out=reversed_out)
    except ValueError as error:
        assert "out.features must be contiguous" in str(error)
    else:
        raise AssertionError("an out with a negative stride was accepted")


def check_kept_schedule_follows_a_replayed_plan() -> None:
    """A kept plan reuses its schedule, but one that a graph rebuilds must not."""
    matrices, kept, inputs = _make_pool_inputs()
    depth, context = (torch.from_numpy(array).cuda() for array in inputs)
    for _ in range(2):
        make_byte_verifier(gp.bev_pool(inputs[0], inputs[1], kept))(
            gp.bev_pool(depth, context, kept)
        )
    device_matrices, graph = [torch.from_numpy(m).cuda() for m in matrices], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan = workloads.build_plan(device_matrices, VIEW)
        kept_bev = gp.bev_pool(depth, context, kept)
    for seed in range(2):
        matrices[3] = gp.random_matrix(seed)
        device_matrices[3].copy_(torch.from_numpy(matrices[3]))
        graph.replay()
        expected = [
            gp.bev_pool(inputs[0], inputs[1], p)
            for p in (workloads.build_plan(matrices, VIEW), kept)
        ]
        make_byte_verifier(expected)([gp.bev_pool(depth, context, plan), kept_bev])
