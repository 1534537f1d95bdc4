"""`dump`, and how `verify` reads and compares. `test_diagnosis` has the causes."""

import json

import numpy as np
import pytest
from PIL import Image, ImageColor

import gpu_prep as gp
from gpu_prep.tools import pictures
from tests.support.backends import assert_same
from tests.support.clouds import make_points
from tests.support.runs import run_command

POINTS = make_points((1, 2), (70, 0), (5, 5), (1.01, 2.01), (9, -3))
SMALL = (
    "--config",
    "horizon-pointpillars",
    "--set",
    "max_voxels=5",
    "--set",
    "max_points_per_voxel=3",
)


@pytest.fixture
def frame(tmp_path):
    np.save(tmp_path / "frame.npy", POINTS)
    return tmp_path / "frame.npy"


@pytest.fixture
def verify(frame, tmp_path, capsys):
    """Verify against a dump of the frame that `change(features, coordinates)` has edited."""

    def verify(change, *options, layout="cmt"):
        config = gp.load_config(SMALL[1], max_voxels=5, max_points_per_voxel=3, layout=layout)
        out = gp.voxelize(POINTS, config)
        axes = {"cmt": (0, 2, 3, 1), "ctm": (0, 3, 2, 1), "padded": (0, 1, 2, 3)}.get(layout)
        rows = out.features.transpose(axes)[0] if axes else out.features
        change(rows, out.coordinates.reshape(len(rows), -1))
        for name in ("features", "coordinates"):
            getattr(out, name).tofile(tmp_path / f"{name}.bin")
        status = run_command(
            "verify", frame, *SMALL, f"--set=layout={layout}", "--dump", tmp_path, *options
        )
        return status, capsys.readouterr().out

    return verify


@pytest.mark.parametrize("format", ["raw", "horizon"])
def test_a_dump_holds_the_tensors_and_verifies(frame, tmp_path, backend, format):
    options = *SMALL, "--backend", backend.name
    dump = "dump", frame, *options, "--format", format, "--out", tmp_path / "dump"
    assert run_command(*dump) == 0
    out = gp.voxelize(POINTS, gp.load_config(SMALL[1], max_voxels=5, max_points_per_voxel=3))
    for name in ("features", "coordinates"):
        array, (path,) = getattr(out, name), (tmp_path / "dump").glob(f"{name}.*")
        text = "".join(f"{value}\n" for value in array.flat).encode()
        assert path.read_bytes() == (array.tobytes() if format == "raw" else text)
    assert run_command("verify", frame, *options, "--dump", tmp_path / "dump") == 0
    assert run_command(*dump) == 2  # it would overwrite


@pytest.mark.triton
def test_cpu_against_triton(frame, triton_backend, capsys):
    assert run_command("verify", frame, *SMALL) == 0
    assert "cpu and triton agree on all 3 voxels" in capsys.readouterr().out


@pytest.mark.triton
def test_run_stores_the_same_frame_on_both_backends(frame, triton_backend, tmp_path):
    for backend in ("cpu", "triton"):
        assert (
            run_command("run", frame, *SMALL, "--out", tmp_path / backend, "--backend", backend)
            == 0
        )
    expected = gp.PreparedDataset(tmp_path / "cpu")[0]
    assert expected.count.tolist() == [3]
    assert_same(gp.PreparedDataset(tmp_path / "triton")[0], expected)


@pytest.mark.parametrize("layout", ["packed", "padded", "ctm", "cmt"])
def test_the_first_difference_and_its_source_are_named(verify, layout):
    def change(features, coordinates):
        features[0, 1, 2] += 1
        features[2, 0, 0] += 1

    status, output = verify(change, layout=layout)
    assert status == 1
    for part in ("voxel 0 at", "slot 1, channel 2 (z): expected 112, found 113", "point 3 (x=1.01"):
        assert part in output
    assert "CAUSE: unknown" in output and "--match" not in output


@pytest.mark.parametrize("layout", ["packed", "padded", "ctm", "cmt"])
def test_another_numbering_matches_by_coordinate(verify, layout):
    def reorder(features, coordinates):
        for array in (features, coordinates):
            array[:3] = array[[2, 0, 1]]

    def move(features, coordinates):
        coordinates[1, -1] += 1

    status, output = verify(reorder, layout=layout)
    assert (status, "--match coordinate" in output) == (1, True)
    assert verify(reorder, "--match", "coordinate", layout=layout)[0] == 0
    status, output = verify(move, "--match", "coordinate", layout=layout)
    assert (status, "missing" in output, "point 2" in output) == (1, True, True)


def test_stale_padding_and_extra_voxels_are_found(verify):
    assert "should be unused" in verify(lambda features, _: features[4].fill(1))[1]
    assert "not expected" in verify(lambda _, cells: cells[3].fill(0), "--match=coordinate")[1]


