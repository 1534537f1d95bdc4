import csv
import struct
from unittest import mock

import laspy
import lzf
import numpy as np
import plyfile
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pypcd4
import pytest

import gpu_prep as gp
from tests.support.backends import assert_same

POINTS = np.float32([[1.5, -2.25, 3, 7], [4, 5.125, -0.5, 8]] * 20)
NAMES = ("x", "y", "z", "intensity")
PCD = """# .PCD v.5
VERSION .5
FIELDS x y z _ normal intensity
SIZE 4 4 4 1 4 4
TYPE F F F U F F
COUNT 1 1 1 0 2 1
WIDTH 4
HEIGHT 10
DATA {}
"""
WITH_NORMALS = np.insert(POINTS, [3, 3], 0, axis=1)
ASCII = "".join("\t".join(map(str, row)) + " \n" for row in WITH_NORMALS)


@pytest.mark.parametrize(
    "content",
    [
        (PCD.format("ascii") + ASCII).encode(),
        (PCD.format("ascii") + ASCII + "\n").lower().replace("\n", "\r\n").encode(),
        PCD.format("binary").encode() + WITH_NORMALS.tobytes() + bytes(333),
    ],
    ids=["ascii", "retyped", "binary with trailing bytes"],
)
def test_old_organised_pcd_with_empty_padding(tmp_path, content):
    (tmp_path / "a.pcd").write_bytes(content)
    assert_same(gp.read_points(tmp_path / "a.pcd"), POINTS)


def write(path, variant):
    columns = dict(zip(NAMES, POINTS.T, strict=True))
    if path.suffix == ".pcd":
        pypcd4.PointCloud.from_xyzi_points(POINTS).save(path, pypcd4.Encoding(variant))
    elif path.suffix == ".ply":
        vertices = plyfile.PlyElement.describe(np.rec.fromarrays(POINTS.T, names=NAMES), "vertex")
        plyfile.PlyData([vertices], text=variant == "ascii", byte_order=">").write(path)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(pyarrow.table(columns), path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    else:
        las = laspy.create(point_format=3)
        las.header.scales = [0.125] * 3
        las.x, las.y, las.z, las.intensity = POINTS.T
        las.write(path)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *(("a.pcd", variant) for variant in ("ascii", "binary", "binary_compressed")),
        *(("a.ply", variant) for variant in ("ascii", "binary")),
        *((name, None) for name in ("a.las", "a.laz", "a.feather", "a.parquet")),
    ],
)
def test_whole_files_read_and_cut_ones_do_not(tmp_path, name, variant):
    path = tmp_path / name
    write(path, variant)
    assert_same(gp.read_points(path), POINTS)
    content = path.read_bytes()
    for cut in (34, 48):
        path.write_bytes(content[:-cut])
        with pytest.raises(ValueError, match=name):
            gp.read_points(path)


def test_a_header_past_the_limit_is_refused_before_reading(tmp_path):
    (tmp_path / "a.pcd").write_text(PCD.format("binary").replace("WIDTH 4", "WIDTH 4000000000"))
    (tmp_path / "a.ply").write_text(
        "ply\nformat ascii 1.0\nelement vertex 9999999999\nend_header\n"
    )
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="the limit is"):
            gp.read_points(path)


def pcd(body, points, encoding="ascii", fields="x y z intensity", sizes="4 4 4 1", types="F F F U"):
    header = f"FIELDS {fields}\nSIZE {sizes}\nTYPE {types}\nPOINTS {points}\nDATA {encoding}\n"
    return header.encode() + (body if isinstance(body, bytes) else body.encode())


def ply(body, properties, encoding="ascii", points=2, first="ply\n", end="\n"):
    lines = [f"format {encoding} 1.0", f"element vertex {points}"]
    lines += [*(f"property {entry}" for entry in properties.split(",")), "end_header", ""]
    return (first + end.join(lines)).encode() + (body if isinstance(body, bytes) else body.encode())


