"""Files with no column names: a convention gives the layout, and values can only rule it out."""

import io

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep import simulate
from tests.support.backends import assert_same
from tests.support.clouds import seeds

XYZIT = ("x", "y", "z", "intensity", "time")
SWEEPS = simulate.scan(simulate.make_scene(), sweeps=3, azimuth_steps=100)[:6000]
KITTI = SWEEPS[:, :4] / np.float32([1, 1, 1, 255])
NOISE = np.random.default_rng(0).random((6000, 20), np.float32)
ELONGATION = NOISE[:, 0] * (NOISE[:, 1] < 0.3)
PACKED = np.dtype([*((a, "<f4") for a in "xyz"), ("intensity", "u1"), ("_", "u1"), ("ring", "<u2")])


def with_columns(points, *columns):
    return np.column_stack([points, *columns]).astype(np.float32)


RINGS = with_columns(SWEEPS[:, :4], np.arange(6000) % 32)


@pytest.fixture(params=["simulated", "shuffled", "real"])
def sweeps(request):
    """x, y, z, intensity and time, in a number of points that every usual width divides."""
    if request.param == "real":
        path = request.getfixturevalue("real_data") / "nuscenes/10sweeps_ff9eff43.f32.bin"
        return np.fromfile(path, np.float32).reshape(-1, 5)[:270_000]
    return SWEEPS if request.param == "simulated" else np.random.default_rng(0).permutation(SWEEPS)


def assert_refused(read, content, message):
    for columns in (XYZIT[:4], XYZIT, "x,y,z,time"):
        with pytest.raises(ValueError, match=message):
            read("a.bin", content, columns)


@pytest.mark.parametrize("width", [6, 7, 8, 10, 11, 12, 15, 16, 20])
def test_a_wide_file_is_refused_until_stated(read, sweeps, width):
    wide = with_columns(sweeps, np.resize(NOISE, (len(sweeps), width - 5)))
    assert_refused(read, wide, f"looks like {width} columns of float32.*--columns")
    file_columns = [*XYZIT, *"_" * (width - 5)]
    assert_same(read("a.bin", wide, XYZIT, file_columns=file_columns), sweeps)


@pytest.mark.parametrize("width", [3, 4, 5])
@pytest.mark.parametrize("dtype", ["float16", "float64", ">f4"])
def test_another_type_is_refused_until_stated(read, sweeps, dtype, width):
    stored = sweeps[:, :width].astype(dtype)
    assert_refused(read, stored, f"looks like {width} columns of {dtype}.*--columns x:{dtype},")
    file_columns = [f"{name}:{dtype}" for name in XYZIT[:width]]
    assert_same(read("a.bin", stored, XYZIT[:width], file_columns=file_columns), np.float32(stored))


def test_bfloat16_is_refused_until_stated(read):
    stored = SWEEPS.astype(ml_dtypes.bfloat16)
    assert_refused(read, stored, "--columns")
    file_columns = dict.fromkeys(XYZIT, "bfloat16")
    assert_same(read("a.bin", stored, XYZIT, file_columns=file_columns), np.float32(stored))


@pytest.mark.parametrize("width", [3, 4, 5])
def test_a_transposed_file_is_refused(read, sweeps, width):
    assert_refused(read, sweeps[:, :width].T, "transposed")
    with pytest.raises(ValueError, match="transposed"):
        read("a.npy", sweeps[:, :width].T)


@pytest.mark.parametrize(
    "file_columns",
    [
        "x,y,z,intensity:uint8,_:uint8,ring:uint16",
        ["x", "y", "z", ("intensity", np.uint8), "_:V1", "ring:<u2"],
        PACKED,
        PACKED[["x", "y", "z", "intensity", "ring"]],
    ],
    ids=["text", "list", "dtype", "dtype with a gap"],
)
def test_packed_records_are_refused_until_stated(read, file_columns):
    records = np.rec.fromarrays([*RINGS.T[:4], np.ones(6000), RINGS[:, 4]], PACKED)
    assert_refused(read, records, "packed records.*--columns x,y,z,intensity:uint8")
    assert_same(read("a.bin", records, "x,y,z,intensity,ring", file_columns=file_columns), RINGS)


