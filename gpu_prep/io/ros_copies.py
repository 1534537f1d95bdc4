"""Temporary copies of the storage files in which no reader can seek: compressed or truncated."""

import contextlib
import io
import logging
import os
import shutil
import struct
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpu_prep.io.table import require

_MCAP_MAGIC = b"\x89MCAP0\r\n"
_HEADER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 1, 3, 4, 5, 6, 15


class _TemporaryPath(str):
    """A file's name. The file is deleted when the process that made it drops this object."""

    @classmethod
    def create(cls, suffix: str, directory: Path | None) -> "_TemporaryPath":
        handle, name = tempfile.mkstemp(suffix, "gpu-prep-", directory)
        os.close(handle)
        if directory:  # a cluster's workers may run as another user
            os.chmod(name, directory.stat().st_mode & 0o666)
        weakref.finalize(temporary := cls(name), Path(name).unlink, missing_ok=True)
        return temporary


def make_seekable(path: Path, scratch: Path | None) -> str:
    """Return `path`, or the path of a copy in `scratch` that is deleted with the result."""
    name = str(path)
    if path.suffix.lower() == ".zstd":
        name = _TemporaryPath.create(Path(path.stem).suffix, scratch)
        with require("zstandard").open(path, "rb") as compressed, open(name, "wb") as copy:
            shutil.copyfileobj(compressed, copy, 2**20)
    if name.lower().endswith(".mcap"):
        with open(name, "rb") as file:
            if file.read(8) == _MCAP_MAGIC and not _ends_with_magic(file):
                name = _TemporaryPath.create(".mcap", scratch)
                count = _rewrite_mcap(file, name)
                logging.getLogger(__name__).warning(
                    "%s is cut short; only its first %d messages are whole", path, count
                )
    return name


def _ends_with_magic(file: BinaryIO) -> bool:
    file.seek(-8, os.SEEK_END)
    is_complete = file.tell() > 0 and file.read() == _MCAP_MAGIC
    file.seek(8)
    return is_complete


def _rewrite_mcap(file: BinaryIO, name: str) -> int:
    """Write the complete messages of a truncated file as an indexed one. Return their count."""
    records, streams, writers = map(require, ("mcap.records", "mcap.data_stream", "mcap.writer"))
    schemas, channels, count = {0: 0}, {}, 0
    with open(name, "wb") as copy:
        writer = writers.Writer(copy, compression=writers.CompressionType.NONE)
        for opcode, body in _iter_complete_records(file, os.fstat(file.fileno()).st_size):
            stream = streams.ReadDataStream(io.BytesIO(body))
            if opcode == _HEADER:
                writer.start(records.Header.read(stream).profile)
            elif opcode == _SCHEMA and (record := records.Schema.read(stream)).id not in schemas:
                schemas[record.id] = writer.register_schema(
                    record.name, record.encoding, record.data
                )
            elif opcode == _CHANNEL and (record := records.Channel.read(stream)).id not in channels:
                schema = schemas[record.schema_id]
                channels[record.id] = writer.register_channel(
                    record.topic, record.message_encoding, schema
                )
            elif opcode == _MESSAGE:
                record, count = records.Message.read(stream, len(body)), count + 1
                writer.add_message(
                    channels[record.channel_id], record.log_time, record.data, record.log_time
                )
        if not count:
            raise ValueError("it is cut short before its first whole message")
        writer.finish()
    return count


def _iter_complete_records(stream: BinaryIO, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield each opcode and body. Unlike mcap's reader, this recovers a truncated chunk."""
    while len(prefix := stream.read(9)) == 9:
        opcode, length = struct.unpack("<BQ", prefix)
        if opcode in (0, _DATA_END):  # a power cut can leave zeros
            return
        body = stream.read(min(length, size))
        if opcode == _CHUNK:
            contents = _decompress_chunk(body, is_complete=len(body) == length)
            if contents is None:
                return
            yield from _iter_complete_records(io.BytesIO(contents), len(contents))
        elif len(body) == length:
            yield opcode, body


def _decompress_chunk(body: bytes, is_complete: bool) -> bytes | None:
    """Return as much as can be decompressed, or None if the chunk is corrupt."""
    with contextlib.suppress(struct.error, RuntimeError, require("zstandard").ZstdError):
        crc, length = struct.unpack_from("<II", body, 24)
        compression, data = body[32 : 32 + length], body[40 + length :]
        if compression == b"zstd":
            data = require("zstandard").ZstdDecompressor().decompressobj().decompress(data)
        elif compression == b"lz4":
            data = require("lz4.frame").LZ4FrameDecompressor().decompress(data)
        if not (is_complete and crc and zlib.crc32(data) != crc):
            return data
    return None
