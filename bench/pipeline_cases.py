"""CPU-only cases: a DataLoader against spconv's, call overhead, and a whole process."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import gpu_prep as gp
from bench.peers.libraries import make_spconv_voxelizer
from gpu_prep.tools.timing import contenders
from gpu_prep.tools.timing.measure import (
    Case,
    Implementation,
    Row,
    count_result_bytes,
    make_byte_verifier,
)
from testkit import workloads

LOADER_SAMPLES, LOADER_BATCH = 64, 4


def build_loader_case(name: str, preset: str, workers: int) -> Case:
    """An epoch of clouds held in memory, with persistent workers."""
    config, cloud = gp.load_config(preset), workloads.load_cloud(preset)
    clouds: Any = [torch.from_numpy(cloud.copy()) for _ in range(LOADER_SAMPLES)]
    expected, voxelize = gp.voxelize(clouds[:LOADER_BATCH], config), make_spconv_voxelizer(config)
    spconv_expected = expected.features, expected.coordinates[:, 1:], expected.num_points

    def make_epoch(collate: Callable[[Any], Any]) -> Callable[[int], Any]:
        options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(clouds, LOADER_BATCH, collate_fn=collate, **options)
        return lambda _: functools.reduce(lambda _, batch: batch, loader)

    entries = [
        Implementation(
            "gpu-prep", make_epoch(gp.VoxelCollate(config)), make_byte_verifier(expected)
        ),
        Implementation(
            "spconv",
            make_epoch(lambda batch: voxelize(*batch)),
            make_byte_verifier(spconv_expected),
        ),
    ]
    return Case(
        name, entries, LOADER_SAMPLES * count_result_bytes(cloud, gp.voxelize(cloud, config))
    )


def build_overhead_case(name: str) -> Case:
    """Each op on inputs so small that only the Python around it is timed."""
    config, matrices = gp.load_config("centerpoint-nuscenes"), workloads.load_calibration()
    view = gp.BevView(xs=[0], ys=[0], ds=[5], bx=[0, 0, 0], dx=[99, 99, 99], nx=[1, 1, 1])
    plan, points = workloads.build_plan(matrices, view), np.ones((4, 5), np.float32)
    ops: dict[str, tuple[Callable[..., Any], list[np.ndarray]]] = {
        "voxelize": (lambda cloud: gp.voxelize(cloud, config), [points]),
        "scatter": (
            lambda f, c, n: gp.pillar_scatter(f, c, n, 2, 2),
            [points, np.zeros((4, 2), np.int32), np.array([4], np.int32)],
        ),
        "plan": (lambda *arrays: workloads.build_plan(arrays, view), matrices),
        "pool": (lambda d, c: gp.bev_pool(d, c, plan), workloads.make_pool_inputs(plan, "float32")),
    }
    entries = [
        Implementation(
            f"{op}, {kind}",
            contenders.bind_copies([list(map(convert, inputs))], call),
            make_byte_verifier(call(*inputs)),
        )
        for op, (call, inputs) in ops.items()
        for kind, convert in (("NumPy", np.asarray), ("torch", torch.from_numpy))
    ]
    return Case(name, entries, 0)


def list_cases() -> Iterator[tuple[str, functools.partial[Case]]]:
    yield "call overhead", functools.partial(build_overhead_case, "call overhead")
    presets = "centerpoint-nuscenes", "pointpillars-kitti", "voxelnet-nuscenes"
    for preset, workers in itertools.product(presets, (0, 2)):
        name = f"loader, {workers} workers, {preset}"
        yield name, functools.partial(build_loader_case, name, preset, workers)


_PEAK_MEMORY_SCRIPT = """
import sys; from gpu_prep import cli; from gpu_prep.tools.timing import machine
assert cli.main(sys.argv[1:]) == 0; print(machine.read_high_water_mark())
"""


def process_rows(directory: Path) -> Iterator[Row]:
    """`gpu-prep run` in a process of its own, for its start and its peak memory."""
    workloads.load_cloud("pointpillars-kitti").tofile(directory / "scan")
    for frames in (1_000, 10_000):
        inputs, out = directory / f"links{frames}", directory / f"out{frames}"
        inputs.mkdir()
        for index in range(frames):
            (inputs / f"{index:06}.bin").symlink_to(directory / "scan")
        os.sync()
        start = time.perf_counter()
        run = "run", str(inputs), "--config", "pointpillars-kitti", "--out", str(out)
        peak = float(
            subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *run]).split()[-1]
        )
        seconds = round(time.perf_counter() - start, 2)
        yield {
            "case": f"gpu-prep run, {frames:,} KITTI scans",
            "seconds": seconds,
            "peak_mb": round(peak / 1e6),
        }
        shutil.rmtree(out)
