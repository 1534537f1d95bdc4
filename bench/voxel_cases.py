"""Voxelize against its peers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from bench.implementations import ImplementationList, Target
from bench.peers import libraries, plain_torch, raw_kernels
from gpu_prep.config.encodings import ENCODINGS
from gpu_prep.core.checks import DTYPES
from gpu_prep.tools.timing import contenders
from gpu_prep.tools.timing.measure import Case, make_byte_verifier
from testkit import workloads

PRESETS = [name for name in gp.presets() if isinstance(gp.load_config(name), gp.VoxelConfig)]
SIZES = (20_000, 120_000, 300_000, 3_000_000)
HORIZON_PILLARS = (6_452, 11_894, 24_579, 40_000)
RAW = {"bounds": "cell", "overflow": "drop", "encoding": "raw", "dtype": "float32"}
RAW_PACKED: dict[str, Any] = RAW | {"quantization": None, "layout": "packed", "max_points": None}


def _make_cell_verifier(expected: gp.Voxels, flipped: bool = False) -> Callable[[Any], None]:
    """For unordered peers: the same cells and sizes, but for a few points on cell edges."""

    def make_cell_set(cells: torch.Tensor, sizes: torch.Tensor) -> set[tuple[int, ...]]:
        return set(map(tuple, torch.column_stack([cells, sizes])[sizes > 0].tolist()))

    def verify(result: Any) -> None:
        expected_cells = make_cell_set(expected.coordinates[:, 1:], expected.num_points)
        actual_cells = make_cell_set(result[1].flip(1) if flipped else result[1], result[2])
        is_capped = expected.dropped[0, 2] > 0  # then a peer may keep other voxels, or all of them
        if len(actual_cells) < 0.99 * len(expected_cells) or (
            not is_capped and len(expected_cells - actual_cells) > 0.03 * len(expected_cells)
        ):
            raise AssertionError("the peer's voxels differ from the CPU reference")

    return verify


def create_voxelize_case(
    target: Target,
    name: str,
    config: gp.VoxelConfig,
    make_cloud: Callable[[], np.ndarray],
    batch: int = 1,
    peers: bool = True,
    interfaces: bool = False,
) -> Case:
    """Peers get the same grid, but do no encoding."""
    cloud = make_cloud()
    if not target.full_size:
        cloud, config, batch = cloud[:200], config.replace(max_voxels=64), min(batch, 2)
    clouds = [cloud[: len(cloud) - 3 * b] for b in range(batch)]  # a ragged batch

    def op(backend: str, *inputs: Any) -> gp.Voxels:
        return gp.voxelize(inputs, config, backend=backend)

    implementations = ImplementationList(
        target, op, clouds, capturable=not config.spec.packed and batch == 1
    )
    if batch > 1:
        implementations.add_two_cores()
        implementations.add_two_processes()
        if target.device != "cpu" and not config.spec.packed:
            stacked = np.stack([cloud] * batch)
            call = functools.partial(gp.voxelize, config=config)
            implementations.list += contenders.make_gpu_implementations(
                call, [stacked], make_byte_verifier(call(stacked)), True
            )[2:]
    if interfaces and target.backend == "cpu":
        arrays, collate = (
            contenders.make_rotating_copies(clouds, np.asarray),
            gp.VoxelCollate(config),
        )
        for label, call_with in (
            ("NumPy", implementations.op),
            ("collate", lambda *inputs: collate(inputs)),
        ):
            implementations.list.append(
                contenders.make_cpu_implementation(label, call_with, arrays, implementations.verify)
            )
    if peers:
        _add_peers(implementations, config.replace(**RAW_PACKED), clouds)
    return implementations.build_case(name)


def _add_peers(
    implementations: ImplementationList, config: gp.VoxelConfig, clouds: list[np.ndarray]
) -> None:
    device, raw = (
        implementations.target.device,
        gp.voxelize(list(map(torch.from_numpy, clouds)), config),
    )
    exact = make_byte_verifier([raw.features, raw.coordinates[:, 1:], raw.num_points])
    if device == "cpu":
        implementations.add_peer("spconv", lambda: libraries.make_spconv_voxelizer(config), exact)
    if len(clouds) > 1 or implementations.target.backend == "cpu":
        return
    implementations.add_peer(
        "torch sort", lambda: plain_torch.make_sort_voxelizer(config, device), exact
    )
    if device == "cpu":
        return
    unordered = _make_cell_verifier(raw)
    implementations.add_peer(
        "spconv", lambda: libraries.make_spconv_voxelizer(config, device), unordered
    )
    if config.grid[2] == 1:  # both keep a table the size of the grid
        atomic = functools.partial(raw_kernels.make_atomic_voxelizer, config)
        implementations.add_peer("atomic kernel, graph", atomic, unordered, graph=True)
        if len(config.columns) == 4:
            implementations.add_peer(
                "conch",
                lambda: libraries.make_conch_voxelizer(config),
                _make_cell_verifier(raw, True),
            )


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    def make_entry(
        name: str, *arguments: Any, **options: Any
    ) -> tuple[str, functools.partial[Case]]:
        return name, functools.partial(create_voxelize_case, target, name, *arguments, **options)

    def make_real_loader(preset: str, order: str = "scan") -> Callable[[], np.ndarray]:
        return lambda: workloads.reorder_points(workloads.load_cloud(preset), order)

    def make_simulated_loader(size: int, order: str) -> Callable[[], np.ndarray]:
        size = size if target.full_size else 200
        return lambda: workloads.reorder_points(
            workloads.simulate_cloud(size, horizon.columns), order
        )

    horizon, pillars = map(gp.load_config, ("horizon-centerpoint", "centerpoint-nuscenes"))
    yield make_entry(
        "horizon-centerpoint, 300,000 points", horizon, make_simulated_loader(300_000, "scan")
    )
    yield make_entry(
        "centerpoint-nuscenes, padded",
        pillars.replace(layout="padded"),
        make_simulated_loader(300_000, "scan"),
    )
    for preset, order in itertools.product(PRESETS, ("scan", "shuffled")):
        yield make_entry(
            f"preset {preset}, {order}", gp.load_config(preset), make_real_loader(preset, order)
        )
    for preset, batch in itertools.product(
        ("horizon-centerpoint", "centerpoint-nuscenes"), (1, 4, 16)
    ):
        name = f"batch of {batch}, {preset}"
        yield make_entry(
            name, gp.load_config(preset), make_real_loader(preset), batch, interfaces=True
        )
    for count in HORIZON_PILLARS:
        cloud = functools.partial(workloads.make_pillar_cloud, count)
        yield make_entry(f"{count:,} pillars", horizon, cloud, peers=False)
    for preset in ("centerpoint-nuscenes", "voxelnet-nuscenes"):
        for size, order in itertools.product(SIZES, ("scan", "shuffled", "one cell")):
            yield make_entry(
                f"size {size:,}, {order}, {preset}",
                gp.load_config(preset),
                make_simulated_loader(size, order),
            )
    for encoding, dtype in itertools.product(ENCODINGS, DTYPES):
        quantization = {"scale": 0.41} if dtype == "int8" else None
        config = pillars.replace(
            encoding=encoding, dtype=dtype, quantization=quantization, intensity_range=(0, 255)
        )
        yield make_entry(
            f"encoding {encoding}, {dtype}",
            config,
            make_real_loader("centerpoint-nuscenes"),
            peers=False,
        )
