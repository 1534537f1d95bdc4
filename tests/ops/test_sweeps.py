import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given

import gpu_prep as gp
from tests.support import sample_oracle
from tests.support.backends import assert_same
from tests.support.clouds import seeds

ROTATION_90 = (0.5**0.5, 0, 0, 0.5**0.5)
MAP = np.array([635_619.85, 8_488_990.7, 406.59])  # float32 is a metre coarse here
POSES = [gp.pose_matrix((1, 0, 0, 0), MAP), gp.pose_matrix(ROTATION_90, MAP - (0.25, 0, 0))]
CLOUDS = [np.float32([[0.5, 0.5, 0, 1], [5, 0, 0, 2]]), np.float32([[3, 1, 2, 3], [0, -0.9, 0, 4]])]
STAMPS = [1_532_402_927_647_951_001, 1_532_402_927_597_951_001]


def test_transform_ego_removal_lag_and_order():
    merged = gp.merge_sweeps(CLOUDS, POSES, STAMPS, time_unit=1e-9)
    assert_same(merged, np.float32([[5, 0, 0, 2, 0], [-1.25, 3, 2, 3, 0.05]]))
    tensors = [torch.from_numpy(cloud) for cloud in CLOUDS]
    assert_same(gp.merge_sweeps(tensors, POSES, torch.tensor(STAMPS), time_unit=1e-9), merged)
    assert len(gp.merge_sweeps(CLOUDS, POSES, [1, 0], keep_key_ego=True)) == 3


@pytest.mark.triton
@given(seeds)
def test_both_backends_give_the_same_bytes(triton_backend, seed):
    rng = np.random.default_rng(seed)
    clouds = [rng.normal(0, 2, (rng.choice([0, 1, 99, 1100]), 4)).astype("f4") for _ in range(3)]
    clouds[1][:1, 2] = -np.inf
    quaternions = rng.normal(0, 1, (3, 4))
    poses = [gp.pose_matrix(q / np.linalg.norm(q), rng.normal(0, 9, 3)) for q in quaternions]
    arguments = clouds, poses, [1, 0.75, 0.5]
    exact = gp.merge_sweeps(*arguments)
    assert_same(triton_backend.merge_sweeps(clouds, np.array(poses).tolist(), arguments[2]), exact)
    for namespace in (gp, triton_backend):
        cloud, count = namespace.merge_sweeps(
            clouds, np.array(poses).tolist(), arguments[2], padded=True
        )
        assert (count.tolist(), len(cloud)) == ([len(exact)], sum(map(len, clouds)))
        assert_same(cloud[: len(exact)], exact)
        assert_same(cloud[len(exact) :], np.full((len(cloud) - len(exact), 5), np.nan, "f4"))


def test_the_sensor_mount_is_composed():
    mount = gp.pose_matrix(ROTATION_90, (1, 0, 2))
    merged = gp.merge_sweeps(CLOUDS, POSES, [1, 0], sensor_to_ego=mount)
    expected = gp.merge_sweeps(CLOUDS, [pose @ mount for pose in POSES], [1, 0])
    assert_same(merged, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timestamps": STAMPS}, "time_unit"),
        ({"timestamps": [0, 1]}, "allow_future=True"),
        ({"timestamps": np.float32([1_532_402_927.65, 1_532_402_927.6])}, "is float32"),
        ({"timestamps": list(torch.tensor([1_532_402_927.65] * 2))}, "is float32"),
        ({"timestamps": [1_532_402_927.65, 1_532_402_927.6], "time_unit": 1e-6}, "1 for seconds"),
        ({"timestamps": [1_532_402_927_650, 1_532_402_927_600]}, "1e-3 for milliseconds"),
        ({"timestamps": [np.nan, 0]}, "finite"),
        ({"poses": np.float32(POSES)}, "poses is float32"),
        ({"poses": [POSES[0], torch.tensor(POSES[1]).float()]}, "poses is float32"),
        ({"poses": [np.zeros((3, 4))] * 2}, "singular"),
        ({"timestamps": [0]}, "2 entries"),
        ({"poses": POSES[:1]}, "poses must have shape"),
        ({"poses": [pose.T for pose in POSES]}, "last row"),
        ({"clouds": [CLOUDS[0], CLOUDS[1][:, :3]]}, "all have 4 columns"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        gp.merge_sweeps(**{"clouds": CLOUDS, "poses": POSES, "timestamps": [1, 0]} | changes)


def test_two_argoverse_sweeps_line_up(real_data):
    feather = pytest.importorskip("pyarrow.feather")
    stamps = [315966265360032000, 315966265259836000]
    table = feather.read_table(real_data / "av2/city_SE3_egovehicle.feather").to_pylist()
    rows = [list(row.values()) for stamp in stamps for row in table if row["timestamp_ns"] == stamp]
    poses = [gp.pose_matrix(row[1:5], row[5:]) for row in rows]
    clouds = [gp.read_points(real_data / f"av2/{stamp}.feather") for stamp in stamps]
    config = gp.load_config("voxelnet-nuscenes")

    def voxels(poses):
        merged = gp.merge_sweeps(clouds, poses, stamps, time_unit=1e-9)
        assert np.unique(merged[:, 4]).tolist() == [0, np.float32(0.100196)]
        return gp.voxelize(merged, config).count[0]

    assert voxels(poses) < 0.95 * min(voxels([np.eye(4)] * 2), voxels(poses[::-1]))


def test_3x4_poses_and_a_later_sweep(backend):
    poses = np.array(POSES)[:, :3]
    options = {"sensor_to_ego": np.eye(4)[:3], "allow_future": True}
    merged = backend.merge_sweeps(CLOUDS, poses, [0, 0.5], **options)
    assert_same(merged, np.float32([[5, 0, 0, 2, 0], [-1.25, 3, 2, 3, -0.5]]))


def test_vectors_are_rotated_and_not_translated(backend):
    clouds = list(np.random.default_rng(0).normal(0, 4, (2, 50, 8)).astype("f4"))
    poses, vectors = (
        [np.eye(4), gp.pose_matrix([0.1, 0.7, 0.5, 0.5], (9, 8, 7))],
        [(3, 4), (7, 5, 6)],
    )
    expected = gp.merge_sweeps(clouds, poses, [1, 0])
    older = expected[:, 8] > 0
    expected[older] = sample_oracle.rotate_vectors(expected[older], poses[1], vectors)
    assert_same(backend.merge_sweeps(clouds, poses, [1, 0], vectors=vectors), expected)


def test_a_float32_map_translation_is_refused():
    with pytest.raises(ValueError, match="translation is float32"):
        gp.pose_matrix(ROTATION_90, np.float32(MAP))


def test_the_composed_poses_do_not_depend_on_the_blas_kernels():
    code = """
import sys, numpy as np, gpu_prep as gp
from gpu_prep.ops.sweeps import _compose_sweep_table
rows = np.random.default_rng(0).normal(0, 1, (9, 7))
poses = [gp.pose_matrix(r[:4] / sum(r[:4] ** 2) ** 0.5, 4e6 + r[4:]) for r in rows]
mount = gp.pose_matrix((0.1, 0.7, 0.5, 0.5), (1, 0, 2))
table = _compose_sweep_table.function(None, poses, [0] * 9, mount, 9, 1.0, 1.0, False, False)
sys.stdout.buffer.write(table.tobytes())
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
        for variables in ({}, {"OPENBLAS_CORETYPE": "Nehalem"})
    }
    assert [len(output) for output in outputs] == [9 * 14 * 8]
