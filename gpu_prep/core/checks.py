"""Validate single arguments. Each error names the parameter and its value."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

DTYPES = ("float32", "float16", "bfloat16", "int8")
INT32_MAX = 2**31 - 1
FLOAT32_TINY = 2.0**-126
FLOAT32_MAX = 2.0**128 - 2.0**104


def to_float32(value: float) -> float:
    """Round to the nearest float32.

    One +, -, * or / of float32 values, done in float64 and rounded here, equals the float32 result.
    """
    if value == 0 or not math.isfinite(value):
        return float(value)
    # In plain arithmetic, which torch.compile can trace. float32 has 24 significant bits.
    spacing = 2.0 ** max(math.frexp(value)[1] - 24, -149)
    rounded = round(value / spacing) * spacing
    return math.copysign(rounded if abs(rounded) <= FLOAT32_MAX else math.inf, value)


def validate_int(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    return int(value)


def validate_float(name: str, value: Any, *, positive: bool = False) -> float:
    """A number that float32 holds at full precision: finite, and zero or normal."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if positive and not value > 0:  # type: ignore[operator]
        raise ValueError(f"{name} must be positive, not {value}")
    if value != 0 and not FLOAT32_TINY <= abs(value) <= FLOAT32_MAX:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite and within float32's normal range, not {value}")
    return float(value)


def validate_sequence(name: str, values: Any, length: int | None = None) -> tuple[Any, ...]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list, not {values!r}")
    if length is not None and len(values) != length:
        raise ValueError(f"{name} must have {length} entries, not {len(values)}")
    return tuple(values)


def validate_floats(
    name: str, values: Any, length: int | None, *, positive: bool = False
) -> tuple[float, ...]:
    return tuple(
        validate_float(name, v, positive=positive) for v in validate_sequence(name, values, length)
    )


def validate_choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of `options`, in any letter case."""
    if not isinstance(value, str) or value.lower() not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}; not {value!r}")
    return value.lower()


def format_suggestion(word: str, options: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(options), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def validate_keys(
    description: str, keys: Collection[str], known: Collection[str], required: Iterable[str] = ()
) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(
                f"unknown {description} key {key!r}{format_suggestion(key, known)}; "
                f"the keys are {', '.join(known)}"
            )
    missing = [key for key in required if key not in keys]
    if missing:
        raise ValueError(f"the {description} lacks {', '.join(missing)}")
