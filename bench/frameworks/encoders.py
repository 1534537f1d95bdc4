"""The pillar networks' drop-ins against the frameworks' own classes, in float32.

python -m bench.frameworks.encoders NAME PATH. Each class runs from its source file, and only
torch_scatter and the move to a GPU are stood in for.
"""

import argparse
import ast
import copy
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import gpu_prep as gp
from bench.peers.padded_network import PaddedNetwork
from gpu_prep import compat
from testkit import workloads

Pair = tuple[
    str, nn.Module, nn.Module, Callable[..., Tensor]
]  # original, drop_in, and a caller for either

CONFIG = gp.load_config("centerpoint-nuscenes", max_voxels=1500)
GRID = {"voxel_size": CONFIG.voxel_size, "point_cloud_range": CONFIG.point_cloud_range}
WIDTHS = [64], [64, 64]
TOLERANCE = 1e-4  # of each tensor's norm


def _load_definitions(directory: Path, *files: str, **names: Any) -> Any:
    """Execute the files' definitions, without decorators or imports other than torch and typing."""
    for file in files:
        tree = ast.parse((directory / file).read_text())
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                node.decorator_list = []
        tree.body = [
            node
            for node in tree.body
            if isinstance(node, ast.ClassDef | ast.FunctionDef)
            or ast.unparse(node).startswith(("import torch", "from torch", "from typing"))
        ]
        exec(compile(tree, directory / file, "exec"), names)
    return SimpleNamespace(**names)


def _scatter_rows(rows: Tensor, index: Tensor, kind: str) -> Tensor:
    out = rows.new_zeros(int(index.max()) + 1, rows.shape[1])
    return out.scatter_reduce(0, index[:, None].expand_as(rows), rows, kind, include_self=False)


def _call_on_voxels(module: nn.Module, points: Tensor, voxels: Tensor, *rest: Tensor) -> Tensor:
    return module(voxels, *rest)


def _build_openpcdet_pairs(path: Path) -> Iterator[Pair]:
    torch_scatter = SimpleNamespace(
        scatter_max=lambda rows, index, dim: [_scatter_rows(rows, index, "amax")],
        scatter_mean=lambda rows, index, dim: _scatter_rows(rows, index, "mean"),
    )
    files = "vfe_template.py", "pillar_vfe.py", "dynamic_pillar_vfe.py"
    framework = _load_definitions(
        path / "pcdet/models/backbones_3d/vfe", *files, torch_scatter=torch_scatter
    )

    def call(module: nn.Module, *inputs: Tensor) -> Tensor:
        keys = "points", "voxels", "voxel_num_points", "voxel_coords"
        out = module(
            {key: value.to(inputs[1].dtype) for key, value in zip(keys, inputs, strict=True)}
        )
        return torch.cat([out["pillar_features"], out["voxel_coords"]], 1)

    for name, widths, norm in itertools.product(("PillarVFE", "DynamicPillarVFE"), WIDTHS, (1, 0)):
        settings = SimpleNamespace(
            USE_NORM=norm, WITH_DISTANCE=False, USE_ABSLOTE_XYZ=True, NUM_FILTERS=widths
        )
        with mock.patch.object(Tensor, "cuda", lambda tensor: tensor):
            original, drop_in = (
                getattr(namespace, name)(settings, 5, grid_size=CONFIG.grid, **GRID)
                for namespace in (framework, compat)
            )
        yield f"{name} {widths}, USE_NORM={bool(norm)}", original, drop_in, call
        if name == "PillarVFE" and norm:
            padded_network = PaddedNetwork(drop_in.pfn_layers, CONFIG)  # type: ignore[arg-type]

            def call_either(module: nn.Module, *inputs: Tensor) -> Tensor:
                if isinstance(module, PaddedNetwork):
                    return module(inputs[1], inputs[3], inputs[2])
                return call(module, *inputs)[:, :-4]

            yield f"the benchmark's padded network {widths}", original, padded_network, call_either


