"""A run's statistics, and their report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.dataset.search import SkippedFiles
from gpu_prep.dataset.shard_builder import ShardResult
from gpu_prep.ops.voxels import describe_drops

_SET_ASIDE = (
    "set aside, as no longer among the inputs or read with other options: "
    "kept on disk for a later run, unless --prune is given"
)


@dataclass
class Summary:
    """The state of a run, which `prepare` passes to `progress` and returns."""

    file_count: int
    skipped: SkippedFiles
    finished_file_count: int = 0
    frame_count: int = 0
    reused_count: int = 0  # frames that an earlier run had stored
    set_aside_count: int = 0  # earlier frames that stay on disk, excluding those of failures
    pruned_count: int = 0
    unknown_shard_count: int = 0  # files that neither the manifest nor a label describes
    byte_count: int = 0
    # Voxels, kept points, and the four dropped counts.
    totals: np.ndarray = field(default_factory=lambda: np.zeros(6, np.int64))
    infinity_counts: Counter[str] = field(default_factory=Counter)  # in float16, by channel
    failures: list[dict[str, Any]] = field(default_factory=list)

    def add_shard(self, result: ShardResult, config: VoxelConfig) -> None:
        keys = [entry.key for entry in result.frames] + list(result.failures)
        self.finished_file_count += sum(not message for _, message in keys)
        self.frame_count += len(result.frames)
        self.reused_count += result.reused_count
        self.byte_count += result.byte_count
        self.totals += result.totals
        counts = zip(config.channel_names, result.infinity_counts.tolist(), strict=True)
        self.infinity_counts += Counter(dict(counts))  # `+=` discards the zeros
        for (source, message), error in result.failures.items():
            location = {} if message is None else {"message": message}
            self.failures.append({"source": source, **location, "error": error})

    def format_report(self, output_directory: object, seconds: float) -> str:
        """The report that `gpu-prep run` prints."""
        voxels, kept, *dropped = self.totals.tolist()
        protected_count = sum(len(failure.get("earlier", ())) for failure in self.failures)
        lines = [
            f"{_format_count(self.frame_count, 'frame')} in {output_directory} "
            f"({self.byte_count / 1e6:,.1f} MB), in {seconds:.1f} s",
            f"{self.frame_count - self.reused_count:,} voxelized, "
            f"{self.reused_count:,} already there",
            f"{voxels:,} voxels, {kept:,} points kept",
            f"dropped: {describe_drops(dropped)}",
            *self.skipped.format_lines(),
        ]
        for count, noun, outcome in (
            (self.set_aside_count, "earlier frame", _SET_ASIDE),
            (self.pruned_count, "earlier frame", "deleted by --prune"),
            (self.unknown_shard_count, "shard", "of unknown contents kept in shards/"),
            (len(self.failures), "input", "FAILED: see above, or manifest.json"),
            (protected_count, "earlier frame", "of those set aside: manifest.json says where"),
        ):
            if count:
                lines.append(f"{_format_count(count, noun)} {outcome}")
        for channel, count in self.infinity_counts.items():
            lines.append(
                f"WARNING: {channel} has {_format_count(count, 'value')} stored as inf, since "
                "float16 ends at 65,504; use --scale or another dtype"
            )
        return "\n  ".join(lines)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
