import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep import simulate
from testkit import data
from tests.support import bev_oracle
from tests.support.views import make_small_view

VIEW = make_small_view()


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_both_formats_equal_the_oracle(backend, seed):
    """On a real rig where there is one, with rotation, flip and scale on images and LiDAR."""
    calibration = simulate.calibration(seed)
    if data.get_data_directory():
        real = data.read_calibration(data.get_data_directory() / "calib/nuscenes_ca9a282c.json")
        calibration |= {name: real[name] for name in ("camera2lidar", "camera_intrinsics")}
    view = make_small_view(feature_size=(6, 16), depth_range=(1, 14, 1), x_range=(-9, 9, 0.3))
    plan = backend.bev_pool_plan(**calibration, view=view)
    cells = bev_oracle.plan(calibration, view)
    assert plan.to_bytes() == bev_oracle.write_format1(cells, plan.shape)
    assert plan.cell_lengths().sum() == sum(map(len, cells.values())) > 1000

    tiled = backend.bev_pool_plan(**calibration, view=view, format=2, context_channels=80)
    listed, _ = bev_oracle.read_format2(tiled.to_bytes())
    assert listed == bev_oracle.plan(calibration, view, by_column=True)
    assert {cell: sorted(points) for cell, points in listed.items()} == cells


def test_a_batch_with_some_matrices_shared(backend):
    samples = [simulate.calibration(seed, cameras=2) for seed in (1, 2, 3)]
    batch = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    shared = {"camera2lidar": samples[0]["camera2lidar"].astype(np.float64)}
    plan = backend.bev_pool_plan(**batch | shared, view=VIEW)
    for index, sample in enumerate(samples):
        expected = bev_oracle.write_format1(bev_oracle.plan(sample | shared, VIEW), plan.shape)
        assert plan.to_bytes(index) == expected
    with pytest.raises(ValueError, match="say which"):
        plan.to_bytes()


def plan_of_points(backend, *positions):
    """A camera at each (x, y), whose one frustum point lies there, on a grid x -1..4, y -1..2."""
    view = gp.BevView(xs=[0], ys=[0], ds=[0], bx=[-0.5, -0.5, 0], dx=[1, 1, 1], nx=[5, 3, 1])
    identities = np.tile(np.eye(4), (len(positions), 1, 1))
    poses = identities.copy()
    poses[:, :2, 3] = positions
    return backend.bev_pool_plan(poses, identities, identities, np.eye(4), view)


def test_cells_are_truncated_not_floored(backend):
    plan = plan_of_points(backend, (3.5, 0.5), (-1.5, 0.5), (-2, 0.5), (4, 0.5))
    assert np.argwhere(plan.cell_lengths()[0, ..., 0]).tolist() == [[0, 1], [4, 1]]


