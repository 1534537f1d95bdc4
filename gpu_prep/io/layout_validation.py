"""Tests that can rule a layout out for a file with no column names. None of them chooses one.

Each looks at a sample, so its cost does not grow with the file.
"""

import math
from collections import Counter

import numpy as np

TRANSPOSED = 0  # in place of a width

_MAX_SWEEPS = 32
_SWEEP_PERIOD, _SWEEP_JITTER = 0.05, 0.002  # in seconds; sensors spin at 5, 10 or 20 Hz
_MAX_WIDTH = 64  # the largest width that is tested
# Sample positions as fractions of the file: stratified, and aliased with no width.
_SAMPLE_POSITIONS = (np.arange(1024) + np.arange(1024) ** 2 * (math.sqrt(5) - 1) / 2 % 1) / 1024
_STRONG_EVIDENCE, _WEAK_EVIDENCE = 6.0, 2.5  # in standard errors
# A float32's histogram bin, by its sign and exponent: zero, an octave from 1/16 to 512, or
# unusual, which is under 2**-20 or over 2**13.
_ZERO, _UNUSUAL, _BIN_COUNT = 0, 15, 32
_OCTAVES = np.r_[_ZERO, [_UNUSUAL] * 106, np.arange(-20, 13).clip(-4, 9) + 5, [_UNUSUAL] * 116]
_BINS = np.r_[_OCTAVES, _OCTAVES + 16 * (_OCTAVES % _UNUSUAL > 0)].astype(np.uint16)


