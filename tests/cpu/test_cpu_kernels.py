"""Code paths that only the CPU backend has."""

import gc

import numba
import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep.cpu import assign, cells, jit, scatter, voxelize
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_edge_case_cloud, make_unit_grid
from tests.support.views import make_plan_from_cells

QUANTIZATION = {"multiplier": 9, "zero_point": -3}


@pytest.mark.parametrize("extent", [4, 1e5], ids=["direct table", "hash table"])
@pytest.mark.parametrize("max_voxels", [40, 1600])
def test_a_cloud_alone_and_in_a_batch_overwrites_recycled_memory(extent, max_voxels):
    config = make_unit_grid(
        point_cloud_range=(0, 0, 0, extent, extent, 1),
        voxel_size=(0.1, 0.1, 1),
        max_voxels=max_voxels,
        max_points_per_voxel=12,
    )
    cloud = make_edge_case_cloud(np.random.default_rng(0), make_unit_grid(), 2500)
    for clouds in ([cloud], [cloud, cloud[:700]]):
        gp.voxelize(clouds, config).features.fill(np.nan)
        assert_same(gp.voxelize(clouds, config), oracle.voxelize(clouds, config))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layout": "padded"},
        {"layout": "padded", "encoding": "decorate", "dtype": "int8", "quantization": QUANTIZATION},
        {"layout": "cmt", "overflow": "merge"},
    ],
    ids=str,
)
@pytest.mark.parametrize("extent", [4, 1e5], ids=["direct table", "hash table"])
def test_streamed_clearing_covers_unaligned_features(settings, extent, monkeypatch):
    monkeypatch.setattr(voxelize, "MAX_SLOTS_PER_POINT", 1000)
    config = make_unit_grid(
        point_cloud_range=(0, 0, 0, extent, extent, 1),
        voxel_size=(0.1, 0.1, 1),
        max_voxels=1301,
        max_points_per_voxel=323,
        **settings,
    )
    cloud = np.random.default_rng(0).uniform(0, (4.2, 4, 1, 1), (3000, 4)).astype(np.float32)
    clouds = [cloud[:777], cloud[:0], cloud]
    dirty = gp.voxelize(clouds, config).features
    assert dirty.nbytes // 3 > assign.MIN_STREAMED_BYTES or config.layout == "packed"
    dirty.view(np.uint8).fill(0x55)
    del dirty
    assert_same(gp.voxelize(clouds, config), oracle.voxelize(clouds, config))


@pytest.mark.parametrize("bounds", ["cell", "open", "xy"])
@pytest.mark.parametrize("seed", range(8))
def test_the_range_ends_at_the_same_float_as_the_division(bounds, seed):
    rng = np.random.default_rng(seed)
    size = rng.uniform(0.01, 3, 3) * 10.0 ** rng.integers(-3, 3)
    extent = size * (rng.integers(1, 40, 3) if bounds == "cell" else (7.3, 12.6, 1))
    lo = rng.choice([0, -1, -0.5, 3], 3) * extent
    config = make_unit_grid(point_cloud_range=(*lo, *lo + extent), voxel_size=size, bounds=bounds)
    limits = cells.make_geometry_table(config.spec.axes, config.spec.bounds).reshape(3, -1)[:, :2]
    for axis, side in np.ndindex(3, 2):
        point = np.float32(lo + size / 2)
        point[axis] = limits[axis, side]
        assert oracle.compute_cell(point, config) is not None
        with np.errstate(over="ignore"):
            point[axis] = np.nextafter(point[axis], np.float32(np.inf if side else -np.inf))
        assert oracle.compute_cell(point, config) is None


def test_a_point_in_no_cell_gives_no_gradient_even_if_it_is_infinite():
    plan = make_plan_from_cells({0: [0]}, (1, 2, 1, 1, 1, 1, 1))
    depth = torch.tensor([[[[2.0, torch.inf]]]], requires_grad=True)
    context = torch.tensor([[[[torch.inf]]]], requires_grad=True)
    gp.bev_pool(depth, context, plan).sum().backward()
    assert depth.grad.flatten().tolist() == [torch.inf, 0]
    assert context.grad.item() == 2


def test_a_maximum_of_more_channels_than_fit_the_registers():
    rng = np.random.default_rng(0)
    voxels = gp.dynamic_voxelize(rng.uniform(0, 1, (200, 4)) * (4, 4, 1, 1), make_unit_grid())
    values = rng.normal(size=(200, 67)).astype(np.float32)
    expected = [values[voxels.point_voxel == v].max(0) for v in range(voxels.count[0])]
    assert_same(gp.reduce_voxels(values, voxels, "max"), np.stack(expected))


def test_untiling_joins_low_and_high_bytes():
    tiled = np.random.default_rng(0).integers(0, 256, (2, 3, 5, 96), np.uint8)
    canvas = np.empty((2, 3, 5, 48), np.uint16)
    scatter.untile(tiled, canvas)
    assert_same(canvas, tiled[..., :48] | tiled[..., 48:].astype(np.uint16) << 8)


@pytest.mark.parametrize("enabled", [False, True])
def test_compiling_restores_the_garbage_collector(enabled):
    (gc.enable if enabled else gc.disable)()
    try:

        @jit.kernel(jit.make_input_type("int32"))
        def get_first(values):
            return values[0]

        assert gc.isenabled() == enabled
    finally:
        gc.enable()
    assert get_first(np.int32([7])) == 7


def test_the_cache_key_covers_exactly_the_imported_kernel_sources():
    sources = jit.find_sources(scatter.__name__)
    assert {"gpu_prep.cpu.simd.intrinsics", "gpu_prep.core.specs"} < sources.keys()
    assert "gpu_prep.cpu.convert" not in sources
    assert "gpu_prep.cpu.simd.keys" in jit.find_sources(voxelize.__name__)  # through `assign`


def test_an_error_in_a_kernel_is_raised_with_its_cause():
    with pytest.raises(numba.TypingError, match="missing_attribute"):
        jit.kernel(jit.make_input_type("int32"))(lambda values: values.missing_attribute)
