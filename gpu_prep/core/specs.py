"""Checked requests as plain numbers: all that a backend knows of a config.

Every float here is already rounded to float32, unless it says otherwise.
"""

from typing import NamedTuple

ROUNDINGS = ("nearest-even", "toward-zero", "toward-positive", "toward-negative")
BOUNDS = ("cell", "open", "xy")


class Conversion(NamedTuple):
    """How a float32 value becomes an output element. All but `dtype` apply to int8 only."""

    dtype: str
    factor: float = 1.0
    divide: bool = False  # value / factor, or else value * factor
    zero_point: int = 0
    rounding: int = 0  # an index into ROUNDINGS


class Encoding(NamedTuple):
    """What a kept point's row holds: its columns, then offsets of its x, y and z."""

    averaged: bool = False  # a voxel has one row, the mean of its points
    normalized: bool = False  # each column is `(p - origin) / span`
    from_mean: int = 0  # how many axes follow as offsets from the voxel's mean: 0 or 3
    from_centre: int = 0  # and after them, from the centre of its cell
    centred: bool = False  # the offsets from the centre also replace the first raw coordinates

    @property
    def offsets(self) -> int:
        return self.from_mean + self.from_centre

    @property
    def copies(self) -> bool:
        return not any(self)


class Axis(NamedTuple):
    """One axis of a voxel grid."""

    lo: float
    hi: float
    size: float
    cells: float  # float32 holds the count exactly


class VoxelSpec(NamedTuple):
    """A voxelize request. Triples are x, y, z."""

    columns: int
    lo: tuple[float, ...]
    hi: tuple[float, ...]
    size: tuple[float, ...]
    grid: tuple[int, ...]
    axes: tuple[Axis, ...]  # the four above, by axis
    bounds: int  # an index into BOUNDS
    max_points: int
    max_voxels: int
    slots: int  # points kept per voxel
    overflow: str
    encoding: Encoding
    channels: int
    rows: int  # of channels, in a voxel, with alignment padding
    origin: tuple[float, ...]  # `normalize` is (p - origin) / span, one entry per column
    span: tuple[float, ...]
    conversion: Conversion
    packed: bool
    flat: bool  # features have no empty slots, so a voxel's rows start where the last one's end
    feature_rows: int  # voxels per cloud in fixed layouts' features, with alignment padding
    strides: tuple[int, int, int]  # of a voxel, a slot and a channel in features, in elements
    coordinate_width: int  # a row is the last 2, 3 or 4 of (batch, z, y, x)
    unused_coordinate: int  # z, y and x of the rows past `count`
    dynamic: bool = False  # each point's voxel is wanted, and no features


class ScatterSpec(NamedTuple):
    """A scatter request. Features and coordinates are flattened to rows."""

    clouds: int
    height: int
    width: int
    packed: int  # 1 if the clouds' rows follow one another, or else each has a fixed number
    feature_rows: int  # a cloud's, or all of them when packed
    coordinate_rows: int
    planar: int  # 1 if the canvas is [B,C,H,W]
    fill: int  # of empty cells
    distinct: int  # 1 if no two rows have one cell


class PlanShape(NamedTuple):
    """The frustum and the grid that a BEV plan connects.

    A plan is two int32 tables. `spans[sample, cell]` is a begin and an end in `entries[sample]`,
    and an entry is `pixel << depth_bits | depth`, with `pixel = (camera * height + h) * width + w`.
    """

    cameras: int
    depths: int
    height: int
    width: int
    nx: int
    ny: int
    nz: int

    @property
    def pixels(self) -> int:
        return self.cameras * self.height * self.width

    @property
    def points(self) -> int:
        return self.pixels * self.depths

    @property
    def cells(self) -> int:
        return self.nx * self.ny * self.nz

    @property
    def depth_bits(self) -> int:
        return (self.depths - 1).bit_length()


class PoolSpec(NamedTuple):
    """A pool request. Depth and context are [B,N,fH,fW,D or C] views with any strides."""

    shape: PlanShape
    swap_xy: bool  # output rows run along y
    dtype: str  # of the inputs
    depth_zero_point: int
    context_zero_point: int
    conversion: Conversion
    channels_last: bool

    @property
    def output_size(self) -> tuple[int, int]:
        """The result's rows and columns."""
        shape = self.shape
        return (shape.ny, shape.nx) if self.swap_xy else (shape.nx, shape.ny)