def sample_rows(values: np.ndarray, count: int = 256) -> np.ndarray:
    """Return at most `count` rows, from all over the array. An odd stride samples every laser."""
    return values[:: len(values) // count + 1 | 1]


def are_integers(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def is_count(values: np.ndarray) -> bool:
    """Whether they are integers and not all zero, as a ring is."""
    sample = sample_rows(values)
    return bool(sample.any()) and are_integers(sample)


def is_time(values: np.ndarray) -> bool:
    """Whether they are all zeros, a few sweep lags, or monotonic along the scan."""
    sample = sample_rows(values).astype(np.float64)
    lags = Counter(sample.tolist())
    if not math.isfinite(sum(lags)) or all(map(float.is_integer, lags)):
        return not any(lags)
    if len(lags) <= _MAX_SWEEPS:
        # An object holds any subset of the sweeps. A whole cloud holds each about equally.
        jitter = max(abs(math.remainder(lag, _SWEEP_PERIOD)) for lag in lags)
        sizes, mean = sorted(lags.values()), len(sample) / len(lags)
        is_even = sizes[len(sizes) // 2] >= max(4, mean / 4) and sizes[-1] <= 2 * mean + 4
        if jitter < _SWEEP_JITTER or (0 in lags and is_even):
            return True
    # An organised cloud starts again with each row, so neighbours are compared too.
    return _is_monotonic(sample, 0) or _is_monotonic(values[len(values) // 2 :][:1024], 32)


def _is_monotonic(values: np.ndarray, min_steps: int) -> bool:
    up = int(np.count_nonzero(values[1:] > values[:-1]))
    down = int(np.count_nonzero(values[1:] < values[:-1]))
    return max(up, down) >= max(8 * min(up, down), min_steps)


def are_measurements(points: np.ndarray) -> bool:
    """Whether float32 [N,F], x, y, z first, could be what a sensor measured.

    Other types, read as float32, have extreme exponents or far too wide a range of them.
    """
    bits = _select_valid_returns(sample_rows(points, 128))
    bits = (bits if len(bits) else sample_rows(_select_valid_returns(points), 128)).T
    extreme = ((bits > 0) & (bits < (127 - 60) << 23)) | (bits > (127 + 64) << 23)
    if 20 * extreme.sum(axis=1).max() > bits.shape[1]:
        return False
    horizontal = np.sort(bits[:2][bits[:2] > 0])  # x and y
    if not len(horizontal):
        return True
    low, high = (int(horizontal[len(horizontal) * tenths // 10]) >> 23 for tenths in (1, 9))
    return 127 - 12 < high < 127 + 33 and high - low < 20


def _select_valid_returns(points: np.ndarray) -> np.ndarray:
    """Return the magnitudes' bits, without invalid returns (NaN, FLT_MAX or all zeros)."""
    bits = points.view("<u4") & np.uint32(0x7FFFFFFF)
    return bits[(bits[:, :3].max(axis=1) < 254 << 23) & bits.any(axis=1)]


def detect_dtype(flat: np.ndarray) -> str:
    """Return "float64" or "float16" if `flat` evidently holds those, and else "float32"."""
    words = flat.view("<u4")
    # A float32's low half is noise, which looks like an ordinary float16 only 5 times in 8.
    for count in (16, 128):  # the first few dismiss most files
        lows = {word & 0x7FFF for word in sample_rows(words, count).tolist()}
        ordinary = len([low for low in lows if -11 <= (low >> 10) - 15 < 9])
        if ordinary < 0.7 * len(lows):
            break
    if ordinary > max(0.85 * len(lows), 5 / 8 * len(lows) + 2.1 * math.sqrt(len(lows))):
        return "float16"
    # A float64's low word is noise too, or nearly empty if it was widened.
    pairs = sample_rows(words[: len(words) // 2 * 2].reshape(-1, 2), 24).tolist()
    pairs = [(low, (high >> 20 & 0x7FF) - 1023) for low, high in pairs if high & 0x7FFFFFFF]
    extreme = len([low for low, _ in pairs if low and abs((low >> 23 & 0xFF) - 127) > 60])
    empty = len(pairs) > 12 and not any(low & 0x1FFFFFFF for low, _ in pairs)
    if not empty and 8 * extreme <= len(pairs):
        return "float32"
    ordinary = sum(abs(exponent) < 32 for _, exponent in pairs)
    return "float64" if ordinary > 0.85 * len(pairs) else "float32"


class WidthScorer:
    """How well each width sorts a run of float32 values into columns that differ.

    A width's score is the probability that two values of one bin share a column, relative to
    chance. It is 1 where every column is the same mixture, and highest at the file's own width and
    its multiples. The order of the points hardly matters.
    """

    def __init__(self, flat: np.ndarray) -> None:
        self._flat, count = flat, len(flat)
        self._widths = [w for w in range(2, _MAX_WIDTH + 1) if count % w == 0 or w < 6]
        is_small = count < 2 * len(_SAMPLE_POSITIONS)
        self._indices = np.arange(count) if is_small else (_SAMPLE_POSITIONS * count).astype(int)
        words = flat.view("<u4")[self._indices]
        self._bins = _BINS[words >> 23]
        totals = np.bincount(self._bins, minlength=_BIN_COUNT).tolist()
        paired = sum(total for total in totals if total > 1)
        self._weights = np.array([1 / max((total - 1) * paired, 1) for total in totals])
        self._error = math.sqrt(2 * max(_BIN_COUNT - totals.count(0), 2)) / max(len(words), 1)
        subnormal = totals[_ZERO] - len(words) + int(np.count_nonzero(words << 1))
        # Whether nearly every value is zero or within 2**-20 to 2**13.
        self.are_ordinary = 200 * (totals[_UNUSUAL] + subnormal) < len(words) - totals[_ZERO]
        self._scores = {1: 1.0}

    def is_ruled_out(self, width: int, is_suspicious: bool = False) -> bool:
        """Whether the values evidently have another width. `is_suspicious` lowers the threshold."""
        threshold = _WEAK_EVIDENCE if is_suspicious else _STRONG_EVIDENCE
        base = self._get_score(width)
        gain = base / max(self._get_score(math.gcd(width, 2)), 1)  # lasers alone can alternate
        if base < 2 and self._compute_z(self._score_transposed(), max(3 * gain - 2, 1)) > threshold:
            return True
        for other in self._widths:
            # Test only widths whose common factor with `width` explains most of its score.
            if other % width and base < 1.25 * self._get_score(math.gcd(other, width)):
                score = self._get_score(other)
                if self._compute_z(score, base, max(other, width)) > threshold:
                    return True
                is_factor = width % other == 0 and score > 0.97 * base  # a narrower file
                if is_factor and self._compute_z(score, 1, other) > 2 * _STRONG_EVIDENCE:
                    return True
        is_wider = any(self._is_wider(width, other) for other in self._widths if other % width == 0)
        return is_wider and not _interleaves_lasers(self._flat, width)

    def estimate_width(self) -> int | None:
        """Return a significant width, TRANSPOSED or None. For error messages only."""
        best_score = max(map(self._get_score, self._widths))
        if self._compute_z(self._score_transposed(), best_score) > _WEAK_EVIDENCE:
            return TRANSPOSED
        significant = (w for w in self._widths if w > 2 and self.is_significant(w))
        return next((w for w in significant if not self.is_ruled_out(w)), None)

    def is_significant(self, width: int) -> bool:
        """Whether its columns differ at all. In a file of one value for each point they do not."""
        return self._compute_z(self._get_score(width), 1, width) > _STRONG_EVIDENCE

    def _is_wider(self, width: int, multiple: int) -> bool:
        """Lasers also repeat at multiples of the true width, most visibly in a file of few rows."""
        base, is_distant = self._get_score(width), multiple > 3 * width
        has_few_rows = base > 2.5 and len(self._flat) < 64 * multiple
        min_gain = 1.4 if has_few_rows else 1.35 if is_distant else 1.12
        if (is_distant and base >= 1.75) or self._get_score(multiple) <= min_gain * base:
            return False
        xyz = [self._score_groups(n).reshape(-1, width)[:, :3].sum() for n in (multiple, width)]
        pairs = (self._get_score(multiple), base), xyz
        return all(self._compute_z(a, b, multiple) > _STRONG_EVIDENCE for a, b in pairs)

    def _get_score(self, width: int) -> float:
        if width not in self._scores:
            self._scores[width] = sum(self._score_groups(width).tolist())
        return self._scores[width]

    def _score_groups(self, count: int, groups: np.ndarray | None = None) -> np.ndarray:
        """Return each group's part of the score. By default the groups are `count` columns."""
        groups = self._indices % count if groups is None else groups
        cells = np.bincount(groups * _BIN_COUNT + self._bins, minlength=count * _BIN_COUNT)
        return (cells * (cells - 1)).reshape(count, -1).dot(self._weights) * count

    def _score_transposed(self) -> float:
        """Return the score of columns that lie one after another, as in a transposed file."""
        count = max(len(self._flat), 1)
        return max(float(self._score_groups(n, self._indices * n // count).sum()) for n in (3, 4))

    def _compute_z(self, score: float, baseline: float, width: int = 4) -> float:
        """Return the difference in standard errors, or 0 if it is under 12%."""
        return (score >= 1.12 * baseline) * (score - baseline) / (self._error * math.sqrt(width))


def _interleaves_lasers(flat: np.ndarray, width: int) -> bool:
    """Whether neighbours lie in one direction, as the points of one firing do.

    Each laser then has values of its own, which must not count as further columns.
    """
    points = flat[: len(flat) // width * width].reshape(-1, width)[:, :3]
    pair = sample_rows(points[:-1]).astype(float), sample_rows(points[1:]).astype(float)
    first, second = (side[:, 0] + 1j * side[:, 1] for side in pair)
    valid = np.isfinite(first * second) & (first * second != 0)
    ratio = second[valid] / first[valid]
    rise = pair[1][valid, 2] / np.abs(second[valid]) - pair[0][valid, 2] / np.abs(first[valid])
    rescaled = (np.abs(rise) < 1e-5) & (np.abs(np.abs(ratio) - 1) > 0.1)  # not another laser
    paired = 4 * np.count_nonzero(valid) > np.count_nonzero(np.isfinite(first) & (first != 0))
    return bool(paired and np.mean((np.abs(np.angle(ratio)) < 0.2) & ~rescaled) > 0.8)
