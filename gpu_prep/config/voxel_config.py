"""The voxel config: the grid, the capacities, the encoding and the layout."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpu_prep.config.encodings import ENCODINGS, list_channel_names
from gpu_prep.config.quantization import Quantization, as_quantization, make_conversion
from gpu_prep.core import checks
from gpu_prep.core.checks import to_float32
from gpu_prep.core.specs import BOUNDS, Axis, VoxelSpec

MAX_COLUMNS = 256
MAX_POINTS_PER_VOXEL = 2**16
MAX_AXIS_CELLS = 2**24  # float32 counts exactly up to here
MAX_GRID_CELLS = 2**48  # a cell and a position in a chunk share one int64 sort key

CHOICES = {
    "bounds": BOUNDS,
    "overflow": ("drop", "merge", "merge-dsp"),
    "encoding": tuple(ENCODINGS),
    "dtype": checks.DTYPES,
    "layout": ("packed", "flat", "padded", "ctm", "cmt"),
    "num_points_dtype": ("int32", "float32"),
}
# Keys that `to_dict` omits at these values. Prepared shards are named after a config's text.
OMITTED_DEFAULTS = {"coordinate_width": None, "num_points_dtype": "int32"}

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class VoxelConfig:
    """A checked, immutable voxelize configuration. `docs/formats.md` defines each key."""

    columns: tuple[str, ...]
    point_cloud_range: tuple[float, ...]
    voxel_size: tuple[float, ...]
    max_voxels: int
    max_points_per_voxel: int
    max_points: int | None = None
    bounds: str = "cell"
    overflow: str = "drop"
    encoding: str = "raw"
    dtype: str = "float32"
    quantization: Quantization | None = None
    layout: str = "packed"
    intensity_range: tuple[float, ...] | None = None
    alignment: int | tuple[int, int] = 1
    coordinate_width: int | None = None
    num_points_dtype: str = "int32"
    json: str = dataclasses.field(init=False, repr=False, compare=False)  # `to_dict`, as text

    def __post_init__(self) -> None:
        vars(self).update(self._validate_fields())
        self._check_grid()
        self._check_combinations()
        vars(self)["json"] = json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "VoxelConfig":
        fields = [field for field in dataclasses.fields(cls) if field.init]
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        checks.validate_keys("config", settings, [field.name for field in fields], required)
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        """The keys, in types that JSON holds. `from_dict` is the inverse."""
        settings = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        settings["quantization"] = self.quantization and self.quantization.to_dict()
        kept = (item for item in settings.items() if item not in OMITTED_DEFAULTS.items())
        return {key: list(value) if isinstance(value, tuple) else value for key, value in kept}

    def replace(self, **overrides: object) -> "VoxelConfig":
        return self.from_dict(self.to_dict() | overrides)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.to_dict(),)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """Cells along x, y and z."""
        return tuple(math.floor(cells + 0.5) for cells in self._divide_range())

    @property
    def canvas_size(self) -> tuple[int, int]:
        """The `rows` and `columns` that `pillar_scatter` needs for this grid."""
        return self.grid[1], self.grid[0]

    @property
    def channels(self) -> int:
        """C, the number of channels in a row of the features."""
        return len(self.columns) + ENCODINGS[self.encoding].offsets

    @property
    def channel_names(self) -> tuple[str, ...]:
        """A name for each channel, such as "intensity" or "x-mean"."""
        return list_channel_names(ENCODINGS[self.encoding], self.columns)

    def shapes(self, clouds: int, voxels: int, points: int = 0) -> tuple[Shape, Shape, Shape]:
        """The shapes of features, coordinates and num_points for `voxels` in `clouds` clouds.

        Only the `flat` layout needs `points`, the total number of kept points.
        """
        spec = self.spec
        m, t, c = spec.max_voxels, spec.rows, spec.channels
        voxel = (c,) if spec.encoding.averaged else (t, c)
        if spec.packed:
            return (points, c) if spec.flat else (voxels, *voxel), (voxels, 4), (voxels,)
        if self.layout == "padded":
            return (clouds, m, *voxel), (clouds, m, spec.coordinate_width), (clouds, m)
        plane = (t, spec.feature_rows) if self.layout == "ctm" else (spec.feature_rows, t)
        return (clouds, c, *plane), (clouds, 1, m, 4), (clouds, m)

    @cached_property
    def spec(self) -> VoxelSpec:
        """This config as the plain numbers that the backends take."""
        lo, hi, size = self._round_geometry()
        m, t, c = self.max_voxels, self.max_points_per_voxel, self.channels
        encoding = ENCODINGS[self.encoding]
        rows, voxel_rows = self._align_sizes(m, 1 if encoding.averaged else t)
        strides = {"ctm": (1, rows, voxel_rows * rows), "cmt": (voxel_rows, 1, rows * voxel_rows)}
        ranges = [*zip(lo, hi, strict=True), tuple(map(to_float32, self.intensity_range or (0, 1)))]
        ranges = (ranges + [(0.0, 1.0)] * len(self.columns))[: len(self.columns)]
        padded_width = self.coordinate_width or (2 if self.grid[2] == 1 else 3)
        return VoxelSpec(
            columns=len(self.columns),
            lo=lo,
            hi=hi,
            size=size,
            grid=self.grid,
            axes=tuple(map(Axis, lo, hi, size, map(float, self.grid))),
            bounds=BOUNDS.index(self.bounds),
            max_points=self.max_points or checks.INT32_MAX,
            max_voxels=m,
            slots=t,
            overflow=self.overflow,
            encoding=encoding,
            channels=c,
            rows=voxel_rows,
            origin=tuple(low for low, _ in ranges),
            span=tuple(to_float32(high - low) for low, high in ranges),
            conversion=make_conversion(self.dtype, self.quantization),
            packed=self.layout in ("packed", "flat"),
            flat=self.layout == "flat" and not encoding.averaged,
            feature_rows=rows,
            strides=strides.get(self.layout, (voxel_rows * c, c, 1)),
            coordinate_width=padded_width if self.layout == "padded" else 4,
            unused_coordinate=-1 if self.layout in strides else 0,
        )

    def _align_sizes(self, m: int, t: int) -> tuple[int, int]:
        steps = 1, 1
        if isinstance(self.alignment, tuple) and self.layout in ("ctm", "cmt"):
            steps = self.alignment
        elif isinstance(self.alignment, int) and self.layout == "ctm":
            steps = self.alignment, 1
        return m + -m % steps[0], t + -t % steps[1]

    def _round_geometry(self) -> tuple[tuple[float, ...], ...]:
        """lo, hi and size, rounded to float32."""
        triples = self.point_cloud_range[:3], self.point_cloud_range[3:], self.voxel_size
        return tuple(tuple(map(to_float32, triple)) for triple in triples)

    def _divide_range(self) -> list[float]:
        axes = zip(*self._round_geometry(), strict=True)
        return [to_float32(to_float32(hi - lo) / size) for lo, hi, size in axes]

    def _validate_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "columns": _validate_columns(self.columns),
            "point_cloud_range": checks.validate_floats(
                "point_cloud_range", self.point_cloud_range, 6
            ),
            "voxel_size": checks.validate_floats("voxel_size", self.voxel_size, 3, positive=True),
            "max_voxels": checks.validate_int("max_voxels", self.max_voxels, 1),
            "max_points_per_voxel": checks.validate_int(
                "max_points_per_voxel", self.max_points_per_voxel, 1, MAX_POINTS_PER_VOXEL
            ),
            "alignment": _validate_alignment(self.alignment),
            "quantization": as_quantization(self.quantization),
        }
        for key, options in CHOICES.items():
            fields[key] = checks.validate_choice(key, getattr(self, key), options)
        if self.max_points is not None:
            fields["max_points"] = checks.validate_int("max_points", self.max_points, 1)
        if self.coordinate_width is not None:
            width = checks.validate_int("coordinate_width", self.coordinate_width, 2, 4)
            fields["coordinate_width"] = width
        if self.intensity_range is not None:
            low, high = checks.validate_floats("intensity_range", self.intensity_range, 2)
            _check_range("intensity_range", to_float32(low), to_float32(high))
            fields["intensity_range"] = (low, high)
        return fields

    def _check_grid(self) -> None:
        lo, hi, _ = self._round_geometry()
        for axis, low, high, cells in zip("xyz", lo, hi, self._divide_range(), strict=True):
            _check_range(f"point_cloud_range on {axis}", low, high)
            if not 0.5 <= cells <= MAX_AXIS_CELLS:
                raise ValueError(
                    f"voxel_size={self.voxel_size} and point_cloud_range={self.point_cloud_range} "
                    f"give {cells:g} cells on {axis}; "
                    f"an axis must have between 1 and {MAX_AXIS_CELLS}"
                )
        if math.prod(self.grid) > MAX_GRID_CELLS:
            raise ValueError(f"voxel_size gives a grid of {self.grid}; the limit is 2**48 cells")

    def _check_combinations(self) -> None:
        planar, encoding = self.layout in ("ctm", "cmt"), ENCODINGS[self.encoding]
        if self.overflow != "drop" and (encoding.averaged or encoding.offsets):
            raise ValueError(
                f"overflow {self.overflow!r} mixes several cells in one voxel, "
                f"so encoding {self.encoding!r} has no meaning with it"
            )
        if planar and encoding.averaged:
            raise ValueError(f"layout {self.layout!r} needs a point axis; encoding 'mean' has none")
        if self.grid[2] > 1 and (planar or self.bounds != "cell"):
            setting = f"layout {self.layout!r}" if planar else f"bounds {self.bounds!r}"
            raise ValueError(
                f"{setting} needs one z cell, but voxel_size={self.voxel_size} gives {self.grid[2]}"
            )
        if self.grid[2] > 1 and self.coordinate_width == 2:
            raise ValueError(f"coordinate_width 2 omits z, which has {self.grid[2]} cells")
        if encoding.normalized and len(self.columns) > 3 and not self.intensity_range:
            raise ValueError(f"encoding 'normalize' needs intensity_range for {self.columns[3]!r}")
        if self.dtype == "int8" and self.quantization is None:
            raise ValueError("dtype 'int8' needs a quantization: your model's scale or multiplier")
        if self.dtype != "int8" and self.quantization is not None:
            raise ValueError(
                f"a quantization applies to dtype 'int8' only, not {self.dtype!r}; "
                "set quantization=None or dtype='int8'"
            )


def _check_range(name: str, low: float, high: float) -> None:
    if not low < high:
        raise ValueError(f"{name} is empty: {low:g} is not below {high:g}")
    checks.validate_float(f"the width of {name}", high - low)


def _validate_alignment(alignment: Any) -> int | tuple[int, ...]:
    if not isinstance(alignment, list | tuple):
        return checks.validate_int("alignment", alignment, 1)
    if len(alignment) != 2:
        raise ValueError(f"alignment must be one number, or two for M and T; got {alignment!r}")
    return tuple(checks.validate_int("alignment", step, 1) for step in alignment)


def _validate_columns(columns: Any) -> tuple[str, ...]:
    names = checks.validate_sequence("columns", columns)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"columns must be strings, got {columns!r}")
    names = tuple(name.lower() for name in names)
    if names[:3] != ("x", "y", "z"):
        raise ValueError(f"columns must start with x, y, z; got {', '.join(names[:3])}")
    if len(set(names)) != len(names):
        raise ValueError(f"columns repeats a name: {', '.join(names)}")
    checks.validate_int("the number of columns", len(names), 3, MAX_COLUMNS)
    return names
