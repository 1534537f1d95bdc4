"""Point cloud topics in ROS 1 bags, ROS 2 bags and MCAP files, through rosbags and mcap.

A bag is read one storage file at a time, since time may step back from one file to the next.
"""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpu_prep.io import ros_copies, ros_mcap, ros_messages
from gpu_prep.io.table import Table, require

BAG_SUFFIXES = (".bag", ".db3", ".mcap", ".db3.zstd", ".mcap.zstd")
METADATA = "metadata.yaml"
_METADATA_KEY = "rosbag2_bagfile_information"


class Storage(NamedTuple):
    """One topic of one file of a bag. A temporary copy lives as long as this object."""

    file: str
    topic: str


class MessagePosition(NamedTuple):
    """A message's position in its topic, in a form that its storage file can seek to."""

    number: int  # in the whole bag
    time: int
    repeat: int  # earlier messages of its file with the same time


class RawMessage(NamedTuple):
    """A message that is not decoded yet."""

    time: int
    data: bytes
    type: str
    ros1: bool

    def decode(self) -> Table:
        return ros_messages.decode(self.data, self.type, self.ros1)


def is_bag(path: Path) -> bool:
    """Whether it is a storage file, or a directory with ROS 2 metadata."""
    if not path.is_dir():
        return path.name.lower().endswith(BAG_SUFFIXES)
    return (path / METADATA).is_file() and (
        any(name.lower().endswith(BAG_SUFFIXES) for name in os.listdir(path))
        or _METADATA_KEY.encode() in (path / METADATA).read_bytes()
    )


def read_bag_metadata(directory: Path) -> tuple[list[Path], dict[str, str]]:
    """A ROS 2 bag's storage files in order, and the type of each of its topics.

    A file's name gives its format, since recorders leave the storage identifier empty.
    """
    yaml = require("ruamel.yaml").YAML(typ="safe")
    metadata = yaml.load(directory / METADATA)[_METADATA_KEY]
    files = []
    for listed in metadata["relative_file_paths"]:
        file = directory / Path(listed).name
        files.append(file if file.exists() else directory / f"{file.name}.zstd")
        if not files[-1].exists():
            raise ValueError(f"its {METADATA} lists {file.name}, which is missing")
    topics = (entry["topic_metadata"] for entry in metadata["topics_with_message_count"] or ())
    return files, {topic["name"]: topic["type"] for topic in topics}


def iter_storages(path: Path, topic: str | None, scratch: Path | None = None) -> Iterator[Storage]:
    """Yield the selected topic of each file of a bag. Temporary copies go to `scratch`."""
    if path.is_dir():
        files, types = read_bag_metadata(path)
        topic = _select_topic(types.items(), topic)
        yield from (Storage(ros_copies.make_seekable(file, scratch), topic) for file in files)
    else:
        file = ros_copies.make_seekable(path, scratch)
        yield Storage(file, _select_topic(_list_topic_types(file), topic))


def list_messages(storage: Storage, first_number: int) -> list[MessagePosition]:
    times = [raw.time for raw in read_messages(storage)]
    repeats = (n for _, same in itertools.groupby(times) for n, _ in enumerate(same))
    return list(map(MessagePosition, itertools.count(first_number), times, repeats))


def read_messages(
    storage: Storage, first: MessagePosition | None = None
) -> Generator[RawMessage, None, None]:
    """Every message from `first` on, in order of time."""
    iterate = ros_mcap.iter_messages if _is_mcap(storage.file) else _iter_rosbag_messages
    start_time, skip_count = (first.time, first.repeat) if first else (None, 0)
    messages = itertools.starmap(RawMessage, iterate(storage.file, storage.topic, start_time))
    yield from itertools.islice((raw for raw in messages if _is_cloud(raw.type)), skip_count, None)


def _is_mcap(file: str) -> bool:
    return file.lower().endswith(".mcap")


def _list_topic_types(file: str) -> list[tuple[str, str]]:
    if _is_mcap(file):
        return ros_mcap.list_topic_types(file)
    with _open_rosbag(file) as reader:
        return [(connection.topic, connection.msgtype) for connection in reader.connections]


def _iter_rosbag_messages(
    file: str, topic: str, start_time: int | None
) -> Iterator[tuple[Any, ...]]:
    with _open_rosbag(file) as reader:
        # To rosbags, an empty list of connections would mean all of them.
        if connections := [c for c in reader.connections if c.topic == topic]:
            for connection, time, data in reader.messages(connections, start=start_time):
                yield time, data, connection.msgtype, file.lower().endswith(".bag")


@contextlib.contextmanager
def _open_rosbag(file: str) -> Iterator[Any]:
    path, suffix = Path(file), Path(file).suffix.lower()
    journal = Path(f"{file}-wal")
    if suffix == ".db3" and journal.exists() and journal.stat().st_size:
        raise ValueError(
            f"{journal.name} may hold messages that the recorder never moved into the bag; "
            f"move them with: sqlite3 {path.name} 'PRAGMA wal_checkpoint(TRUNCATE)'"
        )
    if suffix == ".bag":
        reader = require("rosbags.rosbag1").Reader(path)
    elif suffix == ".db3":
        reader = require("rosbags.rosbag2").Reader.STORAGE_PLUGINS[suffix](path)
    else:
        raise ValueError(f"its storage file {path.name} is neither .db3 nor .mcap")
    reader.open()
    with contextlib.closing(reader):
        yield reader


def _is_cloud(message_type: str) -> bool:
    return message_type == ros_messages.POINT_CLOUD or ros_messages.is_livox(message_type)


def _select_topic(types: Iterable[tuple[str, str]], topic: str | None) -> str:
    """The named topic; or else the only PointCloud2 topic, or failing that the only Livox one."""
    clouds = {name: message_type for name, message_type in types if _is_cloud(message_type)}
    if not clouds:
        raise ValueError("it has no PointCloud2 topic, and no Livox one")
    if topic is None:
        standard = [
            name
            for name, message_type in clouds.items()
            if message_type == ros_messages.POINT_CLOUD
        ]
        selected = standard or list(clouds)
    else:
        selected = [name for name in clouds if name.lstrip("/") == topic.lstrip("/")]
    if len(selected) != 1:
        names = ", ".join(sorted(clouds))
        raise ValueError(
            f"topic={topic!r} does not select one point cloud topic; "
            f"choose with --topic (in Python, topic=): {names}"
        )
    return selected[0]
