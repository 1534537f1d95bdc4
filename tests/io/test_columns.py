"""Names, types, missing columns, origins and scales."""

import sys

import numpy as np
import pytest

from gpu_prep import simulate
from tests.support.backends import assert_same

XYZIT = ("x", "y", "z", "intensity", "time")
SWEEPS = simulate.scan(simulate.make_scene(), sweeps=3, azimuth_steps=100)[:6000]
KITTI = SWEEPS[:, :4] / np.float32([1, 1, 1, 255])


def test_any_order_case_type_and_alias(read):
    columns = {"Reflectance": np.uint8([9]), "Z": np.float16([3]), "y": [2.0], "X": np.int32([1])}
    assert_same(read("a.npz", columns), np.float32([[1, 2, 3, 9]]))
    records = np.array([(9, 1, 2, 3)], [(n, ">f8") for n in ("scalar_Intensity", *"xyz")])
    assert_same(read("a.npy", records), np.float32([[1, 2, 3, 9]]))


def test_an_absent_column_lists_those_present_and_can_be_filled(read):
    columns = {"x": [1], "y": [2], "z": [3], "range": [7]}
    with pytest.raises(ValueError, match=r"a\.npz: .*no column 'intensity'.* x, y, z, range"):
        read("a.npz", columns)
    filled = read("a.npz", columns, XYZIT, fill={"intensity": "range", "time": 0.5, "x": 9})
    assert filled.tolist() == [[9, 2, 3, 7, 0.5]]  # a number wins over the file's own x
    with pytest.raises(ValueError, match="could each be intensity"):
        read("a.npz", columns | {"reflectance": [0], "reflectivity": [0]})
    with pytest.raises(ValueError, match="unknown fill key 'tme'"):
        read("a.npz", columns, XYZIT, fill={"tme": 0})


def test_map_coordinates_and_epochs_need_an_origin(read):
    columns = {"x": [635619.85, 635620.15], "y": [0.1, 0.2], "z": [0.0, np.nan]}
    with pytest.raises(ValueError, match=r"'x'.*--origin x=635619"):
        read("a.npz", columns, "x,y,z")
    assert_same(
        read("a.npz", columns, "x,y,z", origin=(635600, 0, 0))[:, 0], np.float32([19.85, 20.15])
    )
    for stamps, lag in (([1644917496.5, 1644917496.75], 0.25), ([2**60 + 1, 2**60 + 4], 3)):
        timed = columns | {"timestamp": stamps}
        with pytest.raises(ValueError, match=r"'time'.*origin"):
            read("a.npz", timed, "y,time")
        assert read("a.npz", timed, "y,time", origin={"time": "min"})[:, 1].tolist() == [0, lag]


def test_a_column_can_be_scaled(read):
    columns = {"x": [1500, 2500], "y": [0, 0], "z": [0, 0], "intensity": np.uint8([51, 255])}
    for unit in (1 / 255, "1/255"):
        actual = read("a.npz", columns, scale={"x": 1e-3, "intensity": unit}, origin=(500, 0, 0))
        assert_same(actual, np.float32([[1, 0, 0, 0.2], [2, 0, 0, 1]]))
    assert_same(read("a.bin", KITTI, scale={"intensity": 2}), KITTI * np.float32([1, 1, 1, 2]))


@pytest.mark.parametrize(
    "times", [np.uint32([0, 99_000_000]), np.float32([0, 99]), np.float32([0.5, 99_000.5])]
)
def test_a_time_in_another_unit_needs_a_scale(read, times):
    columns = {"x": [1, 2], "y": [1, 2], "z": [1, 2], "t": times}
    for fill in (None, {"time": "t"}):
        with pytest.raises(ValueError, match=r"no time in seconds.*--scale"):
            read("a.npz", columns, "x,time", fill=fill)
        actual = read("a.npz", columns, "x,time", fill=fill, scale={"time": 1})
        assert_same(actual[:, 1], np.float32(times))


def test_a_stated_time_in_nanoseconds_needs_a_scale(read):
    records = np.array([(1, 2, 3, 50_000_000)], "f4,f4,f4,u4")
    options = {"file_columns": "x,y,z,time:uint32"}
    with pytest.raises(ValueError, match="no time in seconds"):
        read("a.bin", records, "x,time", **options)
    assert read("a.bin", records, "time", scale={"time": 1e-9}, **options) == np.float32(0.05)


@pytest.mark.parametrize("dtype", ["uint32", "int32", "int64", "uint64", "float64", "text"])
def test_one_label_that_float32_would_round_is_refused(read, dtype):
    def read_labels(labels, **options):
        if dtype == "text":
            text = "x,y,z,label\n" + "".join(f"1,2,3,{label}\n" for label in labels)
            return read("a.csv", text.encode(), "label", **options)[:, 0].tolist()
        columns = dict.fromkeys("xyz", np.ones(len(labels))) | {"label": np.array(labels, dtype)}
        return read("a.npz", columns, "label", **options)[:, 0].tolist()

    exact, rounded = [*range(999), 255 << 16 | 11, 300 << 16], [*range(999), 300 << 16 | 11]
    assert read_labels(exact) == exact
    with pytest.raises(ValueError, match=r"19660811, which float32 rounds to 19660812.*--scale"):
        read_labels(rounded)
    assert read_labels(rounded, scale={"label": 1})[-1] == 19660812


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": {"x": 0}}, "must not be 0"),
        ({"scale": {"x": "1/0"}}, "must be a number"),
        ({"scale": {"time": 2}}, "unknown scale key"),
        ({"scale": 2}, "must map column names"),
        ({"file_columns": "x:float,y,z"}, "must give its size"),
        ({"file_columns": "x:complex64,y,z"}, "must give its size"),
        ({"file_columns": "x:real4,y,z"}, "must give its size"),
        ({"file_columns": "x,y,z,i:uint8"}, "points of the 13 bytes"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read("a.bin", KITTI, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", KITTI.ravel()[:-1], "whole number of points"),
        ("a.bin", np.zeros(5, np.uint8), "whole number of float32"),
        ("a.bin", KITTI.astype(np.float64), "not hold little-endian float32"),
        ("a.npy", np.zeros((2, 7)), "7 columns with no names"),
        ("a.npy", np.zeros(8, int), r"\[points, columns\]"),
        ("a.npy", np.array([None]), "objects"),
        ("a.npz", {"a": [1], "b": [2]}, "a, b"),
        ("a.obj", KITTI, "does not end in"),
        *(
            (f"a.{suffix}", KITTI, f"a.{suffix}: ")
            for suffix in ("ply", "las", "feather", "parquet", "mcap", "db3", "bag", "pcd")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_a_missing_library_names_the_install_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(ValueError, match=r"pip install 'gpu-prep\[io\]'"):
        read("a.las", KITTI)
