import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import (
    ROUNDINGS,
    draw_config,
    make_edge_case_cloud,
    make_points,
    make_unit_grid,
    seeds,
)


@pytest.mark.parametrize(
    ("encoding", "dtype", "columns"),
    [
        ("raw", "float32", 4),
        ("raw", "int8", 4),
        ("mean", "float32", 4),
        ("mean", "int8", 5),
        ("normalize", "int8", 5),
        ("normalize", "float16", 3),
        ("decorate", "int8", 4),
        ("decorate", "float32", 4),
        ("decorate-xy", "bfloat16", 5),
        ("decorate-legacy", "float32", 3),
    ],
)
@hypothesis.settings(max_examples=hypothesis.settings().max_examples * 3 // 4)
@given(data=st.data(), seed=seeds)
def test_random_batches(backend, encoding, dtype, columns, data, seed):
    config = data.draw(draw_config(encoding, dtype, columns))
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 40, 250], rng.choice([1, 1, 3]), p=[0.1, 0.1, 0.3, 0.5])
    clouds = [make_edge_case_cloud(rng, config, size) for size in sizes]
    assert_same(backend.voxelize(clouds, config), oracle.voxelize(clouds, config))


@pytest.mark.parametrize("overflow", ["drop", "merge", "merge-dsp"])
@pytest.mark.parametrize("max_voxels", [1, 300, 395])
def test_overflow_across_chunks(backend, overflow, max_voxels):
    config = make_unit_grid(
        voxel_size=(0.2, 0.2, 1), max_voxels=max_voxels, max_points_per_voxel=9, overflow=overflow
    )
    rng = np.random.default_rng(max_voxels)
    clouds = [make_edge_case_cloud(rng, config, size) for size in (1024, 4500)]
    assert_same(backend.voxelize(clouds, config), oracle.voxelize(clouds, config))


@pytest.mark.parametrize("overflow", ["drop", "merge", "merge-dsp"])
@pytest.mark.parametrize("extent", [4, 1e5], ids=["direct table", "hash table"])
@given(seed=seeds, max_voxels=st.sampled_from([1, 2, 511, 512, 700, 1600]))
def test_the_cpu_overflows_across_blocks(overflow, extent, seed, max_voxels):
    config = make_unit_grid(
        point_cloud_range=(0, 0, 0, extent, extent, 1),
        voxel_size=(0.1, 0.1, 1),
        max_voxels=max_voxels,
        max_points_per_voxel=3,
        overflow=overflow,
    )
    rng = np.random.default_rng(seed)
    cloud = rng.uniform(-0.1, (4, 4, 1, 1), (rng.integers(500, 3000), 4)).astype(np.float32)
    assert_same(gp.voxelize(cloud, config), oracle.voxelize([cloud], config))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float_rounding_at_every_exponent(backend, dtype):
    exponents = np.arange(512, dtype=np.uint32)[:, None] << 23
    ties = [0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001, 0x18000, 0x7FEFFF, 0x7FF000, 0x7FFFFF]
    check_values(backend, (exponents | np.uint32(ties)).view(np.float32).ravel(), dtype=dtype)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("step", [{"scale": 0.25}, {"scale": 0.3}, {"multiplier": 1 / 0.3}])
def test_int8_rounding_at_every_half_step(backend, rounding, step):
    quantization = gp.Quantization(**step, zero_point=-3, rounding=rounding)
    halves = np.float32(np.arange(-270, 270) / 2 * quantization.step)
    extremes = np.float32([1e-44, -1e-44, 3e38, -3e38, np.inf, -np.inf, np.nan])
    values = np.concatenate([halves, np.nextafter(halves, 1e9), np.nextafter(halves, -1e9)])
    check_values(backend, np.append(values, extremes), dtype="int8", quantization=quantization)


def check_values(backend, values, **settings):
    """Send `values` through the feature columns of points that share one cell."""
    values = np.resize(values, (-(-len(values) // 29), 29))
    points = np.hstack([make_points(*[0.5] * len(values))[:, :3], values])
    columns = ("x", "y", "z", *(f"v{i}" for i in range(29)))
    config = make_unit_grid(columns=columns, max_points_per_voxel=len(values), **settings)
    expected = oracle.convert(values, config.dtype, config.quantization)
    assert_same(backend.voxelize(points, config).features[0, :, 3:], expected)
