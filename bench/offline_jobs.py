"""The offline run, `gpu-prep run`, against a loop over spconv and `np.save`."""

import contextlib
import functools
import importlib.util
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import gpu_prep as gp
from bench.implementations import Target
from bench.peers.libraries import make_spconv_voxelizer
from gpu_prep import cli
from gpu_prep.tools.timing.measure import Case, Implementation, make_byte_verifier
from testkit import workloads

FRAME_COUNT = 128
PRESETS = "pointpillars-kitti", "centerpoint-nuscenes", "voxelnet-nuscenes"


def build_offline_job(target: Target, name: str, preset: str) -> Case:
    """The inputs are in the page cache. Ours ends with `fsync`, and the peer does not."""
    config, cloud = gp.load_config(preset), workloads.load_cloud(preset)
    frame_count, cloud = (FRAME_COUNT, cloud) if target.full_size else (2, cloud[:100])
    directory = tempfile.TemporaryDirectory()  # deleted with the case, which refers to it
    inputs, out = Path(directory.name, "in"), Path(directory.name, "out")
    inputs.mkdir()
    for index in range(frame_count):
        cloud.tofile(inputs / f"{index:06}.bin")
    expected = gp.voxelize(cloud, config)

    def delete_output() -> None:
        shutil.rmtree(Path(directory.name, "out"), ignore_errors=True)

    def run_command(backend: str, _: int) -> None:
        arguments = ["run", str(inputs), "--config", preset, "--out", str(out)]
        if not target.full_size:
            arguments.append("--workers=1")  # Triton's interpreter is not thread-safe
        with contextlib.redirect_stdout(io.StringIO()):
            if status := cli.main([*arguments, "--backend", backend]):
                raise RuntimeError(f"gpu-prep run exited with status {status}")

    def verify_dataset(_: None) -> None:
        make_byte_verifier(expected)(gp.PreparedDataset(out)[frame_count - 1])

    def run_spconv(_: int) -> None:
        out.mkdir()
        for path in sorted(inputs.iterdir()):
            points = torch.from_numpy(np.fromfile(path, np.float32).reshape(-1, cloud.shape[1]))
            for index, array in enumerate(voxelize(points)):
                np.save(out / f"{path.stem}-{index}.npy", array.numpy())

    def verify_spconv(_: None) -> None:
        arrays = expected.features, expected.coordinates[:, 1:], expected.num_points
        make_byte_verifier(arrays)([np.load(out / f"000000-{index}.npy") for index in range(3)])

    # Each contender counts as a CPU one: it starts and ends on the host, and is reset every call.
    names = {"cpu": "cpu backend", target.backend: "gpu-prep"}
    contenders = [
        Implementation(
            label, functools.partial(run_command, backend), verify_dataset, reset=delete_output
        )
        for backend, label in reversed(names.items())
    ]
    if importlib.util.find_spec("spconv"):
        voxelize = make_spconv_voxelizer(config)
        contenders.append(Implementation("spconv", run_spconv, verify_spconv, reset=delete_output))
    bytes_per_frame = cloud.nbytes + int(expected.num_points.sum()) * cloud[0].nbytes
    return Case(name, contenders, frame_count * bytes_per_frame)


def list_jobs(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    for preset in PRESETS if target.backend == "cpu" else PRESETS[:2]:
        name = f"offline run, {preset}"
        yield name, functools.partial(build_offline_job, target, name, preset)
