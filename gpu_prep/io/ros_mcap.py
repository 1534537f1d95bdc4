"""MCAP storage files, through the `mcap` package."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_prep.io.table import require

_ROS_ENCODINGS = ("cdr", "ros1")


class _Contents(NamedTuple):
    topic_types: list[tuple[str, str]]
    unsorted_topics: frozenset[str]  # those whose log times decrease somewhere in the file


def list_topic_types(file: str) -> list[tuple[str, str]]:
    """Return the topic and message type of each ROS channel."""
    with _open_reader(file) as (_, summary):
        if not summary:
            return _scan_file(file, _get_version(file)).topic_types
        channels = summary.channels.values()
        return [(c.topic, _get_type(summary.schemas.get(c.schema_id), c)) for c in channels]


def iter_messages(file: str, topic: str, start_time: int | None) -> Iterator[tuple[Any, ...]]:
    """Yield each message's log time, data, type and whether it is ROS 1's, by log time."""
    with _open_reader(file) as (reader, summary):
        # Without an index the package sorts in memory, which a file in time order does not need.
        sort = bool(summary) or topic in _scan_file(file, _get_version(file)).unsorted_topics
        messages = reader.iter_messages([topic], log_time_order=sort, starting_at=start_time)
        for schema, channel, message in messages:
            is_ros1 = channel.message_encoding == "ros1"
            yield message.log_time, message.data, _get_type(schema, channel), is_ros1


@contextlib.contextmanager
def _open_reader(file: str) -> Iterator[tuple[Any, Any]]:
    """Yield a reader and the file's summary, or None if that does not suffice for seeking."""
    readers = require("mcap.reader")
    with open(file, "rb") as stream:
        reader = readers.SeekingReader(stream)
        summary = reader.get_summary()
        if summary and summary.chunk_indexes and summary.channels and summary.schemas:
            yield reader, summary
        else:
            stream.seek(0)
            yield readers.NonSeekingReader(stream), None


@functools.lru_cache(maxsize=16)
def _scan_file(file: str, version: tuple[int, ...]) -> _Contents:
    """Read an unindexed file once. `version` is only part of the cache key."""
    topic_types, unsorted_topics, last_times = {}, set(), dict[str, int]()
    with _open_reader(file) as (reader, _):
        for schema, channel, message in reader.iter_messages(log_time_order=False):
            topic_types[channel.id] = channel.topic, _get_type(schema, channel)
            if message.log_time < last_times.get(channel.topic, 0):
                unsorted_topics.add(channel.topic)
            last_times[channel.topic] = message.log_time
    return _Contents(list(topic_types.values()), frozenset(unsorted_topics))


def _get_version(file: str) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _get_type(schema: Any, channel: Any) -> str:
    """Return the type in ROS 2's spelling, or "" for JSON, Protobuf and other encodings."""
    if not schema or channel.message_encoding not in _ROS_ENCODINGS:
        return ""
    return schema.name if "/msg/" in schema.name else schema.name.replace("/", "/msg/", 1)
