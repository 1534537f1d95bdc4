"""The drop-ins: spconv's against spconv, the others against their sources' definitions."""

import inspect

import numpy as np
import pytest
import torch

from gpu_prep import compat, simulate
from tests.support.backends import assert_same
from tests.support.clouds import make_points

UNIT = [1, 1, 1], [0, 0, 0, 4, 4, 2]


@pytest.mark.parametrize("size", [[0.4, 0.4, 8], [0.4, 0.3, 0.5]])
def test_point_to_voxel_equals_spconv(size):
    original = pytest.importorskip("spconv.pytorch.utils").PointToVoxel
    for name in ("__init__", "__call__", "generate_voxel_with_id"):
        signatures = [inspect.signature(getattr(c, name)) for c in (original, compat.PointToVoxel)]
        assert list(signatures[0].parameters) == list(signatures[1].parameters)
    points = torch.from_numpy(simulate.cloud(20_000))
    reference, drop_in = (
        c(size, [-40, -30, -5, 40, 30, 3], 5, 1500, 6) for c in (original, compat.PointToVoxel)
    )
    results = drop_in.generate_voxel_with_id(points), reference.generate_voxel_with_id(points)
    for pair in zip(*results, strict=True):
        assert_same(*pair)
    for name in ("vsize", "grid_size", "grid_stride", "coors_range"):
        assert getattr(drop_in, name) == getattr(reference, name)


def test_empty_mean_is_computed_per_voxel():
    voxels, _, _ = compat.PointToVoxel(*UNIT, 4, 9, 3)(
        torch.from_numpy(make_points(0.5, 0.5, 1.5)), True, True
    )
    assert voxels[..., 3].tolist() == [[0, 1, 0.5], [2, 2, 2]]


def test_voxelization_is_hard_or_dynamic():
    points = torch.from_numpy(make_points((1.5, 2.5, 1.5), 9, 0.5, (1.5, 2.5, 1.5), 3.5))
    layer = compat.Voxelization(*UNIT, max_num_points=1, max_voxels=(2, 3))
    voxels, coors, num_points = layer(points)
    assert_same(voxels, points[[0, 2], None])
    assert (coors.tolist(), num_points.tolist()) == ([[1, 2, 1], [0, 0, 0]], [1, 1])
    assert len(layer.eval()(points)[0]) == 3
    assert layer.grid_size.tolist() == [4, 4, 2]
    cells = np.int32([[1, 2, 1], [-1, -1, -1], [0, 0, 0], [1, 2, 1], [0, 0, 3]])
    assert_same(compat.Voxelization(*UNIT, -1)(points), cells)


def test_voxelization_keeps_float64_features_exactly():
    points = torch.rand(70_000, 4, dtype=torch.float64, generator=torch.manual_seed(0))
    points[:, 3] += 1.7e9  # timestamps that float32 cannot tell apart
    points[3:-2, 0] += 9  # outside the grid, so the kept row indices need more than 16 bits
    points[[1, -1], 1] += 1
    voxels, coors, num_points = compat.Voxelization(*UNIT, max_num_points=3)(points)
    expected = torch.cat([points[[0, 2, -2, 1, -1]], points.new_zeros(1, 4)]).view(2, 3, 4)
    assert_same(voxels, expected)
    assert (coors.tolist(), num_points.tolist()) == ([[0, 0, 0], [0, 1, 0]], [3, 2])


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("column_count", [3, 4])
def test_dynamic_scatter(average, column_count):
    generator = torch.manual_seed(0)
    coors = torch.randint(-1, 3, (200, column_count), generator=generator, dtype=torch.int32)
    points = torch.randn(200, 5, generator=generator).requires_grad_()
    reduced, coordinates = compat.DynamicScatter(*UNIT, average)(points, coors)
    assert_same(coordinates, coors[(coors >= 0).all(1)].unique(dim=0))
    members = [points[(coors == row).all(1)] for row in coordinates]
    expected = torch.stack([rows.mean(0) if average else rows.amax(0) for rows in members])
    torch.testing.assert_close(reduced, expected)
    gradients = [torch.autograd.grad(x.square().sum(), points)[0] for x in (reduced, expected)]
    torch.testing.assert_close(*gradients)
    assert compat.DynamicScatter(*UNIT, average)(points[:0], coors[:0])[1].shape == (
        0,
        column_count,
    )


def create_bevdet_arguments():
    generator = torch.manual_seed(0)
    depth = torch.rand(2, 3, 5, 2, 4, generator=generator).requires_grad_()
    feat = torch.rand(2, 3, 2, 4, 5, generator=generator).requires_grad_()
    pixels = torch.arange(48).view(2, 3, 1, 2, 4).expand(depth.shape).flatten()
    cells = torch.randint(-8, 24, (240,), generator=generator)
    points = (cells >= 0).nonzero()[:, 0]
    ranks_bev, order = (cells[points] + points // 120 * 24).sort(stable=True)
    lengths = ranks_bev.unique_consecutive(return_counts=True)[1]
    ranks = points[order].int(), pixels[points[order]].int(), ranks_bev.int()
    return [
        depth,
        feat,
        *ranks,
        (2, 2, 3, 4, 5),
        (lengths.cumsum(0) - lengths).int(),
        lengths.int(),
    ]


def test_bev_pool_v2():
    depth, feat, ranks_depth, ranks_feat, ranks_bev, shape, *_ = arguments = (
        create_bevdet_arguments()
    )
    products = depth.flatten()[ranks_depth, None] * feat.view(-1, 5)[ranks_feat]
    expected = (
        torch.zeros(48, 5).index_add(0, ranks_bev, products).view(shape).permute(0, 4, 1, 2, 3)
    )
    bev = compat.bev_pool_v2(*arguments)
    assert bev.is_contiguous()
    torch.testing.assert_close(bev, expected)
    gradients = [torch.autograd.grad(x.square().sum(), (depth, feat)) for x in (bev, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("position", "message"), [(2, "ranks_depth"), (3, "ranks_feat"), (4, "cell"), (7, "interval")]
)
def test_bev_pool_v2_refuses_bad_ranks(position, message):
    arguments = create_bevdet_arguments()
    arguments[position][0] = 10_000
    with pytest.raises(ValueError, match=message):
        compat.bev_pool_v2(*arguments)


@pytest.mark.parametrize("maxima", [(0, 0, 0, 0), (3, 1, 700, 5000), (40, 2**11, 2**11, 2**11)])
def test_dynamic_scatter_sorts_coordinates_of_any_width(maxima):
    generator = torch.manual_seed(0)
    rows = torch.stack([torch.randint(n + 1, (300,), generator=generator) for n in maxima], 1)
    coors = rows[torch.randint(300, (900,), generator=generator)]
    values = torch.rand(900, 1, generator=generator)
    reduced, coordinates = compat.DynamicScatter(*UNIT, False)(values, coors)
    cells, voxel = coors.unique(dim=0, return_inverse=True)
    assert_same(coordinates, cells)
    assert_same(
        reduced, torch.zeros(len(cells), 1).scatter_reduce(0, voxel[:, None], values, "amax")
    )
