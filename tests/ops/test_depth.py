import numpy as np
import pytest

import gpu_prep as gp
from gpu_prep import simulate
from testkit import workloads
from tests.support import sample_oracle as oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_points
from tests.support.scenes import make_cloud_around, property_test

EYE = np.eye(4, dtype=np.float32)
PINHOLE = EYE[None], EYE[None], EYE[None], EYE  # a point is at pixel (x / z, y / z), at depth z


def unproject(*positions):
    """Points from a pixel's column and row, and a depth."""
    return make_points(*[(u * depth, v * depth, depth) for u, v, depth in positions])


def test_which_point_a_pixel_keeps(backend):
    points = unproject((0.5, 0, 2), (0.75, 0, 4), (1.5, 1, 8), (2, 1, 16), (-0.5, 1, 1), (1, 1, -2))
    assert backend.depth_maps(points, *PINHOLE, (2, 3)).tolist() == [[[4, 0, 0], [0, 8, 16]]]
    nearest = backend.depth_maps(points, *PINHOLE, (2, 3), "nearest")
    assert nearest.tolist() == [[[2, 4, 0], [1, 0, 8]]]
    assert gp.depth_maps(points, *PINHOLE, (3, 4), "last", 2, (4, 16)).tolist() == [[[8, 0]]]


@property_test
def test_equals_the_oracle(backend, seed):
    rng = np.random.default_rng(seed)
    clouds = [make_cloud_around(rng, [], size) for size in rng.permutation([rng.integers(2), 400])]
    rigs = [list(simulate.calibration(seed + b + 1, cameras=2).values()) for b in range(2)]
    rigs[1][0] = rigs[0][0]
    rigs[0][1][:, :3, 3] = -339.5, 2.2, 0.0027  # KITTI's P3
    matrices = [rigs[0][0], *map(np.stack, list(zip(*rigs, strict=True))[1:])]
    keep, limits = rng.choice(["last", "nearest"]), [None, (1, 5)][rng.integers(2)]
    settings = (256, 704), keep, int(rng.choice([3, 16, 100])), limits
    actual = backend.depth_maps(clouds, *matrices, *settings)
    for maps, cloud, rig in zip(actual, clouds, rigs, strict=True):
        assert_same(maps, oracle.depth_maps(cloud, *rig, *settings))


@pytest.mark.parametrize("keep", ["last", "nearest"])
def test_crowded_pixels_across_chunks(backend, keep, monkeypatch):
    """On a GPU, one bucket then has several tiles of runs, and a pixel's runs straddle two."""
    monkeypatch.setattr("gpu_prep.triton_kernels.tuning.TUNING.voxelize_bucket_points", 2**20)
    rng = np.random.default_rng(0)
    points = unproject(*rng.uniform((0, 0, 1), (12, 9, 50), (2600, 3)))
    arguments = points, *PINHOLE, (9, 12), keep, 1, None
    assert_same(backend.depth_maps(*arguments), oracle.depth_maps(*arguments))


def test_it_inverts_the_plans_geometry():
    """The frustum of one depth, placed in float64 as the plan places it, fills the map with it."""
    pose, k, warp, lidar = (m.astype(float) for m in simulate.calibration(3, cameras=1).values())
    k[0, :3, 3] = -339.5, 2.2, 0.0027
    v, u = np.mgrid[8:256:16, 8:704:16].reshape(2, -1)
    depths = 5 + u / 100 + v / 10
    rays = np.linalg.solve(warp[0], [u, v, depths, np.ones_like(u)])
    rays[:2] *= rays[2]
    points = (lidar @ pose[0] @ np.linalg.solve(k[0], rays)).T
    maps = gp.depth_maps(points, pose, k, warp, lidar, stride=16)
    np.testing.assert_allclose(maps.ravel(), depths, rtol=1e-5)


def test_a_real_cloud_and_rig(real_data):
    cloud = workloads.load_cloud("pointpillars-nuscenes")[::4]
    arguments = cloud, *workloads.load_calibration(), (256, 704), "nearest", 1, (1, 60)
    assert_same(gp.depth_maps(*arguments), oracle.depth_maps(*arguments))
    assert np.count_nonzero(gp.depth_maps(*arguments)) > len(cloud) / 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera2lidar": EYE}, "camera2lidar must have shape"),
        ({"camera2lidar": np.zeros((1, 3, 4))}, r"camera2lidar is singular \(sample 0, camera 0"),
        ({"camera_intrinsics": [[[9, 0, 0], [0, 9, 0], [4, 4, 1]]]}, "intrinsics looks transposed"),
        ({"img_aug_matrix": EYE[None] * np.nan}, "img_aug_matrix is not finite"),
        ({"lidar_aug_matrix": np.arange(9).reshape(3, 3)}, "lidar_aug_matrix is singular"),
        ({"lidar_aug_matrix": np.stack([EYE] * 2)}, "2 samples, but the points have 1"),
        ({"img_aug_matrix": [[[1, 0, -3, 0], [0, 1, -9, 0], [0, 0, 1, 0]]]}, "third column"),
        ({"img_aug_matrix": [[[1, 0, -3], [0, 1, -9], [1e-4, 0, 1]]]}, "must be affine"),
        ({"size": (0, 4)}, "size"),
        ({"size": (2**15, 2**15)}, "limit"),
        ({"stride": 0.5}, "stride"),
        ({"keep": "first"}, "keep"),
        ({"depth_range": (1, 60, 0.5)}, "2 entries"),
        ({"depth_range": (60, 1)}, "lowest"),
    ],
)
def test_refusals(changes, message):
    matrices = dict(zip(simulate.calibration(), PINHOLE, strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        gp.depth_maps(make_points(0), **matrices | changes)


@pytest.mark.parametrize("stride", [1, 3, 4])
def test_block_min_pools_the_nearest_map(backend, stride):
    rng = np.random.default_rng(stride)
    positions = rng.integers((-2, -2, 2), (28, 22, 40), (150, 3)) / 2  # with ties in the rounding
    points, rows, columns = unproject(*positions), 9 // stride, 13 // stride
    nearest = oracle.depth_maps(points, *PINHOLE, (9, 13), "nearest", 1, (2, 15))
    blocks = nearest[:, : rows * stride, : columns * stride].reshape(1, rows, stride, -1, stride)
    minima = np.where(blocks > 0, blocks, np.inf).min((2, 4))
    actual = backend.depth_maps(points, *PINHOLE, (9, 13), "block-min", stride, (2, 15))
    assert_same(actual, np.where(np.isfinite(minima), minima, 0))


def test_a_3x3_image_transform_has_its_crop_in_the_third_column(backend):
    cloud, cameras = simulate.cloud(400), simulate.calibration(1, cameras=2)
    expected = gp.depth_maps(cloud, **cameras, stride=16)
    homogeneous = cameras["img_aug_matrix"][:, [0, 1, 3]][:, :, [0, 1, 3]]
    assert homogeneous[:, :2, 2].any() and expected.any()
    actual = backend.depth_maps(cloud, **cameras | {"img_aug_matrix": homogeneous}, stride=16)
    assert_same(actual, expected)
