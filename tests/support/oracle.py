"""The contract, written out literally and slowly. It shares no code with the package."""

import math

import ml_dtypes
import numpy as np

f32 = np.float32
DTYPES = {"float32": f32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "int8": np.int8}
QUIET_NAN = {"float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}
ROUND = {
    "nearest-even": np.rint,
    "toward-zero": np.trunc,
    "toward-positive": np.ceil,
    "toward-negative": np.floor,
}


@np.errstate(all="ignore")
def convert(values, dtype, quantization=None):
    if dtype == "int8":
        q = quantization
        scaled = values / f32(q.scale) if q.scale else values * f32(q.multiplier)
        codes = np.clip(ROUND[q.rounding](scaled).astype(float) + q.zero_point, -128, 127)
        return np.where(np.isnan(codes), q.zero_point, codes).astype(np.int8)
    result = values.astype(DTYPES[dtype])
    result.view(f"u{result.itemsize}")[np.isnan(values)] = QUIET_NAN[dtype]
    return result


def get_geometry(config):
    lo, hi = f32(config.point_cloud_range[:3]), f32(config.point_cloud_range[3:])
    size = f32(config.voxel_size)
    return lo, hi, size, [math.floor(float(cells) + 0.5) for cells in (hi - lo) / size]


@np.errstate(all="ignore")
def compute_cell(point, config):
    """(x, y, z), or None if the point is out of range."""
    lo, hi, size, grid = get_geometry(config)
    cell = np.floor((point[:3] - lo) / size)
    if config.bounds == "open":
        cell[2] = 0
        inside = all(lo < point[:3]) and all(point[:3] < hi) and all(cell < grid)
    else:
        if config.bounds == "xy":
            cell[2] = 0 if np.isfinite(point[2]) else -1
        inside = all(cell >= 0) and all(cell < grid)
    return tuple(int(index) for index in cell) if inside else None


def group(points, config):
    """Each voxel's cell and point indices, and the four drop counts."""
    m, t = config.max_voxels, config.max_points_per_voxel
    read = points[: config.max_points]
    dropped = [len(points) - len(read), 0, 0, 0]
    number, cells, members = {}, [], []
    for index, point in enumerate(read):
        cell = compute_cell(point, config)
        if cell is None:
            dropped[1] += 1
            continue
        new = cell not in number
        voxel = number.setdefault(cell, len(number))
        if voxel < m and new:
            cells.append(cell)
            members.append([])
        if voxel >= m:
            if config.overflow == "drop":
                dropped[2] += 1
                continue
            voxel = m - 1
            if new or config.overflow == "merge-dsp":
                cells[voxel] = cell
        if len(members[voxel]) < t:
            members[voxel].append(index)
        else:
            dropped[3] += 1
    return cells, members, dropped


def sum_in_order(rows):
    total = np.zeros(rows.shape[1], f32)
    for row in rows:
        total = total + row
    return total


@np.errstate(all="ignore")
def encode(rows, cell, config):
    lo, hi, size, _ = get_geometry(config)
    mean = sum_in_order(rows) / f32(len(rows))
    if config.encoding == "raw":
        return rows
    if config.encoding == "mean":
        return mean[None]
    rows = rows.copy()
    if config.encoding == "normalize":
        rows[:, :3] = (rows[:, :3] - lo) / (hi - lo)
        if rows.shape[1] > 3:
            low, high = f32(config.intensity_range)
            rows[:, 3] = (rows[:, 3] - low) / (high - low)
        return rows
    from_mean = rows[:, :3] - mean[:3]
    from_centre = rows[:, :3] - ((f32(cell) + f32(0.5)) * size + lo)
    if "-xy" in config.encoding:
        from_centre = from_centre[:, :2]
    if config.encoding.endswith("-legacy"):
        rows[:, : from_centre.shape[1]] = from_centre
    return np.hstack([rows, from_mean, from_centre])


def voxelize(clouds, config):
    """The five outputs, by name."""
    m, t, batch = config.max_voxels, config.max_points_per_voxel, len(clouds)
    extra = {"decorate": 6, "decorate-xy": 5}.get(config.encoding.removesuffix("-legacy"), 0)
    shape = batch, m, 1 if config.encoding == "mean" else t, len(config.columns) + extra
    values = np.zeros(shape, f32)
    zyx = np.zeros((batch, m, 3), np.int32)
    num_points = np.zeros((batch, m), np.int32)
    dropped = np.zeros((batch, 4), np.int32)
    for b, points in enumerate(clouds):
        cells, members, dropped[b] = group(points, config)
        for voxel, (cell, indices) in enumerate(zip(cells, members, strict=True)):
            rows = encode(points[indices], cell, config)
            values[b, voxel, : len(rows)] = rows
            zyx[b, voxel] = cell[::-1]
            num_points[b, voxel] = len(indices)
    used = num_points > 0
    if np.ndim(config.alignment) and config.layout in ("ctm", "cmt"):
        m_step, t_step = config.alignment
        values = np.pad(values, [(0, 0), (0, -m % m_step), (0, -t % t_step), (0, 0)])
    elif config.layout == "ctm":
        values = np.pad(values, [(0, 0), (0, -m % config.alignment), (0, 0), (0, 0)])
    if (config.encoding, config.dtype) != ("raw", "float32"):
        values = convert(values, config.dtype, config.quantization)
    features = values[:, :, 0] if config.encoding == "mean" else values

    if config.layout in ("packed", "flat"):
        coordinates = np.column_stack([np.nonzero(used)[0], zyx[used]])
        features, num_points = features[used], num_points[used]
        if config.layout == "flat" and config.encoding != "mean":
            features = features[np.arange(t) < num_points[:, None]]
    elif config.layout == "padded":
        coordinates = zyx if get_geometry(config)[3][2] > 1 else zyx[..., 1:]
    else:
        zyx[~used] = -1
        coordinates = np.pad(zyx, [(0, 0), (0, 0), (1, 0)])[:, None]
        features = features.transpose((0, 3, 2, 1) if config.layout == "ctm" else (0, 3, 1, 2))
    return {
        "features": features,
        "coordinates": coordinates.astype(np.int32),
        "num_points": num_points,
        "count": used.sum(axis=1, dtype=np.int32),
        "dropped": dropped,
    }


@np.errstate(all="ignore")
def compute_pillar_features(rows, layers):
    """One pillar's result, from its rows."""
    maxima = np.zeros(0, f32)
    for weight, bias in layers:
        inputs = np.hstack([rows, np.tile(maxima, (len(rows), 1))])
        total = np.tile(bias, (len(rows), 1))
        for k in [*range(rows.shape[1], inputs.shape[1]), *range(rows.shape[1])]:
            total = total + weight[:, k] * inputs[:, k, None]
        rows = np.where(total <= 0, f32(0), total)
        maxima = rows.max(axis=0)
    return maxima


def encode_pillars(clouds, config, layers, dynamic=False, dtype="float32", quantization=None):
    layout = "padded" if config.layout == "padded" else "packed"
    config = config.replace(layout=layout)
    if dynamic:
        point_count = max(1, *map(len, clouds))
        config = config.replace(
            max_voxels=point_count, max_points_per_voxel=point_count, overflow="drop"
        )
    out = voxelize(clouds, config)
    widened = out["features"].astype(f32)
    if config.quantization:
        widened = (widened - f32(config.quantization.zero_point)) * f32(config.quantization.step)
    features = np.zeros((*out["num_points"].shape, len(layers[-1][1])), f32)
    for pillar in map(tuple, np.argwhere(out["num_points"])):
        rows = widened[pillar][: out["num_points"][pillar] + (not dynamic)]
        features[pillar] = compute_pillar_features(rows, layers)
    return out | {"features": convert(features, dtype, quantization)}
