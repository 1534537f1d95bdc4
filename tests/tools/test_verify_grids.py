"""`dump` and `verify` for scatter, plan and pool."""

import json

import numpy as np
import pytest
from PIL import Image

import gpu_prep as gp
from gpu_prep import simulate
from tests.support import bev_oracle, oracle
from tests.support.clouds import make_points, make_unit_grid
from tests.support.runs import run_command
from tests.support.views import make_pool_inputs, make_small_plan, make_small_view

CONFIG = make_unit_grid(point_cloud_range=(0, 0, 0, 5, 3, 1), layout="padded", max_voxels=6)
POINTS = make_points((4.5, 2.5), (0.5, 0.5), (1.5, 2.5), (3.5, 0.5))
CALIBRATION = simulate.calibration(1, cameras=3)
INT8 = "--dtype=int8", "--set=quantization.multiplier=0.003"


def make_canvas(pillars, fill=0, rows=4):
    """[H,W,C]."""
    canvas = np.full((3, 5, pillars.shape[1]), fill, pillars.dtype)
    for pillar, (y, x) in zip(
        pillars[:rows], [(2, 4), (0, 0), (2, 1), (0, 3), (0, 0)], strict=False
    ):
        canvas[y, x] = pillar
    return canvas


def tile_canvas(canvas):
    halves = canvas.view(np.uint8)
    return np.concatenate([halves[..., 0::2], halves[..., 1::2]], axis=2)


@pytest.fixture
def lidar(harness):
    harness.set_input(POINTS, CONFIG)
    return harness


@pytest.fixture
def cameras(harness):
    keys = json.loads(make_small_view().json).items()
    (harness.directory / "view.toml").write_text(
        "".join(f"{key} = {value!r}\n" for key, value in keys)
    )
    np.savez(harness.directory / "calibration.npz", **CALIBRATION)
    harness.arguments = [
        harness.directory / "calibration.npz",
        "--config",
        harness.directory / "view.toml",
    ]
    return harness


def dump(harness, *options):
    assert run_command("dump", *harness.arguments, "--out", harness.dump, *options) == 0


@pytest.mark.parametrize(
    ("layout", "dtype", "stored"),
    [
        ("nhwc", "int8", lambda canvas: canvas),
        ("nchw", "float32", lambda canvas: canvas.transpose(2, 0, 1)),
        ("mla-tiled", "bfloat16", tile_canvas),
    ],
)
def test_a_dumped_canvas(lidar, layout, dtype, stored):
    dump(lidar, "--op=scatter", "--channels=16", "--layout", layout, "--dtype", dtype)
    canvas = make_canvas(np.fromfile(lidar.dump / "pillars.bin", dtype).reshape(6, 16))
    assert (lidar.dump / "canvas.bin").read_bytes() == stored(canvas).tobytes()
    assert lidar.verify() == 0 and "for the canvas" in lidar.output
    canvas[2, 1, 7] = canvas[2, 1, 8]
    lidar.write(canvas=stored(canvas))
    assert lidar.verify("--png", lidar.directory / "where.png") == 1
    for part in ("(y, x) = (2, 1), channel 7", "Source: pillar 2", "CAUSE: unknown"):
        assert part in lidar.output
    assert Image.open(lidar.directory / "where.png").width > 1400  # a panel for each op


@pytest.mark.parametrize(
    ("dtype", "make", "flags"),
    [
        ("int8", lambda pillars: make_canvas(pillars).transpose(2, 0, 1), "--layout nchw"),
        ("bfloat16", lambda pillars: tile_canvas(make_canvas(pillars)), "--layout mla-tiled"),
        ("int8", lambda pillars: make_canvas(pillars).swapaxes(0, 1), "--assume transposed-canvas"),
        ("int8", lambda pillars: make_canvas(pillars, fill=-7), "--zero-point -7"),
        ("int8", lambda pillars: make_canvas(pillars, rows=5), "--assume all-rows"),
        ("float32", lambda pillars: make_canvas(pillars, fill=2), "--assume stale-cells"),
    ],
)
def test_a_scatters_mistake(lidar, dtype, make, flags):
    pillars = np.arange(1, 97).reshape(6, 16).astype(dtype)
    pillars[5] = pillars[4]
    np.save(lidar.dump / "pillars.npy", pillars)
    lidar.write(canvas=make(pillars))
    assert lidar.diagnose() == flags


def test_scatter_needs_pillars(lidar, capsys):
    options = "--op=scatter", "--set=voxel_size=[1,1,0.5]", "--out", lidar.dump
    assert run_command("dump", *lidar.arguments, *options) == 2
    assert "needs one z cell" in capsys.readouterr().err


def test_a_canvas_is_checked_against_the_devices_own_numbering(lidar):
    out = oracle.voxelize([POINTS[::-1]], CONFIG)
    pillars = np.arange(1, 13, dtype=np.float32).reshape(6, 2)
    lidar.write(**out, pillars=pillars, canvas=make_canvas(pillars[3::-1]))
    assert lidar.diagnose() == "--match coordinate"
    assert "SAME: for the canvas" in lidar.output


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("options", [("--layout=nchw",), (*INT8, "--depth-zero-point=-128")])
def test_a_dumped_plan_and_pool(cameras, format, options):
    dump(cameras, "--op=pool", "--channels=16", "--format=npy", "--plan-format", format, *options)
    data, depth, context, actual = (
        np.load(cameras.dump / f"{name}.npy") for name in ("plan", "depth", "context", "bev")
    )
    plan, integer = gp.BevPlan.from_bytes(data), depth.dtype == np.int8
    settings = {"depth_zero_point": -128, "quantization": gp.Quantization(multiplier=0.003)}
    bev = gp.bev_pool(depth, context, plan, **settings if integer else {})
    assert (plan.format, actual.tobytes()) == (format, gp.device_bytes(bev, channels_last=integer))
    assert cameras.verify() == 0 and cameras.output.count("SAME") == 2
    np.save(cameras.dump / "plan.npy", plan.to_buffer())
    actual.flat[np.flatnonzero(actual)[0]] *= 0
    np.save(cameras.dump / "bev.npy", actual)
    assert cameras.verify("--png", cameras.directory / "where.png") == 1
    for part in ("SAME: for the plan", "In all, 1 values in 1 of 99 cells", "CAUSE: unknown"):
        assert part in cameras.output


