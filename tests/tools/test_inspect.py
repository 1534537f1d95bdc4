"""`gpu-prep inspect`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

import gpu_prep as gp
from gpu_prep import simulate
from gpu_prep.tools import pictures
from tests.support.clouds import make_points
from tests.support.runs import run_command

POINTS = make_points((1, 2), (70, 0), (5, 5), (1.01, 2.01), (9, -3))


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(preset, *options):
        np.save(tmp_path / "a.npy", simulate.cloud(3000, gp.load_config(preset).columns))
        assert run_command("inspect", tmp_path / "a.npy", "--config", preset, *options) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return inspect


def test_inspect_shows_collapse_and_saturation_at_once(tmp_path, capsys):
    points = simulate.cloud(20_000, ("x", "y", "z", "time"))
    points[:3, :3] = (-50, 0, 0), (0.125, 0, 0), (44, 0, 0)
    np.save(tmp_path / "a.npy", points)
    arguments = "inspect", tmp_path / "a.npy", "--config", "sima-pointpillars"
    assert run_command(*arguments, "--png", tmp_path / "report.png") == 0
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "x-centre, y-centre collapses to one int8 code" in first_line
    assert Image.open(tmp_path / "report.png").width > 1000

    run_command(*arguments, "--json")
    report, config = json.loads(capsys.readouterr().out), gp.load_config("sima-pointpillars")
    out = gp.voxelize(points, config)
    assert list(report["dropped"].values()) == out.dropped[0].tolist()
    assert report["voxels_per_frame"]["p100"] == out.count[0] <= report["suggested"]["max_voxels"]
    assert report["channels"][0]["saturated"] > 0 == report["channels"][2]["saturated"]

    settings = report["suggested"]["quantization"].items()
    run_command(
        *arguments, "--json", *(f"--set=quantization.{key}={value}" for key, value in settings)
    )
    assert not any(c["saturated"] for c in json.loads(capsys.readouterr().out)["channels"])


@pytest.mark.parametrize("points", [make_points(), POINTS])
def test_inspect_float_types_and_bad_files(tmp_path, capsys, points):
    np.save(tmp_path / "a.npy", points)
    (tmp_path / "b.npy").write_text("no")
    options = "--config", "second-kitti", "--json", "--png", tmp_path / "report.png"
    assert run_command("inspect", tmp_path, *options) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["frames"], report["kept"], len(report["failures"])) == (1, len(points), 1)


@pytest.mark.parametrize(
    ("preset", "options", "factor", "zero_point", "types"),
    [
        ("horizon-centerpoint", (), "scale", False, ["int8"]),
        ("horizon-centerpoint", ("--target=any",), "scale", True, None),
        ("sima-pointpillars", (), "multiplier", None, ["int8", "bfloat16"]),
        ("nvidia-pointpillars", (), "scale", False, ["int8", "float16", "float32"]),
    ],
)
def test_only_what_the_target_can_use_is_suggested(
    inspect, preset, options, factor, zero_point, types
):
    suggested = inspect(preset, "--json", *options)["suggested"]
    assert factor in suggested["quantization"]
    assert zero_point in (None, bool(suggested["quantization"]["zero_point"]))
    assert types in (None, list(suggested["resolution"]))
    assert (suggested["max_points_per_voxel"] == 32) == (preset == "nvidia-pointpillars")
    if types == ["int8"]:
        assert not {"zero_point", "bfloat16"} & set(inspect(preset).split())
        scale = f"--set=quantization.scale={suggested['quantization']['scale']}"
        channels = inspect(preset, "--json", scale)["channels"]
        assert not any(channel["saturated"] for channel in channels)


def test_bfloat16_is_reported_as_too_coarse_for_positions(inspect):
    (line,) = (line for line in inspect("sima-pointpillars").splitlines() if "bfloat16" in line)
    assert line.split()[1] == "0.25" and "only the offsets resolve centimetres" in line
    first = inspect("pointpillars-nuscenes", "--set=dtype=bfloat16").splitlines()[0]
    assert "WARNING: bfloat16" in first and "0.25 m: it cannot resolve centimetres" in first
    assert "WARNING" not in inspect("pointpillars-nuscenes")


def test_the_manuals_example_config_gets_no_warning(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
    (tmp_path / "model.toml").write_text(page.partition("```toml\n")[2].partition("```")[0])
    points = simulate.cloud(20_000, ("x", "y", "z", "intensity")) / np.float32([1, 1, 1, 255])
    points[:2] = (0, -39.68, -3, 0), (69.119, 39.679, 0.999, 1)  # the corners of the range
    np.save(tmp_path / "a.npy", points)
    assert run_command("inspect", tmp_path / "a.npy", "--config", tmp_path / "model.toml") == 0
    assert "WARNING" not in capsys.readouterr().out


def test_histograms_show_saturation_and_the_code_steps(inspect, tmp_path):
    def has_colour(colour, preset, *options):
        inspect(preset, "--png", tmp_path / "report.png", *options)
        channels = np.asarray(Image.open(tmp_path / "report.png"))[600:]
        return (channels == ImageColor.getrgb(colour)).all(axis=2).any()

    assert has_colour(pictures.STRIPE, "sima-pointpillars")
    assert has_colour(pictures.SATURATED, "sima-pointpillars")
    assert not has_colour(
        pictures.SATURATED, "sima-pointpillars", "--set=quantization.multiplier=1"
    )