@pytest.mark.parametrize("flushing", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i8", "f4"])
def test_labels_are_never_a_cloud(read, dtype, flushing):
    rng = np.random.default_rng(0)
    kinds = [
        rng.integers(0, 20, 6000),
        rng.choice([40, 44, 48, 50, 70, 72], 6000),
        np.repeat(rng.choice([0, 10, 40, 48, 70, 80], 60), 100),
        (rng.random(6000) < 0.01) * 3,
        np.zeros(6000),
    ]
    torch.set_flush_denormal(flushing)
    try:
        for labels in kinds:
            assert_refused(read, labels.astype(dtype), "a.bin: ")
    finally:
        torch.set_flush_denormal(False)


def test_another_format_under_the_name_bin_and_a_flat_array(read):
    np.save(saved := io.BytesIO(), KITTI)
    assert_same(read("a.bin", saved.getvalue()), KITTI)
    header = b"VERSION .7\nFIELDS x y z intensity\nPOINTS 6000\n# padded...\nDATA binary\n"
    assert_same(read("a.bin", header + KITTI.tobytes()), KITTI)
    for flat in (KITTI.ravel(), KITTI.ravel().astype(float), SWEEPS.ravel()):
        assert_same(read("a.npy", flat)[:, :3], KITTI[:, :3])
    assert_same(read("a.npy", SWEEPS.ravel(), XYZIT, file_columns=XYZIT), SWEEPS)


@given(start=st.integers(0, 5800), count=st.sampled_from([40, 60, 200]))
def test_a_few_points_of_xyz_are_not_fewer_of_four_columns(read, start, count):
    points = KITTI[start : start + count, :3]
    with pytest.raises(ValueError, match=r"looks like 3 columns.*--columns x,y,z "):
        read("a.bin", points)
    assert_same(read("a.bin", points, fill={"intensity": 0})[:, :3], points)


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.xyz"])
@pytest.mark.parametrize("fifth", [RINGS[:, 4], np.ones(6000), ELONGATION, NOISE[:, 0]])
def test_a_ring_or_an_elongation_is_no_time(read, name, fifth):
    points = with_columns(KITTI, fifth)
    with pytest.raises(ValueError, match=r"no column 'time'.*--columns.*--fill time=0"):
        read(name, points, XYZIT)
    assert_same(read(name, points, XYZIT, fill={"time": 0}), with_columns(KITTI, 0 * fifth))
    assert_same(read(name, points, XYZIT, file_columns=XYZIT), points)


@pytest.mark.parametrize(
    "time",
    [np.zeros(6000), SWEEPS[::-1, 4], np.linspace(0, 0.1, 6000), np.arange(6000) % 300 / 3000],
    ids=["zeros", "lags", "rising", "rising along each row"],
)
def test_what_is_a_time(read, time):
    assert_same(read("a.bin", with_columns(KITTI, time), XYZIT), with_columns(KITTI, time))
    four = with_columns(KITTI[:, :3], time)
    assert_same(read("a.bin", four, "x,y,z,time"), four)


def test_waymo_has_an_elongation_and_nuscenes_has_none(read):
    waymo, columns = with_columns(KITTI, ELONGATION), (*XYZIT[:4], "elongation")
    assert_same(read("a.bin", waymo, columns), waymo)
    with pytest.raises(ValueError, match="no column 'elongation'"):
        read("a.bin", RINGS, columns)


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.xyz"])
def test_a_filled_time_is_not_the_intensity(read, name):
    actual = read(name, KITTI, "x,y,z,time", fill={"time": 0})
    assert_same(actual, with_columns(KITTI[:, :3], np.zeros(6000)))


def test_odd_but_true_clouds_are_read(read):
    rng = np.random.default_rng(0)
    azimuth, height = np.repeat(np.linspace(0, 6.28, 3000), 2), np.tile([-1.8, 0.7], 3000)
    distance = np.tile([6, 40], 3000) * (1 + NOISE[:, 0] / 9)
    two_lasers = np.column_stack(
        [distance * np.cos(azimuth), distance * np.sin(azimuth), height, NOISE[:, 1]]
    )
    lost = NOISE[:, :1] < 0.999
    for points in (
        two_lasers,
        np.where(lost, np.nan, KITTI),
        np.where(lost, 0, KITTI),
        KITTI * [1, 1, 0, 1],
        KITTI * [1000, 1000, 1000, 65535],
        KITTI + np.array([635_000, 4_320_000, 400, 0]),
        rng.random((6000, 4)),
        rng.normal(size=(6000, 4)),
    ):
        assert_same(read("a.bin", np.float32(points)), np.float32(points))
    assert_refused(read, np.float32(two_lasers[:, :3]).T, "a.bin: ")


def test_real_scans_in_any_part_and_order(read, real_data):
    for name in ("kitti/fov_000008.bin", "nuscenes/sweep_ca9a282c.pcd.bin"):
        scan = gp.read_points(real_data / name)
        for points in (scan[:120], scan[5000:6200], np.random.default_rng(0).permutation(scan)):
            assert_same(read("a.bin", points), points)
            assert_same(read("a.bin", points[:, :3], "x,y,z"), points[:, :3])


@pytest.mark.parametrize("name", ["a.pcd.bin", "renamed.bin", "a.npy"])
def test_a_ring_is_never_taken_for_time(read, name):
    with pytest.raises(ValueError, match=r"no column 'time'.*ring"):
        read(name, RINGS, XYZIT)
    assert_same(read(name, RINGS), RINGS[:, :4])
    assert not read(name, RINGS, XYZIT, fill={"time": 0})[:, 4].any()
    assert_same(read(name, RINGS, XYZIT, file_columns=XYZIT), RINGS)


def test_kitti_is_never_taken_for_five_columns_or_for_time(read):
    for columns in (XYZIT, ("x", "y", "z", "time")):
        with pytest.raises(ValueError, match="no column 'time'"):
            read("a.bin", KITTI, columns)
    with pytest.raises(ValueError, match="looks like 4 columns of float32"):
        read("a.pcd.bin", KITTI)
    assert_same(read("a.bin", KITTI, XYZIT, fill={"time": 0})[:, :4], KITTI)


@given(seed=seeds, size=st.integers(100, 6000), shuffle=st.booleans())
def test_ordinary_files_need_no_option(read, seed, size, shuffle):
    order = np.random.default_rng(seed).permutation(6000) if shuffle else np.arange(6000)
    for points in (KITTI[order[:size]], SWEEPS[order[:size]], RINGS[order[:size]]):
        assert_same(read("a.bin", points), points[:, :4])
    assert_same(
        read("a.bin", SWEEPS[order[:size]], "x,y,z,time"), SWEEPS[order[:size]][:, [0, 1, 2, 4]]
    )


def test_few_or_many_requested_columns_do_not_hide_the_width(read):
    assert_same(read("a.bin", KITTI, "x,y"), KITTI[:, :2])
    wide = np.hstack([SWEEPS, SWEEPS * 9])
    assert_same(read("a.bin", wide, tuple("xyzabcdefg")), wide)
    with pytest.raises(ValueError, match="no column 'a'"):
        read("a.bin", KITTI[:5400], tuple("xyzabcdef"))


@pytest.mark.parametrize("fifth_and_sixth", ["padding", "colour", "ring"])
def test_eight_float32_columns_are_not_called_another_type(read, fifth_and_sixth):
    high = {"padding": 2**32, "colour": 2**24, "ring": 32}[fifth_and_sixth]
    words = np.random.default_rng(0).integers(0, high, (6000, 2), np.uint32).view(np.float32)
    points = np.hstack([KITTI, words, np.zeros((6000, 2), np.float32)])
    assert_refused(read, points, "are not .* looks like 8 columns of float32")


def test_objects_of_a_ground_truth_database(read, sweeps):
    rng = np.random.default_rng(0)
    xyz = np.ascontiguousarray(sweeps[::2, :3].T)
    for centre in rng.choice(xyz.T, 40):
        distances = np.abs(xyz - centre[:, None]).max(axis=0)
        nearest = np.sort(np.argpartition(distances, 140)[:140][: rng.integers(5, 141)])
        points = sweeps[::2][nearest] - np.float32([*centre, 0, 0])
        assert_same(read("a.bin", points, XYZIT), points)


def test_an_empty_bin_is_an_empty_cloud(read):
    assert read("a.bin", KITTI[:0]).shape == (0, 4)