@pytest.mark.parametrize("format", [1, 2])
def test_order_yx_with_and_without_its_plan(cameras, format):
    dump(cameras, "--op=pool", "--channels=16", "--set=order=yx", "--plan-format", format)
    assert cameras.verify("--set=order=yx") == 0
    assert cameras.diagnose() == "--set order=yx"
    (cameras.dump / "plan.bin").unlink()
    assert cameras.verify("--set=order=yx") == 0


@pytest.mark.triton
def test_a_plan_on_both_backends(cameras, triton_backend, capsys):
    assert run_command("verify", *cameras.arguments) == 0
    assert "cpu and triton agree on the cells of all 315" in capsys.readouterr().out


def make_plan_bytes(change=lambda cell, points: (cell, points)):
    plan, cells = make_small_plan()
    data = bev_oracle.write_format1(
        dict(change(*item) for item in cells.items()), tuple(plan.shape)
    )
    return np.frombuffer(data, np.uint8)


def swap_cell_axes(cell, points):
    x, y, z = np.unravel_index(cell, (9, 11, 3))
    return int((y * 9 + x) * 3 + z), points


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (swap_cell_axes, "--assume swapped-cells"),
        (lambda cell, points: (cell, points[::-1]), "--match unordered"),
    ],
)
def test_a_plans_mistake(cameras, change, flags):
    cameras.write(plan=make_plan_bytes(change))
    assert cameras.diagnose() == flags


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("fault", ["no-lidar-aug", "first-img-aug", "no-baseline"])
def test_a_matrix_that_the_device_ignores(cameras, fault, format):
    expected_side = {name: matrix.copy() for name, matrix in CALIBRATION.items()}
    device_side = {name: matrix.copy() for name, matrix in CALIBRATION.items()}
    device_side["img_aug_matrix"][:] = expected_side["img_aug_matrix"][:] = expected_side[
        "img_aug_matrix"
    ][0]
    device_side["lidar_aug_matrix"] = np.eye(4, dtype=np.float32)
    expected_side["lidar_aug_matrix"] = np.diag(
        np.float32([1, -1 if fault == "no-lidar-aug" else 1, 1, 1])
    )
    expected_side["img_aug_matrix"][1, 0, 3] += 99 * (fault == "first-img-aug")
    expected_side["camera_intrinsics"][:, 0, 3] = -900 * (fault == "no-baseline")
    np.savez(cameras.arguments[0], **expected_side)
    plan = gp.bev_pool_plan(
        **device_side, view=make_small_view(), format=format, context_channels=16
    )
    cameras.write(plan=plan.to_buffer())
    assert cameras.diagnose() == f"--assume {fault}"


def test_floored_cells(cameras):
    wider = make_small_plan(x_range=(-11, 9, 2), y_range=(-13, 11, 2), z_range=(-5, 3, 2))[1]
    inside = {
        p for c, points in wider.items() for p in points if all(np.unravel_index(c, (10, 12, 4)))
    }
    cameras.write(
        plan=make_plan_bytes(lambda cell, points: (cell, [p for p in points if p in inside]))
    )
    assert cameras.diagnose() == "--assume floored-cells"


def test_a_damaged_plan_differs(cameras):
    cameras.write(plan=make_plan_bytes()[:-8])
    assert cameras.verify() == 1 and "the plan's own structure" in cameras.output


@pytest.mark.parametrize(
    ("settings", "axes", "flags"),
    [
        ({}, (0, 1, 2, 3), "--layout nchw"),
        ({}, (0, 3, 2, 1), "--set order=yx"),
        ({"depth_zero_point": -128}, (0, 2, 3, 1), "--depth-zero-point -128"),
        (
            {"quantization": {"multiplier": 0.0021}},
            (0, 2, 3, 1),
            "--set quantization.multiplier=0.0021",
        ),
    ],
)
def test_a_pools_mistake(cameras, settings, axes, flags):
    plan, _ = make_small_plan()
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 16, "int8")
    bev = gp.bev_pool(depth, context, plan, **{"quantization": {"multiplier": 0.003}} | settings)
    cameras.write(depth=depth, context=context, bev=bev.transpose(axes))
    assert cameras.diagnose(*INT8) == flags


def test_a_pool_that_sums_in_another_order(cameras):
    plan, _ = make_small_plan()
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 16)
    for data, flags in (
        (make_small_plan(format=2)[0].to_bytes(), "--plan-format 2"),
        (make_plan_bytes(lambda cell, points: (cell, points[::-1])), "--rtol 1e-06"),
    ):
        bev = gp.bev_pool(depth, context, gp.BevPlan.from_bytes(data))
        cameras.write(depth=depth, context=context, bev=bev.transpose(0, 2, 3, 1))
        assert cameras.diagnose().startswith(flags)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "must hold plan.bin or bev.bin"),
        ({"bev": 99}, "give --depth and --context"),
        ({"bev": 99, "depth": 316, "context": 48}, "--dtype and --channels"),
    ],
)
def test_a_view_that_cannot_be_compared(cameras, files, message):
    cameras.write(**{name: np.zeros(size, np.int8) for name, size in files.items()})
    assert cameras.verify() == 2 and message in cameras.output
