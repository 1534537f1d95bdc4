"""quantize, dequantize and `FakeQuantize` against torch's own; and `verify` and `export`."""

import contextlib
import functools
import io
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from bench.implementations import ImplementationList, Target
from gpu_prep import cli, simulate
from gpu_prep.tools.timing.measure import Case, Implementation, list_arrays

SCALE, ZERO_POINT = 0.37, 8
QUANTIZATION = gp.Quantization(scale=SCALE, zero_point=ZERO_POINT)
SHAPES = {"a KITTI scan's pillars": (6_000, 32, 4), "a pooled grid": (1, 80, 360, 360)}
POINTS, FRAMES = 300_000, 10


def _run_training_step(
    forward: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor
) -> Any:
    leaf = values.detach().requires_grad_()
    result = forward(leaf)
    return result.detach(), *torch.autograd.grad(result, leaf, values)


def _fake_quantize_in_torch(values: torch.Tensor) -> torch.Tensor:
    return torch.fake_quantize_per_tensor_affine(values, SCALE, ZERO_POINT, -128, 127)


def _make_tolerant_verifier(expected: Any) -> Callable[[Any], None]:
    """torch multiplies by a reciprocal, which moves a few values to the next code."""

    def verify(actual: Any) -> None:
        for expected_array, array in zip(list_arrays(expected), list_arrays(actual), strict=True):
            array = array.int_repr() if array.is_quantized else array
            if (expected_array != array.cpu()).float().mean() > 1e-3:
                raise AssertionError("its values differ from the CPU reference")

    return verify


def create_quantize_case(target: Target, name: str, op: str, shape: tuple[int, ...]) -> Case:
    values = np.random.default_rng(0).normal(0, 20, shape if target.full_size else 99).astype("f4")
    module = gp.nn.FakeQuantize(QUANTIZATION, target.backend)
    modules = {"cpu": gp.nn.FakeQuantize(QUANTIZATION), target.backend: module}
    calls: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "quantize": (
            lambda backend, tensor: gp.quantize(tensor, QUANTIZATION, backend),
            lambda tensor: torch.quantize_per_tensor(tensor, SCALE, ZERO_POINT, torch.qint8),
        ),
        "dequantize": (
            lambda backend, tensor: gp.dequantize(tensor, QUANTIZATION, backend=backend),
            lambda tensor: tensor.float().sub_(ZERO_POINT).mul_(SCALE),
        ),
        "FakeQuantize": (lambda backend, tensor: modules[backend](tensor), _fake_quantize_in_torch),
        "FakeQuantize and its gradient": (
            lambda backend, tensor: _run_training_step(modules[backend], tensor),
            functools.partial(_run_training_step, _fake_quantize_in_torch),
        ),
    }
    run_op, run_peer = calls[op]
    inputs = gp.quantize(values, QUANTIZATION).codes if op == "dequantize" else values
    implementations = ImplementationList(target, run_op, [inputs], capturable="gradient" not in op)
    implementations.add_peer(
        "torch", lambda: run_peer, _make_tolerant_verifier(implementations.expected)
    )
    return implementations.build_case(name)


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    for op in ("quantize", "dequantize", "FakeQuantize", "FakeQuantize and its gradient"):
        for label, shape in SHAPES.items():
            name = f"{op}, {label}"
            yield name, functools.partial(create_quantize_case, target, name, op, shape)


def _run_command(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(list(map(str, arguments)))
    return printed.getvalue()


def _make_output_verifier(words: str) -> Callable[[str], None]:
    def verify(printed: str) -> None:
        if words not in printed:
            raise AssertionError(f"it printed {printed!r}")

    return verify


def create_verify_case(
    name: str, directory: Path, preset: str, shuffled: bool, **changes: Any
) -> Case:
    """A device with another config, or with one that takes the points in another order."""
    config, directory = gp.load_config(preset), directory / name
    points = simulate.cloud(POINTS, config.columns)
    directory.mkdir()
    np.save(directory / "frame.npy", points)
    taken = np.random.default_rng(0).permutation(points) if shuffled else points
    out = gp.voxelize(taken, config.replace(**changes))
    for tensor, array in out.arrays().items():
        np.save(directory / tensor, array)
    arguments = "verify", directory / "frame.npy", "--config", preset, "--dump", directory
    implementation = Implementation(
        "gpu-prep", lambda _: _run_command(*arguments), _make_output_verifier("REPRODUCED WITH")
    )
    return Case(name, [implementation], points.nbytes + 2 * out.features.nbytes)


def create_export_case(name: str, directory: Path, preset: str) -> Case:
    """Beside writing as many bytes to as many files, which is its floor."""
    config = gp.load_config(preset, dtype="float32", quantization=None)
    points, scans, out = (
        simulate.cloud(POINTS, config.columns),
        directory / name,
        directory / "exported",
    )
    scans.mkdir()
    for frame in range(FRAMES):
        np.save(scans / str(frame), points)
    features = gp.voxelize(points, config).features

    def only_write(_: int) -> str:
        out.mkdir(exist_ok=True)
        for frame in range(FRAMES):
            (out / str(frame)).write_bytes(features.data)
        return f"{len(list(out.glob('[0-9]*')))} frames"

    arguments = "export", scans, "--config", preset, "--out", out
    runs = {"gpu-prep": lambda _: _run_command(*arguments), "writing alone": only_write}
    clear = functools.partial(shutil.rmtree, out, ignore_errors=True)
    done = _make_output_verifier(f"{FRAMES} frames")
    contenders = [Implementation(label, run, done, reset=clear) for label, run in runs.items()]
    return Case(name, contenders, FRAMES * (points.nbytes + features.nbytes))


def list_commands(directory: Path) -> Iterator[tuple[str, functools.partial[Case]]]:
    """For the CPU benchmark. They run in this process, so Python's start is not counted."""
    for name, preset, shuffled, quantization in (
        ("verify, another scale", "horizon-centerpoint", False, {"scale": 0.0091}),
        ("verify, atomics and another multiplier", "sima-pointpillars", True, {"multiplier": 2.5}),
    ):
        settings = name, directory, preset, shuffled
        yield name, functools.partial(create_verify_case, *settings, quantization=quantization)
    name = f"export, {FRAMES} frames"
    yield name, functools.partial(create_export_case, name, directory, "horizon-centerpoint")
