"""The mmdetection3d plugin's transforms give the toy framework's samples and generator states."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep.plugins import decisions
from tests.plugins.toy_mmdet3d import install_toy_mmdet3d  # noqa: F401


@pytest.fixture
def transforms(toy_mmdet3d):
    loading = toy_mmdet3d("mmdet3d.datasets.transforms.loading")
    others = toy_mmdet3d("mmdet3d.datasets.transforms.transforms_3d")
    loaders = {name: value for name, value in vars(loading).items() if name.startswith("Load")}
    return SimpleNamespace(**vars(others) | loaders)


@pytest.fixture
def sample(tmp_path, transforms):
    rng, sweeps = np.random.default_rng(0), []
    for index in range(4):
        cloud = rng.uniform(-5, 5, (300, 5)).astype(np.float32)
        cloud.tofile(tmp_path / f"{index}.bin")
        pose = gp.pose_matrix((0.8, 0, 0, 0.6), (index, 1, 0))
        file = {"lidar_path": tmp_path / f"{index}.bin", "lidar2sensor": pose}
        sweeps.append({"lidar_points": file, "timestamp": 1.5e9 + 0.05 * (1 - index)})
    key_frame = {"points": transforms.Points(cloud), "lidar_points": file}
    return key_frame | {"lidar_sweeps": sweeps, "timestamp": 1.5e9}


def run_transform(transform, sample):
    """The sample's arrays, and the next draw of each generator."""
    np.random.seed(0)
    torch.manual_seed(0)
    result = transform(copy.deepcopy(sample))
    arrays = {key: value for key, value in result.items() if isinstance(value, np.ndarray)}
    return arrays | {"points": result["points"].tensor, "draws": (np.random.rand(), torch.rand(1))}


def assert_matches_original(step, sample):
    original = type(step).transform.__wrapped__
    expected = run_transform(lambda inputs: original(step, inputs), sample)
    torch.testing.assert_close(run_transform(step.transform, sample), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("LoadPointsFromFile", {}, ""),
        ("LoadPointsFromFile", {"use_dim": [0, 1, 2]}, ""),
        ("LoadPointsFromFile", {"use_dim": [0, 1, 2, 4]}, "use_dim=[0, 1, 2, 4] has no fast path"),
        ("LoadPointsFromFile", {"norm_intensity": True}, "norm_intensity=True has no fast path"),
        ("LoadPointsFromMultiSweeps", {}, ""),
        ("LoadPointsFromMultiSweeps", {"test_mode": True, "use_dim": [0, 1, 2, 4]}, ""),
        ("LoadPointsFromMultiSweeps", {"sweeps_num": 4, "remove_close": False}, ""),
        ("LoadPointsFromMultiSweeps", {"use_dim": [1, 0, 2]}, "use_dim=[1, 0, 2] has no fast path"),
        ("ObjectSample", {}, ""),
        ("ObjectSample", {"probability": 0}, ""),
        ("GlobalRotScaleTrans", {}, ""),
        ("GlobalRotScaleTrans", {"deviation": 0}, ""),
        ("GlobalRotScaleTrans", {"shift_height": True}, "shift_height=True has no fast path"),
        ("PointsRangeFilter", {}, ""),
        ("PointShuffle", {}, ""),
    ],
)
def test_each_transform_matches_the_original(transforms, sample, name, settings, reason):
    step = pickle.loads(pickle.dumps(getattr(transforms, name)(**settings)))  # as for a worker
    assert decisions.get_decisions()[name] == (name, not reason, reason)
    assert_matches_original(step, sample)


