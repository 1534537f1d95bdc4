"""Devices to verify: dumps made by the oracle, with faults written out independently."""

import re
import shlex

import numpy as np

from tests.support import oracle
from tests.support.runs import run_command

f32 = np.float32


class Harness:
    """A directory with a frame, a config and a dump, and `verify` on them."""

    def __init__(self, directory, capsys):
        self.directory, self.capsys, self.arguments = directory, capsys, []
        self.dump = directory / "dump"
        self.dump.mkdir()

    def set_input(self, points, config):
        np.save(self.directory / "frame.npy", points)
        keys = (f"--set={key}={_toml(value)}" for key, value in config.to_dict().items())
        self.arguments = [self.directory / "frame.npy", "--config=pointpillars-kitti", *keys]

    def write(self, **arrays):
        for name, array in arrays.items():
            (self.dump / f"{name}.bin").write_bytes(array.tobytes())

    def verify(self, *options):
        self.capsys.readouterr()
        status = run_command("verify", *self.arguments, "--dump", self.dump, *options)
        self.output = "".join(self.capsys.readouterr())
        return status

    def diagnose(self, *options, confirm=True):
        """Return the arguments that the report gives, which must then reproduce the dump."""
        assert self.verify(*options) == 1, self.output
        report = self.output
        actual = re.search("^REPRODUCED WITH: (.*)", report, re.M)
        assert actual, report
        flags = shlex.split(actual[1])
        assert not confirm or self.verify(*options, *flags) == 0, report + self.output
        self.output = report
        return " ".join(flags)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={entry!r}" for key, entry in value.items()) + "}"
    return "none" if value is None else value


def voxelize_with_atomics(points, config, seed=0, centre=None):
    """As CUDA-PointPillars and Autoware: any order of points and of pillars, and stale rows."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(points)
    out = oracle.voxelize([shuffled], config.replace(dtype="float32", quantization=None))
    features, count = out["features"][0], out["count"][0]
    if centre:
        lo, _, size, _ = oracle.get_geometry(config)
        centres = centre(f32(out["coordinates"][0, :, None, :-3:-1]), size[:2], lo[:2])
        used = np.arange(features.shape[1])[:, None] < out["num_points"][0, :, None, None]
        features[..., 7:9] = np.where(used, features[..., :2] - centres, 0)
    features[count:] = rng.normal(0, 9, features[count:].shape)
    out["features"] = oracle.convert(features, config.dtype, config.quantization)
    spare = (config.coordinate_width or 2) - 2
    out["coordinates"] = np.pad(out["coordinates"][..., -2:], [(0, 0), (0, 0), (spare, 0)])
    out["num_points"] = out["num_points"].astype(config.num_points_dtype)
    return out
