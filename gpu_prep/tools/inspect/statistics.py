"""Statistics of a dataset under a config: drops, occupancy, and each channel's range and codes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpu_prep.config.quantization import get_unsaturated_range
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.dataset import search, sources
from gpu_prep.dataset.frames import voxelize_frames
from gpu_prep.io import ColumnRequest
from gpu_prep.ops.dynamic import dynamic_voxelize
from gpu_prep.ops.voxels import DROP_REASONS
from gpu_prep.tools.inspect import advice
from gpu_prep.tools.targets import Target

PERCENTILES = (50, 90, 99, 100)
MAX_MAP_SIDE = 1024  # of the occupancy map, in cells
FLOAT16_LIMIT = float(np.nextafter(np.float32(65520), 0))  # anything greater rounds to inf


class Statistics:
    """Accumulates in constant memory. Occupancy is before any cap."""

    def __init__(self, config: VoxelConfig) -> None:
        self.config = config
        self._float_config = self.config.replace(dtype="float32", quantization=None)
        self.frame_count = self.point_count = 0
        self.failures: list[str] = []
        self.skipped = search.SkippedFiles()
        self.dropped = np.zeros(4, np.int64)
        self.voxels_per_frame: Counter[int] = Counter()
        self.points_per_voxel: Counter[int] = Counter()
        self._downscale = -(-max(config.canvas_size) // MAX_MAP_SIDE)
        self.occupancy = np.zeros([-(-n // self._downscale) for n in config.canvas_size], np.int64)
        channels = config.channels
        self.low, self.high = np.full(channels, np.inf), np.full(channels, -np.inf)
        self.saturated = np.zeros(channels, np.int64)
        self.code_histograms = np.zeros((channels, 256), np.int64)
        self.value_histograms = np.zeros((channels, 2**16), np.int64)  # by top 16 bits

    def add_inputs(self, inputs: Iterable[str], request: ColumnRequest, topic: str | None) -> None:
        """Add every readable frame of these files, directories and patterns."""
        frames = sources.list_frames(search.find_files(inputs, self.skipped), topic)
        for _, points in sources.read_with_progress(frames, request, self.failures):
            self.add_cloud(points)

    def add_cloud(self, points: np.ndarray) -> None:
        """Add one float32 [N,F] cloud."""
        uncapped = dynamic_voxelize(points, self.config)
        self.frame_count, self.point_count = self.frame_count + 1, self.point_count + len(points)
        self.voxels_per_frame[len(uncapped.num_points)] += 1
        sizes, counts = np.unique(uncapped.num_points, return_counts=True)
        self.points_per_voxel.update(dict(zip(sizes.tolist(), counts.tolist(), strict=True)))
        np.add.at(self.occupancy, tuple(uncapped.coordinates[:, 2:].T // self._downscale), 1)

        (frame,) = voxelize_frames([points], self._float_config, "cpu")
        self.dropped += frame["dropped"]
        channels = np.ascontiguousarray(frame["values"].T)
        if self.config.quantization:
            (frame,) = voxelize_frames([points], self.config, "cpu")
            for c, codes in enumerate(frame["values"].T.view(np.uint8) ^ 128):
                self.code_histograms[c] += np.bincount(codes, minlength=256)
        lowest, highest = self.limits
        for c, values in enumerate(channels):
            finite = values[np.isfinite(values)]
            self.low[c], self.high[c] = (
                finite.min(initial=self.low[c]),
                finite.max(initial=self.high[c]),
            )
            self.saturated[c] += np.count_nonzero((values < lowest) | (values > highest))
            self.value_histograms[c] += np.bincount(values.view(np.uint32) >> 16, minlength=2**16)

    @property
    def limits(self) -> tuple[float, float]:
        """A value outside this range saturates."""
        if q := self.config.quantization:
            low, high = get_unsaturated_range(self.config.spec.conversion)
            return low * q.step, high * q.step
        limit = FLOAT16_LIMIT if self.config.dtype == "float16" else np.inf
        return -limit, limit

    def build_report(self, target: Target) -> dict[str, Any]:
        """The results as a JSON-serializable dict."""
        config = self.config
        channels = [self._describe_channel(c) for c in range(config.channels)]
        voxels, sizes = (
            _compute_percentiles(self.voxels_per_frame),
            _compute_percentiles(self.points_per_voxel),
        )
        return {
            "frames": self.frame_count,
            "points": self.point_count,
            "kept": self.point_count - int(self.dropped.sum()),
            "dropped": dict(zip(DROP_REASONS, self.dropped.tolist(), strict=True)),
            "frames_over_max_voxels": sum(
                n for size, n in self.voxels_per_frame.items() if size > self.config.max_voxels
            ),
            "voxels_per_frame": voxels,
            "points_per_voxel": sizes,
            "channels": channels,
            "resolution": advice.compute_resolution(
                config, channels, config.dtype, config.quantization
            ),
            "suggested": advice.suggest_settings(
                config, target, channels, voxels["p100"], sizes["p99"]
            ),
            "failures": self.failures,
            "left_out": self.skipped.format_lines(),
        }

    def _describe_channel(self, c: int) -> dict[str, Any]:
        has_values, total = bool(self.low[c] <= self.high[c]), int(self.value_histograms[c].sum())
        in_use = (
            int(np.count_nonzero(self.code_histograms[c])) if self.config.quantization else None
        )
        return {
            "name": self.config.channel_names[c],
            "min": float(self.low[c]) if has_values else None,
            "max": float(self.high[c]) if has_values else None,
            "saturated": int(self.saturated[c]),
            "saturated_share": int(self.saturated[c]) / max(total, 1),
            "codes_in_use": in_use,
            "collapsed": in_use == 1 and bool(self.low[c] < self.high[c]),
        }


def _compute_percentiles(histogram: Counter[int]) -> dict[str, int]:
    values = sorted(histogram) or [0]
    cumulative = np.cumsum([histogram[value] for value in values])
    indices = np.searchsorted(cumulative * 100, np.multiply(PERCENTILES, cumulative[-1]))
    return {f"p{p}": values[index] for p, index in zip(PERCENTILES, indices, strict=True)}
