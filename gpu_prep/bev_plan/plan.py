"""The plan object."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_prep.bev_plan import format1, format2_writer, header, plugins
from gpu_prep.bev_plan.format2_writer import Tiling
from gpu_prep.bev_plan.header import CellLists
from gpu_prep.config.bev_view import ORDERS
from gpu_prep.core import checks, streams
from gpu_prep.core.arrays import (
    Array,
    Device,
    disable_inference_mode,
    get_device,
    to_numpy,
    to_torch,
)
from gpu_prep.core.specs import PlanShape

Tables = tuple[Array, Array]  # spans and entries, as described at PlanShape

_SMALL_GRID = 2**20


@dataclass(frozen=True, eq=False)
class BevPlan:
    """Which frustum points fall in each BEV cell, and in what order they are summed.

    Made by `bev_pool_plan` or `BevPlan.from_bytes`, and never changed afterwards. It serves
    either backend: its tables are copied to another device when first needed there.
    """

    shape: PlanShape
    order: str
    format: int
    samples: int  # 1 serves every sample of a batch
    _tables: dict[str, Tables] = field(repr=False)  # by device
    _tiling: Tiling | None = field(default=None, repr=False)
    _bytes: bytes | None = field(default=None, repr=False)  # if it was loaded

    @classmethod
    def from_bytes(
        cls, data: bytes | bytearray | memoryview | np.ndarray, order: str | None = None
    ) -> "BevPlan":
        """Load and check a plan of either format.

        Bytes that `to_bytes` wrote for order "yx" say so. Others load as `order`, or else "xy".
        """
        data = data if type(data) is bytes else bytes(memoryview(data))  # type: ignore[arg-type]
        version, shape, contents, used = _parse_plan(data)
        tagged = data[header.TAG_BYTES] == header.YX_TAG
        order = checks.validate_choice("order", ORDERS[tagged] if order is None else order, ORDERS)
        if tagged and order != "yx":
            raise ValueError("these bytes hold a plan of order 'yx', not 'xy'; leave order out")
        plan = cls(shape, order, version, 1, {}, None, data[:used])
        # A few bytes of format 2 can name a huge grid, whose table then waits for its first use.
        if shape.cells <= max(used, _SMALL_GRID):
            plan._tables["cpu"] = _tabulate(contents, shape)
        return plan

    def __getstate__(self) -> dict[str, Any]:
        """Copies on other devices are left out, so that loading does not need those devices."""
        for spans, _ in self._tables.values():
            streams.wait_for_write(spans)
        plain = {"shape": tuple(self.shape), "_tiling": self._tiling and tuple(self._tiling)}
        return vars(self) | plain | {"_tables": dict(list(self._tables.items())[:1])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`torch.load` may have moved the tables, or made them in inference mode."""
        tables = {}
        for pair in state["_tables"].values():
            device = get_device(pair[0])
            with disable_inference_mode():
                tables[device] = tuple(to_numpy(t) if device == "cpu" else t.clone() for t in pair)
            if device != "cpu":
                streams.mark_constant(tables[device][0])
        tiling = state["_tiling"] and Tiling(*state["_tiling"])
        vars(self).update(state, shape=PlanShape(*state["shape"]), _tables=tables, _tiling=tiling)

    def to_bytes(self, sample: int | None = None) -> bytes:
        """One sample's plan in its format. A loaded plan gives the bytes it was loaded from."""
        sample = self._validate_sample(sample)
        if self._bytes is not None:
            data = self._bytes
        elif self._tiling is None:
            data = format1.write(self.shape, *_get_sample_tables(self, sample))
        else:
            data = format2_writer.write(self.shape, *_get_sample_tables(self, sample), self._tiling)
        if self.order == "yx":
            return data[: header.TAG_BYTES.start] + header.YX_TAG + data[header.TAG_BYTES.stop :]
        return data

    @property
    def capacity(self) -> int:
        """The most bytes that a plan of this shape and format takes, for any calibration.

        For format 1 this is SiMa's worst case. For format 2 it bounds what `to_bytes` writes.
        """
        if self.format == 1:
            return format1.compute_capacity(self.shape)
        if self._tiling is not None:
            return format2_writer.compute_capacity(self.shape, *self._tiling[:3])
        data = self.to_bytes()
        workers, _, *tile = np.frombuffer(data, "<u4", 15)[11:].tolist()
        return max(format2_writer.compute_capacity(self.shape, workers, *tile), len(data))

    def to_buffer(self, sample: int | None = None) -> np.ndarray:
        """`to_bytes` and then zeros, as uint8 [capacity]: a device's input of a fixed size."""
        data, buffer = self.to_bytes(sample), np.zeros(self.capacity, np.uint8)
        buffer[: len(data)] = np.frombuffer(data, np.uint8)
        return buffer

    def to_bev_pool_v2(self, sample: int | None = None) -> dict[str, np.ndarray]:
        """The five int32 arrays that BEVDet's BEVPoolv2 kernel and its TensorRT plugin take.

        They are `ranks_depth`, `ranks_feat`, `ranks_bev`, `interval_starts` and
        `interval_lengths`, for depth [N,D,fH,fW] and context [N,fH,fW,C]. The kernel's output is
        then [nZ,nY,nX,C] for a plan of order "yx", as in BEVDet, and [nZ,nX,nY,C] for "xy".
        """
        lists = extract_cell_lists(self, self._validate_sample(sample))
        return plugins.to_bev_pool_v2(self.shape, self.order, lists)

    def to_cuda_bevfusion(self, sample: int | None = None) -> dict[str, np.ndarray]:
        """The two arrays that the pool of NVIDIA's CUDA-BEVFusion takes, for one z cell.

        `indices` is uint32 [N*D*fH*fW]. Each row of the int32 `intervals` is a cell's begin and
        end in it, and that cell's offset in one channel of the output.
        """
        lists = extract_cell_lists(self, self._validate_sample(sample))
        return plugins.to_cuda_bevfusion(self.shape, self.order, lists)

    def _validate_sample(self, sample: int | None) -> int:
        if sample is None and self.samples > 1:
            raise ValueError(f"this plan has {self.samples} samples; say which with `sample`")
        return checks.validate_int("sample", sample or 0, 0, self.samples - 1)

    def cell_lengths(self) -> np.ndarray:
        """The number of points in each cell, as [samples, nX, nY, nZ]."""
        spans = to_numpy(get_device_tables(self, "cpu")[0])
        return (spans[..., 1] - spans[..., 0]).reshape(self.samples, *self.shape[4:])

    def to(self, device: "Device") -> "BevPlan":
        """The same plan with its tables already on `device`, as graph capture needs."""
        import torch

        device = get_device(torch.empty(0, device=device))
        return dataclasses.replace(self, _tables={device: get_device_tables(self, device)})


