import sqlite3
import tempfile

import numpy as np
import pytest
from mcap.writer import IndexType

import gpu_prep as gp
from gpu_prep.io import ros
from tests.support.backends import assert_same
from tests.support.bags import edit_metadata, write_bag, write_mcap, write_split_bag

POINTS = np.float32([[1.5, -2.25, 3, 7], [4, 5.125, -0.5, 8]] * 20)
CLOUDS = [POINTS[: 3 * n] + n for n in range(10)]
KINDS = [("ros1", "a.bag"), ("sqlite3", "bag"), ("mcap", "bag")]


def assert_frames(path, clouds, **options):
    for actual, expected in zip(gp.read_frames(path, **options), clouds, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_bags(tmp_path, kind, name):
    clouds = [POINTS, POINTS[:0], POINTS[:3]]
    bag = write_bag(tmp_path / name, kind, {"/top": clouds, "/front": [POINTS[:1]]})
    for path in [bag, *bag.glob("*.db3"), *bag.glob("*.mcap")]:
        for actual, expected in zip(gp.read_frames(path, topic="/top"), clouds, strict=True):
            assert_same(actual, expected)
    assert_same(gp.read_points(bag, topic="top", frame=2), clouds[2])
    assert_same(gp.read_points(bag, topic="/front"), POINTS[:1])
    for options, message in (({}, "/front, /top"), ({"topic": "/top", "frame": 3}, "no frame 3")):
        with pytest.raises(ValueError, match=message):
            gp.read_points(bag, **options)


@pytest.mark.parametrize("kind", ["sqlite3", "mcap"])
@pytest.mark.parametrize("compression", [None, "file", "message"])
def test_compression_no_storage_id_and_a_directory_named_like_ros_1(
    tmp_path, monkeypatch, kind, compression
):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    bag = write_bag(tmp_path / "drive.bag", kind, {"/top": CLOUDS}, compression=compression)
    edit_metadata(bag, storage_identifier="")
    for path in (bag, *bag.glob("drive*")):
        assert_frames(path, CLOUDS)
        assert_same(gp.read_points(path, frame=4), CLOUDS[4])
    assert not any((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("kind", ["sqlite3", "mcap"])
def test_a_split_bag_is_read_file_by_file(tmp_path, kind):
    bag = write_split_bag(tmp_path / "bag", kind, [(50, CLOUDS[:6]), (0, []), (10, CLOUDS[6:])])
    assert_frames(bag, CLOUDS)
    next(bag.glob("part_2.*")).unlink()
    with pytest.raises(ValueError, match=r"lists part_2\.\w+, which is missing"):
        gp.read_points(bag)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_chunking": False},
        {"compression": "ZSTD", "chunk_size": 900},
        {"compression": "LZ4", "chunk_size": 900},
    ],
    ids=str,
)
def test_a_truncated_mcap_gives_its_complete_frames(tmp_path, caplog, options):
    path = write_mcap(tmp_path / "a.mcap", CLOUDS, **options)
    content, counts = path.read_bytes(), []
    summary = int.from_bytes(content[-28:-20], "little")
    for kept in (
        content[: summary // 2],
        content[: summary * 3 // 4],
        content[:summary] + bytes(99),
    ):
        path.write_bytes(kept)
        counts.append(len(list(gp.read_frames(path))))
        assert_frames(path, CLOUDS[: counts[-1]])
    assert 0 < counts[0] < counts[1] < counts[2] == len(CLOUDS)
    assert "is cut short; only its first 10 messages" in caplog.text
    path.write_bytes(content[:60])
    with pytest.raises(ValueError, match="cut short before its first whole message"):
        gp.read_points(path)


@pytest.mark.parametrize("times", [[0, 1, 1, 1, 2, 3, 4, 5, 6, 7], [7, 1, 1, 1, 0, 9, 4, 5, 2, 8]])
@pytest.mark.parametrize(
    "options",
    [
        {"index_types": IndexType.CHUNK},
        {"index_types": IndexType.NONE},
        {"use_chunking": False},
        {"repeat_channels": False, "repeat_schemas": False},
        {"repeat_schemas": False, "use_statistics": False},
        {"json": True},
        {"json": True, "use_chunking": False},
        {"ros1": True},
    ],
    ids=str,
)
def test_any_valid_mcap_is_read_by_log_time(tmp_path, options, times):
    path = write_mcap(tmp_path / "a.mcap", CLOUDS, times=times, chunk_size=900, **options)
    assert_frames(path, [CLOUDS[index] for index in np.argsort(times, kind="stable")])
    [storage] = ros.iter_storages(path, None)
    messages = list(ros.read_messages(storage))
    for first in ros.list_messages(storage, 0):
        assert list(ros.read_messages(storage, first)) == messages[first.number :]


@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_livox(tmp_path, kind, name):
    bag = write_bag(tmp_path / name, kind, {"/livox/lidar": CLOUDS}, livox=["/livox/lidar"])
    assert_frames(bag, CLOUDS)
    with pytest.raises(ValueError, match="--scale time=1e-9"):
        gp.read_points(bag, "x,time", frame=1)
    actual = gp.read_points(bag, "time,ring", frame=1, scale={"time": 1e-9})
    assert_same(actual, np.float32([[0, 0], [1e-6, 1], [2e-6, 2]]))


def test_point_cloud_2_is_preferred_to_livox(tmp_path):
    topics = {"/livox": CLOUDS[1:2], "/top": CLOUDS[2:3]}
    bag = write_bag(tmp_path / "bag", "sqlite3", topics, livox=["/livox"])
    assert_frames(bag, CLOUDS[2:3])
    assert_frames(bag, CLOUDS[1:2], topic="/livox")


def test_messages_left_in_a_journal_are_not_silently_lost(tmp_path):
    bag = write_bag(tmp_path / "bag", "sqlite3", {"/top": CLOUDS[:2]})
    recorder = sqlite3.connect(next(bag.glob("*.db3")), isolation_level=None)
    recorder.execute("PRAGMA journal_mode=WAL")
    recorder.execute("INSERT INTO messages SELECT id + 2, topic_id, 99, data FROM messages")
    with pytest.raises(ValueError, match=r"wal_checkpoint\(TRUNCATE\)"):
        gp.read_points(bag)
    recorder.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert_frames(bag, CLOUDS[:2] * 2)
    recorder.close()