def _build_mmdet3d_pairs(path: Path) -> Iterator[Pair]:
    from mmcv.cnn import build_norm_layer
    from mmengine.registry import MODELS

    files = (f"voxel_encoders/{name}.py" for name in ("utils", "pillar_encoder", "voxel_encoder"))
    imports = {"build_norm_layer": build_norm_layer, "DynamicScatter": mock.Mock()}
    framework = _load_definitions(path / "mmdet3d/models", "layers/norm.py", *files, **imports)
    MODELS.register_module("naiveSyncBN1d", force=True, module=framework.NaiveSyncBatchNorm1d)
    kinds = [("PillarFeatureNet", {"legacy": legacy}) for legacy in (True, False)]
    kinds.append(("HardVFE", {"with_cluster_center": True, "with_voxel_center": True}))
    for (name, class_options), widths, norm in itertools.product(
        kinds, WIDTHS, ("BN1d", "naiveSyncBN1d")
    ):
        options = class_options | GRID | {"norm_cfg": {"type": norm, "eps": 1e-3, "momentum": 0.01}}
        original, drop_in = (
            getattr(namespace, name)(5, widths, **options) for namespace in (framework, compat)
        )
        yield f"{name} {widths}, {norm}, {class_options}", original, drop_in, _call_on_voxels


def _build_centerpoint_pairs(path: Path) -> Iterator[Pair]:
    files = "utils/misc.py", "utils/norm.py", "readers/pillar_encoder.py"
    norms = {"BN1d": ("bn1d", nn.BatchNorm1d)}
    framework = _load_definitions(path / "det3d/models", *files, norm_cfg=norms)
    for widths, virtual in itertools.product(WIDTHS, (False, True)):
        arguments = 5, widths, False, *GRID.values(), None, virtual
        original = framework.PillarFeatureNet(*arguments)
        drop_in = compat.CenterPointPillarFeatureNet(*arguments)  # type: ignore[arg-type]
        yield f"PillarFeatureNet {widths}, virtual={virtual}", original, drop_in, _call_on_voxels


PAIRS = {
    "openpcdet": _build_openpcdet_pairs,
    "mmdet3d": _build_mmdet3d_pairs,
    "centerpoint": _build_centerpoint_pairs,
}


def _run_step(module: nn.Module, call: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The output, then each gradient and buffer. Some originals write to their inputs."""
    dtype = next(module.parameters()).dtype
    module.zero_grad()
    out = call(module, *(t.to(dtype, copy=True) if t.is_floating_point() else t for t in inputs))
    (out * (torch.arange(out.numel()).view(out.shape) % 7 - 2)).sum().backward()
    gradients = [parameter.grad for parameter in module.parameters()]
    return [tensor.detach().double() for tensor in (out, *gradients, *module.buffers())]  # type: ignore[union-attr]


def compare_encoders(framework: str, path: Path) -> None:
    """Print each drop-in's largest difference, and raise if one exceeds TOLERANCE."""
    cloud = torch.from_numpy(workloads.load_cloud("centerpoint-nuscenes").copy())
    cloud[::5, 3] = -1  # CenterPoint's flag for a virtual point
    clouds = [cloud[:9000], cloud[-6000:]]
    voxels = gp.voxelize(clouds, CONFIG)
    points = torch.cat([nn.functional.pad(c, (1, 0), value=b) for b, c in enumerate(clouds)])
    inputs = [points, voxels.features, voxels.num_points, voxels.coordinates]
    torch.manual_seed(0)
    for name, original, drop_in, call in PAIRS[framework](path):
        if [*original.state_dict()] != [*drop_in.state_dict()]:
            raise AssertionError(f"{name}: the state dicts' keys or their order differ")
        drop_in.load_state_dict(original.state_dict())
        original, max_error = copy.deepcopy(original), 0.0
        for training in (True, True, False):
            results = (
                _run_step(module.train(training), call, inputs) for module in (original, drop_in)
            )
            for expected, actual in zip(*results, strict=True):
                max_error = max(max_error, float((actual - expected).norm() / expected.norm()))
        print(f"{name}: outputs, gradients and running statistics within {max_error:.0e}")
        if not max_error < TOLERANCE:
            raise AssertionError(f"{name} differs from its original by {max_error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=PAIRS)
    parser.add_argument("path", type=Path, help="its checkout")
    compare_encoders(**vars(parser.parse_args()))
