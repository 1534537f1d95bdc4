"""Digests of the vendors' reference code, and spconv, on real scans."""

import csv
import functools
import hashlib
import json

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep import simulate
from testkit import data
from tests.support.backends import assert_same


@functools.cache
def read_golden_rows(operation):
    """`golden.tsv` lies beside the data directory."""
    table = data.get_data_directory() and data.get_data_directory().parent / "golden.tsv"
    if not table or not table.exists():
        return []
    with table.open() as lines:
        rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [row for row in rows if row["operation"] == operation]


def list_requests(default_only):
    keys = [(row["preset"], row["input"], row["overrides"]) for row in read_golden_rows("voxelize")]
    return [key for key in dict.fromkeys(keys) if key[2] == "{}" or not default_only]


def check_digests(backend, preset, name, overrides):
    config = gp.load_config(preset, **json.loads(overrides))
    out = backend.voxelize(
        data.read_cloud(data.get_data_directory() / name, config.columns), config
    )
    rows = read_golden_rows("voxelize")
    expected = {
        row["output"]: row["sha256"]
        for row in rows
        if (row["preset"], row["input"], row["overrides"]) == (preset, name, overrides)
    }
    digests = {key: hashlib.sha256(getattr(out, key).tobytes()).hexdigest() for key in expected}
    assert digests == expected


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("request_", list_requests(default_only=False), ids=" ".join)
def test_vendor_digests_on_the_cpu(backend, request_):
    check_digests(backend, *request_)


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("request_", list_requests(default_only=True), ids=" ".join)
def test_vendor_digests_through_triton(triton_backend, request_, monkeypatch):
    if triton_backend.device == "cpu":  # the interpreter's time goes by the program
        monkeypatch.setattr("gpu_prep.triton_kernels.tuning.TUNING.voxelize_emit_tile", 2**15)
    check_digests(triton_backend, *request_)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("row", read_golden_rows("bev_pool_plan"), ids=lambda row: row["input"])
def test_vendor_plan_digest(backend, row):
    calibration = data.read_calibration(data.get_data_directory() / row["input"])
    plan = backend.bev_pool_plan(**calibration, view=gp.load_config(row["preset"]))
    assert hashlib.sha256(plan.to_bytes()).hexdigest() == row["sha256"]


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("pointpillars-kitti", data.KITTI_SCAN),
        ("pointpillars-kitti", "kitti/fov_000008.bin"),
        ("second-kitti", "kitti/full_000001.bin"),
        ("pointpillars-nuscenes", data.TEN_SWEEPS),
        ("pointpillars-waymo", data.TEN_SWEEPS),
        ("centerpoint-nuscenes", "nuscenes/sweep_ca9a282c.pcd.bin"),
        ("voxelnet-nuscenes", data.TEN_SWEEPS),
    ],
)
def test_raw_output_equals_spconv(preset, name):
    utils = pytest.importorskip("spconv.pytorch.utils")
    config = gp.load_config(preset)
    if data.get_data_directory():
        points = data.read_cloud(data.get_data_directory() / name, config.columns)
    else:
        points = simulate.cloud(60_000, config.columns)
    spconv_arrays = utils.PointToVoxel(
        list(config.voxel_size),
        list(config.point_cloud_range),
        points.shape[1],
        config.max_voxels,
        config.max_points_per_voxel,
    )(torch.from_numpy(points))
    out = gp.voxelize(points, config)
    arrays = out.features, np.ascontiguousarray(out.coordinates[:, 1:]), out.num_points
    for actual, expected in zip(arrays, spconv_arrays, strict=True):
        assert_same(actual, expected)
