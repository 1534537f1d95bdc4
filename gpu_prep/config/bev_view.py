"""A camera frustum and the BEV grid that it is pooled into."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import ArrayLike, to_numpy
from gpu_prep.core.checks import to_float32

MAX_SAMPLES = 2**16  # along one axis of the frustum
ORDERS = ("xy", "yx")
RANGE_KEYS = ("image_size", "feature_size", "depth_range", "x_range", "y_range", "z_range")


@dataclass(frozen=True, kw_only=True)
class BevView:
    """Frustum samples and grid, named as in BEVFusion and held as float32 values.

    Attributes:
        xs, ys: the image position of each feature column and row, in pixels.
        ds: the depth of each bin, in metres.
        bx, dx, nx: along x, y and z, the first cell's centre, the cell size and the cell count.
        order: "xy" for pooled grids of [nX, nY], "yx" for [nY, nX].
    """

    xs: Sequence[float] = dataclasses.field(repr=False)
    ys: Sequence[float] = dataclasses.field(repr=False)
    ds: Sequence[float] = dataclasses.field(repr=False)
    bx: Sequence[float]
    dx: Sequence[float]
    nx: Sequence[int]
    order: str = "xy"
    json: str = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        values: dict[str, Any] = {"order": checks.validate_choice("order", self.order, ORDERS)}
        for name in ("xs", "ys", "ds", "bx", "dx"):
            length = 3 if name in ("bx", "dx") else None
            entries = checks.validate_floats(
                name, getattr(self, name), length, positive=name == "dx"
            )
            checks.validate_int(f"the length of {name}", len(entries), 1, MAX_SAMPLES)
            values[name] = tuple(map(to_float32, entries))
        # Some checkpoints store the counts as floats.
        counts = checks.validate_floats("nx", self.nx, 3, positive=True)
        values["nx"] = tuple(
            checks.validate_int("nx", int(n) if n % 1 == 0 else n, 1) for n in counts
        )
        vars(self).update(values, json=json.dumps(values))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "BevView":
        """From the keys of a config file: either RANGE_KEYS or this class's fields."""
        has_ranges = any(key in settings for key in RANGE_KEYS)
        required = RANGE_KEYS if has_ranges else ("xs", "ys", "ds", "bx", "dx", "nx")
        checks.validate_keys("view", settings, (*required, "order"), required)
        return cls.from_ranges(**settings) if has_ranges else cls(**settings)

    @classmethod
    def from_ranges(
        cls,
        image_size: Sequence[int],
        feature_size: Sequence[int],
        depth_range: Sequence[float],
        x_range: Sequence[float],
        y_range: Sequence[float],
        z_range: Sequence[float],
        order: str = "xy",
    ) -> "BevView":
        """Sizes are (height, width), and ranges are (low, high, step)."""
        image = _validate_size("image_size", image_size)
        feature = _validate_size("feature_size", feature_size)
        depths = _validate_range("depth_range", depth_range, MAX_SAMPLES)
        ranges = {"x_range": x_range, "y_range": y_range, "z_range": z_range}
        axes = [_validate_range(name, value, checks.INT32_MAX) for name, value in ranges.items()]
        return cls(
            xs=np.linspace(0, image[1] - 1, feature[1]).tolist(),
            ys=np.linspace(0, image[0] - 1, feature[0]).tolist(),
            ds=np.arange(*depths).tolist(),
            bx=[low + step / 2 for low, _, step in axes],
            dx=[step for _, _, step in axes],
            nx=[round((high - low) / step) for low, high, step in axes],
            order=order,
        )

    @classmethod
    def from_checkpoint(
        cls, frustum: ArrayLike, bx: ArrayLike, dx: ArrayLike, nx: ArrayLike, order: str = "xy"
    ) -> "BevView":
        """From a model's own buffers, bit for bit. `frustum` is [D,fH,fW,3]."""
        frustum = to_numpy(frustum)
        if frustum.ndim != 4 or frustum.shape[3] != 3 or not frustum.size:
            raise ValueError(f"frustum must have shape [D, fH, fW, 3], got {list(frustum.shape)}")
        xs, ys, ds = frustum[:1, :1, :, 0], frustum[:1, :, :1, 1], frustum[:, :1, :1, 2]
        if not np.array_equal(np.stack(np.broadcast_arrays(xs, ys, ds), axis=-1), frustum):
            raise ValueError(
                f"frustum of shape {list(frustum.shape)} is not a grid: "
                "x must vary with fW, y with fH, depth with D"
            )
        xs, ys, ds = (axis.ravel().tolist() for axis in (xs, ys, ds))
        return cls.from_dict(
            {"xs": xs, "ys": ys, "ds": ds, "bx": bx, "dx": dx, "nx": nx, "order": order}
        )

    @property
    def numbers(self) -> list[float]:
        """As the kernels read them: the grid's low corner, dx and nx, then xs, ys and ds."""
        halves = [to_float32(size / 2) for size in self.dx]
        corner = [to_float32(centre - half) for centre, half in zip(self.bx, halves, strict=True)]
        return [*corner, *self.dx, *self.nx, *self.xs, *self.ys, *self.ds]

    def samples(self) -> np.ndarray:
        """`numbers` as float32."""
        return np.array(self.numbers, np.float32)


def _validate_size(name: str, value: Any) -> list[int]:
    return [
        checks.validate_int(name, n, 1, MAX_SAMPLES)
        for n in checks.validate_sequence(name, value, 2)
    ]


def _validate_range(name: str, value: Any, limit: int) -> tuple[float, float, float]:
    low, high, step = checks.validate_floats(name, value, 3)
    checks.validate_float(f"the step of {name}", step, positive=True)
    if not 0.5 < (high - low) / step <= limit:
        raise ValueError(f"{name} must hold between 1 and {limit} steps, got {low, high, step}")
    return low, high, step