MAP = "289814.15 4320978.61 170.76\n289814.64 4320978.84 170.76\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pcd", pcd(MAP, 2, fields="x y z", sizes="4 4 4", types="F F F")),
        ("a.ply", ply(MAP, "float x,float y,float z")),
        ("a.xyz", MAP.encode()),
        ("a.pts", b"2\n" + MAP.encode()),
    ],
)
def test_the_origin_is_subtracted_before_any_rounding(read, name, content):
    actual = read(name, content, "x,y,z", origin=(289800, 4320900, 0))
    assert_same(actual, np.float32([[14.15, 78.61, 170.76], [14.64, 78.84, 170.76]]))
    with pytest.raises(ValueError, match="--origin x=289814"):
        read(name, content, "x,y,z")


def test_ascii_pcd_as_pcl_reads_it(read):
    body = "1 2 3 3.0\n4 5 6 nan\nnan nan nan 7.9\n9 9 9 9\nleft over\n"
    expected = np.float32([[1, 2, 3, 3], [4, 5, 6, 0], [np.nan] * 3 + [7]])
    assert_same(read("a.pcd", pcd(body, 3)), expected)
    assert read("a.pcd", b"COLUMNS x y z\nPOINTS 1\nDATA ascii\n1 2 3", "z,x").tolist() == [[3, 1]]
    for row in ("1 2 3 0 4", "1 2 3 4"):  # with and without a value for the padding
        padded = pcd(row, 1, fields="x y z _ i", sizes="4 4 4 4 4", types="F F F U F")
        assert read("a.pcd", padded).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(ValueError, match="3 values, and its fields 4"):
        read("a.pcd", pcd("1 2 3", 1))


@pytest.mark.parametrize("padding_stored", [False, True])
def test_compressed_pcd_with_padding_fields(read, padding_stored):
    planes = np.insert(POINTS, [3, 4], 0, axis=1) if padding_stored else POINTS
    packed = lzf.compress(planes.T.tobytes())
    body = struct.pack("<II", len(packed), planes.nbytes) + packed + bytes(50)
    content = pcd(body, 40, "binary_compressed", "x y z _ intensity _", "4 " * 6, "F F F U F U")
    assert_same(read("a.pcd", content), POINTS)


@pytest.mark.parametrize("epoch", [0, 1_700_000_000_000_000_001])
def test_nanoseconds_are_not_seconds(read, epoch):
    rows = "".join(f"1 2 3 {epoch + t}\n" for t in (0, 48_828, 99_951_171))
    content, columns = pcd(rows, 3, fields="x y z t", sizes="4 4 4 8"), "x,y,z,time"
    origin = {"time": epoch} if epoch else None
    with pytest.raises(ValueError, match="--scale time=1e-9"):
        read("a.pcd", content, columns)
    with pytest.raises(ValueError, match="--scale time=1e-9"):
        read("a.pcd", content, columns, origin={"time": "min"})
    actual = read("a.pcd", content, columns, origin=origin, scale={"time": 1e-9})
    assert_same(actual[:, 3], np.float32([0, 48_828e-9, 99_951_171e-9]))
    assert not read("a.pcd", content, columns, fill={"time": 0})[:, 3].any()


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize(
    ("first", "end"),
    [
        ("ply \n", "\n"),
        ("ply\r\n", "\r\n"),
        ("ply\ncomment Größe 点\n", " \n"),
        ("\ufeffply\r", "\r"),
    ],
)
def test_ply_as_programs_write_it(read, encoding, first, end):
    order = ">" if "big" in encoding else "<"
    rows = [(10, 1.5, 0, 2, 3, 1, 2**40 + 7), (13, 4, 0, 5, 6, 0, 2**40 + 8)]  # LF and CR first
    body = b"".join(struct.pack(f"{order}BfBff?q", *row) for row in rows)
    if encoding == "ascii":
        body = "".join(" ".join(map(str, row)) + end * 2 for row in rows)
    properties = "uchar _,float x,uchar _,float y,float z,bool valid,int64 intensity"
    content = ply(body, properties, encoding, first=first, end=end)
    actual = read("a.ply", content, "x,y,z,intensity,valid", origin={"intensity": 2**40})
    assert actual.tolist() == [[1.5, 2, 3, 7, 1], [4, 5, 6, 8, 0]]


