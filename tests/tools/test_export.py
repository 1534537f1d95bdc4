"""`gpu-prep export`."""

import csv
import json
import tracemalloc

import numpy as np
import pytest

import gpu_prep as gp
from gpu_prep.tools.export import TENSORS
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.runs import run_command, write_clouds

SIZES = {"max_voxels": 150, "max_points_per_voxel": 4}


@pytest.fixture
def export(tmp_path):
    """Exports five clouds to `out`."""
    write_clouds(tmp_path / "in", 5)

    def export(preset, *options):
        settings = (f"--set={key}={value}" for key, value in SIZES.items())
        paths = tmp_path / "in", "--out", tmp_path / "out"
        return run_command("export", *paths, "--config", preset, *settings, *options)

    return export


def read_sources(directory):
    with open(directory / "frames.csv", newline="") as file:
        return [row["source"] for row in csv.DictReader(file)]


@pytest.mark.parametrize("format", ["npy", "bin"])
@pytest.mark.parametrize("layout", ["cmt", "ctm", "packed"])
def test_each_input_is_float32_in_the_models_layout(export, tmp_path, layout, format):
    options = f"--set=layout={layout}", "--set=alignment=[32,8]", "--format", format
    assert export("horizon-pointpillars", *options) == 0
    description = json.loads((tmp_path / "out/export.json").read_text())
    config = gp.VoxelConfig.from_dict(description["config"])
    assert (description["frames"], config.dtype) == (5, "int8")
    for number, source in enumerate(read_sources(tmp_path / "out")):
        points = gp.read_points(source)
        expected = oracle.voxelize([points], config.replace(dtype="float32", quantization=None))
        for name in TENSORS:
            path, tensor = (
                tmp_path / f"out/{name}/{number:06}.{format}",
                description["tensors"][name],
            )
            shape = [length or -1 for length in tensor["shape"]]
            actual = np.load(path) if format == "npy" else np.fromfile(path, tensor["dtype"])
            assert_same(actual if format == "npy" else actual.reshape(shape), expected[name])
    codes = oracle.convert(expected["features"], "int8", config.quantization)
    assert_same(codes, gp.voxelize(points, config).features)


@pytest.mark.parametrize(
    ("preset", "options", "features", "coordinates", "counts"),
    [
        ("nvidia-pointpillars", [], (150, 4, 10), (150, 4), "int32"),
        ("nvidia-pointpillars", ["--batch-axis"], (1, 150, 4, 10), (1, 150, 4), "int32"),
        ("autoware-centerpoint", ["--fill=time=0"], (150, 4, 9), (150, 3), "float32"),
    ],
)
def test_tensorrt_inputs(export, tmp_path, preset, options, features, coordinates, counts):
    assert export(preset, *options) == 0
    actual = [np.load(tmp_path / "out" / name / "000000.npy") for name in TENSORS]
    assert [array.shape for array in actual] == [features, coordinates, coordinates[:-1], (1,)]
    assert [array.dtype for array in actual] == ["float32", "int32", counts, "int32"]


@pytest.mark.parametrize(("count", "indices"), [(1, [2]), (2, [1, 3]), (9, [0, 1, 2, 3, 4])])
def test_frames_are_picked_evenly(export, tmp_path, count, indices):
    assert export("pointpillars-kitti", "--frames", count) == 0
    assert read_sources(tmp_path / "out") == [
        str(tmp_path / f"in/{index:04}.bin") for index in indices
    ]
    assert len(list((tmp_path / "out/features").iterdir())) == len(indices)


def test_a_source_is_never_a_spreadsheets_formula(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clouds(tmp_path / "=1+1", 1)
    assert run_command("export", "=1+1", "--config=pointpillars-kitti", "--out=out") == 0
    assert read_sources(tmp_path / "out") == [str(tmp_path / "=1+1/0000.bin")]


def test_bad_files_are_named_and_sets_never_mix(export, tmp_path, capsys):
    assert export("pointpillars-kitti", "--frames=0") == 2
    assert not (tmp_path / "out").exists()
    (tmp_path / "in/0001.npy").write_text("no")
    assert export("pointpillars-kitti") == 1
    assert "0001.npy" in capsys.readouterr().err and len(read_sources(tmp_path / "out")) == 5
    assert export("pointpillars-kitti", "--frames=1") == 2
    assert "two sets must not mix" in capsys.readouterr().err


def test_memory_does_not_grow_with_the_frames(tmp_path):
    options = "--config=pointpillars-kitti", "--set=layout=padded", "--set=max_voxels=2000"
    arguments = "export", write_clouds(tmp_path / "in", 30), *options
    assert run_command(*arguments, "--frames=1", "--out", tmp_path / "warm") == 0
    tracemalloc.start()
    assert run_command(*arguments, "--out", tmp_path / "out") == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * (tmp_path / "out/features/000000.npy").stat().st_size


def test_a_set_feeds_the_static_quantizer_of_onnx_runtime(export, tmp_path):
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    assert export("horizon-pointpillars") == 0
    frames = [np.load(path) for path in sorted((tmp_path / "out/features").iterdir())]
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        net (float[1,4,150,4] features) => (float[1,1,150,4] y) <float[1,4,1,1] w = {1,-2,3,1}> {
            y = Conv(features, w)
        }""")
    onnx.save(model, tmp_path / "float.onnx")

    class Frames(CalibrationDataReader):
        feeds = ({"features": frame} for frame in frames)

        def get_next(self):
            return next(self.feeds, None)

    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    # Without VNNI, x86 sums pairs of 8-bit products in saturating int16. 7-bit weights fit.
    options = {"reduce_range": True, "extra_options": {"ActivationSymmetric": True}}
    quantize_static(*paths, Frames(), **options)
    constants = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(paths[1]).graph.initializer
    }
    assert constants["features_zero_point"] == 0
    assert constants["features_scale"] == pytest.approx(np.max(frames) / 127.5, rel=0.01)
    exact, quantized = (
        runtime.InferenceSession(path).run(None, {"features": frames[0]})[0] for path in paths
    )
    assert 0 < np.abs(exact - quantized).max() < 0.1
