"""Directories of small clouds, and calling the command line."""

import numpy as np

import gpu_prep as gp
from gpu_prep import cli
from tests.support.backends import assert_same

PRESET = "pointpillars-kitti"


def write_clouds(directory, count, size=200):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        points = np.random.default_rng(index).uniform((0, -2, -3, 0), (3, 2, 1.2, 1), (size, 4))
        points.astype(np.float32).tofile(directory / f"{index:04}.bin")
    return directory


def run_command(*arguments):
    return cli.main(list(map(str, arguments)))


def run(inputs, out, *options, config=PRESET):
    return run_command("run", inputs, "--config", config, "--out", out, *options)


def assert_holds(out, paths):
    frames = gp.PreparedDataset(out)
    assert [frames.source(i)[0] for i in range(len(frames))] == list(map(str, paths))
    for frame, path in zip(frames, paths, strict=True):
        assert_same(frame, gp.voxelize(gp.read_points(path), frames.config))


def read_shards(out):
    return {path.name: path.read_bytes() for path in (out / "shards").glob("*.safetensors")}
