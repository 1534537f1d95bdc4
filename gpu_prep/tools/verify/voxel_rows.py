"""One cloud's voxels with a row for each, whatever their layout."""

import math
from dataclasses import dataclass

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.tools.verify.dump import Dump, DumpFormatError, Tensor
from gpu_prep.tools.verify.settings import Setup
from gpu_prep.tools.verify.voxel_model import expand_runs, get_order

_ALIGNED_LAYOUTS = ("ctm", "cmt")  # named after their axes; the other layouts are "mtc"


@dataclass(frozen=True)
class Rows:
    """The tensors that a dump lacks are None."""

    features: np.ndarray | None  # [rows, slots, C], with any padding for alignment
    coordinates: np.ndarray  # [rows, 2..4]
    num_points: np.ndarray | None
    count: int | None
    dropped: np.ndarray | None
    channels: np.ndarray | None  # each channel's index in the dump, if they are reordered

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the features of these rows, which are ascending."""
        assert self.features is not None
        is_range = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        features = self.features[slice(rows[0], rows[-1] + 1) if is_range else rows]
        return features if self.channels is None else features[..., self.channels]

    def find_used_rows(self, config: VoxelConfig) -> np.ndarray:
        """Return the rows that the dump marks as voxels."""
        rows = np.arange(len(self.coordinates))
        if self.count is not None:
            return rows[: max(self.count, 0)]
        if config.spec.packed:
            return rows
        if config.spec.unused_coordinate:
            return rows[self.coordinates[:, -1] != config.spec.unused_coordinate]
        if self.num_points is not None:
            return rows[self.num_points != 0]
        # Unused rows also claim cell (0, 0); only their features tell them apart.
        used = np.count_nonzero(self.coordinates, axis=1) > 0
        if self.features is not None:
            last = np.flatnonzero(used).max(initial=-1) + 1
            ambiguous = np.flatnonzero(~used[: last + 1])
            is_nonempty = self.take(ambiguous) != config.spec.conversion.zero_point
            used[ambiguous] = is_nonempty.any(axis=(1, 2))
        return rows[used]


def read_rows(dump: Dump, setup: Setup) -> Rows:
    """Raises Misfit unless every tensor has the size that the settings give it."""
    config, width = setup.config, setup.config.spec.coordinate_width
    rows = len(dump["coordinates"].values("int32")) // width
    rows = rows if config.spec.packed else config.max_voxels
    coordinates = dump["coordinates"].to_shape("int32", (rows, width))
    if "swapped-coordinates" in setup.assumed:
        coordinates = coordinates[:, [*range(width - 2), -1, -2]]
    num_points, count, dropped = (
        dump[name].to_shape(dtype, (size,)) if name in dump else None
        for name, dtype, size in (
            ("num_points", config.num_points_dtype, rows),
            ("count", "int32", 1),
            ("dropped", "int32", 4),
        )
    )
    features = channels = None
    if "features" in dump and config.layout == "flat" and not config.spec.encoding.averaged:
        features = _unflatten(dump["features"], num_points, config)
    elif "features" in dump:
        features = _read_features(dump["features"], rows, setup)
    if "channels" in setup.assumed:
        channels = np.argsort(get_order(setup, "channels", config.channel_names))
    total = None if count is None else int(count[0])
    return Rows(features, coordinates, num_points, total, dropped, channels)


def lacks_padding(features: Tensor, config: VoxelConfig) -> bool:
    """Horizon's text dumps may leave out the padding for alignment."""
    if features.format != "horizon" or config.layout not in _ALIGNED_LAYOUTS:
        return False
    unpadded = config.max_voxels * config.max_points_per_voxel * config.channels
    return features.array.size == unpadded != math.prod(config.shapes(1, 0)[0])


def _read_features(tensor: Tensor, rows: int, setup: Setup) -> np.ndarray:
    config = setup.config
    if lacks_padding(tensor, config):
        config = config.replace(alignment=1)
    shape = config.shapes(1, rows)[0]
    axes = config.layout if config.layout in _ALIGNED_LAYOUTS else "mtc"
    lengths = (rows, 1, config.channels) if config.spec.encoding.averaged else shape[-3:]
    stored = setup.assumed.get("axes", axes)
    if sorted(stored) != sorted(axes):
        raise ValueError(f"--assume axes must be a permutation of mtc, not {stored!r}")
    features = tensor.to_shape(config.dtype, shape).reshape(
        [lengths[axes.index(a)] for a in stored]
    )
    return features.transpose([stored.index(axis) for axis in "mtc"])


def _unflatten(tensor: Tensor, num_points: np.ndarray | None, config: VoxelConfig) -> np.ndarray:
    max_points = config.max_points_per_voxel
    if num_points is None:
        raise DumpFormatError("layout 'flat' needs num_points, which says where each voxel ends")
    if len(invalid := num_points[~((num_points >= 0) & (num_points <= max_points))]):
        raise DumpFormatError(
            f"in layout 'flat', num_points must be 0 to {max_points}, not {invalid[0]}"
        )
    sizes = num_points.astype(np.int64)
    values = tensor.to_shape(config.dtype, (int(sizes.sum()), config.channels))
    shape = len(sizes), max_points, config.channels
    features = np.full(shape, config.spec.conversion.zero_point, config.dtype)
    features[expand_runs(sizes)] = values
    return features
