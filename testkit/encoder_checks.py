"""Calls that between them run every kernel of the pillar encoder."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import gpu_prep as gp
from testkit import workloads
from testkit.check import Check, OpWithInputs

TRAINING_TOLERANCE = 1e-3  # of a tensor's norm; a near tie in a maximum can move a gradient


def _prepare_layers(
    config: gp.VoxelConfig, widths: tuple[int, ...], options: dict[str, Any], points: int
) -> OpWithInputs:
    encode: Any = gp.encode_canvas if "layout" in options else gp.encode_pillars

    def op(backend: str, cloud: torch.Tensor, *arrays: torch.Tensor) -> Any:
        # Only a single layer's gradients have the same bytes on every device.
        leaves = [array.detach().requires_grad_(len(widths) == 1) for array in arrays]
        layers = list(zip(leaves[::2], leaves[1::2], strict=True))
        result = encode([cloud, cloud[::3]], config, layers, backend=backend, **options)
        result = getattr(result, "features", result)
        if not result.requires_grad:
            return result
        return result.detach(), *torch.autograd.grad(result, leaves, result.detach())

    layers = workloads.make_layers(config.channels, widths)
    return op, [workloads.simulate_cloud(points, config.columns), *itertools.chain(*layers)]


def _prepare_voxels(config: gp.VoxelConfig, points: int) -> OpWithInputs:
    config = config.replace(max_points_per_voxel=64)
    cloud = workloads.simulate_cloud(points, config.columns)
    voxels = gp.voxelize(cloud, config.replace(encoding="raw"))
    encoder = gp.nn.PillarEncoder(config.replace(dtype="float16")).eval().requires_grad_(False)

    def op(backend: str, *arrays: torch.Tensor) -> Any:
        module = copy.deepcopy(encoder).to(arrays[0].device)
        module.backend = backend
        return module(voxels.with_arrays(arrays)).features

    return op, list(voxels.arrays().values())


def _prepare_training(config: gp.VoxelConfig, points: int) -> OpWithInputs:
    """Training has no equal bytes, so the op compares itself with the CPU and returns a flag."""
    cloud = workloads.simulate_cloud(points, config.columns)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = gp.nn.PillarEncoder(config, (64, 64), canvas="nchw")

    def train(backend: str, points: torch.Tensor) -> list[torch.Tensor]:
        module = copy.deepcopy(encoder).to(points.device)
        module.backend = backend
        canvas = module(points)
        gradients = torch.autograd.grad(canvas, list(module.parameters()), canvas.detach().sqrt())
        return [tensor.detach().cpu().float() for tensor in (canvas, *gradients, *module.buffers())]

    expected = train("cpu", torch.from_numpy(cloud))

    def op(backend: str, points: torch.Tensor) -> Any:
        pairs = zip(train(backend, points), expected, strict=True)
        return torch.stack([(a - b).norm() <= TRAINING_TOLERANCE * b.norm() for a, b in pairs])

    return op, [cloud]


def list_checks(full_size: bool) -> Iterator[Check]:
    """As `kernel_checks.checks`."""
    coarse: dict[str, Any] = {} if full_size else {"voxel_size": (12.8, 12.8, 8), "max_voxels": 40}
    config = gp.load_config("centerpoint-nuscenes", encoding="decorate", **coarse)
    dynamic = {"dynamic": True, "dtype": "bfloat16"}
    for name, variant, widths, options in (
        ("to the canvas", config, (64,), {"layout": "nchw"}),
        ("two dynamic layers", config.replace(bounds="xy"), (32, 64), dynamic),
    ):
        prepare = functools.partial(_prepare_layers, variant, widths, options)  # type: ignore[arg-type]
        yield Check(f"encode {name}", prepare, waits="dynamic" in name)
    yield Check("encode pregrouped voxels", functools.partial(_prepare_voxels, config))
    yield Check("encoder training step", functools.partial(_prepare_training, config))
