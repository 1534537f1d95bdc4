"""The contract for scatter, plan and pool, written out literally."""

import numpy as np

from tests.support.oracle import convert

f32 = np.float32


def scatter(features, coordinates, count, rows, columns, fill=0):
    """[B,M,C] and [B,M,2] to NHWC."""
    canvas = np.full((len(count), rows, columns, features.shape[2]), fill, features.dtype)
    for b, used in enumerate(count):
        for m in range(used):
            canvas[b, coordinates[b, m, 0], coordinates[b, m, 1]] = features[b, m]
    return canvas


def invert_matrix(matrix):
    (a, b, c), (d, e, f), (g, h, i) = matrix[:3, :3].astype(np.float64)
    adjugate = [
        [e * i - f * h, c * h - b * i, b * f - c * e],
        [f * g - d * i, a * i - c * g, c * d - a * f],
        [d * h - e * g, b * g - a * h, a * e - b * d],
    ]
    return f32(np.array(adjugate) / (a * adjugate[0][0] + b * adjugate[1][0] + c * adjugate[2][0]))


def multiply_matrices(m, v):
    return [m[i][0] * v[0] + m[i][1] * v[1] + m[i][2] * v[2] for i in range(3)]


def plan(calibration, view, by_column=False):
    """{cell: [frustum point, ...]} for one sample."""
    poses, intrinsics, warps, lidar = (f32(matrix) for matrix in calibration.values())
    d, y, x = np.meshgrid(f32(view.ds), f32(view.ys), f32(view.xs), indexing="ij")
    bx, dx, nx = f32(view.bx), f32(view.dx), view.nx
    cells = {}
    for n, (pose, k, warp) in enumerate(zip(poses, intrinsics, warps, strict=True)):
        r = multiply_matrices(invert_matrix(warp), [x - warp[0, 3], y - warp[1, 3], d - warp[2, 3]])
        combined = np.array(multiply_matrices(pose, invert_matrix(k)))
        g = multiply_matrices(
            combined, [r[0] * r[2] - k[0, 3], r[1] * r[2] - k[1, 3], r[2] - k[2, 3]]
        )
        g = multiply_matrices(lidar, [g[i] + pose[i, 3] for i in range(3)])
        v = [(g[i] + lidar[i, 3] - (bx[i] - dx[i] / f32(2))) / dx[i] for i in range(3)]
        indices = np.arange(d.size).reshape(d.shape)
        for index in (indices.transpose(2, 0, 1) if by_column else indices).flat:
            position = [axis.flat[index] for axis in v]
            if all(-1 < p < size for p, size in zip(position, nx, strict=True)):
                i, j, z = map(int, position)
                cells.setdefault((i * nx[1] + j) * nx[2] + z, []).append(n * d.size + int(index))
    return cells


def write_format1(cells, shape):
    """`shape` is N, D, fH, fW, nX, nY, nZ."""
    lists = [cells.get(cell, []) for cell in range(np.prod(shape[4:]))]
    starts = np.cumsum([0, *map(len, lists)])
    header = [0x4C505642, 1, *shape, starts[-1], max(map(len, lists)), 0, 0, 0, 0, 0]
    return np.array([*header, *starts, *(p for own in lists for p in own)], "<u4").tobytes()


def read_format2(data):
    """{cell: [frustum point, ...]}, and the most slots that a worker uses."""
    words = np.frombuffer(data, "<u4").tolist()
    _, depths, height, width, _, ny, nz = words[2:9]
    tile_h, tile_w = words[13:15]
    cells, most_slots = {}, 0
    for worker in range(words[11]):
        stream, slots = iter(words[words[16 + 2 * worker] :]), {}
        for _ in range(words[17 + 2 * worker]):
            ty, tx = divmod(next(stream), 1 << 16)
            for _ in range(next(stream)):
                (windows, loads), runs, _ = (
                    divmod(next(stream), 1 << 16),
                    next(stream),
                    next(stream),
                )
                slots |= {word & 255: word >> 8 for word in (next(stream) for _ in range(loads))}
                space = [
                    (word & 255, h, (word >> 8 & 4095) + d)
                    for word in [next(stream) for _ in range(windows)]
                    for h in range(height)
                    for d in range(word >> 20)
                ]
                for _ in range(runs):
                    count, local = divmod(next(stream), 1 << 10)
                    i, j, z = np.unravel_index(local, (tile_h, tile_w, nz))
                    cell = int(((tx * tile_h + i) * ny + ty * tile_w + j) * nz + z)
                    for word in [next(stream) for _ in range(count)]:
                        slot, h, d = space[word & 16383]
                        assert word >> 14 == slot * height + h
                        n, w = divmod(slots[slot], width)
                        cells.setdefault(cell, []).append(
                            ((n * depths + d) * height + h) * width + w
                        )
        most_slots = max(most_slots, len(slots))
    return cells, most_slots


@np.errstate(all="ignore")
def pool(depth, context, cells, grid, order="xy", zero_points=(0, 0), quantization=None):
    """One sample, in axes "hwc", to [nZ*C, nX, nY] or [nZ*C, nY, nX]."""
    cameras, height, width, depths = depth.shape
    wide = np.int64 if depth.dtype == np.int8 else f32
    weights, rows = depth.astype(wide), context.astype(wide)
    if wide is np.int64:
        weights, rows = weights - zero_points[0], rows - zero_points[1]
    sums = np.zeros((np.prod(grid), context.shape[3]), wide)
    for cell, points in cells.items():
        for point in points:
            n, d, h, w = np.unravel_index(point, (cameras, depths, height, width))
            sums[cell] = sums[cell] + weights[n, h, w, d] * rows[n, h, w]
    bev = convert(f32(sums), "int8" if quantization else depth.dtype.name, quantization)
    return bev.reshape(*grid[:2], -1).transpose((2, 0, 1) if order == "xy" else (2, 1, 0))
