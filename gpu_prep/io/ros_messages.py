"""Decoding one ROS message: PointCloud2, or Livox's CustomMsg."""

import functools
import struct
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count, from_records, require

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
_FIELD_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"], 1))
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_LIVOX_POINT = np.dtype(
    [("offset_time", "u4"), *((axis, "f4") for axis in "xyz")]
    + [(name, "u1") for name in ("reflectivity", "tag", "line")]
)


def is_livox(message_type: str) -> bool:
    """Each generation of Livox's driver has its own package for the same message."""
    return "livox" in message_type and message_type.endswith("/CustomMsg")


def decode(data: bytes, message_type: str, ros1: bool) -> Table:
    if not ros1 and data[:4] == _ZSTD_MAGIC:  # a bag that compresses each message
        data = require("zstandard").ZstdDecompressor().decompressobj().decompress(data)
    if is_livox(message_type):
        return _decode_livox(data, ros1)
    store = _load_typestore(ros1)
    deserialize = store.deserialize_ros1 if ros1 else store.deserialize_cdr
    return _decode_point_cloud(deserialize(data, POINT_CLOUD))


def read_cdr(path: Path, request: ColumnRequest) -> Table:
    """One serialised ROS 2 message."""
    return decode(path.read_bytes(), POINT_CLOUD, ros1=False)


@functools.cache
def _load_typestore(ros1: bool) -> Any:
    typesys = require("rosbags.typesys")
    return typesys.get_typestore(typesys.Stores.ROS1_NOETIC if ros1 else typesys.Stores.LATEST)


def _decode_point_cloud(message: Any) -> Table:
    fields = [field for field in message.fields if field.count <= 1]
    shape = message.height, message.width
    # Some drivers leave row_step unset on unorganised clouds.
    row_step = max(message.row_step, message.width * message.point_step)

    def get_column(index: int) -> np.ndarray:
        field = fields[index]
        check_point_count(shape[0] * shape[1])
        if field.datatype not in _FIELD_TYPES:
            raise ValueError(f"field {field.name!r} has the unknown type {field.datatype}")
        dtype = np.dtype(("<", ">")[bool(message.is_bigendian)] + _FIELD_TYPES[field.datatype])
        if 0 in shape:
            return np.empty(0, dtype)
        required_bytes = (shape[0] - 1) * row_step + shape[1] * message.point_step
        if field.offset + dtype.itemsize > message.point_step or required_bytes > len(message.data):
            raise ValueError(f"a message's data is too short for its field {field.name!r}")
        strides = row_step, message.point_step
        return np.ndarray(shape, dtype, message.data, field.offset, strides).ravel()

    return Table([field.name for field in fields], get_column)


def _decode_livox(data: bytes, ros1: bool) -> Table:
    """Its points are viewed in place, where rosbags would build a Python object for each.

    After the header come timebase (8 bytes), point_num (4), lidar_id and rsvd (4), and the points.
    ROS 2 puts 4 bytes in front, and aligns each number to its size after them.
    """
    order: Literal["<", ">"] = "<" if ros1 or data[1] & 1 else ">"
    offset = 16 + struct.unpack_from(order + "I", data, 12)[0]  # past the header's frame_id
    offset += 16 if ros1 else 16 + (4 - offset) % 8
    (count,) = struct.unpack_from(order + "I", data, offset)
    point = _LIVOX_POINT.newbyteorder(order)
    step, padding = (point.itemsize, range(1)) if ros1 else (point.itemsize + 1, range(-1, 4))
    if len(data) - offset - 4 - count * step not in padding:
        raise ValueError(f"a Livox message of {len(data):,} bytes cannot hold {count:,} points")
    return from_records(np.ndarray(count, point, data, offset + 4, (step,)))
