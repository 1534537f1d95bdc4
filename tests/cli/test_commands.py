import json

import pytest
import torch
from PIL import Image

from tests.support.runs import PRESET, run_command, write_clouds


@pytest.mark.parametrize("gpu", [None, "ROCm", "sm_70"])
def test_demo(tmp_path, capsys, monkeypatch, gpu):
    if gpu:  # a GPU that the Triton backend does not support
        if torch.cuda.is_available():
            pytest.skip("the real GPU's support is already cached")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.version, "hip", "6.4" if gpu == "ROCm" else None)
        capability = (9, 4) if gpu == "ROCm" else (7, 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    assert run_command("demo", "--out", tmp_path / "demo.png") == 0
    printed = capsys.readouterr().out
    assert not gpu or "backend cpu" in printed
    for part in (
        "[1, 5, 20, 40064]",
        "[1, 512, 512, 64]",
        "[1, 80, 360, 360]",
        "out of range",
        " ms",
    ):
        assert part in printed
    assert len(Image.open(tmp_path / "demo.png").getcolors(2**24)) > 100


def test_bench_on_a_users_files(tmp_path, capsys):
    options = "--config", PRESET, "--batch-size=2", "--json", tmp_path / "bench.json"
    assert run_command("bench", write_clouds(tmp_path / "in", 1), *options) == 0
    results = json.loads((tmp_path / "bench.json").read_text())
    assert results["rows"][0].keys() >= {
        "median_us",
        "spread_us",
        "floor_us",
        "first_us",
        "peak_mb",
    }
    canvas = [row for row in results["rows"] if row["case"].startswith("points to canvas")]
    assert "cpu, padded network" in [row["contender"] for row in canvas if "median_us" in row]
    assert ("not measured: no GPU" in capsys.readouterr().out) == (
        results["machine"]["gpu"] is None
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "nope"], "neither a config file nor a preset"),
        (["--config", "bevdet-nuscenes"], "is a BEV view"),
        (["--config", PRESET, "--set", "max_voxel=1"], "did you mean 'max_voxels'"),
        (["--config", PRESET, "--fill", "time"], "NAME=VALUE"),
        (["--config", PRESET, "--workers", "0"], "workers"),
        (["--config", PRESET], "missing.bin: No such file"),
    ],
)
def test_usage_errors_get_a_message_and_status_2(tmp_path, capsys, arguments, message):
    assert run_command("run", tmp_path / "missing.bin", "--out", tmp_path / "out", *arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["demo", "run", "inspect", "export", "dump", "verify", "bench", "launch"]
)
def test_help(capsys, name):
    with pytest.raises(SystemExit) as stopped:
        run_command(name, "--help")
    assert stopped.value.code == 0
    assert f"usage: gpu-prep {name}" in capsys.readouterr().out
