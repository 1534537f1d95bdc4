"""Each route through the grouping primitive, against the CPU."""

import numpy as np
import pytest

import gpu_prep as gp
from gpu_prep.ops.backend import BackendContext
from tests.support.backends import assert_same
from tests.support.clouds import make_unit_grid

pytestmark = pytest.mark.triton


@pytest.fixture
def one_bucket(monkeypatch):
    """Puts every run in one bucket, as a cloud made to defeat the hash would."""
    from gpu_prep.triton_kernels.tuning import TUNING

    monkeypatch.setattr(TUNING, "voxelize_bucket_points", 2**30)


@pytest.mark.parametrize("side", [64, 2**10, 2**15], ids=["narrow", "wide", "widest"])
@pytest.mark.parametrize(
    ("size", "cells"),
    [(256, 10**6), (257, 10**6), (513, 10**6), (1024, 10**6), (1025, 10**6), (3500, 900)],
    ids=["small tile", "middle tile", "large tile", "full tile", "radix", "radix with repeats"],
)
def test_every_sort_route(triton_backend, one_bucket, side, size, cells):
    rng = np.random.default_rng(size)
    positions = rng.uniform(0, side, (min(cells, size), 4)).astype(np.float32)
    points = positions if cells > size else rng.choice(positions, size)
    config = make_unit_grid(point_cloud_range=(0, 0, 0, side, side, side), max_voxels=100)
    assert_same(
        triton_backend.dynamic_voxelize(points, config), gp.dynamic_voxelize(points, config)
    )


@pytest.mark.slow
def test_more_chunks_than_one_scan_reads(triton_backend, one_bucket):
    """All but a few of 530,000 points in one cell; the overflow starts early and ends late."""
    points = np.full((530_000, 4), 0.5, np.float32)
    points[:, 3] = np.arange(len(points))
    points[[5, 528_000, 529_500, 529_900], 0] = 1.5, 2.5, 3.5, 2.5
    config = make_unit_grid(max_voxels=2, overflow="merge-dsp")
    assert_same(triton_backend.voxelize(points, config), gp.voxelize(points, config))


def test_counts_held_on_the_device_are_clamped(triton_backend):
    from gpu_prep.triton_kernels.voxelize import assign_voxels

    clouds = list(triton_backend.tensor(np.full((3, 9, 4), 0.5, np.float32)))
    clouds = [BackendContext("triton", clouds).to_contiguous(cloud, "float32") for cloud in clouds]
    counts, count, dropped = (
        triton_backend.tensor(np.array(values, np.int32))
        for values in ([6, -1, 99], [0] * 3, [[0] * 4] * 3)
    )
    assign_voxels(clouds, counts, make_unit_grid(max_points=8).spec, count, dropped)
    assert count.tolist() == [1, 0, 1]
    assert dropped.tolist() == [[0, 0, 0, 2], [0, 0, 0, 0], [1, 0, 0, 4]]
