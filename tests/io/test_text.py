import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from tests.support.backends import assert_same
from tests.support.clouds import seeds

CSV = "x,y,z,intensity\n1.5,-2.25,3,7\n4,5.125,-0.5,8\n"
BARE = CSV.partition("\n")[2]


SPACED = BARE.replace(",", " ")
POINTS = np.float32([[1.5, -2.25, 3, 7], [4, 5.125, -0.5, 8]])


def read(directory, text, *columns, name="cloud.CSV", **options):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return gp.read_points(directory / name, *columns, **options)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        BARE,
        "\ufeff" + CSV.upper().replace("\n", "\r\n"),
        CSV.replace("\n", "\r").strip(),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , "),
        CSV.replace("\n", ",,\n,,,,,\n\n"),
        BARE.replace(",", "   "),
        BARE.replace(",", " ").replace(".", ","),
        "Scan of yard 3, 2027\n\n" + CSV,
        "Exported by the scanner\n2\n" + BARE.replace(",", " "),
        "# Scan at time\n" + BARE.replace(",", " "),
        "//X,Y,Z,Scalar_Intensity\n" + BARE,
        "# x y z i\n" + BARE.replace(",", " "),
        '"name","Z (m)","Y (m)","X (m)","i"\n"a, b",3,-2.25,1.5,7\nc,"-0.5",5.125,4,8e0\n',
        "0,1,2,3\n" + BARE,
        "Yard 3\n0 1 2 3\n" + SPACED,
        ",0,1,2,3\n0,1.5,-2.25,3,7\n1,4,5.125,-0.5,8\n",
        "#X Y Z I\n" + SPACED,
        "# Exported by the scanner\n" + SPACED,
        '"Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2","intensity"\n' + BARE,
        '"intensity","Points:0","Points:1","Points:2"\n7,1.5,-2.25,3\n8,4,5.125,-0.5\n',
    ],
)
def test_forms_that_people_save(tmp_path, text):
    assert_same(read(tmp_path, text), POINTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "1,2,oops,4\n", "line 4, column 3: 'oops'"),
        (CSV + "#N/A,2,3,4\n", "line 4, column 1: '#N/A'"),
        (CSV + "1,2,,4\n", "line 4, column 3: ''"),
        (CSV.replace(".", ","), "line 2 has 6 values"),
        (CSV.replace(",", ";") + "1,5;2;3;4\n", "decimal commas"),
        ("1,oops,3,4\n" + BARE, "line 1 is neither"),
        ("1,2,3\n" + BARE, "line 2 has 4 values"),
        ("east,north,up,i\n" + BARE, "no column 'x'"),
        ("intensity east north up\n" + BARE.replace(",", " "), "no column 'x'"),
        ("1,oops,3\n" + BARE, "line 1 is neither .* 'oops'"),
        ("0,1,2,3\n4,5,6,7\n", "line 1 could be a header"),
        ("0.0,1.0,2.0,3.0\n" + BARE, "line 1 could be a header"),
        ("x;y;z;i\n1.5;2;3;1,234\n", "mixes points and decimal commas"),
        ("nothing here\n", "neither a header"),
        (CSV.encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "header", ["stamp pos_x pos_y pos_z", "# stamp pos_x pos_y pos_z", "a,b,c,d", "t,px,py,pz"]
)
def test_columns_under_other_names_are_not_taken_in_order(tmp_path, header):
    text = f"{header}\n{BARE if header[0] == 'a' else SPACED}"
    with pytest.raises(ValueError, match=r"no column 'x'.*Line 1 .*--columns.*--fill x=COLUMN"):
        read(tmp_path, text, "x,y,z")
    assert_same(read(tmp_path, text, "x,y,z", file_columns="time,x,y,z"), POINTS[:, 1:])
    names = dict(zip("xyz", header.replace(",", " ").split()[-3:], strict=True))
    assert_same(read(tmp_path, text, "x,y,z", fill=names), POINTS[:, 1:])


def test_a_point_under_a_header_is_no_header(tmp_path):
    assert read(tmp_path, "x,y,z,i\n0,1,2,3\n").tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.asc", SPACED),
        ("a.asc", "//X Y Z Intensity\n2\n" + SPACED),
        ("a.pts", "2\n" + SPACED),
        ("a.PTS", "2\r\n" + SPACED.replace("\n", " 10 20 30\r\n")),
        ("a.pts", "1\n" + SPACED.replace("\n", "\n1\n", 1)),
    ],
)
def test_asc_and_pts(tmp_path, name, text):
    assert_same(read(tmp_path, text, name=name), POINTS)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", "x,y,z,intensity\n", "12.345,-6.789,0.123,0.25\n"),
        ("a.csv", "x,y,z,intensity\n", "12,-6,0,25\n"),
        ("a.csv", "x;y;z;intensity;name\n", "12,345;-6,789;0,123;0,25;car\n"),
        ("a.pcd", "FIELDS x y z i\nPOINTS 100000\nDATA ascii\n", "12.345 -6.789 0.123 0.25\n"),
    ],
)
def test_peak_memory_is_at_most_four_times_the_file(tmp_path, name, header, row):
    (path := tmp_path / name).write_text(header + row * 100_000)
    tracemalloc.start()
    points = gp.read_points(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert points.shape == (100_000, 4)
    assert peak < 4 * path.stat().st_size


@given(seed=seeds, separator=st.sampled_from(",;\t "))
def test_the_block_size_changes_no_value(tmp_path, monkeypatch, seed, separator):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("gpu_prep.io.text._BLOCK_CELLS", int(rng.integers(1, 30)))
    cells = rng.choice(["0", "-0.0", "-128", "128", "40000", "0.1", "1e3", "nan", '"7"'], (12, 3))
    rows = [["x", "y", "z", "t"], *([*row, str(2**60 + i)] for i, row in enumerate(cells))]
    text = "\n".join(map(separator.join, rows))
    actual = read(tmp_path, text, "x,y,z,t", origin={"t": "min"}, scale={"t": 1})
    expected = np.column_stack([np.char.strip(cells, '"').astype(float), range(12)])
    assert_same(actual, np.float32(expected))


def test_a_truncated_pts_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 1 promises 3 points, but 2 follow"):
        read(tmp_path, "3\n" + SPACED, name="a.pts")
