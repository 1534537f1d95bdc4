"""A model of voxelize with injectable faults, in cached stages."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.tools.verify.conversion import convert
from gpu_prep.tools.verify.settings import Setup

PointArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # each with a row for each point

f32: Any = np.float32
CELL_FAULTS = ("reciprocal-cells", "truncated-cells", "clamped-cells")


@dataclass(frozen=True, eq=False)
class Groups:
    """Each voxel's cell and points."""

    keys: np.ndarray  # the cell, as `ravel_cells` numbers it
    sizes: np.ndarray
    members: np.ndarray  # the points' indices, voxel after voxel
    dropped: np.ndarray
    _first_occurrences: dict[bytes, Any] = field(default_factory=dict)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @functools.cached_property
    def _by_key(self) -> np.ndarray:
        return np.argsort(self.keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the voxel of each cell, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        indices = np.searchsorted(self.keys[self._by_key], keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[self._by_key[indices]] == keys, self._by_key[indices], -1)

    def find_first(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct results of `find`, and where each first occurs."""
        digest = xxhash.xxh3_128_digest(keys.data)
        if digest not in self._first_occurrences:
            self._first_occurrences[digest] = np.unique(self.find(keys), return_index=True)
        return self._first_occurrences[digest]

    def gather_points(self, voxels: np.ndarray) -> PointArrays:
        """Return each point's index in the cloud, its voxel's index in `voxels`, and its slot."""
        voxel_indices, slot = expand_runs(self.sizes[voxels])
        return self.members[self.starts[voxels][voxel_indices] + slot], voxel_indices, slot


def expand_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive runs, return each element's run and its index within the run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]


def ravel_cells(coordinates: np.ndarray, config: VoxelConfig) -> np.ndarray:
    """Return each row's linear cell index, or -1 if invalid. A row ends with (batch, z, y, x)."""
    keys, valid = np.zeros(len(coordinates), np.int64), np.ones(len(coordinates), bool)
    lengths = (1, *config.grid[::-1])[-coordinates.shape[1] :]
    for index, length in zip(coordinates.T, lengths, strict=True):
        keys, valid = keys * length + index, valid & (index >= 0) & (index < length)
    return np.where(valid, keys, -1)


def unravel_cells(keys: np.ndarray, config: VoxelConfig) -> np.ndarray:
    """Return [n,4] coordinates (batch, z, y, x)."""
    return np.stack(np.unravel_index(keys, (1, *config.grid[::-1])), axis=-1)


class Model:
    """One cloud, and a cache of its groupings."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        self._cells: dict[Any, tuple[bytes, np.ndarray]] = {}
        self._groups: dict[Any, Groups] = {}

    def group_points(self, setup: Setup, capped: bool = True) -> Groups:
        """Without `capped`, every occupied cell is a voxel that holds all of its points."""
        config, axes = setup.config, tuple(get_order(setup, "columns", setup.config.columns)[:3])
        faults = tuple(name for name in CELL_FAULTS if name in setup.assumed)
        rule = config.spec.axes, config.bounds, config.max_points, axes, faults
        if rule not in self._cells:
            cells = _locate(self.points[: config.max_points].T[list(axes)], config, faults)
            self._cells[rule] = xxhash.xxh3_128_digest(cells.data), cells
        digest, cells = self._cells[rule]  # most rules give the same cells
        caps = capped and (config.max_voxels, config.max_points_per_voxel, config.overflow)
        key = digest, config.grid, caps
        if key not in self._groups:
            groups = (_group if capped else _group_all)(cells, config)
            groups.dropped[0] = len(self.points) - cells.shape[1]
            self._groups[key] = groups
        return self._groups[key]

    def read_columns(self, setup: Setup, indices: np.ndarray) -> np.ndarray:
        """Return these points as the device reads them."""
        points, columns = self.points.take(indices, axis=0), setup.config.columns
        if "columns" in setup.assumed:
            points = points[:, get_order(setup, "columns", columns)]
        for name, apply in (("intensity-divisor", np.divide), ("intensity-factor", np.multiply)):
            if name in setup.assumed:
                if "intensity" not in columns:
                    raise ValueError(f"--assume {name} needs an intensity, not only {columns}")
                column = points[:, columns.index("intensity")]
                with np.errstate(all="ignore"):
                    apply(column, f32(setup.assumed[name]), out=column)
        return points

    @np.errstate(all="ignore")
    def compute_values(self, setup: Setup, groups: Groups, voxels: np.ndarray) -> PointArrays:
        """Return these voxels' float32 rows, with each row's index in `voxels` and its slot."""
        indices, voxel_indices, slot = groups.gather_points(voxels)
        points, encoding = self.read_columns(setup, indices), setup.config.spec.encoding
        width = points.shape[1] if encoding.averaged else encoding.from_mean
        sums = np.zeros((width, len(voxels)), f32)
        for total, column in zip(sums, points.T, strict=False):
            np.add.at(total, voxel_indices, column)  # in input order
        mean = _divide(sums, f32(groups.sizes[voxels]), "reciprocal-features" in setup.assumed).T
        if encoding.averaged:
            return mean.copy(), np.arange(len(voxels)), np.zeros(len(voxels), int)
        cells = unravel_cells(groups.keys[voxels], setup.config)
        return encode(points, mean, cells, voxel_indices, setup), voxel_indices, slot

    def compute_features(self, setup: Setup, groups: Groups, voxels: Any, slots: int) -> np.ndarray:
        """Return [voxels, slots, C], in the config's type."""
        config = setup.config
        values, voxel_indices, slot = self.compute_values(setup, groups, voxels)
        if not (config.spec.encoding.copies and config.dtype == "float32"):
            values = convert(values, config.dtype, config.quantization, setup.assumed)
        shape = len(voxels), slots, config.channels
        features = np.full(shape, config.spec.conversion.zero_point, config.dtype)
        features[voxel_indices, slot] = values
        return features


def get_order(setup: Setup, assumption: str, names: tuple[str, ...]) -> list[int]:
    """Return the index in `names` of each name in the device's order."""
    order = setup.assumed[assumption].split(",") if assumption in setup.assumed else list(names)
    if sorted(order) != sorted(names):
        raise ValueError(f"--assume {assumption} must list each of {','.join(names)}, not {order}")
    return list(map(names.index, order))


def _divide(values: np.ndarray, divisor: Any, reciprocal: bool) -> np.ndarray:
    return values * (f32(1) / divisor) if reciprocal else values / divisor


@np.errstate(all="ignore")
def _locate(xyz: np.ndarray, config: VoxelConfig, faults: tuple[str, ...]) -> np.ndarray:
    """Return float32 [3,N] cells, with an x of -1 for a point that is out of range."""
    lo, hi, size, grid = np.array(config.spec.axes, f32).T[..., None]
    position = _divide(xyz - lo, size, "reciprocal-cells" in faults)
    cells = (np.trunc if "truncated-cells" in faults else np.floor)(position)
    if "clamped-cells" in faults:
        cells, inside = cells.clip(0, grid - 1), (lo <= xyz) & (xyz < hi)
    else:
        cells[2] = cells[2] if config.bounds == "cell" else 0
        inside = (cells >= 0) & (cells < grid)
    if config.bounds == "open":
        inside &= (lo < xyz) & (xyz < hi)
    elif config.bounds == "xy":
        inside[2] = np.isfinite(xyz[2])
    kept = inside.all(axis=0)
    cells = np.where(kept, cells + f32(0), f32(0))
    cells[0] -= ~kept
    return np.ascontiguousarray(cells)


def _group(cells: np.ndarray, config: VoxelConfig) -> Groups:
    """`raw` float32 copies bits, so a column can carry each point's index through voxelize."""
    numbers = np.arange(cells.shape[1], dtype=np.int32).view(f32)
    unit = VoxelConfig(
        columns=("x", "y", "z", "index"),
        point_cloud_range=(0, 0, 0, *config.grid),
        voxel_size=(1, 1, 1),
        max_voxels=config.max_voxels,
        max_points_per_voxel=config.max_points_per_voxel,
        overflow=config.overflow,
        layout="flat",
    )
    out = voxelize(np.column_stack([*cells, numbers]), unit)
    members = out.features.view(np.int32)[:, 3].copy()
    return Groups(ravel_cells(out.coordinates, config), out.num_points, members, out.dropped[0])


def _group_all(cells: np.ndarray, config: VoxelConfig) -> Groups:
    keys = ravel_cells(cells[::-1].T.astype(np.int64), config)
    outside = np.count_nonzero(keys < 0)
    members = np.argsort(keys, kind="stable")[outside:]
    starts = np.flatnonzero(np.diff(keys[members], prepend=-1))
    sizes = np.diff(starts, append=len(members))
    return Groups(keys[members[starts]], sizes, members, np.array([0, outside, 0, 0]))


@np.errstate(all="ignore")
def encode(
    points: np.ndarray, mean: Any, cells: Any, voxel_indices: Any, setup: Setup
) -> np.ndarray:
    """Return each point's float32 channels. With `mean=None`, omit the offsets from the mean."""
    spec = setup.config.spec
    encoding, xyz = spec.encoding, points[:, :3]
    if encoding.normalized:
        is_reciprocal = "reciprocal-features" in setup.assumed
        return _divide(points - f32(spec.origin), f32(spec.span), is_reciprocal)
    if not encoding.offsets:
        return points
    centres = (cells[:, :0:-1].astype(f32) + f32(0.5)) * f32(spec.size) + f32(spec.lo)
    from_centre = xyz - centres.take(voxel_indices, axis=0)
    from_mean = xyz[:, :0] if mean is None else xyz - mean.take(voxel_indices, axis=0)
    from_centre = from_centre[:, : encoding.from_centre]
    channels = np.hstack([points, from_mean, from_centre])
    if encoding.centred:
        channels[:, : encoding.from_centre] = from_centre
    return channels
