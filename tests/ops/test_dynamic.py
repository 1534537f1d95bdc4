import numpy as np
import pytest

import gpu_prep as gp
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_edge_case_cloud, make_points, make_unit_grid
from tests.support.views import make_random_values


@pytest.mark.parametrize(("max_voxels", "dtype"), [(None, "float32"), (9, "bfloat16")])
def test_equal_to_the_oracle(backend, max_voxels, dtype):
    config = make_unit_grid(point_cloud_range=(0, 0, 0, 4, 4, 2), layout="padded", max_points=1200)
    rng = np.random.default_rng(0)
    clouds = [make_edge_case_cloud(rng, config, size) for size in (1300, 0, 40)]
    uncapped = config.replace(
        max_voxels=max_voxels or 32, max_points_per_voxel=1300, layout="packed"
    )
    expected = oracle.voxelize(clouds, uncapped)
    members = [
        np.add(indices, first)
        for cloud, first in zip(clouds, (0, 1300, 1300), strict=True)
        for indices in oracle.group(cloud, uncapped)[1]
    ]
    expected["point_voxel"] = np.full(1340, -1, np.int32)
    for voxel, indices in enumerate(members):
        expected["point_voxel"][indices] = voxel
    del expected["features"]
    voxels = backend.dynamic_voxelize(clouds, config, max_voxels=max_voxels)
    assert_same(voxels, expected)

    values = make_random_values(rng, (1340, 5), dtype)
    values[members[0][1], 2] = np.nan
    rows = [np.float32(values[indices]) for indices in members]
    for reduction, reduce in {
        "sum": oracle.sum_in_order,
        "mean": lambda own: oracle.sum_in_order(own) / np.float32(len(own)),
        "max": lambda own: own.max(axis=0),
    }.items():
        wanted = oracle.convert(np.stack(list(map(reduce, rows))), dtype)
        assert_same(backend.reduce_voxels(values, voxels, reduction), wanted)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("sum", [4, 6, 0, 4]), ("mean", [2, 6, 0, 2]), ("max", [4, 6, 0, 0])],
)
def test_gradients(backend, reduction, expected):
    points = backend.tensor(make_points(0.5, 1.5, 9, 0.6))
    voxels = gp.dynamic_voxelize(points, make_unit_grid(), backend.name)
    values = points.new_tensor([[-7], [1], [5], [-7]]).requires_grad_()
    gp.reduce_voxels(values, voxels, reduction, backend.name).backward(
        points.new_tensor([[4], [6]])
    )
    assert values.grad.flatten().tolist() == expected


def test_no_voxels(backend):
    voxels = backend.dynamic_voxelize(make_points(9), make_unit_grid())
    assert voxels.point_voxel.tolist() == [-1]
    assert backend.reduce_voxels(make_points(9), voxels, "max").shape == (0, 4)
    with pytest.raises(ValueError, match=r"shape \[1, C\]"):
        backend.reduce_voxels(make_points(1, 2), voxels)
