"""The pillar encoder against a voxelizer and the padded network, alone and as whole jobs."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import gpu_prep as gp
from bench.implementations import Target
from bench.peers import libraries, plain_torch
from bench.peers.padded_network import PaddedNetwork
from gpu_prep.tools.timing import contenders
from gpu_prep.tools.timing.measure import (
    Case,
    Implementation,
    count_result_bytes,
    make_graph_replay,
)
from testkit import workloads

PRESETS = "centerpoint-nuscenes", "pointpillars-kitti"


class EncoderBenchmark:
    """Implementations that each run a copy of one network, in inference or for a training step."""

    def __init__(self, target: Target, preset: str, channels: tuple[int, ...], train: bool) -> None:
        self.config, self.cloud = gp.load_config(preset), workloads.load_cloud(preset)
        if not target.full_size:
            self.config = self.config.replace(voxel_size=(12.8, 12.8, self.config.voxel_size[2]))
            self.cloud = self.cloud[:100]
        self.target, self.channels, self.train = target, channels, train
        self.layers = self.create_encoder().pfn_layers
        self.implementations: list[Implementation] = []
        self.gradient: Tensor | None = None
        self.expected: list[Tensor] = []

    def create_encoder(self, canvas: str | None = None) -> gp.nn.PillarEncoder:
        torch.manual_seed(0)
        config = self.config.replace(encoding="decorate")
        return gp.nn.PillarEncoder(config, self.channels, False, canvas, self.target.backend)

    def create_step(self, module: nn.Module, forward: Callable[..., Tensor]) -> Callable[..., Any]:
        module.to(self.target.device).train(self.train)
        weights = [p for name, p in sorted(module.named_parameters()) if "linear" in name]

        def train(*inputs: Tensor) -> list[Tensor]:
            module.zero_grad()
            out = forward(*inputs)
            if self.gradient is None:
                self.gradient = torch.rand_like(out)
            out.backward(self.gradient)
            return [out.detach(), *(weight.grad for weight in weights)]  # type: ignore[list-item]

        return train if self.train else torch.no_grad()(lambda *inputs: [forward(*inputs)])

    def verify(self, actual: list[Tensor]) -> None:
        """The first result is the expected one. Ties in a maximum move gradients."""
        self.expected = self.expected or [tensor.clone() for tensor in actual]
        for expected, tensor in zip(self.expected, actual, strict=True):
            if (expected - tensor).norm() > 5e-3 * expected.norm():
                raise AssertionError("the result differs from the encoder's")

    def add_implementation(
        self, name: str, op: Callable[..., Any], copies: list[list[Any]]
    ) -> None:
        device = self.target.device
        on_cpu = contenders.make_cpu_implementation(name, op, copies, self.verify)
        on_gpu = Implementation(name, contenders.bind_copies(copies, op), self.verify, device)
        self.implementations.append(on_cpu if device == "cpu" else on_gpu)

    def copy_inputs(self, *arrays: Any) -> list[list[Any]]:
        return contenders.make_rotating_copies(
            arrays, lambda a: torch.from_numpy(a).to(self.target.device)
        )


def _create_voxelizer(config: gp.VoxelConfig, device: str) -> Callable[..., Any]:
    """spconv on the CPU. On a GPU its order varies, so the ordered one in plain torch stands in."""
    if device == "cpu":
        try:
            return libraries.make_spconv_voxelizer(config)
        except ImportError:
            pass
    return plain_torch.make_sort_voxelizer(config, device)


def create_points_case(
    target: Target,
    name: str,
    preset: str,
    channels: tuple[int, ...] = (64,),
    train: bool = False,
    canvas: str | None = None,
    compiled: bool = False,
) -> Case:
    benchmark = EncoderBenchmark(target, preset, channels, train)
    clouds, encoder = benchmark.copy_inputs(benchmark.cloud), benchmark.create_encoder(canvas)
    forward = encoder if canvas else lambda cloud: encoder(cloud).features
    benchmark.add_implementation("gpu-prep", benchmark.create_step(encoder, forward), clouds)
    if target.device != "cpu" and canvas and not train:
        graphed = benchmark.create_encoder(canvas)
        run = make_graph_replay(
            contenders.bind_copies(clouds, benchmark.create_step(graphed, graphed)), len(clouds)
        )
        benchmark.implementations.append(
            Implementation("gpu graph replay", run, benchmark.verify, target.device)
        )
    voxelize = _create_voxelizer(benchmark.config, target.device)

    def run_padded(network: Callable[..., Tensor], cloud: Tensor) -> Tensor:
        voxels, cells, sizes = voxelize(cloud)
        pillars = network(voxels, cells, sizes)
        if canvas is None:
            return pillars
        cells = nn.functional.pad(cells, (1, 0))
        return plain_torch.scatter(pillars, cells, benchmark.config.canvas_size, canvas)

    for label in ("padded network", "torch.compile")[: 1 + (compiled and target.full_size)]:
        peer = PaddedNetwork(benchmark.layers, benchmark.config)
        network = torch.compile(peer) if label == "torch.compile" else peer
        benchmark.add_implementation(
            label, benchmark.create_step(peer, functools.partial(run_padded, network)), clouds
        )
    return Case(
        name,
        benchmark.implementations,
        count_result_bytes(benchmark.cloud, benchmark.implementations[0].run(0)),
    )


def create_drop_in_case(target: Target, name: str, preset: str, train: bool) -> Case:
    """Both are given padded voxels, as inside a framework."""
    benchmark = EncoderBenchmark(target, preset, (64,), train)
    config, voxels = benchmark.config, gp.voxelize(benchmark.cloud, benchmark.config)
    grid: dict[str, Any] = {
        key: getattr(config, key) for key in ("voxel_size", "point_cloud_range")
    }
    encoder = gp.compat.PillarFeatureNet(len(config.columns), legacy=False, **grid)
    encoder.pfn_layers = copy.deepcopy(benchmark.layers)
    peer = PaddedNetwork(benchmark.layers, config)
    inputs = benchmark.copy_inputs(voxels.features, voxels.coordinates, voxels.num_points)
    benchmark.add_implementation(
        "gpu-prep",
        benchmark.create_step(encoder, lambda v, cells, sizes: encoder(v, sizes, cells)),
        inputs,
    )
    benchmark.add_implementation("padded network", benchmark.create_step(peer, peer), inputs)
    return Case(
        name,
        benchmark.implementations,
        count_result_bytes(inputs[0], benchmark.implementations[0].run(0)),
    )


def list_jobs(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    for preset, train in itertools.product(PRESETS, (False, True)):
        name = f"job: {'training step' if train else 'inference'}, points to canvas, {preset}"
        yield (
            name,
            functools.partial(create_points_case, target, name, preset, (64,), train, "nchw"),
        )


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    for preset, train in itertools.product(PRESETS, (False, True)):
        suffix = f"{'training' if train else 'inference'}, {preset}"
        name = f"encoder, one layer, {suffix}"
        yield (
            name,
            functools.partial(create_points_case, target, name, preset, train=train, compiled=True),
        )
        name = f"encoder, two layers, {suffix}"
        yield name, functools.partial(create_points_case, target, name, preset, (64, 64), train)
        name = f"encoder, drop-in, {suffix}"
        yield name, functools.partial(create_drop_in_case, target, name, preset, train)
