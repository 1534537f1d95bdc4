"""Each public function at three sizes, on one core: python -m bench.scaling [--out FILE].

A size is a multiple of the usual job. The floor is the fastest plain copy or fill of as many
bytes as a call reads and writes, so it shows how much of the growth is due to the caches. To time
another function, add a row to ROWS.
"""

import argparse
import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpu_prep as gp
from bench import results
from gpu_prep.tools.timing import machine, measure
from testkit import workloads

SIZES = 0.1, 1, 10
PILLARS = "centerpoint-nuscenes"
CHANNELS, CLASS_COUNT, STRIDE = 64, 3, 4
INT8 = gp.Quantization(scale=0.01)


@dataclasses.dataclass
class Workload:
    """The inputs of one size. Points, boxes and cells all grow in proportion to it."""

    size: float
    directory: Path

    @functools.cached_property
    def cloud(self) -> np.ndarray:
        """Part of the usual cloud, or copies of it that are stretched to cover other cells."""
        usual = workloads.load_cloud(PILLARS)
        stretches = np.ones((max(int(self.size), 1), 1, 5), np.float32)
        stretches[:, 0, :2] += np.arange(len(stretches))[:, None] / 50
        return (usual * stretches).reshape(-1, 5)[: int(len(usual) * self.size)]

    def make_config(self, preset: str = PILLARS, **changes: Any) -> gp.VoxelConfig:
        usual = gp.load_config(preset, **changes)
        x, y, z = usual.voxel_size
        refinement = round(8 * self.size**0.5) / 8
        max_voxels = int(usual.max_voxels * self.size)
        return usual.replace(voxel_size=(x / refinement, y / refinement, z), max_voxels=max_voxels)

    def make_values(self, dtype: str = "float32") -> np.ndarray:
        return workloads.make_values((len(self.cloud), CHANNELS // 4), dtype)

    def make_sweeps(self) -> tuple[Any, ...]:
        clouds = [part[:, :4].copy() for part in np.array_split(self.cloud, 10)]
        poses = [gp.pose_matrix((1, 0, 0, i / 999), (i, 0, 0)) for i in range(10)]
        return clouds, poses, list(range(0, -10, -1))

    def make_pillars(self, layout: str = "nhwc", dtype: str = "float32") -> tuple[Any, ...]:
        out = gp.voxelize(self.cloud, self.make_config())
        features = workloads.make_values((len(out.features), CHANNELS), dtype)
        return features, out.coordinates, out.count, *self.make_config().canvas_size, None, layout

    def make_network(self) -> tuple[Any, ...]:
        config = self.make_config(encoding="decorate")
        return self.cloud, config, workloads.make_layers(config.channels, (CHANNELS,))

    def make_boxes(self) -> np.ndarray:
        count = int(50 * self.size)
        rest = np.random.default_rng(0).uniform((3, 1, 1, -3), (5, 2, 2, 3), (count, 4))
        centres = self.cloud[:: len(self.cloud) // count][:count, :3]
        return np.column_stack([centres, rest]).astype(np.float32)

    def make_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """A detector's boxes and scores: twenty jittered copies of each object."""
        rng, boxes = np.random.default_rng(0), self.make_boxes().repeat(20, axis=0)
        noise = rng.normal(0, 0.1, boxes.shape).astype(np.float32)
        return boxes + noise, rng.random(len(boxes), np.float32)

    def make_labelled_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        boxes = self.make_boxes()
        return boxes, np.arange(len(boxes)) % CLASS_COUNT

    def make_anchors(self) -> tuple[np.ndarray, np.ndarray]:
        sizes, z_positions = [(4, 1.5, 1.5)] * CLASS_COUNT, [-1] * CLASS_COUNT
        return gp.generate_anchors(self.make_config(), 2, sizes, z_positions)

    def make_head_outputs(self) -> tuple[Any, ...]:
        config = self.make_config()
        rows, columns = (size // STRIDE for size in config.canvas_size)
        maps = (workloads.make_values((1, n, rows, columns), "float32") for n in (CLASS_COUNT, 8))
        return *maps, config, STRIDE

    def make_rig(self) -> tuple[Any, ...]:
        refinement = self.size**0.5
        step = 108 / round(360 * refinement)
        pixels, cells = (round(32 * refinement), round(88 * refinement)), (-54, 54, step)
        view = gp.load_config(
            "bevfusion-nuscenes", feature_size=pixels, x_range=cells, y_range=cells
        )
        return *workloads.load_calibration(), view

    def make_plan(self, format: int = 1) -> gp.BevPlan:
        *matrices, view = self.make_rig()
        return workloads.build_plan(matrices, view, format)

    def make_pool_inputs(self, axes: str = "hwc") -> tuple[Any, ...]:
        plan = self.make_plan()
        inputs = workloads.make_pool_inputs(plan, "float32")
        return *(a if axes == "hwc" else np.moveaxis(a, 3, 1).copy() for a in inputs), plan, axes

    def make_leaves(self) -> tuple[Any, ...]:
        import torch

        depth, context, plan, _ = self.make_pool_inputs()
        return *(torch.from_numpy(array).requires_grad_() for array in (depth, context)), plan

    def write_file(self) -> Path:
        path = self.directory / f"{self.size}.bin"
        self.cloud[:, :4].tofile(path)
        return path


def compute_pool_gradients(depth: Any, context: Any, plan: gp.BevPlan) -> Any:
    import torch

    bev = gp.bev_pool(depth, context, plan)
    return bev, torch.autograd.grad(bev, (depth, context), bev.detach())


ROWS: dict[str, Callable[[Workload], partial[Any]]] = {
    "voxelize": lambda w: partial(gp.voxelize, w.cloud, w.make_config()),
    "voxelize, decorate": lambda w: partial(
        gp.voxelize, w.cloud, w.make_config(encoding="decorate")
    ),
    "voxelize, 3-D": lambda w: partial(gp.voxelize, w.cloud, w.make_config("voxelnet-nuscenes")),
    "dynamic_voxelize": lambda w: partial(gp.dynamic_voxelize, w.cloud, w.make_config()),
    "reduce_voxels": lambda w: partial(
        gp.reduce_voxels, w.make_values(), gp.dynamic_voxelize(w.cloud, w.make_config()), "max"
    ),
    "merge_sweeps": lambda w: partial(gp.merge_sweeps, *w.make_sweeps()),
    "pillar_scatter": lambda w: partial(gp.pillar_scatter, *w.make_pillars()),
    "pillar_scatter, nchw": lambda w: partial(gp.pillar_scatter, *w.make_pillars("nchw")),
    "untile_canvas": lambda w: partial(
        gp.untile_canvas, gp.pillar_scatter(*w.make_pillars("mla-tiled", "bfloat16"))
    ),
    "bev_pool_plan": lambda w: partial(gp.bev_pool_plan, *w.make_rig()),
    "PlanCache, a hit": lambda w: partial(gp.PlanCache(), *w.make_rig()),
    "to_bytes, format 1": lambda w: partial(gp.BevPlan.to_bytes, w.make_plan(1)),
    "to_bytes, format 2": lambda w: partial(gp.BevPlan.to_bytes, w.make_plan(2)),
    "from_bytes, format 1": lambda w: partial(gp.BevPlan.from_bytes, w.make_plan(1).to_bytes()),
    "from_bytes, format 2": lambda w: partial(gp.BevPlan.from_bytes, w.make_plan(2).to_bytes()),
    "bev_pool": lambda w: partial(gp.bev_pool, *w.make_pool_inputs()),
    "bev_pool, chw": lambda w: partial(gp.bev_pool, *w.make_pool_inputs("chw")),
    "bev_pool and gradients": lambda w: partial(compute_pool_gradients, *w.make_leaves()),
    "encode_pillars": lambda w: partial(gp.encode_pillars, *w.make_network()),
    "encode_canvas": lambda w: partial(gp.encode_canvas, *w.make_network()),
    "augment": lambda w: partial(gp.augment, w.cloud, gp.random_matrix(0), w.make_boxes(), seed=0),
    "points_in_boxes": lambda w: partial(gp.points_in_boxes, w.cloud, w.make_boxes()),
    "augment_boxes": lambda w: partial(gp.augment_boxes, w.make_boxes(), gp.random_matrix(0)),
    "convert_boxes": lambda w: partial(
        gp.convert_boxes, w.make_candidates()[0], "openpcdet", "bevfusion"
    ),
    "compute_box_iou, 1,000 rows": lambda w: partial(
        gp.compute_box_iou, np.resize(w.make_candidates()[0], (1000, 7)), w.make_boxes()
    ),
    "apply_nms": lambda w: partial(gp.apply_nms, *w.make_candidates(), 0.2),
    "build_center_targets": lambda w: partial(
        gp.build_center_targets, *w.make_labelled_boxes(), w.make_config(), CLASS_COUNT, STRIDE
    ),
    "match_anchors": lambda w: partial(
        gp.match_anchors, *w.make_anchors(), *w.make_labelled_boxes(), 0.6, 0.45
    ),
    "decode_center_boxes": lambda w: partial(gp.decode_center_boxes, *w.make_head_outputs()),
    "depth_maps": lambda w: partial(gp.depth_maps, w.cloud, *w.make_rig()[:4]),
    "quantize": lambda w: partial(gp.quantize, w.make_values(), INT8),
    "dequantize": lambda w: partial(gp.dequantize, w.make_values("int8"), INT8),
    "read_points": lambda w: partial(gp.read_points, w.write_file()),
}


def parse_arguments(description: str | None) -> tuple[list[str], Path | None]:
    """The chosen rows' names, and where to write the results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help="run the rows that match this expression")
    parser.add_argument("--out", type=Path, help="write JSON here")
    options = parser.parse_args()
    return [name for name in ROWS if re.search(options.only, name)], options.out


def count_bytes(value: Any) -> int:
    if isinstance(value, gp.BevPlan):
        return 8 * value.shape.cells + 4 * int(value.cell_lengths().sum())
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, Path):
        return value.stat().st_size
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        return sum(map(count_bytes, value))
    return getattr(value, "nbytes", 0)


def time_row(name: str, workload: Workload) -> measure.Row:
    call = ROWS[name](workload)
    contender = measure.Implementation(f"size {workload.size}", lambda _: call(), lambda _: None)
    # A cache hit returns a plan that it neither reads nor writes.
    size = count_bytes([call.args, None if isinstance(call.func, gp.PlanCache) else call()])
    case = measure.Case(name, [contender], size)
    (row,) = measure.measure(case, 0.2, min_rounds=3)
    gp.release_memory()
    bandwidth = machine.measure_bandwidth("cpu", min(size, machine.LARGE_TRANSFER_BYTES))
    row["floor_us"] = round(1e6 * size / bandwidth, 1)
    return row


def main() -> None:
    gp.set_num_threads(1)
    (names, out), rows = parse_arguments(__doc__), []
    print(f"{'ms (floor)':28}", *(f"{f'size {size}':>18}" for size in SIZES), "  last step")
    with tempfile.TemporaryDirectory() as directory:
        sized_workloads = [Workload(size, Path(directory)) for size in SIZES]
        for name in names:
            size_rows = [time_row(name, workload) for workload in sized_workloads]
            rows += size_rows
            times = [f"{r['median_us'] / 1e3:.3f} ({r['floor_us'] / 1e3:.2f})" for r in size_rows]
            growth = size_rows[-1]["median_us"] / size_rows[-2]["median_us"]
            print(f"{name:28}", *(f"{time:>18}" for time in times), f"{growth:10.1f}x", flush=True)
    if out:
        results.write(out, rows)


if __name__ == "__main__":
    main()