def test_the_incorrect_inverse_of_lidar2sensor_is_kept(transforms, sample):
    sample["lidar_sweeps"] = sample["lidar_sweeps"][:1]
    file = sample["lidar_sweeps"][0]["lidar_points"]
    np.zeros(5, np.float32).tofile(file["lidar_path"])
    step = transforms.LoadPointsFromMultiSweeps(remove_close=False)
    sensor_origin = step.transform(sample)["points"].tensor[-1, :3].tolist()
    assert sensor_origin == [0, -1, 0]
    assert np.linalg.inv(file["lidar2sensor"])[:3, 3] == pytest.approx([-0.96, -0.28, 0])


def test_a_pose_that_merge_sweeps_refuses_falls_back_with_the_same_draw(transforms, sample):
    for sweep in sample["lidar_sweeps"]:
        sweep["lidar_points"]["lidar2sensor"][:3, :3] *= 2
    assert_matches_original(transforms.LoadPointsFromMultiSweeps(), sample)


def test_sampled_objects_collide_with_the_scene_and_with_later_candidates(toy_mmdet3d):
    scene = np.float32([[0, 0, 0, 8, 1, 1, np.pi / 4]])
    centers = (2, 2), (2, -2), (9, 0), (9.2, 0.2)
    candidates = [{"box3d_lidar": np.float32([x, y, 0, 1, 1, 1, 0])} for x, y in centers]
    sampler_type = toy_mmdet3d("mmdet3d.datasets.transforms.dbsampler:DataBaseSampler")
    sampler = sampler_type(SimpleNamespace(sample=lambda count: candidates[:count]))
    accepted = sampler.sample_class_v2("car", 4, scene)
    assert list(map(id, accepted)) == [id(candidates[1]), id(candidates[3])]


@pytest.mark.parametrize("offset", [-1e-4, 0, 1e-4])
def test_points_near_the_faces_of_pasted_boxes_follow_the_frameworks_test(transforms, offset):
    lattice = np.mgrid[-4:4:0.5, -4:4:0.5, -4:4:0.5].reshape(3, -1).T + offset
    assert_matches_original(transforms.ObjectSample(), {"points": transforms.Points(lattice)})


def test_the_range_limits_are_exclusive(transforms):
    step = transforms.PointsRangeFilter()
    limits = step.pcd_range.reshape(2, 3)
    edges = np.vstack([np.diag(row) for row in (*limits, *np.nextafter(limits, 0))])
    kept = step.transform({"points": transforms.Points(edges)})["points"].tensor
    np.testing.assert_array_equal(kept, edges[6:])


@pytest.mark.parametrize("name", ["PointsRangeFilter", "PointShuffle"])
def test_point_labels_follow_their_points(transforms, sample, name):
    sample["pts_semantic_mask"] = sample["points"].tensor[:, 3].numpy().copy()
    result = getattr(transforms, name)().transform(sample)
    np.testing.assert_array_equal(result["pts_semantic_mask"], result["points"].tensor[:, 3])


def test_subclasses_unknown_steps_and_the_setting_fall_back(toy_mmdet3d, transforms, monkeypatch):
    steps = [type("Custom", (transforms.PointShuffle,), {})(), transforms.ObjectSample(), range(1)]
    toy_mmdet3d("mmdet3d.datasets.det3d_dataset:Det3DDataset")(SimpleNamespace(transforms=steps))
    monkeypatch.setenv("GPU_PREP_FAST_PATHS", "0")
    transforms.PointsRangeFilter()
    assert {step: d.reason for step, d in decisions.get_decisions().items()} == {
        "PointShuffle": "Custom is an unknown subclass of PointShuffle",
        "ObjectSample": "",
        "range": "it has no fast path",
        "PointsRangeFilter": "GPU_PREP_FAST_PATHS=0",
    }


def test_another_revision_falls_back(transforms, tmp_path):
    transforms.PointShuffle()
    path = tmp_path / "mmdet3d/datasets/transforms/transforms_3d.py"
    path.write_text(path.read_text().replace("torch.randperm", "torch.arange"))
    transforms.PointShuffle()
    assert "differs from the verified" in decisions.get_decisions()["PointShuffle"].reason
