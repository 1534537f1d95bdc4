"""`gpu-prep bench`: the CPU against the GPU, for a user's config and clouds."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpu_prep import simulate
from gpu_prep.config.loading import load_config
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import to_torch
from gpu_prep.core.threads import get_num_threads
from gpu_prep.dataset import search, sources
from gpu_prep.io import ColumnRequest
from gpu_prep.ops.backend import has_gpu
from gpu_prep.ops.bev_plan import bev_pool_plan
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.ops.clouds import MAX_BATCH_CLOUDS, MAX_CLOUD_POINTS
from gpu_prep.ops.scatter import pillar_scatter
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.tools.timing import contenders, machine, measure

MAX_BATCHES = 4  # of the user's files, each timed as a separate case
POOL_CHANNELS, PILLAR_CHANNELS = 80, 64


def read_clouds(
    inputs: list[str], request: ColumnRequest, topic: str | None
) -> Iterator[np.ndarray]:
    frames = sources.list_frames(search.find_files(inputs), topic)
    for _, points in sources.read_clouds(frames, request):
        if isinstance(points, str):
            raise ValueError(points)
        yield points


def simulate_clouds(points: int, config: VoxelConfig) -> Iterator[np.ndarray]:
    yield simulate.cloud(
        checks.validate_int("--points", points, 0, MAX_CLOUD_POINTS), config.columns
    )


def time_ops(
    clouds: Iterator[np.ndarray], config: VoxelConfig, batch_size: int, view_name: str | None
) -> dict[str, Any]:
    """A batch that the clouds do not fill repeats them."""
    checks.validate_int("--batch-size", batch_size, 1, MAX_BATCH_CLOUDS)
    view: Any = load_config(view_name) if view_name else None
    rows: list[measure.Row] = []
    for _ in range(MAX_BATCHES):
        if next_clouds := list(itertools.islice(clouds, batch_size)):
            batch = list(itertools.islice(itertools.cycle(next_clouds), batch_size))
            size = f"{sum(map(len, batch)):,} points in {batch_size} cloud(s)"
            capturable = not config.spec.packed
            rows += _time_op(f"voxelize, {size}", lambda *c: voxelize(c, config), batch, capturable)
            rows += _time_canvas(f"points to canvas, {size}", config, batch)
    if view is not None:

        def build(pose: Any, intrinsics: Any, image_aug: Any, lidar: Any) -> Any:
            return bev_pool_plan(pose, intrinsics, image_aug, lidar, view)

        matrices = list(simulate.calibration().values())
        rows += _time_op("bev_pool_plan", build, matrices, True)
        plan, rng = build(*matrices), np.random.default_rng(0)
        pixels = plan.shape.cameras, plan.shape.height, plan.shape.width
        inputs = [rng.random((*pixels, n), np.float32) for n in (plan.shape.depths, POOL_CHANNELS)]
        rows += _time_op(
            "bev_pool, float32, C = 80", lambda d, c: bev_pool(d, c, plan), inputs, True
        )
    return {"machine": machine.describe(), "rows": rows}


def _time_canvas(name: str, config: VoxelConfig, clouds: list[np.ndarray]) -> list[measure.Row]:
    """PointPillars' first stage with random weights: the encoder, and the padded network."""
    import torch

    from gpu_prep.nn import PillarEncoder

    if config.grid[2] > 1:
        reason = f"pillars need one z cell, and this grid has {config.grid[2]}"
        return [{"case": name, "contender": "all", "skipped": reason}]
    encoding = "decorate" if config.encoding in ("raw", "mean") else config.encoding
    float_settings: dict[str, Any] = {"dtype": "float32", "quantization": None, "alignment": 1}
    config = config.replace(encoding=encoding, layout="packed", **float_settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = PillarEncoder(config.replace(layout="padded"), [PILLAR_CHANNELS], canvas="nchw")
    modules = {"cpu": module.eval().requires_grad_(False)}
    if has_gpu():
        modules["cuda"] = copy.deepcopy(module).cuda()

    def encode(*inputs: Any) -> Any:
        tensors = list(map(to_torch, inputs))
        return modules[tensors[0].device.type](tensors)

    def run_padded_network(*inputs: Any) -> Any:
        out = voxelize(list(map(to_torch, inputs)), config)
        # A few pillars at a time, so that a large batch's activations fit in memory.
        pillars = torch.cat([module.padded(part) for part in out.features.split(2**15)])
        return pillar_scatter(pillars, out.coordinates, out.count, *config.canvas_size, 0, "nchw")

    def verify(canvas: Any) -> None:
        torch.testing.assert_close(canvas, encode(*clouds), rtol=1e-3, atol=1e-3, equal_nan=True)

    peer = measure.Implementation(
        "cpu, padded network", lambda _: run_padded_network(*clouds), verify
    )
    return _time_op(name, encode, clouds, True, [peer])


def _time_op(
    name: str,
    op: Callable[..., Any],
    inputs: Sequence[np.ndarray],
    capturable: bool,
    peers: Sequence[measure.Implementation] = (),
) -> list[measure.Row]:
    gpu, copies, expected = (
        has_gpu(),
        contenders.make_rotating_copies(inputs, np.asarray),
        op(*inputs),
    )
    verify = measure.make_byte_verifier(expected)
    implementations = [
        contenders.make_cpu_implementation(f"cpu, {threads} thread(s)", op, copies, verify, threads)
        for threads in sorted({1, get_num_threads()})
    ]
    implementations += peers
    if gpu:
        implementations += contenders.make_gpu_implementations(op, inputs, verify, capturable)
    rows = measure.measure(
        measure.Case(name, implementations, measure.count_result_bytes(inputs, expected))
    )
    return rows if gpu else [*rows, {"case": name, "contender": "gpu", "skipped": "no GPU"}]
