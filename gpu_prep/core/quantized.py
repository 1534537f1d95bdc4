"""INT8 codes with their quantization parameters, and the validation of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArrayT, get_dtype_name


@dataclass(frozen=True, eq=False)
class Quantized(Generic[ArrayT]):
    """INT8 `codes` that stand for `(codes - zero_point) * scale`.

    With `axis`, `scale` has one entry per index of that axis, and `zero_point` may too.
    An op that is given one validates its parameters, and returns one.
    """

    codes: ArrayT
    scale: float | Sequence[float] | ArrayLike
    zero_point: int | Sequence[int] | ArrayLike
    axis: int | None = None


class _Codes(NamedTuple):
    codes: Array


class ExportedQuantized(_Codes, Quantized):  # type: ignore[misc]
    """A `Quantized` that is also a tuple of its codes, which torch's exporters require."""

    def __init__(self, codes: Array) -> None:
        pass

    @classmethod
    def from_quantized(cls, quantized: Quantized) -> "ExportedQuantized":
        exported = cls(quantized.codes)
        vars(exported).update(
            scale=quantized.scale, zero_point=quantized.zero_point, axis=quantized.axis
        )
        return exported


def unwrap_quantized(
    name: str, value: Array | Quantized, zero_point: int | None, *, per_channel: bool = False
) -> tuple[Array, int]:
    """The plain array and its zero point, from `value`, the argument, or both if they agree."""
    array = value.codes if isinstance(value, Quantized) else value
    if not hasattr(array, "dtype"):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    if zero_point is not None:
        zero_point = checks.validate_int(f"the zero point of {name}", zero_point, -128, 127)
    if isinstance(value, Quantized):
        actual_zero_point = _validate_zero_point(name, value, per_channel)
        if zero_point not in (None, actual_zero_point):
            raise ValueError(
                f"{name} has zero point {actual_zero_point}, but the argument is {zero_point}"
            )
        return array, actual_zero_point
    if zero_point and get_dtype_name(array) != "int8":
        raise ValueError(
            f"the zero point of {get_dtype_name(array)} {name} must be 0, got {zero_point}"
        )
    return array, zero_point or 0


def _validate_zero_point(name: str, quantized: Quantized, per_channel: bool) -> int:
    if quantized.axis is not None:
        if not per_channel:
            raise ValueError(f"{name} has a per-channel quantization, which a sum cannot carry")
        if quantized.axis not in (-1, len(quantized.codes.shape) - 1):
            raise ValueError(
                f"{name} can be per-channel on the last axis only, not {quantized.axis}"
            )
    zero_points = read_quantization_parameters(name, quantized)[1]
    if len(set(zero_points)) != 1:
        raise ValueError(
            f"{name} needs one zero point for all channels, not {quantized.zero_point}"
        )
    return zero_points[0]


def read_quantization_parameters(
    name: str, quantized: Quantized
) -> tuple[list[float], list[int], int]:
    """Each channel's scale and zero point, checked, and their axis. One channel has axis 0."""
    if not hasattr(quantized.codes, "dtype"):
        raise TypeError(f"{name} must be an array, not {type(quantized.codes).__name__}")
    if get_dtype_name(quantized.codes) != "int8":
        raise TypeError(
            f"Quantized {name} must hold int8 codes, not {get_dtype_name(quantized.codes)}"
        )
    axis, length, rank = 0, 1, len(quantized.codes.shape)
    if quantized.axis is not None:
        axis = checks.validate_int(f"the axis of {name}", quantized.axis, -rank, rank - 1) % rank
        length = quantized.codes.shape[axis]
    scales = checks.validate_floats(
        f"the scale of {name}", _to_list(quantized.scale), length, positive=True
    )
    zero_points = [
        checks.validate_int(f"the zero point of {name}", entry, -128, 127)
        for entry in _to_list(quantized.zero_point)
    ]
    if len(zero_points) not in (1, length):
        raise ValueError(
            f"{name} needs one zero point, or one for each scale, not {quantized.zero_point}"
        )
    return list(scales), zero_points * (len(scales) if len(zero_points) == 1 else 1), axis


def _to_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, (list, tuple)) else [value]


def get_tensor_scale(quantized: Quantized) -> float:
    """The scale of a validated per-tensor `Quantized`, rounded to float32."""
    return checks.to_float32(_to_list(quantized.scale)[0])
