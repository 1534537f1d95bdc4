"""Regression cases for bugs that users of other voxelizers have reported."""

import tracemalloc

import numpy as np
import pytest

import gpu_prep as gp
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_points, make_unit_grid


def test_a_full_cell_keeps_its_first_points_every_time(backend):
    points, config = make_points(*[0.5] * 1000), make_unit_grid(max_points_per_voxel=32)
    interpreted = backend.name == "triton" and backend.device == "cpu"
    for _ in range(5 if interpreted else 100):
        out = backend.voxelize(points, config)
        assert_same(out.features, points[None, :32])
        assert out.dropped.tolist() == [[0, 0, 0, 968]]


def test_earlier_voxels_keep_filling_after_overflow(backend):
    out = backend.voxelize(make_points(0.5, 1.5, 2.5, 0.5), make_unit_grid(max_voxels=2))
    assert out.num_points.tolist() == [2, 1]
    assert out.dropped.tolist() == [[0, 0, 1, 0]]


@pytest.mark.slow
def test_one_cell_past_max_voxels_is_dropped(backend):
    points = make_points(*[(i % 250 + 0.5, i // 250 + 0.5) for i in range(40_001)])
    config = make_unit_grid(
        point_cloud_range=(0, 0, 0, 250, 250, 1), max_voxels=40_000, max_points_per_voxel=1
    )
    out = backend.voxelize(points, config)
    assert_same(out.features[:, 0], points[:40_000])
    assert out.dropped.tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize("bounds", ["cell", "open"])
def test_the_last_float_below_the_edge_is_dropped(backend, bounds):
    config = make_unit_grid(
        point_cloud_range=(-76.8, 0, 0, 76.8, 4, 1), voxel_size=(0.32, 1, 1), bounds=bounds
    )
    assert backend.voxelize(make_points(76.799995), config).dropped.tolist() == [[0, 1, 0, 0]]


def test_cells_follow_true_division(backend):
    config = make_unit_grid(
        point_cloud_range=(0, 0, 0, 69.12, 4, 1), voxel_size=(0.16, 1, 1), max_voxels=432
    )
    assert backend.voxelize(make_points(0.79999995), config).coordinates.tolist() == [[0, 0, 0, 5]]
    edges = np.arange(432, dtype=np.float32) * np.float32(0.16)
    points = make_points(
        *edges, *np.nextafter(edges, np.float32(-1)), *np.nextafter(edges, np.float32(99))
    )
    assert_same(backend.voxelize(points, config), oracle.voxelize([points], config))


@pytest.mark.parametrize("bounds", ["cell", "open"])
@pytest.mark.parametrize("axis", range(3))
def test_non_finite_coordinates_are_out_of_range(backend, bounds, axis):
    points = make_points(*[0.5] * 6)
    points[:5, axis] = np.nan, np.inf, -np.inf, 1e30, -1e-40
    out = backend.voxelize(points, make_unit_grid(bounds=bounds))
    assert out.num_points.tolist() == [1]
    assert_same(out.features[0, 0], points[5])


@pytest.mark.parametrize(
    "points", [make_points(), make_points(9, 9, -1, 4, 5)], ids=["empty", "outside"]
)
def test_no_voxels(backend, points):
    out = backend.voxelize(points, make_unit_grid())
    assert_same(out.features, np.zeros((0, 4, 4), np.float32))
    assert_same(out.coordinates, np.zeros((0, 4), np.int32))
    assert out.count.tolist() == [0]
    assert out.dropped.tolist() == [[0, len(points), 0, 0]]


@pytest.mark.parametrize("layout", ["packed", "padded", "ctm"])
def test_empty_clouds_keep_their_index_in_a_batch(backend, layout):
    clouds = [make_points(0.5, 1.5, 2.5), make_points(), make_points(3.5, 0.5), make_points()]
    out = backend.voxelize(clouds, make_unit_grid(layout=layout))
    assert out.count.tolist() == [3, 0, 2, 0]
    features = np.ones((*out.num_points.shape, 1), np.float32)
    canvas = backend.pillar_scatter(features, out.coordinates, out.count, rows=4, columns=4)
    assert canvas.sum(axis=(1, 2, 3)).tolist() == [3, 0, 2, 0]


def test_voxelizer_and_canvas_share_one_width(backend):
    config = make_unit_grid(point_cloud_range=(-10, 0, 0, 40, 4, 1), voxel_size=(0.16, 1, 1))
    out = backend.voxelize(make_points(39.99), config)
    rows, columns = config.canvas_size
    canvas = backend.pillar_scatter(out.features[:, 0], out.coordinates, out.count, rows, columns)
    assert canvas.shape == (1, 4, 313, 4)
    assert canvas[0, 0, 312, 0] == np.float32(39.99)


@pytest.mark.parametrize("z_cells", [200, 400])
def test_a_huge_grid_needs_no_memory_and_does_not_wrap(backend, z_cells):
    config = make_unit_grid(point_cloud_range=(0, 0, 0, 4000, 4000, z_cells))
    flat = [0, 2**31, 2**32] if z_cells == 400 else [0, 2**31]
    cells = np.column_stack(np.unravel_index(flat, (z_cells, 4000, 4000)))
    points = make_points(*(cells[:, ::-1] + 0.5))
    assert backend.voxelize(points, config).coordinates[:, 1:].tolist() == cells.tolist()
    tracemalloc.start()
    backend.voxelize(points, config)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_a_second_call_does_not_modify_the_first_result(backend):
    config = make_unit_grid(layout="padded")
    big, small = make_points(0.5, 1.5, 2.5, 0.5), make_points(3.5)
    first, second = backend.voxelize(big, config), backend.voxelize(small, config)
    assert_same(first, oracle.voxelize([big], config))
    assert_same(second, oracle.voxelize([small], config))


def test_decoration_does_not_modify_the_input(backend):
    points = np.float32([[1.25, 2.25, 0.25, 7], [1.75, 2.5, 0.75, 9]])
    before = points.copy()
    out = backend.voxelize(points, make_unit_grid(encoding="decorate"))
    assert out.features[0, 0].tolist() == [1.25, 2.25, 0.25, 7, -0.25, -0.125] + [-0.25] * 4
    assert_same(points, before)


@pytest.mark.parametrize("slots", [1, 20, 33, 64, 100, 200])
def test_the_mean_is_over_kept_points(backend, slots):
    config = make_unit_grid(encoding="mean", max_points_per_voxel=slots)
    out = backend.voxelize(make_points(*np.arange(100) / 128), config)
    assert out.features[0, 0] == (min(slots, 100) - 1) / 256


def test_int8_saturates(backend):
    points = make_points(0.5, 0.5, 0.5)
    points[:, 3] = -50, 0.125, 44
    quantization = gp.Quantization(multiplier=2.720007, zero_point=8)
    out = backend.voxelize(points, make_unit_grid(dtype="int8", quantization=quantization))
    assert out.features[0, :, 3].tolist() == [-128, 8, 127, 8]
    assert out.quantization.scale == np.float32(1) / np.float32(2.720007)
    assert out.quantization.zero_point == 8
