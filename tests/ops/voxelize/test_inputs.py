"""What `voxelize` accepts, returns and refuses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep import simulate
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_edge_case_cloud, make_points, make_unit_grid

CONFIG = make_unit_grid()
POINTS = make_edge_case_cloud(np.random.default_rng(0), CONFIG, 60)


def make_read_only(points):
    return np.frombuffer(points.tobytes(), np.float32).reshape(points.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        make_read_only,
        lambda p: p.astype(">f4"),
        lambda p: p[::-1].copy()[::-1],
        lambda p: np.hstack([p, p])[:, :4],
        lambda p: p[None],
    ],
)
def test_any_memory_layout(backend, form):
    assert_same(backend.voxelize(form(POINTS), CONFIG), oracle.voxelize([POINTS], CONFIG))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_floats_are_converted_once(backend, dtype):
    points = (4 * torch.rand(40, 4, generator=torch.manual_seed(0), dtype=torch.float64)).to(dtype)
    out = backend.voxelize(points.to(backend.device), CONFIG)
    assert_same(out, oracle.voxelize([points.float().numpy()], CONFIG))


def test_results_are_of_the_input_kind(backend):
    config = make_unit_grid(dtype="bfloat16", encoding="decorate-xy", columns=tuple("xyzit"))
    points = np.full((1, 5), 0.5, np.float32)
    out = gp.voxelize(backend.tensor(points).requires_grad_(), config, backend=backend.name)
    assert out.features.dtype == torch.bfloat16
    assert {array.device.type for array in out.arrays().values()} == {backend.device}
    assert gp.voxelize(points, config).features.dtype.name == "bfloat16"


def test_only_point_count_points_are_read(backend):
    config = make_unit_grid(max_points=20)
    out = backend.voxelize([POINTS] * 3, config, np.array([7, 0, 50]))
    assert_same(out, oracle.voxelize([POINTS[:7], POINTS[:0], POINTS[:50]], config))
    assert_same(backend.voxelize(POINTS, config, 7), oracle.voxelize([POINTS[:7]], config))


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (POINTS[:, :3], {}, r"shape \[N, 4\].*x, y, z, intensity"),
        (POINTS.ravel(), {}, "shape"),
        (np.zeros((2, 4), np.int32), {}, "floating-point"),
        ([], {}, "number of clouds"),
        ([[0.5, 0.5, 0.5, 1.0]], {}, "array, got list"),
        ([POINTS, torch.from_numpy(POINTS)], {}, "one kind"),
        (POINTS, {"point_count": 61}, "point_count must be between 0 and 60"),
        (POINTS, {"point_count": -1}, "point_count"),
        (POINTS, {"point_count": 2.5}, "must hold integers"),
        (POINTS, {"point_count": [1, 2]}, "one number per cloud"),
        (POINTS, {"backend": "cuda"}, "cpu, triton"),
        (POINTS, {"config": "second-kitti"}, "load_config"),
        (torch.zeros(1, 4, device="meta"), {}, "meta"),
        (np.broadcast_to(make_points(0.5), (2**25 + 1, 4)), {}, "33,554,432 points a cloud"),
        (POINTS, {"config": make_unit_grid(max_voxels=2**30, layout="padded")}, "Lower max_voxels"),
    ],
)
def test_refusals_name_the_cause(points, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.voxelize(points, **{"config": CONFIG} | options)


@pytest.mark.triton
def test_triton_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        gp.voxelize(POINTS, CONFIG, backend="triton")


def test_an_unlimited_packed_capacity_is_not_allocated(backend):
    out = backend.voxelize(POINTS, make_unit_grid(max_voxels=2**31 - 1))
    assert_same(out, oracle.voxelize([POINTS], CONFIG))


def test_threads_do_not_change_the_bytes():
    config = gp.load_config("horizon-centerpoint", max_voxels=3000)
    clouds = [simulate.cloud(size, seed=size) for size in (30_000, 5, 12_000, 9_000)]
    try:
        gp.set_num_threads(1)
        expected = gp.voxelize(clouds, config)
        gp.set_num_threads(3)
        with ThreadPoolExecutor(3) as callers:
            for out in callers.map(lambda _: gp.voxelize(clouds, config), range(6)):
                assert_same(out, expected)
    finally:
        gp.set_num_threads(None)


def test_three_million_points_in_one_cell():
    out = gp.voxelize(np.full((3_000_000, 4), 0.5, np.float32), CONFIG)
    assert out.dropped.tolist() == [[0, 0, 0, 2_999_996]]
