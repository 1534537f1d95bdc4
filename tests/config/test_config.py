import json
import pickle

import pytest

import gpu_prep as gp
from tests.support.clouds import make_unit_grid

TOML = """columns = ["x", "y", "z", "intensity"]
point_cloud_range = [0, 0, 0, 4, 4, 1]
voxel_size = [1, 1, 1]
intensity_range = [-1, 6]
max_voxels = 16
max_points_per_voxel = 4
dtype = "int8"
[quantization]
scale = 0.5
"""
HORIZON = {
    "dim": 5,
    "max_num_point": 40000,
    "max_num_point_pillar": 20,
    **dict.fromkeys(["back", "right"], -51.2),
    **dict.fromkeys(["front", "left"], 51.2),
    **dict.fromkeys(["x_scale", "y_scale"], 0.2),
    **{"bottom": -5, "top": 3, "r_lower": 0.0, "r_upper": 255.0, "x_bev_scale": 0.1},
}


@pytest.mark.parametrize(
    ("preset", "grid", "features"),
    [
        ("horizon-centerpoint", (512, 512, 1), (1, 5, 20, 40064)),
        ("horizon-pointpillars", (432, 496, 1), (1, 4, 12000, 100)),
        ("sima-pointpillars", (400, 400, 1), (1, 40000, 64, 10)),
        ("pointpillars-kitti", (432, 496, 1), (7, 32, 4)),
        ("pointpillars-nuscenes", (400, 400, 1), (7, 64, 4)),
        ("pointpillars-waymo", (468, 468, 1), (7, 20, 5)),
        ("centerpoint-nuscenes", (512, 512, 1), (7, 20, 5)),
        ("second-kitti", (1408, 1600, 40), (7, 5, 4)),
        ("voxelnet-nuscenes", (1440, 1440, 40), (7, 10, 5)),
    ],
)
def test_presets(preset, grid, features):
    config = gp.load_config(preset)
    assert (config.grid, config.shapes(1, 7)[0]) == (grid, features)
    assert pickle.loads(pickle.dumps(config)) == config
    assert gp.VoxelConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    "text", [TOML, "\ufeff" + TOML.replace("\n", "\r\n"), TOML.upper(), f"# title\n\n{TOML}\n\n"]
)
def test_bom_crlf_case_and_comments_are_accepted(tmp_path, text):
    (tmp_path / "custom.toml").write_bytes(text.encode())
    expected = make_unit_grid(dtype="int8", quantization={"scale": 0.5})
    assert gp.load_config(tmp_path / "custom.toml") == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_voxel": 5}, "'max_voxel'.*did you mean 'max_voxels'"),
        ({"max_voxels": 0}, "max_voxels"),
        ({"max_voxels": 1.5}, "max_voxels"),
        ({"max_voxels": True}, "max_voxels"),
        ({"max_points": -1}, "max_points"),
        ({"max_points_per_voxel": 0}, "max_points_per_voxel"),
        ({"alignment": 0}, "alignment"),
        ({"alignment": (1, 2, 3)}, "two for M and T"),
        ({"voxel_size": [0.2, 0, 8]}, "voxel_size"),
        ({"voxel_size": [0.2, 0.2]}, "voxel_size"),
        ({"voxel_size": [0.2, 0.2, 100]}, "voxel_size"),
        ({"voxel_size": [1e-7, 0.2, 8]}, "voxel_size"),
        ({"point_cloud_range": [0, 0, 0, 1, 0, 8]}, "point_cloud_range on y is empty"),
        ({"point_cloud_range": [0, 0, 0, float("nan"), 1, 8]}, "point_cloud_range"),
        ({"point_cloud_range": [0, 0, 0, 1e39, 1, 8]}, "point_cloud_range"),
        ({"intensity_range": [1, 1]}, "intensity_range is empty"),
        ({"intensity_range": None}, "needs intensity_range"),
        ({"columns": ["y", "x", "z"]}, "columns"),
        ({"columns": ["x", "y", "z", "z"]}, "columns"),
        ({"columns": "xyz"}, "columns"),
        ({"layout": "nchw"}, "layout"),
        ({"quantization": {"scale": 0}}, "scale"),
        ({"quantization": {"multiplier": -1}}, "multiplier"),
        ({"quantization": {"scale": 1, "multiplier": 1}}, "not both"),
        ({"quantization": {"zero_point": 128}}, "zero_point"),
        ({"quantization": {"rounding": "up"}}, "rounding"),
        ({"quantization": {"scael": 1}}, "'scael'"),
        ({"quantization": None}, "needs a quantization"),
        ({"dtype": "bfloat16"}, "quantization"),
        ({"encoding": "decorate"}, "overflow 'merge'"),
        ({"encoding": "mean", "overflow": "drop"}, "layout 'ctm'"),
        ({"voxel_size": [0.2, 0.2, 1]}, "layout 'ctm' needs one z cell"),
        ({"voxel_size": [0.2, 0.2, 1], "layout": "packed"}, "bounds 'open' needs one z cell"),
    ],
)
def test_refusals_name_the_key(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.load_config("horizon-centerpoint", **overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "lacks columns"), ("max_voxels = ", "not a valid TOML"), ("#" * 2**21, "larger than")],
    ids=["empty", "broken", "huge"],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        gp.load_config(tmp_path / "bad.toml")


def test_an_unknown_preset_suggests_one():
    with pytest.raises(ValueError, match="did you mean 'second-kitti'"):
        gp.load_config("second_kitti")


def load_horizon(directory, changes, **overrides):
    document = {key: value for key, value in (HORIZON | changes).items() if value is not None}
    (directory / "horizon.json").write_text(json.dumps(document))
    return gp.load_config(directory / "horizon.json", **overrides)


def test_horizon_json(tmp_path):
    preset = gp.load_config("horizon-centerpoint")
    assert load_horizon(tmp_path, {}, quantization={"scale": 1 / 128}) == preset
    assert load_horizon(tmp_path, {}) == preset.replace(dtype="float32", quantization=None)
    on_dsp = load_horizon(tmp_path, {"run_on_dsp": True, "align_padding_point": 40192})
    assert (on_dsp.overflow, on_dsp.shapes(1, 0)[0]) == ("merge-dsp", (1, 5, 20, 40192))
    assert load_horizon(tmp_path, {"dim": 4}).layout == "cmt"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"front": None, "frnt": 51.2}, "lacks 'front'.*'frnt'"),
        ({"x_scale": 0}, "x_scale"),
        ({"top": -5}, "bottom to top"),
        ({"dim": 3}, "dim"),
        ({"max_num_point": 0}, "max_num_point"),
    ],
)
def test_horizon_refusals_name_its_keys(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_horizon(tmp_path, changes)
