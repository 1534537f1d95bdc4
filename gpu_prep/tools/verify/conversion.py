"""Conversions from float32 to a device's output type, and estimating which one made a dump."""

from collections.abc import Collection
from decimal import Decimal

import numpy as np

from gpu_prep.config.quantization import Quantization
from gpu_prep.core.checks import FLOAT32_MAX, FLOAT32_TINY
from gpu_prep.core.specs import ROUNDINGS
from gpu_prep.tools.verify import check
from gpu_prep.tools.verify.check import Hypotheses, Hypothesis, assume, override
from gpu_prep.tools.verify.settings import Setup

_ROUND = dict(zip(ROUNDINGS, (np.rint, np.trunc, np.ceil, np.floor), strict=True))
_QUIET_NAN = {"float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}
_OTHER = {"scale": "multiplier", "multiplier": "scale"}
_CAUSES = {
    "scale": "the device divides by another scale",
    "multiplier": "the device uses another multiplier",
    "zero_point": "the device uses another zero point",
    "rounding": "the device rounds in another mode",
}
SLACK = 3e-7  # float32 rounds a quotient and its divisor, each by up to 6e-8 of it
MAX_FITS = 4
OTHER_KEY_PENALTY = 2.5  # digits by which a scale must be shorter to replace a multiplier


@np.errstate(all="ignore")
def convert(
    values: np.ndarray, dtype: str, q: Quantization | None, assumed: Collection[str] = ()
) -> np.ndarray:
    """Convert as the backends do, except for `assumed` faults. NumPy compiles no variants."""
    if q is None:
        if dtype == "bfloat16" and "cut-bfloat16" in assumed:
            result = (values.view("u4") >> 16).astype("u2").view(dtype)
        else:
            result = values.astype(dtype)
        result.view(f"u{result.itemsize}")[np.isnan(values)] = _QUIET_NAN[dtype]
        return result
    scaled = values / np.float32(q.factor) if q.scale else values * np.float32(q.factor)
    scaled[np.isnan(scaled)] = 0
    if "ties-away" in assumed:
        rounded = np.trunc(scaled + np.copysign(0.5, scaled, dtype=float))
    elif "ties-up" in assumed:
        rounded = np.floor(scaled + np.float32(0.5))
    else:
        rounded = _ROUND[q.rounding](scaled)
    rounded += q.zero_point
    wraps = "wrapped-codes" in assumed
    return (rounded.astype(np.int32) if wraps else rounded.clip(-128, 127)).astype(np.int8)


def list_faults(setup: Setup, dtype: str) -> Hypotheses:
    q = setup.quantization
    if q is None:
        yield from [assume("cut-bfloat16")] * (dtype == "bfloat16")
        return
    cause = _CAUSES["rounding"]
    yield from check.list_alternatives(cause, "set quantization.rounding", ROUNDINGS, q.rounding)
    yield from map(assume, ("ties-away", "ties-up", "wrapped-codes"))
    key = "scale" if q.scale else "multiplier"
    other, current = f"quantization.{_OTHER[key]}", getattr(q, key)
    verb = "multiplies by the scale's" if q.scale else "divides by the multiplier's"
    for reciprocal in dict.fromkeys(map(_shorten_float, (1 / q.factor, 1 / current))):
        cause = f"scale against multiplier: the device {verb} reciprocal"
        yield override(cause, **{other: reciprocal})
    cause = f"scale against multiplier: the device takes the {key} for a {_OTHER[key]}"
    yield override(cause, **{other: current})
    for zero_point in dict.fromkeys((0, -q.zero_point)):
        if zero_point != q.zero_point:
            yield override_zero_point(zero_point)


def override_zero_point(zero_point: int) -> Hypothesis:
    return override(_CAUSES["zero_point"], **{"quantization.zero_point": zero_point})


def fit_parameters(values: np.ndarray, codes: np.ndarray, q: Quantization) -> Hypotheses:
    """Yield quantizations that map float32 `values` to `codes`, nearest to `q` first."""
    # Quantization is monotonic, so the least and greatest value of each code decide for all.
    finite = np.isfinite(values)
    values, bins = values[finite], codes[finite].astype(np.intp) + 128
    minima, maxima = np.full(256, np.inf, np.float32), np.full(256, -np.inf, np.float32)
    np.minimum.at(minima, bins, values)
    np.maximum.at(maxima, bins, values)
    seen = np.flatnonzero(minima <= maxima)
    values, codes = np.concatenate([minima[seen], maxima[seen]]), np.tile(seen - 128, 2)
    if len(seen) < 2 or (maxima[seen[:-1]] >= minima[seen[1:]]).any():
        return
    current, solutions = q.to_dict(), []
    for rounding in ROUNDINGS:
        for zero_point, low, high in _solve_multipliers(values, codes, rounding, q.zero_point):
            for key, ends in (("scale", (1 / high, 1 / low)), ("multiplier", (low, high))):
                for factor in _list_candidates(*ends, current.get(key)):
                    keys = {key: factor, "zero_point": zero_point, "rounding": rounding}
                    if (convert(values, "int8", Quantization(**keys)) == codes).all():  # type: ignore[arg-type]
                        new = {k: value for k, value in keys.items() if current.get(k) != value}
                        digits = len(Decimal(repr(factor)).normalize().as_tuple().digits)
                        penalty = OTHER_KEY_PENALTY * (key not in current)
                        solutions.append(((len(new), digits + penalty), new))
                        break
    for _, new in sorted(solutions, key=lambda fit: fit[0])[:MAX_FITS]:
        cause = ", and ".join(_CAUSES[key] for key in new).replace("and the device", "and")
        yield override(cause, **{f"quantization.{key}": value for key, value in new.items()})


@np.errstate(all="ignore")
def _solve_multipliers(
    values: np.ndarray, codes: np.ndarray, rounding: str, zero_point_hint: int
) -> list[tuple[int, float, float]]:
    """Return the feasible zero points nearest to the hint, each with its multipliers' range."""
    zero_points = np.arange(-128, 128)
    steps = codes - zero_points[:, None]
    below, above = {
        "nearest-even": (0.5, 0.5),
        "toward-zero": (steps <= 0, steps >= 0),
        "toward-positive": (1, 0),
        "toward-negative": (0, 1),
    }[rounding]
    first = np.where(codes == -128, -np.inf, steps - below) / values
    last = np.where(codes == 127, np.inf, steps + above) / values
    negative = np.signbit(values)
    low = np.fmax.reduce(np.where(negative, last, first), 1, initial=2 * FLOAT32_TINY) * (1 - SLACK)
    high = np.fmin.reduce(np.where(negative, first, last), 1, initial=FLOAT32_MAX / 8) * (1 + SLACK)
    possible = sorted(
        np.flatnonzero(low <= high), key=lambda index: abs(zero_points[index] - zero_point_hint)
    )
    return [(int(zero_points[i]), float(low[i]), float(high[i])) for i in possible[:MAX_FITS]]


def _list_candidates(low: float, high: float, current: float | None) -> list[float]:
    """Return `current`, a power of two, short decimals, and each float32 if there are few."""
    middle = (low * high) ** 0.5
    numbers = [current or 0, 2.0 ** round(np.log2(middle))]
    numbers += [float(f"{middle:.{digits}g}") for digits in range(1, 9)]
    first, last = np.array([low, high], np.float32).view(np.int32).tolist()
    if last - first < 32:
        numbers += map(
            _shorten_float, np.arange(first, last + 1, dtype=np.int32).view(np.float32).tolist()
        )
    return [number for number in dict.fromkeys(numbers) if low <= number <= high]


@np.errstate(all="ignore")
def _shorten_float(number: float) -> float:
    """Return the shortest decimal that rounds to the same float32."""
    return float(str(np.float32(number)))
