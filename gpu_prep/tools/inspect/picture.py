"""`Statistics` as a picture: occupancy, and each channel's values against its codes."""

from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.tools import pictures
from gpu_prep.tools.inspect.advice import Channel, compute_step
from gpu_prep.tools.inspect.statistics import Statistics

CHANNEL_SIZE = 352, 176
BAR_COUNT = 170
MAX_STRIPES = 120  # more codes than this in a panel would be indistinguishable


def draw_report(statistics: Statistics, report: dict[str, Any]) -> Image.Image:
    config = statistics.config
    counts = [
        _draw_counts("Voxels per frame", statistics.voxels_per_frame, config.max_voxels),
        _draw_counts("Points per voxel", statistics.points_per_voxel, config.max_points_per_voxel),
    ]
    overview = [
        pictures.draw_heat_map(
            "Occupied voxels, all frames (x right, y up)", statistics.occupancy[::-1]
        ),
        pictures.tile_images(counts, columns=1),
    ]
    channels = [
        _draw_channel(channel, histogram, config, statistics.limits)
        for channel, histogram in zip(report["channels"], statistics.value_histograms, strict=True)
    ]
    caption = f"Each channel before it becomes {config.dtype}, on a log scale. "
    caption += "A stripe holds the values of one code. " * (config.dtype == "int8")
    legend, _ = pictures.create_canvas(caption + "Red values saturate.", (3 * CHANNEL_SIZE[0], 30))
    return pictures.tile_images(
        [pictures.tile_images(overview, 2), legend, pictures.tile_images(channels, 3)], 1
    )


def _draw_counts(title: str, histogram: Counter[int], cap: int) -> Image.Image:
    top = max(min(max(histogram, default=0), 4 * cap), cap) + 1
    bins, _ = np.histogram(
        np.minimum(list(histogram), top), min(top, 96), (0, top), weights=list(histogram.values())
    )
    title = f"{title} (log scale; the line is the cap, {cap:,})"
    return pictures.draw_histogram(
        title, bins, {0: "0", 1: f"{top:,}+"}, (532, 268), marker=cap / top
    )


def _draw_channel(
    channel: Channel, histogram: np.ndarray, config: VoxelConfig, limits: tuple[float, float]
) -> Image.Image:
    low, high, q = channel["min"] or 0.0, channel["max"] or 0.0, config.quantization
    step = compute_step(max(-low, high), config.dtype, q)
    margin = max((high - low) / 25, step if q else 0) or max(abs(low), 1) / 25
    left, right = low - margin, high + margin

    def to_fraction(value: Any) -> Any:
        return (value - left) / (right - left)

    if q:
        state = f"{channel['codes_in_use']} codes, {step:.3g} apart"
        state = f"COLLAPSED to 1 code of {step:.3g}" if channel["collapsed"] else state
    else:
        state = f"steps of up to {step:.2g}"
    if channel["saturated"]:
        exceeded = [f"{limit:.3g}" for limit in limits if low < limit < high]
        state += f"; {channel['saturated_share']:.2%} " + (
            f"past {', '.join(exceeded)}" if exceeded else "saturated"
        )
    edges = _compute_code_edges(config)
    edges = edges[(edges > left) & (edges < right)]
    return pictures.draw_histogram(
        f"{channel['name']}: {state}",
        _rebin_histogram(histogram, low, high, np.linspace(left, right, BAR_COUNT + 1)),
        {to_fraction(value): f"{value:.3g}" for value in (low, high)},
        CHANNEL_SIZE,
        is_warning=channel["collapsed"] or bool(channel["saturated"]),
        stripes=to_fraction(edges) if len(edges) <= MAX_STRIPES else None,
        valid_range=(to_fraction(limits[0]), to_fraction(limits[1])),
    )


def _compute_code_edges(config: VoxelConfig) -> np.ndarray:
    """The boundaries between adjacent INT8 codes."""
    q = config.quantization
    if q is None:
        return np.empty(0)
    below = np.arange(-128, 127) - q.zero_point
    shifts = {"nearest-even": 0.5, "toward-positive": 0, "toward-negative": 1}
    return (below + shifts.get(q.rounding, below >= 0)) * q.step


def _rebin_histogram(
    histogram: np.ndarray, low: float, high: float, edges: np.ndarray
) -> np.ndarray:
    """Rebin a histogram of float32's top 16 bits to `edges`, taking each bin as uniform."""
    bins = np.flatnonzero(histogram).astype(np.uint32)
    ends = np.stack([bins << 16, bins << 16 | 0xFFFF]).view(np.float32)
    finite = np.isfinite(ends[0])
    first, last = np.sort(ends[:, finite].astype(float), axis=0).clip(low, high)
    cumulative = (edges[:, None] - first) / np.maximum(last - first, 1e-300)
    return np.diff(cumulative.clip(0, 1) @ histogram[bins[finite]])
