"""Behaviour that only a GPU can show: streams, devices, graphs and CuPy. Each raises if wrong."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader

import gpu_prep as gp
from gpu_prep.tools.timing.measure import make_byte_verifier
from testkit import scenes, workloads
from testkit.compiled import disable_replay
from testkit.discovery import import_matching

CONFIG = gp.load_config("horizon-centerpoint")


class Unavailable(Exception):
    """The machine lacks what a path needs."""


def make_cloud(size: int = 50_000) -> torch.Tensor:
    return torch.from_numpy(workloads.simulate_cloud(size, CONFIG.columns))


def delay_stream() -> None:
    """So that work on any other stream would overtake what is queued next on this one."""
    torch.cuda._sleep(100_000_000)


def check_side_stream() -> None:
    points = make_cloud().cuda()
    gp.voxelize(points, CONFIG)
    delayed = torch.zeros_like(points)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_stream()
        out = gp.voxelize(delayed.copy_(points), CONFIG)
        make_byte_verifier(gp.voxelize(make_cloud(), CONFIG))(out)


def check_replayed_calls_follow_their_inputs() -> None:
    """Each call has other addresses and data, and the sizes share a number of chunks."""
    from gpu_prep.triton_kernels import replay

    replay.clear_recordings()
    config, results = CONFIG.replace(max_voxels=900), []
    out = gp.voxelize(make_cloud(10).cuda(), config)
    for index, size in enumerate((4000, 3500, 4096, 3073, 4000)):
        host = make_cloud()[4 * index : 4 * index + size]
        points, expected = host.cuda(), gp.voxelize(host, config)
        results.append((expected, gp.voxelize(points, config)))
        make_byte_verifier(expected)(gp.voxelize(points, config, out=out))
        for convert in (
            torch.Tensor.double,
            lambda cloud: cloud.T.contiguous().T,
        ):  # never replayed
            make_byte_verifier(expected)(gp.voxelize(convert(points), config))
        batch = [host[:900], host[900:2000]]
        make_byte_verifier(gp.voxelize(batch, config))(
            gp.voxelize([c.cuda() for c in batch], config)
        )
    for expected, actual in results:
        make_byte_verifier(expected)(actual)
    assert sum(not isinstance(value, str) for value in replay._recordings.values()) >= 2


def check_other_device() -> None:
    if torch.cuda.device_count() < 2:
        raise Unavailable("one GPU")
    out = gp.voxelize(make_cloud().to("cuda:1"), CONFIG)
    assert out.features.device.index == 1 and torch.cuda.current_device() == 0
    make_byte_verifier(gp.voxelize(make_cloud(), CONFIG))(out)


@contextlib.contextmanager
def forbid_synchronization() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_fixed_layouts_do_not_synchronize() -> None:
    clouds = [make_cloud().cuda(), make_cloud(700).cuda()]
    counts = torch.tensor([40_000, 600]).cuda()
    gp.voxelize(clouds, CONFIG, counts)
    with forbid_synchronization():
        out = gp.voxelize(clouds, CONFIG, counts)
    make_byte_verifier(gp.voxelize([make_cloud(), make_cloud(700)], CONFIG, [40_000, 600]))(out)


def check_runner_replays_without_allocating() -> None:
    runner = gp.nn.VoxelizeRunner(gp.voxelize(make_cloud().cuda(), CONFIG), capacity=60_000)
    for size in (60_000, 0, 1234):
        points = make_cloud(60_000)[:size].cuda()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        runner(points)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        make_byte_verifier(gp.voxelize(points.cpu(), CONFIG))(runner.out)


def check_every_op_in_one_graph() -> None:
    view = workloads.load_view(True, "bevdet-nuscenes")
    matrices = workloads.load_calibration()
    arrays = [
        *matrices,
        *workloads.make_pool_inputs(workloads.build_plan(matrices, view), "float32"),
    ]
    inputs = [
        make_cloud(),
        make_cloud(700),
        *map(torch.from_numpy, (*arrays, *workloads.make_layers(5, (16,))[0])),
    ]
    padded = CONFIG.replace(layout="padded")

    def run_pipeline(first: torch.Tensor, second: torch.Tensor, *rest: torch.Tensor) -> Any:
        out = gp.voxelize([first, second], CONFIG)
        pillars = out.features[:, :, 0].transpose(1, 2)
        canvas = gp.pillar_scatter(pillars, out.coordinates, out.count, *CONFIG.canvas_size)
        encoded = gp.encode_canvas([first, second], padded, [(rest[6], rest[7])], layout="nchw")
        return canvas, encoded, gp.bev_pool(rest[4], rest[5], workloads.build_plan(rest[:4], view))

    device_inputs, graph = [tensor.cuda() for tensor in inputs], torch.cuda.CUDAGraph()
    run_pipeline(*device_inputs)
    with torch.cuda.graph(graph):
        results = run_pipeline(*device_inputs)
    graph.replay()
    make_byte_verifier(run_pipeline(*inputs))(results)


def check_loader_matches_the_cpu_collate() -> None:
    clouds: Any = [make_cloud()[:size] for size in (50_000, 0, 9000, 30_000, 10)]
    for config in (CONFIG, gp.load_config("centerpoint-nuscenes")):
        packed = DataLoader(clouds, 2, collate_fn=gp.PointCollate(), pin_memory=True, num_workers=2)
        expected = DataLoader(clouds, 2, collate_fn=gp.VoxelCollate(config), pin_memory=True)
        for batch, expected_batch in zip(gp.VoxelLoader(packed, config), expected, strict=True):
            delay_stream()
            assert expected_batch.features.is_pinned()
            make_byte_verifier(expected_batch)(batch)


def _make_augmentation(seed: int) -> gp.Augmentation:
    boxes = scenes.simulate_boxes(make_cloud().numpy(), seed=seed)
    matrix, limits = gp.random_matrix(seed, shift=0.5), CONFIG.point_cloud_range
    return gp.Augmentation(matrix, boxes, scenes.simulate_objects(boxes, 5, 50), 0.01, limits, seed)


def check_loader_augments_without_synchronizing() -> None:
    """From the upload to the voxels. A packed layout would wait once, for its number of rows."""
    sizes = 50_000, 0, 9000, 30_000, 10
    samples: Any = [(make_cloud()[:size], _make_augmentation(b)) for b, size in enumerate(sizes)]
    packed = DataLoader(samples, 2, collate_fn=gp.PointCollate(), pin_memory=True)
    list(gp.VoxelLoader(packed, CONFIG))
    with forbid_synchronization():
        batches = list(gp.VoxelLoader(packed, CONFIG))
    make_byte_verifier(list(DataLoader(samples, 2, collate_fn=gp.VoxelCollate(CONFIG))))(batches)


def _prepare_training_sample(points: Any, labels: Any, matrix: Any, *rest: Any) -> Any:
    remove, paste, seed, pose, intrinsics, warp = rest
    steps = matrix, remove, paste, 0.01, CONFIG.point_cloud_range, seed
    cloud, count = gp.augment([points], *steps, padded=True)
    labels = gp.augment_boxes(labels, matrix, velocity=True)
    return (
        gp.voxelize(cloud, CONFIG, count),
        labels,
        gp.points_in_boxes(cloud, labels, check=False),
        gp.depth_maps(cloud, pose, intrinsics, warp, matrix),
    )


def _make_sample_inputs(seed: int) -> list[Any]:
    augmentation = _make_augmentation(seed)
    small = (
        augmentation.matrix,
        augmentation.remove,
        augmentation.paste,
        np.array([seed]),
        *workloads.load_calibration()[:3],
    )
    return [make_cloud().numpy(), augmentation.remove, *small]


def check_host_parameters_do_not_synchronize() -> None:
    inputs = _make_sample_inputs(1)
    device_inputs = [torch.from_numpy(array).cuda() for array in inputs[:2]]
    _prepare_training_sample(*device_inputs, *inputs[2:])
    with forbid_synchronization():
        results = _prepare_training_sample(*device_inputs, *inputs[2:])
    make_byte_verifier(_prepare_training_sample(*inputs))(results)


def check_graph_replays_another_augmentation() -> None:
    device_inputs, graph = (
        [torch.from_numpy(x).cuda() for x in _make_sample_inputs(1)],
        torch.cuda.CUDAGraph(),
    )
    _prepare_training_sample(*device_inputs)
    with torch.cuda.graph(graph):
        results = _prepare_training_sample(*device_inputs)
    for tensor, array in zip(device_inputs, _make_sample_inputs(2), strict=True):
        tensor.copy_(torch.from_numpy(array))
    graph.replay()
    make_byte_verifier(_prepare_training_sample(*_make_sample_inputs(2)))(results)


def check_drop_ins_match_the_cpu() -> None:
    view = workloads.load_view(True, "bevdet-nuscenes")
    plan = scenes.make_batch_plan(view, 2)
    depth, feat = (np.stack([x] * 2) for x in workloads.make_pool_inputs(plan, "float32", 16))
    coors = np.random.default_rng(0).integers(-1, 12, (50_000, 4), np.int32)
    arrays = (
        make_cloud().numpy(),
        coors,
        np.moveaxis(depth, 4, 2),
        feat,
        *scenes.compute_bevdet_ranks(plan),
    )

    def run_drop_ins(points: Any, coors: Any, *pooled: Any) -> Any:
        arguments: Any = *pooled[:5], (2, 1, view.nx[1], view.nx[0], 16), *pooled[5:]
        scatter = gp.compat.DynamicScatter(CONFIG.voxel_size, CONFIG.point_cloud_range, True)
        return scatter(points, coors), gp.compat.bev_pool_v2(*arguments)

    inputs = list(map(torch.from_numpy, arrays))
    make_byte_verifier(run_drop_ins(*inputs))(run_drop_ins(*(tensor.cuda() for tensor in inputs)))


def check_loader_keeps_one_stream() -> None:
    clouds: Any = [make_cloud(9000)] * 2
    loader = DataLoader(clouds, 1, collate_fn=gp.PointCollate())
    reserved = []
    for _ in range(4):
        assert len(list(gp.VoxelLoader(loader, CONFIG))) == 2
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


def check_runner_captures_while_another_thread_pins() -> None:
    from gpu_prep.triton_kernels.launch import Kernel

    launch, pinned = Kernel.run, list[torch.Tensor]()

    def pin_and_launch(*arguments: Any) -> None:
        if torch.cuda.is_current_stream_capturing() and not pinned:
            with ThreadPoolExecutor(1) as other:
                pinned.append(other.submit(torch.zeros(3_000_001).pin_memory).result())
        launch(*arguments)

    out = gp.voxelize(make_cloud().cuda(), CONFIG)
    with mock.patch.object(Kernel, "run", pin_and_launch), disable_replay():
        runner = gp.nn.VoxelizeRunner(out, capacity=1000)
    assert pinned
    make_byte_verifier(gp.voxelize(make_cloud(700), CONFIG))(runner(make_cloud(700).cuda()))


def check_reduce_overhead_with_host_values() -> None:
    """A view that no call has used, and counts that the host holds and changes."""
    view = dataclasses.replace(workloads.load_view(False), bx=(-27.9, -20.1, 0))
    config = gp.load_config("centerpoint-nuscenes", layout="padded", max_voxels=900)
    matrices = list(map(torch.from_numpy, workloads.load_calibration()))
    depth, context = torch.rand(6, 2, 4, 8), torch.rand(6, 2, 4, 16)

    def run_pipeline(count: Any, points: torch.Tensor, *rest: torch.Tensor) -> Any:
        out = gp.voxelize(points, config, count)
        canvas = gp.pillar_scatter(out.features[:, :, 0], out.coordinates, [9], 512, 512)
        return (
            out.count,
            canvas,
            gp.bev_pool(rest[0], rest[1], workloads.build_plan(rest[2:], view)),
        )

    inputs = [make_cloud(700), depth, context, *matrices]
    device_inputs = [tensor.cuda() for tensor in inputs]
    compiled = torch.compile(run_pipeline, mode="reduce-overhead", fullgraph=True)
    for count in (700, 700, 700, *(torch.tensor([n]) for n in (600, 500, 400, 300))):
        make_byte_verifier(run_pipeline(count, *inputs))(compiled(count, *device_inputs))


def check_saved_plan_loads_on_any_device() -> None:
    view, saved = workloads.load_view(False), io.BytesIO()
    plan = workloads.build_plan(
        [torch.from_numpy(m).cuda() for m in workloads.load_calibration()], view
    )
    inputs = list(map(torch.from_numpy, workloads.make_pool_inputs(plan, "float32")))
    torch.save(gp.nn.BevPool(plan), saved)
    for location, device in itertools.product(("cpu", "cuda"), repeat=2):
        pool = torch.load(io.BytesIO(saved.getvalue()), location, weights_only=False)
        make_byte_verifier(gp.bev_pool(inputs[0], inputs[1], plan))(
            pool(*(x.to(device) for x in inputs))
        )


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError:
        raise Unavailable("no CuPy") from None


def check_cupy_managed_memory_and_capture() -> None:
    cupy, host = import_cupy(), make_cloud().numpy()
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        points = cupy.asarray(host)
    make_byte_verifier(gp.voxelize(host, CONFIG))(gp.voxelize(points, CONFIG))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            gp.voxelize(points, CONFIG)
        except ValueError:
            return
        finally:
            stream.end_capture()
    raise AssertionError("capture on CuPy's stream was not refused")


def check_cupy_on_its_own_stream() -> None:
    cupy = import_cupy()
    config = CONFIG.replace(dtype="bfloat16", quantization=None)
    host = make_cloud().numpy()
    points, delayed = cupy.asarray(host), cupy.zeros(host.shape, np.float32)
    gp.voxelize(points, config)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            delay_stream()
        delayed[...] = points
        out = gp.voxelize(delayed, config)
        assert isinstance(out.features, cupy.ndarray)
        actual = [cupy.asnumpy(out.features.view(np.int16)), cupy.asnumpy(out.coordinates)]
    expected = gp.voxelize(host, config)
    make_byte_verifier([expected.features.view(np.int16), expected.coordinates])(actual)


def list_paths() -> list[Callable[[], None]]:
    """The functions named `check_*` in every `testkit/*_paths.py`."""
    return [
        function
        for module in import_matching("testkit/*_paths.py")
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and name.startswith("check_")
    ]
