"""Pad affine transforms to 4x4, and validate their values.

A call has few matrices, so validating them as Python floats is faster than with NumPy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_prep.core.arrays import Array
from gpu_prep.core.checks import FLOAT32_MAX
from gpu_prep.ops import samples
from gpu_prep.ops.backend import BackendContext

IMAGE_MATRICES = ("camera_intrinsics", "img_aug_matrix")
LAST_ROW_NOISE = 2.0**-13  # with more in its last row's first entries, a matrix is transposed
MAX_SKEW = 2.0**-13  # relative distance of a box transform from a similarity about the z axis
_IDENTITY = np.eye(4, dtype=np.float32)


def pad_matrix(name: str, matrix: Array) -> Array:
    """Return a float32 NumPy array or tensor [...,3 or 4,3 or 4] as [...,4,4].

    A 3x3 `img_aug_matrix` is a homogeneous 2-D transform, so its third column is the translation.
    """
    shape = matrix.shape
    if shape[-2] == 4:
        return matrix
    is_numpy, padded_shape = isinstance(matrix, np.ndarray), (*shape[:-2], 4, 4)
    padded = np.zeros(padded_shape, np.float32) if is_numpy else matrix.new_zeros(padded_shape)
    padded[..., :3, : shape[-1]] = matrix
    padded[..., 3, 3] += 1
    if name == "img_aug_matrix" and shape[-1] == 3:
        padded[..., :2, 3] = matrix[..., :2, 2]
        padded[..., :2, 2] *= 0
    return padded


def validate_matrices(
    name: str,
    matrices: np.ndarray,
    is_3x3: bool = False,
    camera_count: int = 0,
    requirement: str | None = None,
    first_sample: int = 0,
) -> None:
    """Validate the values of a result of `pad_matrix`, which was 3x3 if `is_3x3`.

    `camera_count` is 0 for one matrix per sample. `requirement` is "invertible" or "upright".
    """
    for index, values in enumerate(matrices.reshape(-1, 16).tolist()):
        if fault := _find_fault(name, values, is_3x3, requirement):
            sample, camera = divmod(index, camera_count or 1)
            location = f"sample {first_sample + sample}" + f", camera {camera}" * bool(camera_count)
            rows = np.reshape(values, (4, 4)).round(6).tolist()
            raise ValueError(f"{name} {fault} ({location}); as 4x4 it is {rows}")


def _find_fault(name: str, m: list[float], is_3x3: bool, requirement: str | None) -> str | None:
    xx, xy, xz, tx, yx, yy, yz, ty, zx, zy, zz, tz, wx, wy, wz, _ = m
    if not math.isfinite(sum(m)):
        return "is not finite"
    is_image, has_third_column = name in IMAGE_MATRICES, xz or yz
    if max(abs(wx), abs(wy), abs(wz)) > LAST_ROW_NOISE or (
        is_image and not has_third_column and max(abs(zx), abs(zy)) > LAST_ROW_NOISE
    ):
        return "looks transposed: its last column is in its last row"
    if name == "img_aug_matrix":
        if has_third_column and not (tx or ty):
            return "has its pixel offset in the third column; in 3x4 and 4x4 it goes in the fourth"
        if is_3x3 and (tx or ty) and max(abs(zx), abs(zy), abs(zz - 1)) > 1e-6:
            return "must be affine, with 0, 0, 1 as the last row of its 3x3 form"
    elif not is_image:
        if max(abs(tx), abs(ty), abs(tz)) > samples.MAX_COORDINATE:
            return (
                f"translates by more than {samples.MAX_COORDINATE:g} m, which float32 cannot "
                "resolve; subtract the origin in float64 first"
            )
        if is_3x3 and (zx, zy, zz) == (0, 0, 1) and max(abs(xz), abs(yz)) > LAST_ROW_NOISE:
            return "looks like a homogeneous 2-D transform; a translation needs the 4x4 form"
    if requirement == "invertible":
        cofactors = (
            *(yy * zz - yz * zy, yz * zx - yx * zz, yx * zy - yy * zx),
            *(zy * xz - zz * xy, zz * xx - zx * xz, zx * xy - zy * xx),
            *(xy * yz - xz * yy, xz * yx - xx * yz, xx * yy - xy * yx),
        )
        determinant = xx * cofactors[0] + xy * cofactors[1] + xz * cofactors[2]
        if not max(map(abs, cofactors)) < FLOAT32_MAX * abs(determinant):
            return "is singular"
    elif requirement == "upright":  # any other matrix would tilt or shear a box
        errors = xx * xx + xy * xy - zz * zz, yx * yx + yy * yy - zz * zz, xx * yx + xy * yy
        tilt = max(abs(zx), abs(zy), abs(xz) / 2, abs(yz) / 2)
        if not (max(map(abs, errors)) < 2 * MAX_SKEW * zz * zz and tilt < MAX_SKEW * abs(zz)):
            return "must be made of flips, a rotation about z, one scale and a translation"
    return None


def pack_matrices(
    ctx: BackendContext, values: Sequence[Any], check: bool, requirement: str | None = None
) -> Array:
    """Return each sample's `matrix` argument as float32 [4B,4] on the device. None is identity."""
    parts, is_3x3 = [], []
    for value in values:
        matrix = _IDENTITY if value is None else samples.to_array("matrix", value)
        if (shape := matrix.shape) not in ((4, 4), (3, 4), (3, 3)):
            raise ValueError(f"matrix must have shape [4, 4], [3, 4] or [3, 3], got {list(shape)}")
        parts.append(pad_matrix("matrix", samples.convert_parameter(ctx, matrix, "float32")))
        is_3x3.append(shape[1] == 3)
    matrices = samples.concatenate(ctx, "matrix", parts)
    if (host_matrices := samples.read_values(ctx, matrices, check)) is not None:
        for b, flag in enumerate(is_3x3):
            validate_matrices("matrix", host_matrices[4 * b : 4 * b + 4], flag, 0, requirement, b)
    return ctx.copy_to_device("matrix", matrices)
