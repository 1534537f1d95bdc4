"""The ops as plain torch operations that export to standard ONNX, opset 18 or later."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpu_prep.bev_plan.plan import BevPlan, extract_cell_lists
from gpu_prep.core.arrays import Array
from gpu_prep.core.internals import get_private_api
from gpu_prep.core.specs import Conversion, PoolSpec, ScatterSpec

BUCKET_POINTS = 2**17  # bounds each intermediate tensor of the pool


def convert_values(values: Tensor, conversion: Conversion) -> Array:
    """float32 to an output type."""
    if conversion.dtype != "int8":
        return values.to(getattr(torch, conversion.dtype))
    scaled = values / conversion.factor if conversion.divide else values * conversion.factor
    scaled = torch.where(scaled.isnan(), 0.0, scaled)
    toward_zero = torch.where(scaled < 0, scaled.ceil(), scaled.floor())
    rounded = (scaled.round(), toward_zero, scaled.ceil(), scaled.floor())[conversion.rounding]
    return (rounded + conversion.zero_point).clamp(-128, 127).to(torch.int8)


def dequantize(
    codes: Array, scales: Sequence[float], zero_points: Sequence[int], axis: int, dtype: str
) -> Array:
    shape = [-1] + [1] * (codes.ndim - axis - 1) if len(scales) > 1 else []
    scale, zero_point = (
        torch.tensor(numbers, dtype=torch.float32, device=codes.device).reshape(shape)
        for numbers in (scales, zero_points)
    )
    return ((codes.float() - zero_point) * scale).to(getattr(torch, dtype))


def fake_quantize(values: Tensor, conversion: Conversion, step: float) -> Array:
    # ONNX's QuantizeLinear, which toolchains look for, divides and rounds to nearest even.
    divides = conversion.divide or step * conversion.factor == 1
    if divides and conversion.rounding == 0:
        settings = step, conversion.zero_point, -128, 127
        result = torch.fake_quantize_per_tensor_affine(values.float(), *settings)
    else:
        codes = convert_values(values.float(), conversion)
        result = dequantize(codes, [step], [conversion.zero_point], 0, "float32")
    return result.to(values.dtype)


def scatter_pillars(
    features: Tensor, coordinates: Array, count: Array, spec: ScatterSpec, layout: str
) -> Array:
    """As the eager op with `check=False`: a graph cannot raise, so it leaves bad rows out."""
    rows, columns, fill = spec.height, spec.width, spec.fill
    if layout == "mla-tiled":
        raise ValueError("layout 'mla-tiled' has no ONNX form; export 'nhwc'")
    if count is not None:
        count = count.reshape(-1).long().clamp(min=0)
    clouds = (coordinates if count is None else count).shape[0]
    channels, fields = features.shape[-1], coordinates.shape[-1]
    groups = 1 if spec.packed else clouds
    coordinates = coordinates.reshape(groups, -1, fields).long()
    features = features.reshape(groups, -1, channels)[:, : coordinates.shape[1]]
    index = torch.arange(coordinates.shape[1], device=features.device)[None]
    if spec.packed:
        cloud = (index >= count.cumsum(0)[:, None]).long().sum(0, keepdim=True)
        valid = (cloud < clouds) & (coordinates[..., 0] == cloud)
    else:
        cloud = torch.arange(clouds, device=features.device)[:, None]
        valid = index >= 0 if count is None else index < count[:, None]
        if fields == 4:
            valid = valid & (coordinates[..., 0] == 0)
    y, x = coordinates[..., -2], coordinates[..., -1]
    valid = valid & (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
    if fields > 2:
        valid = valid & (coordinates[..., -3] == 0)

    # Each cell takes its highest row number, counted from 1; row 0 is the fill.
    cells = clouds * rows * columns
    cell = torch.where(valid, (cloud * rows + y) * columns + x, cells).reshape(-1)
    numbers = torch.arange(cell.shape[0], device=cell.device) + 1
    last = cell.new_zeros(cells + 1).scatter_reduce(0, cell, numbers, "amax")[:cells]
    table = torch.cat([features.new_full((1, channels), fill), features.reshape(-1, channels)])
    canvas = table.index_select(0, last).reshape(clouds, rows, columns, channels)
    return canvas.permute(0, 3, 1, 2) if layout == "nchw" else canvas


def pool_features(
    depth: Tensor, context: Tensor, plan: BevPlan, spec: PoolSpec, axes: str
) -> Tensor:
    """Cells of similar length are padded and summed together; a cumulative sum keeps plan order."""
    shape = plan.shape
    if plan.samples != 1:
        raise ValueError(f"only a plan of one sample can be exported, got {plan.samples}")
    with get_private_api("real tensors")():
        buckets, row_of_cell = _bucket_cells(plan)
    integer = spec.dtype == "int8"

    def pad_pixels(values: Tensor, zero_point: int) -> Tensor:
        """[B, pixels + 1, K], where the padding reads the last row, of zeros."""
        values = values if axes == "hwc" else values.movedim(values.ndim - 3, values.ndim - 1)
        values = values.long() - zero_point if integer else values.float()
        return pad(values.reshape(-1, shape.pixels, values.shape[-1]), (0, 0, 0, 1))

    weights = pad_pixels(depth, spec.depth_zero_point).flatten(1)
    rows = pad_pixels(context, spec.context_zero_point)
    sums = [rows[:, shape.pixels :]]
    for points in buckets:
        flat = torch.tensor(points.ravel(), device=rows.device)
        pixels = torch.tensor(points.ravel() // shape.depths, device=rows.device)
        products = weights.index_select(1, flat)[..., None] * rows.index_select(1, pixels)
        sums.append(products.reshape(-1, *points.shape, rows.shape[2]).cumsum(2)[:, :, -1])
    bev = torch.cat(sums, 1).index_select(1, torch.tensor(row_of_cell, device=rows.device))
    channels, (height, width) = shape.nz * rows.shape[2], spec.output_size
    bev = bev.float().reshape(-1, height, width, channels).permute(0, 3, 1, 2)
    return convert_values(bev, spec.conversion)


def _bucket_cells(plan: BevPlan) -> tuple[list[np.ndarray], np.ndarray]:
    """Arrays of [cells, length] depth indices; and each output cell's row, 0 for an empty one."""
    shape, (cells, entries) = plan.shape, extract_cell_lists(plan, 0)
    points = (entries >> shape.depth_bits) * shape.depths + entries % (1 << shape.depth_bits)
    lengths = np.bincount(cells, minlength=shape.cells)
    starts, used = np.cumsum(lengths) - lengths, np.flatnonzero(lengths)
    # Every cell gets at least one zero of padding, which makes a sum of -0.0 the contract's +0.0.
    padded = np.exp2(np.ceil(np.log2(lengths[used] + 1))).astype(np.int64)
    buckets, row_of_cell, row = [], np.zeros(shape.cells, np.int64), 1
    for length in np.unique(padded).tolist():
        similar, step = used[padded == length], max(BUCKET_POINTS // length, 1)
        for members in np.split(similar, range(step, len(similar), step)):
            index = np.minimum(starts[members, None] + np.arange(length), len(points) - 1)
            real = np.arange(length) < lengths[members, None]
            buckets.append(np.where(real, points[index], shape.points).astype(np.int32))
            row_of_cell[members] = row + np.arange(len(members))
            row += len(members)
    grid = row_of_cell.reshape(shape[4:])
    return buckets, (grid.swapaxes(0, 1) if plan.order == "yx" else grid).ravel()
