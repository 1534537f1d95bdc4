"""A calibration set: each frame's model inputs before quantization, one file for each tensor."""

import csv
import io
import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.dataset import search, sources, writing
from gpu_prep.io import ColumnRequest
from gpu_prep.ops.voxelize import voxelize_from_host
from gpu_prep.ops.voxels import Voxels

TENSORS = ("features", "coordinates", "num_points", "count")
WRITER_THREADS = 2  # they write earlier frames while the next one is voxelized


class Exporter:
    """One run of `gpu-prep export`."""

    def __init__(
        self, config: VoxelConfig, directory: Path, format: str, batch_axis: bool, backend: str
    ) -> None:
        self.config, self.directory, self.format, self.backend = config, directory, format, backend
        self._float_config = config.replace(dtype="float32", quantization=None)
        self._batch_axis = batch_axis
        self.frame_count = self.byte_count = 0
        self.failures: list[str] = []
        self.tensors: dict[str, dict[str, object]] = {}
        self.skipped = search.SkippedFiles()

    def write_set(
        self, inputs: list[str], request: ColumnRequest, topic: str | None, max_frames: int | None
    ) -> None:
        """Write every frame of the inputs, or `max_frames` evenly spaced ones."""
        names = (*TENSORS, search.EXPORT_SOURCES, search.EXPORT_DESCRIPTION)
        writing.check_output_directory(self.directory, names)
        paths = search.find_files(inputs, self.skipped)
        frames = sources.list_frames(paths, topic)
        if max_frames is not None:
            checks.validate_int("--frames", max_frames, 1)
            total = sum(1 for _ in sources.list_frames(paths, topic))
            frames = _select_evenly(frames, total, max_frames)
        with writing.stage_directory(self.directory, names) as staging:
            clouds = sources.read_with_progress(frames, request, self.failures, max_frames)
            self._write_frames(clouds, staging)
            description = {"version": 1, "frames": self.frame_count, "format": self.format}
            description |= {"tensors": self.tensors, "config": self.config.to_dict()}
            text = json.dumps(description, indent=1) + "\n"
            writing.write_file(staging / search.EXPORT_DESCRIPTION, [text.encode()])

    def format_report(self) -> str:
        lines = [
            f"{self.frame_count:,} frames, {self.byte_count / 1e6:,.1f} MB, in {self.directory}"
        ]
        for name, tensor in self.tensors.items():
            shape = str(tensor["shape"]).replace("None", "varies")
            lines.append(f"  {name}/000000.{self.format}  {tensor['dtype']} {shape}")
        if self.failures:
            lines.append(f"{len(self.failures):,} frames could not be read")
        return "\n".join(lines + self.skipped.format_lines())

    def _write_frames(
        self, clouds: Iterable[tuple[sources.Frame, np.ndarray]], staging: Path
    ) -> None:
        for name in TENSORS:
            (staging / name).mkdir()
        pending: deque[Future[None]] = deque()
        table = csv.writer(text := io.StringIO())
        table.writerow(["frame", "source", "message"])
        with ThreadPoolExecutor(WRITER_THREADS) as pool:
            for frame, points in clouds:
                arrays, stem = self._compute_model_inputs(points), f"{self.frame_count:06}"
                if len(pending) == WRITER_THREADS:
                    pending.popleft().result()
                pending.append(pool.submit(self._write_frame, staging, stem, arrays))
                table.writerow([stem, *frame.key])
                self.frame_count += 1
                self.byte_count += sum(array.nbytes for array in arrays.values())
        for future in pending:
            future.result()
        data = text.getvalue().encode(errors="surrogateescape")
        writing.write_file(staging / search.EXPORT_SOURCES, [data])

    def _compute_model_inputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        arrays = get_stored_arrays(voxelize_from_host([points], self._float_config, self.backend))
        for name in TENSORS:
            shape: list[int | None] = list(arrays[name].shape)
            if name != "count" and self.config.spec.packed:
                shape[0] = None
            elif name != "count" and not self._batch_axis:
                arrays[name], shape = arrays[name][0], shape[1:]
            self.tensors[name] = {"dtype": arrays[name].dtype.name, "shape": shape}
        return {name: arrays[name] for name in TENSORS}

    def _write_frame(self, staging: Path, stem: str, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            chunks = writing.encode_npy(array) if self.format == "npy" else [array]
            writing.write_file(staging / name / f"{stem}.{self.format}", chunks)


def get_stored_arrays(voxels: Voxels) -> dict[str, np.ndarray]:
    """The arrays of `voxels` by name, with `num_points` in the config's `num_points_dtype`."""
    num_points = voxels.num_points.astype(voxels.config.num_points_dtype, copy=False)
    return voxels.arrays() | {"num_points": num_points}


def _select_evenly(
    frames: Iterable[sources.Frame], total: int, count: int
) -> Iterator[sources.Frame]:
    """The middle frame of each of `count` equal intervals."""
    count = min(count, total)
    indices = {(2 * interval + 1) * total // (2 * count) for interval in range(count)}
    return (frame for index, frame in enumerate(frames) if index in indices)