def get_device_tables(plan: BevPlan, device: str) -> Tables:
    """For the package's own use: the plan's tables, which must not be written."""
    tables = plan._tables
    if not tables:
        tables["cpu"] = _tabulate(_parse_plan(plan._bytes or b"")[2], plan.shape)
    if device not in tables:
        spans, entries = next(iter(tables.values()))
        streams.wait_for_write(spans)
        move = to_numpy if device == "cpu" else lambda table: to_torch(table).to(device)
        with disable_inference_mode():
            tables[device] = move(spans), move(entries)
        if device != "cpu":
            streams.mark_constant(tables[device][0])
    return tables[device]


def get_existing_tables(plan: BevPlan, device: str) -> Tables:
    """For traced code, which cannot keep a copy: the tables on `device`, or else any."""
    return plan._tables[device if device in plan._tables else list(plan._tables)[-1]]


def _parse_plan(data: bytes) -> tuple[int, PlanShape, CellLists | Tables, int]:
    words = np.frombuffer(data, "<u4", len(data) // 4)
    version, shape, kept = header.read_header(words)
    from gpu_prep.bev_plan import format1_reader, format2_reader  # they import Numba

    if version == 1:
        tables, used = format1_reader.read(words, shape, kept)
        return version, shape, tables, 4 * used
    lists, used = format2_reader.read(words, shape, kept)
    header.check_no_repeats(lists.entries)
    return version, shape, lists, 4 * used


def create_plan(lists: CellLists, shape: PlanShape) -> BevPlan:
    """For the package's own use: a plan of order "xy" that sums each cell as it is listed."""
    return BevPlan(shape, "xy", 1, 1, {"cpu": _tabulate(lists, shape)})


def _tabulate(lists: CellLists | Tables, shape: PlanShape) -> Tables:
    if not isinstance(lists, CellLists):  # format 1 is read as tables
        return lists
    lengths = np.bincount(lists.cells, minlength=shape.cells)
    ends = np.cumsum(lengths)
    spans = np.stack([ends - lengths, ends], axis=1, dtype=np.int32)
    return spans[None], lists.entries[np.argsort(lists.cells, kind="stable")][None]


def extract_cell_lists(plan: BevPlan, sample: int) -> CellLists:
    """For the package's own use: one sample's points in cell order, which must not be written."""
    spans, entries = _get_sample_tables(plan, sample)
    cells = np.repeat(np.arange(len(spans), dtype=np.int32), spans[:, 1] - spans[:, 0])
    return CellLists(cells, format1.gather_entries(spans, entries))


def _get_sample_tables(plan: BevPlan, sample: int) -> tuple[np.ndarray, np.ndarray]:
    spans, entries = (to_numpy(table)[sample] for table in get_device_tables(plan, "cpu"))
    return spans, entries
