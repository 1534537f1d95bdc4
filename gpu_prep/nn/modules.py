"""The ops as modules. None has parameters or buffers, so checkpoints load unchanged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.config.bev_view import BevView
from gpu_prep.config.quantization import Quantization
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.quantized import ExportedQuantized, Quantized
from gpu_prep.ops.bev_plan import bev_pool_plan
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.ops.quantize import fake_quantize, validate_quantization
from gpu_prep.ops.scatter import pillar_scatter
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import Voxels

Counts = int | Sequence[int] | Tensor
Features = Tensor | Quantized[Tensor]


class Voxelize(nn.Module):
    """`voxelize` with a fixed config."""

    def __init__(self, config: VoxelConfig, backend: str | None = None) -> None:
        super().__init__()
        self.config, self.backend = config, backend

    def forward(
        self, points: Tensor | Sequence[Tensor], point_count: Counts | None = None
    ) -> Voxels[Tensor]:
        return voxelize(points, self.config, point_count, self.backend)


class PillarScatter(nn.Module):
    """`options` are those of `pillar_scatter`."""

    def __init__(self, rows: int, columns: int, **options: object) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns
        self.options: dict[str, Any] = options

    def forward(
        self, features: Features, coordinates: Tensor, count: Counts | None = None
    ) -> Features:
        size = self.rows, self.columns
        return _to_exportable(pillar_scatter(features, coordinates, count, *size, **self.options))


class BevPoolPlan(nn.Module):
    """`options` are those of `bev_pool_plan`."""

    def __init__(self, view: BevView, **options: object) -> None:
        super().__init__()
        self.view = view
        self.options: dict[str, Any] = options

    def forward(
        self,
        camera2lidar: Tensor,
        camera_intrinsics: Tensor,
        img_aug_matrix: Tensor,
        lidar_aug_matrix: Tensor,
    ) -> BevPlan:
        matrices = camera2lidar, camera_intrinsics, img_aug_matrix, lidar_aug_matrix
        return bev_pool_plan(*matrices, self.view, **self.options)


class BevPool(nn.Module):
    """With a fixed `plan`, or one passed to each call. `options` are those of `bev_pool`."""

    def __init__(self, plan: BevPlan | None = None, **options: object) -> None:
        super().__init__()
        self.plan = plan
        self.options: dict[str, Any] = options

    def forward(self, depth: Features, context: Features, plan: BevPlan | None = None) -> Features:
        plan = self.plan if plan is None else plan
        if plan is None:
            raise ValueError("BevPool needs a plan, in its constructor or in the call")
        return _to_exportable(bev_pool(depth, context, plan, **self.options))


class FakeQuantize(nn.Module):
    """`dequantize(quantize(values))` in one pass, so that training sees what the chip will.

    The gradient passes straight through, except where a value saturates or is NaN; there it is 0.
    The result keeps the type of float32, float16 and bfloat16 values, so a 16-bit one is rounded
    once more.

    Args:
        quantization: the device's, such as `config.quantization`.
        backend: "cpu" or "triton". By default, the one for the data's device.
    """

    def __init__(self, quantization: Quantization, backend: str | None = None) -> None:
        super().__init__()
        self.quantization, self.backend = validate_quantization(quantization), backend

    def forward(self, values: Tensor) -> Tensor:
        return fake_quantize(values, self.quantization, self.backend)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.quantization.to_dict().items())


def _to_exportable(result: Features) -> Features:
    """An ONNX graph's outputs are tensors, so a `Quantized` result is exported as its codes."""
    is_exported = isinstance(result, Quantized) and torch.onnx.is_in_onnx_export()
    return ExportedQuantized.from_quantized(result) if is_exported else result  # type: ignore[arg-type]