def test_an_empty_plan_gives_zeros_and_zero_gradients(backend):
    built = plan_of_points(backend, (99, 99))
    for plan in (built, gp.BevPlan.from_bytes(built.to_bytes())):
        inputs = [torch.ones(1, 1, 1, n, device=backend.device, requires_grad=True) for n in (1, 3)]
        bev = gp.bev_pool(*inputs, plan, backend=backend.name)
        bev.sum().backward()
        assert bev.shape == (1, 3, 5, 3)
        assert not any(tensor.any() for tensor in (bev, inputs[0].grad, inputs[1].grad))


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("camera2lidar", (1, 3, 3), np.nan, r"camera2lidar is not finite \(sample 0, camera 1\)"),
        ("camera_intrinsics", (0, 0, 0), np.inf, "camera_intrinsics is not finite"),
        ("img_aug_matrix", (0, 1, 3), np.nan, "img_aug_matrix is not finite"),
        ("lidar_aug_matrix", (0, 0), -np.inf, "lidar_aug_matrix is not finite"),
        ("camera_intrinsics", (1, 2, 2), 0, "camera_intrinsics is singular"),
        ("img_aug_matrix", (0, 1), 0, "img_aug_matrix is singular"),
    ],
)
def test_bad_calibration(backend, name, index, value, message):
    calibration = simulate.calibration(cameras=2)
    calibration[name][index] = value
    with pytest.raises(ValueError, match=message):
        backend.bev_pool_plan(**calibration, view=VIEW)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera_intrinsics": np.ones((6, 4, 3))}, "camera_intrinsics must .* transposed"),
        ({"camera2lidar": np.ones((6, 3, 3))}, "camera2lidar must have shape"),
        ({"img_aug_matrix": np.ones((5, 4, 4))}, "img_aug_matrix must have shape"),
        (
            {"camera2lidar": np.ones((2, 6, 4, 4)), "lidar_aug_matrix": np.ones((3, 4, 4))},
            "samples",
        ),
        ({"format": 3}, "format"),
        ({"format": 2}, "context_channels"),
        ({"format": 2, "context_channels": 1025}, "context_channels"),
        ({"format": 2, "context_channels": 8, "tile": (32, 32)}, "tile"),
        ({"format": 2, "context_channels": 8, "workers": 17}, "workers"),
        ({"view": gp.load_config("second-kitti")}, "BevView"),
        ({"view": make_small_view(feature_size=(2000, 2000))}, "limited to"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.bev_pool_plan(**simulate.calibration() | {"view": VIEW} | changes)


def test_the_intrinsics_fourth_column_is_used(backend):
    calibration = simulate.calibration(1, cameras=3)
    without = gp.bev_pool_plan(**calibration, view=VIEW).to_bytes()
    calibration["camera_intrinsics"][:, :3, 3] = -339.5, 2.2, 0.0027  # KITTI's P3
    plan = backend.bev_pool_plan(**calibration, view=VIEW)
    expected = bev_oracle.write_format1(bev_oracle.plan(calibration, VIEW), plan.shape)
    assert without != plan.to_bytes() == expected


@pytest.mark.parametrize("columns", [3, 4])
def test_matrices_of_three_rows(backend, columns):
    whole = simulate.calibration(1, cameras=3)
    cut = {"camera2lidar": whole["camera2lidar"][:, :3]}
    for name in list(whole)[1:]:
        whole[name][..., :3, columns:] = 0
        cut[name] = whole[name][..., :3, :columns]
    found = backend.bev_pool_plan(**cut, view=VIEW)
    assert found.to_bytes() == gp.bev_pool_plan(**whole, view=VIEW).to_bytes()


@pytest.mark.parametrize(
    ("name", "size"), [*((name, 4) for name in simulate.calibration()), ("camera_intrinsics", 3)]
)
def test_a_transposed_matrix_is_refused(backend, name, size):
    calibration = simulate.calibration(1, cameras=2)
    calibration["lidar_aug_matrix"][:3, 3] = 0.1, 0, 0
    calibration[name] = calibration[name][..., :size, :size].swapaxes(-1, -2)
    with pytest.raises(ValueError, match=f"{name} looks transposed"):
        backend.bev_pool_plan(**calibration, view=VIEW)


@pytest.mark.parametrize("format", [1, 2])
def test_the_order_goes_through_the_bytes(format):
    options = simulate.calibration() | {"format": format, "context_channels": 8}
    plain = gp.bev_pool_plan(**options, view=VIEW).to_bytes()
    tagged = gp.bev_pool_plan(**options, view=make_small_view(order="yx")).to_bytes()
    assert tagged == plain[:60] + b"YX\0\0" + plain[64:]
    assert [gp.BevPlan.from_bytes(data).order for data in (plain, tagged)] == ["xy", "yx"]
    assert gp.BevPlan.from_bytes(plain, order="yx").to_bytes() == tagged
    with pytest.raises(ValueError, match="order 'yx'"):
        gp.BevPlan.from_bytes(tagged, order="xy")


def test_a_plan_is_immutable_and_pickles():
    plan = gp.bev_pool_plan(**simulate.calibration(), view=VIEW)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.order = "yx"
    assert pickle.loads(pickle.dumps(plan)).to_bytes() == plan.to("cpu").to_bytes()


@pytest.mark.parametrize(
    ("preset", "frustum", "grid", "order"),
    [
        ("bevfusion-nuscenes", (118, 32, 88), (360, 360, 1), "xy"),
        ("sima-bevfusion", (118, 32, 88), (256, 256, 1), "xy"),
        ("bevdet-nuscenes", (59, 16, 44), (128, 128, 1), "yx"),
    ],
)
def test_view_presets(preset, frustum, grid, order):
    view = gp.load_config(preset)
    assert ((len(view.ds), len(view.ys), len(view.xs)), view.nx, view.order) == (
        frustum,
        grid,
        order,
    )


def test_a_view_from_a_checkpoint_keeps_its_bits():
    xs, ys, ds = torch.linspace(0, 703, 88), torch.linspace(0, 255, 32), torch.arange(1, 60, 0.5)
    frustum = torch.stack(torch.meshgrid(ds, ys, xs, indexing="ij")[::-1], -1)
    grid = (
        torch.tensor([-53.85, -53.85, 0]),
        torch.tensor([0.3, 0.3, 20]),
        torch.tensor([360.0, 360, 1]),
    )
    view = gp.BevView.from_checkpoint(frustum, *grid)
    assert (view.xs, view.nx) == (tuple(xs.tolist()), (360, 360, 1))
    frustum[3, 2, 1, 0] += 1
    with pytest.raises(ValueError, match="not a grid"):
        gp.BevView.from_checkpoint(frustum, *grid)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x_rang": [0, 1, 1]}, "did you mean 'x_range'"),
        ({"x_range": [1, 1, 1]}, "x_range"),
        ({"depth_range": [1, 60, 0]}, "depth_range"),
        ({"feature_size": [0, 4]}, "feature_size"),
        ({"order": "zx"}, "order"),
    ],
)
def test_bad_views(overrides, message):
    with pytest.raises(ValueError, match=message):
        gp.load_config("bevdet-nuscenes", **overrides)


