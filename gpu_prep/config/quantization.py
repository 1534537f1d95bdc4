"""How floats become INT8 codes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.specs import ROUNDINGS, Conversion


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """`code = saturate(round(v / scale or v * multiplier) + zero_point)`.

    Give `scale` or `multiplier`, whichever the target device uses: they differ in the last bit.
    With neither, the multiplier is 1.
    """

    scale: float | None = None
    multiplier: float | None = None
    zero_point: int = 0
    rounding: str = "nearest-even"

    def __post_init__(self) -> None:
        if self.scale is not None and self.multiplier is not None:
            raise ValueError(
                "a quantization takes a scale or a multiplier, not both; "
                f"got scale={self.scale!r} and multiplier={self.multiplier!r}"
            )
        key = "multiplier" if self.scale is None else "scale"
        factor = 1.0 if getattr(self, key) is None else getattr(self, key)
        vars(self).update(
            {key: checks.validate_float(key, factor, positive=True)},
            zero_point=checks.validate_int("zero_point", self.zero_point, -128, 127),
            rounding=checks.validate_choice("rounding", self.rounding, ROUNDINGS),
        )

    @property
    def factor(self) -> float:
        """The scale or the multiplier, whichever was given, rounded to float32."""
        return checks.to_float32(self.scale or self.multiplier or 1.0)

    @property
    def step(self) -> float:
        """The real value of one code: `scale`, or `1 / multiplier`."""
        return self.factor if self.scale else checks.to_float32(1 / self.factor)

    def to_dict(self) -> dict[str, Any]:
        return {k: v for k, v in dataclasses.asdict(self).items() if v is not None}


def as_quantization(value: Any) -> Quantization | None:
    """Accept a `Quantization`, its keys as a mapping, or None."""
    if value is None or isinstance(value, Quantization):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"quantization must be a Quantization or a dict of its keys, got {value!r}")
    checks.validate_keys(
        "quantization", value, [field.name for field in dataclasses.fields(Quantization)]
    )
    return Quantization(**value)


def replace_quantization_key(
    quantization: Quantization | None, key: str, value: Any
) -> dict[str, Any]:
    """A quantization's keys with one changed. A scale replaces a multiplier, and the reverse."""
    replaced = ("scale", "multiplier") if key in ("scale", "multiplier") else ()
    table = quantization.to_dict() if quantization else {}
    return {name: old for name, old in table.items() if name not in replaced} | {key: value}


def make_conversion(dtype: str, quantization: Quantization | None) -> Conversion:
    """The backend's parameters for writing `dtype` elements."""
    if quantization is None:
        return Conversion(dtype)
    factor, divide = quantization.factor, quantization.scale is not None
    # Dividing by a power of two gives the same bits as multiplying by its exact reciprocal.
    if divide and math.frexp(factor)[0] == 0.5 and 1 / factor >= checks.FLOAT32_TINY:
        factor, divide = 1 / factor, False
    rounding = ROUNDINGS.index(quantization.rounding)
    return Conversion(dtype, factor, divide, quantization.zero_point, rounding)


@functools.lru_cache(maxsize=256)
def get_unsaturated_range(conversion: Conversion) -> tuple[float, float]:
    """The least and the greatest float32 whose rounding, plus the zero point, fits INT8."""

    def find_limit(code: int, side: int) -> float:
        rounding = ROUNDINGS[conversion.rounding]
        if rounding == ("toward-negative" if side < 0 else "toward-positive"):
            return float(code)
        nearest = rounding == "nearest-even"
        edge = np.float32(code + side * (0.5 if nearest else 1))
        return float(edge if nearest and code % 2 == 0 else np.nextafter(edge, np.float32(code)))

    return find_limit(-128 - conversion.zero_point, -1), find_limit(127 - conversion.zero_point, 1)
