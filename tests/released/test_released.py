"""What an earlier release stored still opens, and gives what it gave then. See README.md."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import gpu_prep as gp
from tests.support.backends import assert_same
from tests.support.clouds import make_points, make_unit_grid
from tests.support.runs import run_command

HERE = Path(__file__).parent
with np.load(HERE / "arrays.npz") as archive:
    ARRAYS = dict(archive)
with np.load(HERE / "modules.npz") as archive:
    MODULE_OUTPUTS = dict(archive)
CLOUD = torch.from_numpy(np.fromfile(HERE / "scans/0000.bin", np.float32).reshape(-1, 4))
MATRICES = "camera2lidar", "camera_intrinsics", "img_aug_matrix", "lidar_aug_matrix"


def tensors(*names):
    return [torch.tensor(ARRAYS[name]) for name in names]


def recorded(name):
    """The arrays of one result, by field or position."""
    return {key.partition(".")[2]: a for key, a in ARRAYS.items() if key.startswith(f"{name}.")}


def assert_recorded(results, name):
    for result, expected in zip(results, recorded(name).values(), strict=True):
        assert_same(result, expected)


def unpickle(name):
    return pickle.loads((HERE / f"pickles/{name}.pickle").read_bytes())


def test_a_dataset_opens_whole():
    frames = gp.PreparedDataset(HERE / "dataset")
    assert frames.config == gp.load_config("pointpillars-kitti", max_points_per_voxel=4)
    assert [Path(frames.source(i)[0]).stem for i in range(4)] == ["0000", "0001", "0003", "0004"]
    assert [Path(failure["source"]).stem for failure in frames.failures] == ["0002"]
    assert len(frames) == 4
    for index, frame in enumerate(frames):
        assert_same(frame, recorded(f"frame{index}"))


def test_a_version_2_dataset_opens_whole():
    frames = gp.PreparedDataset(HERE / "dataset-v2")
    assert (len(frames), frames.set_aside) == (4, [("/tmp/scans/0002.bin", None)])
    for index, frame in enumerate(frames):
        assert_same(frame, recorded(f"frame{index}"))


@pytest.mark.parametrize(("version", "directory"), [(1, "dataset"), (2, "dataset-v2")])
def test_a_pickled_dataset_reads_its_frames(version, directory):
    frames = unpickle(f"PreparedDataset-v{version}")
    frames.folder = HERE / directory  # the pickle holds an absolute path
    assert (len(frames), frames.source(2)) == (4, ("/tmp/scans/0003.bin", None))
    assert len(frames.set_aside) == version - 1
    for index, frame in enumerate(frames):
        assert_same(frame, recorded(f"frame{index}"))


def test_an_export_has_the_same_files(tmp_path):
    settings = "--set=max_voxels=24", "--set=max_points_per_voxel=3", "--frames=2"
    options = "--config=horizon-pointpillars", *settings, "--out", tmp_path
    assert run_command("export", HERE / "scans", *options) == 0
    paths = [path for path in (HERE / "export").rglob("*") if path.is_file()]
    assert len(paths) == 10
    for path in paths:
        actual = (tmp_path / path.relative_to(HERE / "export")).read_bytes()
        assert actual.replace(bytes(HERE), b"/tmp") == path.read_bytes()


def test_a_dataset_in_a_fixed_layout_opens_whole():
    config = make_unit_grid(
        layout="ctm", dtype="int8", quantization={"scale": 0.05, "zero_point": 8}
    )
    frames = gp.PreparedDataset(HERE / "dataset-int8")
    assert frames.config == config
    for frame, cloud in zip(
        frames, [make_points(0.5, (1.5, 3), 0.5, 9), make_points()], strict=True
    ):
        assert_same(frame, gp.voxelize(cloud, config))
    assert np.array_equal(frames[-2].dropped, [[0, 1, 0, 0]])


@pytest.mark.parametrize("name", ["dump-raw", "dump-horizon"])
def test_a_dump_verifies(name, capsys):
    settings = "--set=max_voxels=24", "--set=max_points_per_voxel=3"
    options = "--config", "horizon-pointpillars", *settings, "--dump", HERE / name
    assert run_command("verify", HERE / "scans/0000.bin", *options) == 0
    assert "agree on all 24 voxels" in capsys.readouterr().out
    assert run_command("verify", HERE / "scans/0001.bin", *options) == 1
    config = gp.VoxelConfig.from_dict(json.loads((HERE / name / "dump.json").read_text())["config"])
    assert config == gp.load_config("horizon-pointpillars", max_voxels=24, max_points_per_voxel=3)


@pytest.mark.parametrize("order", ["xy", "yx"])
@pytest.mark.parametrize("format", [1, 2])
def test_a_plan_pools_as_it_did(format, order):
    name = f"format{format}-{order}"
    data = (HERE / f"plans/{name}.bin").read_bytes()
    plan = gp.BevPlan.from_bytes(data, order=order)
    assert (plan.format, plan.order, ARRAYS[name].any()) == (format, order, True)
    assert_same(gp.bev_pool(ARRAYS["depth"], ARRAYS["context"], plan), ARRAYS[name])
    assert gp.BevPlan.from_bytes(data).to_bytes() == data


@pytest.fixture(params=["pickle", "torch.save"])
def model(request):
    if request.param == "torch.save":
        return torch.load(HERE / "pickles/model.pt", weights_only=False)
    names = {"voxelize": "Voxelize", "scatter": "PillarScatter", "plan": "BevPoolPlan"}
    return {key: unpickle(name) for key, name in (names | {"pool": "BevPool"}).items()}


def test_the_lidar_modules(model):
    assert isinstance(model["voxelize"], gp.nn.Voxelize)
    out = model["voxelize"](CLOUD)
    assert_same(out, recorded("voxels"))
    assert_same(model["scatter"](out.features[:, 0], out.coordinates, out.count), ARRAYS["canvas"])


def test_the_camera_modules(model):
    plan, inputs = model["plan"](*tensors(*MATRICES)), tensors("depth", "context")
    assert (plan.format, plan.order) == (2, "yx")
    assert_same(model["pool"](*inputs, plan), ARRAYS["format2-yx"])
    assert_same(model["pool"](*inputs), ARRAYS["format2-yx"])


@pytest.mark.parametrize("name", ["BevPool", "BevPool-numpy", "BevPool-loaded"])
def test_a_pool_with_a_used_plan_still_trains(name):
    """Its plan was built from tensors, built from NumPy arrays, or loaded from bytes."""
    pool, inputs = unpickle(name), [t.requires_grad_() for t in tensors("depth", "context")]
    bev = pool(*inputs)
    (bev * bev).sum().backward()
    assert_recorded([bev.detach(), *(t.grad for t in inputs)], name)
    reloaded = gp.BevPlan.from_bytes(pool.plan.to_bytes(), order=pool.plan.order)
    assert_same(pool(*tensors("depth", "context"), reloaded), bev.detach())


def test_the_compat_modules():
    for name in ("Voxelization", "PointToVoxel"):
        assert_recorded(unpickle(name)(CLOUD), name)
    assert_recorded(unpickle("DynamicScatter")(CLOUD, *tensors("coors")), "DynamicScatter")


def run_pillar_network(name, module):
    if name.startswith("PillarEncoder"):
        return module(CLOUD).features
    if name == "DynamicPillarVFE":
        points = torch.nn.functional.pad(CLOUD, (1, 0))
        return module({"points": points, "batch_size": 1})["pillar_features"]
    voxels = gp.voxelize(CLOUD, gp.load_config("pointpillars-kitti", max_points_per_voxel=4))
    if name == "PillarVFE":
        return module(voxels.to_openpcdet())["pillar_features"]
    return module(voxels.features, voxels.num_points, voxels.coordinates)


@pytest.mark.parametrize("name", sorted(MODULE_OUTPUTS.keys() - {"FakeQuantize"}))
def test_a_pillar_network_gives_the_same_features_and_trains(name):
    module = unpickle(name)
    with torch.no_grad():
        assert_same(run_pillar_network(name, module), MODULE_OUTPUTS[name])
    run_pillar_network(name, module.train()).square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_fake_quantize():
    assert_same(unpickle("FakeQuantize")(CLOUD), MODULE_OUTPUTS["FakeQuantize"])


def test_a_point_collate_function():
    batch = unpickle("PointCollate")([{"lidar": CLOUD, "boxes": torch.ones(1, 7)}])
    assert_same(batch["lidar"].points, CLOUD)
    assert isinstance(batch["boxes"], list)


def test_a_collate_function():
    batch = unpickle("VoxelCollate")([{"lidar": CLOUD, "boxes": torch.ones(1, 7)}])
    assert_same(batch["lidar"], recorded("voxels"))
    assert isinstance(batch["boxes"], list)


def test_saved_results():
    saved = torch.load(HERE / "pickles/results.pt", weights_only=False)
    voxels, marked, dynamic = saved["Voxels"], saved["Quantized"], saved["DynamicVoxels"]
    assert list(map(type, saved.values())) == [gp.Voxels, gp.Quantized, gp.DynamicVoxels]
    assert_same(voxels, recorded("voxels"))
    assert voxels.quantization == gp.Quantization(scale=0.25, zero_point=8)
    size = voxels.config.canvas_size
    canvas = gp.pillar_scatter(marked, voxels.coordinates, voxels.count, *size, layout="nchw")
    assert_same(canvas.codes, ARRAYS["canvas"])
    assert (canvas.scale, canvas.zero_point) == (0.25, 8)
    assert_same(dynamic, recorded("dynamic"))
    assert_same(gp.reduce_voxels(CLOUD, dynamic, "mean"), ARRAYS["means"])