@pytest.fixture
def dumped(frame, tmp_path, capsys):
    """Dump the frame, and give the folder and a function that verifies it."""

    def dumped(*settings, format="raw"):
        directory = tmp_path / "dump"
        assert (
            run_command("dump", frame, *SMALL, *settings, "--format", format, "--out", directory)
            == 0
        )

        def verify(*options):
            capsys.readouterr()
            status = run_command("verify", frame, *SMALL, *settings, "--dump", directory, *options)
            return status, "".join(capsys.readouterr())

        return directory, verify

    return dumped


@pytest.mark.parametrize("match", ["order", "coordinate", "unordered"])
@pytest.mark.parametrize("name", ["count", "num_points", "dropped"])
def test_every_tensor_is_compared(dumped, name, match):
    directory, verify = dumped()
    values = np.fromfile(directory / f"{name}.bin", np.int32)
    values[0] += 1
    values.tofile(directory / f"{name}.bin")
    status, output = verify("--match", match)
    assert (status, f"differ at {name}[0]" in output, "unknown" in output) == (1, True, True)


@pytest.mark.parametrize(
    "settings",
    [["layout=flat"], ["layout=packed", "bounds=xy"], ["alignment=[4,2]"], ["layout=padded"]],
)
def test_npy_files_in_each_layout(dumped, settings):
    directory, verify = dumped(*(f"--set={setting}" for setting in settings), format="npy")
    assert verify()[0] == verify("--match=unordered")[0] == 0
    features = np.load(directory / "features.npy")
    np.save(directory / "features.npy", np.asfortranarray(features))
    np.save(directory / "coordinates.npy", np.load(directory / "coordinates.npy").astype(">i8"))
    (directory / "count.npy").rename(directory / "Count.bin")
    status, output = verify()
    assert (status, "count" in output) == (0, True)
    features.flat[0] += 1
    np.save(directory / "features.npy", features)
    assert "slot 0, channel 0" in verify()[1]


@pytest.mark.parametrize("format", ["raw", "horizon"])
@pytest.mark.parametrize("setting", ["layout=flat", "bounds=xy", "alignment=[4,2]"])
def test_raw_and_text_files_with_the_newer_settings(dumped, setting, format):
    _, verify = dumped(f"--set={setting}", format=format)
    assert verify()[0] == 0


def test_a_description_with_another_config_is_reported(dumped):
    directory, verify = dumped()
    status, output = verify("--set=max_points=99")
    assert (status, "NOTE: dump.json has another config: max_points = none, not 99" in output) == (
        0,
        True,
    )
    status, output = verify("--set=max_voxels=6", "--set=quantization.multiplier=100")
    assert status == 1
    assert "REPRODUCED WITH: --set max_voxels=5 --set quantization.scale=0.0078125" in output
    (directory / "dump.json").write_text(
        (directory / "dump.json").read_text().replace("open", "OPEN")
    )
    assert "NOTE" not in verify()[1]
    (directory / "count.bin").unlink()
    assert "dump.json lists count, with no file" in verify()[1]
    (directory / "dump.json").write_text(json.dumps({"version": 2}))
    assert verify()[0] == 2


def test_text_as_tools_save_it(dumped):
    directory, verify = dumped("--set=layout=ctm", format="horizon")
    path = directory / "features.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    status, output = verify("--set=alignment=8")
    assert (status, "no padding" in output) == (0, True)


def test_the_picture_shows_where(verify, tmp_path):
    def change(features, coordinates):
        features[2, 0, 0] += 1

    verify(change, "--png", tmp_path / "where.png")
    pixels = np.asarray(Image.open(tmp_path / "where.png"))[pictures.TITLE_HEIGHT :]
    y, x = np.argwhere((pixels == ImageColor.getrgb(pictures.WARNING_COLOUR)).all(axis=2)).mean(
        axis=0
    )
    metres = 79.36 / 720
    assert ((x - pictures.MARGIN) * metres, 39.68 - y * metres) == pytest.approx((9, -3), abs=0.3)


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda d: (d / "features.bin").write_bytes(bytes(7)), [], "No other layout"),
        (lambda d: (d / "features.bin").unlink(), [], "must hold features and coordinates"),
        (lambda d: np.save(d / "count.npy", [3]), [], "choose with --count"),
        (lambda d: (d / "count.bin").rename(d / "count.npy"), [], "count.npy"),
        (lambda d: (d / "dump.json").write_text("[]"), [], "dump.json: it is damaged"),
        (None, ["--assume=stale-row"], "did you mean 'stale-rows'"),
        (None, ["--assume=columns"], "write --assume columns=NAMES"),
        (None, ["--assume=columns=x,y"], "must list each of x,y,z,intensity"),
        (None, ["--assume=intensity-factor=many"], "many"),
        (None, ["--atol=nan"], "must be finite"),
        (None, ["--bev=bev.bin"], "--bev does not go with"),
    ],
)
def test_what_cannot_be_compared_gets_status_2(dumped, corrupt, options, message):
    directory, verify = dumped()
    if corrupt:
        corrupt(directory)
    status, output = verify(*options)
    assert (status, message in output) == (2, True)
