"""Boxes, augmentation and depth maps as docs/augmentation.md specifies them, in float32 NumPy."""

import math

import numpy as np

from tests.support.bev_oracle import invert_matrix, multiply_matrices

F = np.float32


def canonicalize_nan(values):
    return np.where(np.isnan(values), F(np.nan), values)


def transform_xyz(m, x, y, z):
    return [value + m[i][3] for i, value in enumerate(multiply_matrices(m, (x, y, z)))]


@np.errstate(all="ignore")
def compute_box_masks(points, boxes, margin=0.0, z="centre"):
    masks = np.zeros((len(boxes), len(points)), bool)
    for mask, box in zip(masks, boxes, strict=True):
        x, y, box_z, length, width, height, heading = box[:7]
        c, s = F(math.cos(heading)), F(math.sin(heading))
        centre = x, y, box_z + height / F(2) if z == "bottom" else box_z
        dx, dy, dz = (points[:, :3] - F(centre)).T
        mask[:] = abs(dx * c + dy * s) < length / F(2) + F(margin)
        mask &= abs(dy * c - dx * s) < width / F(2) + F(margin)
        mask &= (abs(dz) <= height / F(2)) & box[:7].any()
    return masks


def points_in_boxes(points, boxes, margin=0.0, z="centre"):
    masks = compute_box_masks(points, boxes, margin, z)
    first = np.vstack([masks, np.ones(len(points), bool)]).argmax(0)
    return np.where(first < len(boxes), first, -1).astype(np.int32)


@np.errstate(all="ignore")
def rotate_vectors(points, matrix, vectors):
    """In the matrix's type."""
    result = points.copy()
    for vector in vectors:
        for row, column in zip(matrix, vector, strict=False):
            terms = [row[i] * points[:, c].astype(matrix.dtype) for i, c in enumerate(vector)]
            result[:, column] = canonicalize_nan(sum(terms[1:], terms[0]).astype(F))
    return result


@np.errstate(all="ignore")
def augment(points, matrix, remove, paste, margin, keep_range, z="centre"):
    """All but the shuffle."""
    if remove is not None:
        points = points[points_in_boxes(points, remove, margin, z) < 0]
    points = points.copy() if paste is None else np.concatenate([paste, points])
    if matrix is not None:
        points[:, :3] = canonicalize_nan(np.stack(transform_xyz(matrix, *points[:, :3].T), 1))
    if keep_range is not None:
        lo, hi = F(keep_range).reshape(2, 3)
        points = points[((lo <= points[:, :3]) & (points[:, :3] <= hi)).all(1)]
    return points


@np.errstate(all="ignore")
def augment_boxes(boxes, m, z="centre"):
    result = boxes.copy()
    result[:, :3] = np.stack(transform_xyz(m, *boxes[:, :3].T), 1)
    result[:, 3:6] *= abs(m[2, 2])
    if z == "bottom" and m[2, 2] < 0:
        result[:, 2] -= result[:, 5]
    sign = np.sign(np.linalg.det(m[:2, :2].astype(float)))
    result[:, 6] = math.atan2(m[1, 0] + 0, m[0, 0]) + sign * boxes[:, 6].astype(float)
    computed = 9 if boxes.shape[1] > 8 else 7
    for axis in range(computed - 7):
        result[:, 7 + axis] = m[axis, 0] * boxes[:, 7] + m[axis, 1] * boxes[:, 8]
    result[:, :computed] = canonicalize_nan(result[:, :computed])
    return np.where((boxes == 0).all(1, keepdims=True), boxes, result)


@np.errstate(all="ignore")
def depth_maps(points, poses, intrinsics, warps, lidar, size, keep, stride, depth_range):
    maps = np.zeros((len(poses), size[0] // stride, size[1] // stride), F)
    near, far = F(depth_range or (0, np.inf))
    for image, pose, k, warp in zip(maps, poses, intrinsics, warps, strict=True):
        lidar_inverse = invert_matrix(lidar)
        origin = -(F(multiply_matrices(lidar_inverse, lidar[:3, 3])) + pose[:3, 3])
        projection = F(
            multiply_matrices(
                k, multiply_matrices(invert_matrix(pose), np.column_stack([lidar_inverse, origin]))
            )
        )
        projection[:, 3] += k[:3, 3]
        x, y, camera_z = transform_xyz(projection, *points[:, :3].T)
        u, v, depths = transform_xyz(warp, x / camera_z, y / camera_z, camera_z)
        to_integer = np.rint if keep == "nearest" else np.floor
        columns, rows = to_integer(u / F(stride)), to_integer(v / F(stride))
        visible = (camera_z > 0) & (depths > 0) & (near <= depths) & (depths < far)
        visible &= (rows >= 0) & (rows < len(image)) & (columns >= 0) & (columns < image.shape[1])
        for row, column, depth in zip(
            rows[visible], columns[visible], depths[visible], strict=True
        ):
            pixel = int(row), int(column)
            if keep == "last" or image[pixel] == 0 or depth < image[pixel]:
                image[pixel] = depth
    return maps