def test_the_cache_is_keyed_on_bytes_and_bounded():
    cache, calibration = gp.PlanCache(capacity=2), simulate.calibration()
    first = cache(**calibration, view=VIEW)
    assert cache(**{k: m.copy() for k, m in calibration.items()}, view=VIEW) is first
    assert cache(**calibration, view=make_small_view(order="yx")).order == "yx"
    calibration["lidar_aug_matrix"][0, 3] = 3
    moved = cache(**calibration, view=VIEW).to_bytes()
    assert first.to_bytes() != moved == gp.bev_pool_plan(**calibration, view=VIEW).to_bytes()
    assert len(cache) == 2


def test_threads_share_a_cache():
    cache, samples = gp.PlanCache(capacity=2), [simulate.calibration(s) for s in range(3)] * 20
    with ThreadPoolExecutor(4) as threads:
        cached = list(threads.map(lambda sample: cache(**sample, view=VIEW).to_bytes(), samples))
    assert cached == [gp.bev_pool_plan(**sample, view=VIEW).to_bytes() for sample in samples]


def test_the_cache_obeys_check():
    cache, calibration = gp.PlanCache(), simulate.calibration()
    calibration["camera_intrinsics"][0] = 0
    expected = gp.bev_pool_plan(**calibration, view=VIEW, check=False)
    assert cache(**calibration, view=VIEW, check=False).to_bytes() == expected.to_bytes()
    with pytest.raises(ValueError, match="singular"):
        cache(**calibration, view=VIEW)


def test_a_3x3_image_augmentation_has_its_crop_in_the_third_column():
    calibration = simulate.calibration(1)
    expected = gp.bev_pool_plan(**calibration, view=VIEW).to_bytes()
    matrix = calibration["img_aug_matrix"]
    assert matrix[:, :2, 3].any()
    calibration["img_aug_matrix"] = matrix[:, [0, 1, 3]][:, :, [0, 1, 3]]
    assert gp.bev_pool_plan(**calibration, view=VIEW).to_bytes() == expected