def test_las_with_two_intensities(tmp_path):
    las = laspy.create(point_format=3)
    las.add_extra_dim(laspy.ExtraBytesParams("Intensity", "f4"))
    las.x = las.y = las.z = np.array([1.0, 2.0])
    las.intensity, las.points.array["Intensity"] = [7, 8], [0.25, 0.5]
    las.write(path := tmp_path / "a.las")
    assert gp.read_points(path)[:, 3].tolist() == [7, 8]
    assert gp.read_points(path, fill={"intensity": "intensity"})[:, 3].tolist() == [7, 8]
    assert gp.read_points(path, fill={"intensity": "Intensity"})[:, 3].tolist() == [0.25, 0.5]
    assert gp.read_points(path, "Intensity,intensity").tolist() == [[0.25, 7], [0.5, 8]]


def test_a_las_header_cannot_exhaust_memory(read, tmp_path):
    write(tmp_path / "a.las", None)
    content = (tmp_path / "a.las").read_bytes()
    with pytest.raises(ValueError, match="4,294,967,295 variable-length records"):
        read("a.las", content[:100] + b"\xff" * 4 + content[104:])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (type("PanicException", (BaseException,), {})("no chunk table"), "damaged.*chunk table"),
        (MemoryError(), "there is not enough memory"),
        (pyarrow.ArrowMemoryError("malloc of size 64 failed"), "there is not enough memory"),
        (ImportError("lib.so: failed to map segment"), "there is not enough memory"),
        (NotImplementedError("codec lzo"), "does not support.*lzo"),
    ],
)
def test_a_library_error_gets_its_true_cause(read, monkeypatch, error, message):
    monkeypatch.setattr(laspy, "open", mock.Mock(side_effect=error))
    with pytest.raises(ValueError, match=rf"a\.laz: .*{message}"):
        read("a.laz", b"LASF")


def test_an_unchunked_laz_as_laszip_1_2_writes_it(read, tmp_path):
    write(tmp_path / "a.laz", None)
    content = bytearray((tmp_path / "a.laz").read_bytes())
    record = content.index(b"laszip encoded") + 52
    content[record] = 1  # the compressor
    content[record + 12 : record + 16] = bytes(4)  # the chunk size
    (start,) = struct.unpack_from("<I", content, 96)
    (chunk_table,) = struct.unpack_from("<q", content, start)
    assert_same(read("a.laz", bytes(content[:start] + content[start + 8 : chunk_table])), POINTS)


XYZ = POINTS[:, :3].astype(float)


@pytest.mark.parametrize(
    "columns",
    [
        {"xyz": pyarrow.FixedSizeListArray.from_arrays(XYZ.ravel(), 3), "Intensity": POINTS[:, 3]},
        {"wkb": [struct.pack("<BI3d", 1, 1001, *row) for row in XYZ], "Intensity": POINTS[:, 3]},
        {"geometry": pyarrow.StructArray.from_arrays(list(XYZ.T), list("xyz")), "i": POINTS[:, 3]},
        dict(zip("0123", POINTS.T, strict=True)) | {"__index_level_0__": np.arange(40)},
    ],
    ids=["PDAL", "GeoParquet", "GeoArrow", "pandas"],
)
def test_parquet_as_programs_write_it(tmp_path, columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=7)
    assert_same(gp.read_points(tmp_path / "a.parquet"), POINTS)


def test_every_real_cloud_has_its_published_size_and_range(real_data):
    with (real_data / "MANIFEST.tsv").open() as lines:
        rows = [row for row in csv.DictReader(lines, delimiter="\t") if row["points"] != "NA"]
    assert len(rows) > 20
    for row in rows:
        origin = [635_000, 848_000, 0] if row["name"].startswith("las") else [0, 0, 0]
        columns = (
            NAMES if "intensity" in row["columns"] or "reflect" in row["columns"] else NAMES[:3]
        )
        points = np.vstack(list(gp.read_frames(real_data / row["name"], columns, origin=origin)))
        assert len(points) == int(row["points"]), row["name"]
        for extreme in ("min", "max") if len(points) else ():
            published = np.float64(row[extreme].split(",")[: len(columns)])
            published[:3] -= origin
            np.testing.assert_allclose(
                getattr(points, extreme)(0), published, 1e-5, err_msg=row["name"]
            )
