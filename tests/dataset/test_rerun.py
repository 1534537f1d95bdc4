"""No stored frame is lost: not to a rerun, to damage, or to a new release."""

import errno
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep.dataset import shard_builder, sources
from gpu_prep.io import ColumnRequest
from tests.support.backends import assert_same
from tests.support.bags import write_mcap
from tests.support.clouds import make_points
from tests.support.runs import PRESET, assert_holds, read_shards, run, run_command, write_clouds

RELEASED = Path(__file__).parents[1] / "released"
RELEASED_OPTIONS = "--set", "max_points_per_voxel=4"


@pytest.fixture
def directories(tmp_path):
    return write_clouds(tmp_path / "a", 25), write_clouds(tmp_path / "b", 30, size=150)


def run_all(inputs, out, *options):
    return run_command("run", *inputs, "--config", PRESET, "--out", out, *options)


def list_files(*directories):
    return [path for directory in directories for path in sorted(directory.iterdir())]


def take_snapshot(out):
    return read_shards(out), (out / "manifest.json").read_bytes()


def forbid_reading(monkeypatch):
    monkeypatch.setattr(sources, "read_frame", lambda path, *_: pytest.fail(f"{path} was read"))


@pytest.mark.parametrize("options", [[], ["--prune"]])
@pytest.mark.parametrize("scenario", ["absent", "empty", "broken link", "pattern"])
def test_an_absent_or_empty_directory_is_an_error(directories, out, capsys, scenario, options):
    a, b = directories
    run_all(directories, out)
    before = take_snapshot(out)
    moved = b.rename(b.with_name("moved"))
    if scenario == "empty":
        b.mkdir()
    if scenario == "broken link":
        b.symlink_to(moved / "nowhere")
    assert run_all([a, b / "*.bin" if scenario == "pattern" else b], out, *options) == 2
    assert str(b) in capsys.readouterr().err
    assert take_snapshot(out) == before


def test_frames_left_out_are_set_aside_and_reused(directories, out, capsys, monkeypatch):
    a, b = directories
    run_all(directories, out)
    before = take_snapshot(out)
    forbid_reading(monkeypatch)
    for named, other in ((a, b), (a, b), (b, a)):
        assert run(named, out) == 0
        assert f"{len(list_files(other))} earlier frames set aside" in capsys.readouterr().out
        frames = gp.PreparedDataset(out)
        assert [frames.source(i)[0] for i in range(len(frames))] == list(
            map(str, list_files(named))
        )
        assert sorted(frames.set_aside) == [(str(path), None) for path in list_files(other)]
    assert run_all(directories, out) == 0
    assert "0 voxelized, 55 already there" in capsys.readouterr().out
    assert take_snapshot(out) == before


def test_inputs_that_return_as_copies_are_reused(directories, out, capsys):
    run_all(directories, out)
    moved = directories[1].rename(out.with_name("moved"))
    run(directories[0], out)
    shutil.copytree(moved, directories[1])
    assert run_all(directories, out) == 0
    assert "0 voxelized, 55 already there" in capsys.readouterr().out
    assert gp.PreparedDataset(out).set_aside == []


def test_prune_deletes_them_but_not_the_frame_of_a_failed_input(directories, out, tmp_path, capsys):
    a, b = directories
    run_all(directories, out)
    assert run(a, out, "--prune") == 0
    assert "30 earlier frames deleted by --prune" in capsys.readouterr().out
    run(a, tmp_path / "fresh")
    assert take_snapshot(out) == take_snapshot(tmp_path / "fresh")
    (a / "0003.bin").write_bytes(b"abcde")
    assert run(a, out, "--prune") == 1
    assert gp.PreparedDataset(out).set_aside == [(str(a / "0003.bin"), None)]
    assert run(b, out, "--prune") == 0
    assert_holds(out, list_files(b))


def test_prune_spares_what_is_in_an_unreadable_directory(directories, out, tmp_path, monkeypatch):
    run(tmp_path / "[ab]", out)

    def deny_access(function):
        def wrapper(path):
            if Path(path) == directories[1]:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path)

        return wrapper

    monkeypatch.setattr(os, "scandir", deny_access(os.scandir))
    monkeypatch.setattr(os, "listdir", deny_access(os.listdir))
    assert run(tmp_path / "[ab]", out, "--prune") == 1
    assert len(gp.PreparedDataset(out).set_aside) == 30


@pytest.mark.parametrize("pattern", ["", "*/*.bin", "**/*.bin"])
@pytest.mark.parametrize("scenario", ["dangling link", "link to a mount point", "mount point"])
def test_prune_keeps_the_frames_of_an_unmounted_drive(tmp_path, out, capsys, scenario, pattern):
    root = write_clouds(tmp_path / "in/local", 2).parent
    drive = write_clouds(root / "drive" if scenario == "mount point" else tmp_path / "drive", 3)
    if scenario != "mount point":
        (root / "drive").symlink_to(drive)
    run(root / pattern, out)
    before = take_snapshot(out)
    drive.rename(tmp_path / "unmounted")
    if scenario != "dangling link":
        drive.mkdir()
    for _ in range(2):
        assert run(root / pattern, out, "--prune") == 1
        assert f"{root / 'drive'}: " in capsys.readouterr().err
        assert len(gp.PreparedDataset(out).set_aside) == 3
    (tmp_path / "unmounted").rename(drive)
    assert run(root / pattern, out) == 0
    assert "0 voxelized, 5 already there" in capsys.readouterr().out
    assert take_snapshot(out) == before


def test_prune_deletes_the_frames_of_a_deleted_or_unnamed_directory(tmp_path, out):
    kept, deleted = (write_clouds(tmp_path / "in" / name, 2) for name in "ab")
    emptied = write_clouds(tmp_path / "other", 2)
    run_all([tmp_path / "in", emptied], out)
    for directory in (deleted, emptied):
        shutil.rmtree(directory)
    emptied.mkdir()
    assert run(tmp_path / "in", out, "--prune") == 0
    assert gp.PreparedDataset(out).set_aside == []
    assert_holds(out, list_files(kept))


@pytest.mark.parametrize(("suffix", "remainder"), [(".bin", b""), (".csv", b"x,y,z,intensity\n")])
def test_an_input_truncated_to_no_points_fails_and_keeps_its_frame(
    tmp_path, out, suffix, remainder
):
    directory = write_clouds(tmp_path / "in", 2)
    (directory / "0000.csv").write_text("x,y,z,intensity\n1,1,0,0.5\n")
    (directory / "empty.bin").touch()
    assert run(directory, out) == 0
    path = directory / f"0000{suffix}"
    content = path.read_bytes()
    path.write_bytes(remainder)
    (directory / "empty.bin").touch()
    for options in ([], ["--prune"]):
        assert run(directory, out, *options) == 1
        frames = gp.PreparedDataset(out)
        assert (len(frames), frames.set_aside) == (3, [(str(path), None)])
    path.write_bytes(content)
    assert run(directory, out) == 0
    assert_holds(out, list_files(directory))


def test_prune_keeps_the_frames_that_a_truncated_bag_has_lost(tmp_path, out, capsys):
    clouds = [make_points(1 + n) for n in range(5)]
    bag = write_mcap(tmp_path / "a.mcap", clouds)
    run(bag, out)
    write_mcap(bag, clouds[:3])
    assert run(bag, out, "--prune") == 1
    assert "message 3 is gone" in capsys.readouterr().err
    frames = gp.PreparedDataset(out)
    assert (len(frames), frames.set_aside) == (3, [(str(bag), 3), (str(bag), 4)])


def test_an_open_dataset_survives_later_runs(tmp_path, out):
    directory = write_clouds(tmp_path / "in", 5)
    run(directory, out)
    frames = gp.PreparedDataset(out)
    expected, pickled = list(frames), pickle.dumps(frames)
    shutil.copy(directory / "0000.bin", directory / "0000a.bin")
    run(directory, out)
    assert_same(frames[-1], expected[-1])
    (directory / "0001.bin").unlink()  # set aside, and so still readable
    run(directory, out)
    for dataset in (frames, pickle.loads(pickled)):
        for actual, frame in zip(dataset, expected, strict=True):
            assert_same(actual, frame)
    shutil.copy(directory / "0000.bin", directory / "0002.bin")
    run(directory, out, "--prune")
    assert_same(frames[3], expected[3])
    for index in (1, 2):
        with pytest.raises(ValueError, match=f"a later run replaced or deleted.*000{index}.bin"):
            frames[index]


@pytest.mark.parametrize(
    "name", ["shards/unfinished/a.bin", "shards/unfinished/b/a.bin", "shards/a.bin"]
)
def test_a_users_file_in_the_shard_directory_is_refused(tmp_path, capsys, name):
    data = write_clouds(tmp_path / "data", 2)
    (data / name).parent.mkdir(parents=True)
    shutil.copy(data / "0000.bin", data / name)
    before = sorted(data.rglob("*"))
    assert run(data, data) == 2
    assert "was not written by gpu-prep" in capsys.readouterr().err
    assert sorted(data.rglob("*")) == before


def test_other_reading_options_do_not_delete_frames(clouds, out, monkeypatch):
    run(clouds, out)
    before = take_snapshot(out)
    assert run(clouds, out, "--fill", "intensity=0") == 0
    frames = gp.PreparedDataset(out)
    assert (len(frames.set_aside), frames[0].features[..., 3].any()) == (70, False)
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        assert run(clouds, out, "--prune") == 0
    assert take_snapshot(out) == before
    assert run(clouds, out, "--columns", "x,y,z,intensity") == 0  # the same frames
    assert gp.PreparedDataset(out).set_aside == []


@settings(max_examples=8)
@given(runs=st.lists(st.tuples(st.sets(st.integers(1, 19)), st.booleans()), max_size=4))
def test_no_series_of_runs_loses_a_frame(tmp_path_factory, monkeypatch, runs):
    paths = list_files(write_clouds(tmp_path_factory.mktemp("in"), 20))
    out = tmp_path_factory.mktemp("out")
    run_all(paths, out)
    before = take_snapshot(out)
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        for chosen, lose_manifest in runs:
            assert run_all([paths[i] for i in {0, *chosen}], out) == 0
            if lose_manifest:
                (out / "manifest.json").unlink()
        assert run_all(paths, out) == 0
    assert take_snapshot(out) == before


def make_zeroing(share):
    def damage(content):
        start = int(share * (len(content) - 4096))
        return content[:start] + bytes(4096) + content[start + 4096 :]

    return damage


DAMAGE = {
    "zeros at the start": make_zeroing(0),
    "zeros inside": make_zeroing(0.6),
    "zeros at the end": make_zeroing(1),
    "cut": lambda content: content[:-9],
    "emptied": lambda content: b"",
    "one digit": lambda content: re.sub(rb'("index": |"data_offsets":\[)0', rb"\g<1>1", content),
    "deleted": None,
}


@pytest.mark.parametrize("target", ["shard", "manifest", "both"])
@pytest.mark.parametrize("scenario", DAMAGE)
def test_damage_is_refused_and_the_same_run_repairs_it(clouds, out, target, scenario):
    run(clouds, out)
    before = take_snapshot(out)
    shard = max((out / "shards").iterdir(), key=lambda path: path.stat().st_size)
    choices = {"shard": [shard], "manifest": [out / "manifest.json"]}
    for path in choices.get(target, [shard, out / "manifest.json"]):
        path.write_bytes(DAMAGE[scenario](path.read_bytes())) if DAMAGE[scenario] else path.unlink()
    with pytest.raises(ValueError, match=f"{path.name}.*repeat the gpu-prep run command"):
        list(gp.PreparedDataset(out))
    assert run(clouds, out) == 0
    assert take_snapshot(out) == before


def test_a_damaged_manifest_loses_neither_the_config_nor_frames_set_aside(directories, out, capsys):
    run_all(directories, out)
    run(directories[0], out)
    (out / "manifest.json").write_text("{")
    assert run(directories[0], out, "--set", "max_voxels=9") == 2
    assert "differs in max_voxels" in capsys.readouterr().err
    assert run(directories[0], out) == 0
    assert len(gp.PreparedDataset(out).set_aside) == 30


def test_a_damaged_label_is_ignored(clouds, out):
    run(clouds, out)
    for path in (out / "shards").iterdir():
        path.write_bytes(path.read_bytes().replace(b"40000", b"40001", 1))
    (out / "manifest.json").unlink()
    assert run(clouds, out) == 0
    assert_holds(out, list_files(clouds))


def test_foreign_files_are_neither_replaced_nor_pruned(clouds, out, capsys):
    out.mkdir()
    (out / "manifest.json").write_text('{"version": 3, "name": "a web page"}')
    assert run(clouds, out) == 2
    assert "not written by gpu-prep" in capsys.readouterr().err
    (out / "manifest.json").unlink()
    run(clouds, out)
    (out / "manifest.json").write_text("[1]")
    assert (run(clouds, out), (out / "manifest.json").read_text()) == (2, "[1]")
    (out / "manifest.json").unlink()
    (stray := out / "shards" / f"{'0' * 32}.safetensors").write_bytes(b"unknown")
    assert run(clouds, out) == 0
    assert (stray.exists(), "1 shard of unknown" in capsys.readouterr().out) == (True, True)
    assert (run(clouds, out, "--prune"), stray.exists()) == (0, True)


def test_a_later_version_is_refused(clouds, out):
    run(clouds, out)
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps(manifest | {"version": 3}))
    before = take_snapshot(out)
    with pytest.raises(ValueError, match="upgrade"):
        gp.PreparedDataset(out)
    assert (run(clouds, out), take_snapshot(out)) == (2, before)


def test_everything_is_flushed_before_it_is_named(clouds, out, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda handle: events.append(os.fstat(handle).st_ino))

    def checked(self, target):
        assert self.stat().st_ino in events
        if Path(target).name == "manifest.json" and read_shards(out):
            assert events[-2] == (out / "shards").stat().st_ino
        events.remove(self.stat().st_ino)
        replace(self, target)

    monkeypatch.setattr(Path, "replace", checked)
    assert run(clouds, out) == 0
    assert events[-1] == out.stat().st_ino


def test_a_failed_flush_stops_the_run(clouds, out, monkeypatch):
    def fail(handle):
        if os.pread(handle, 9, 0)[8:] == b"{":  # a shard
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", lambda h: os.path.isdir(h) or fail(h))
    assert (run(clouds, out), read_shards(out)) == (2, {})
    with pytest.raises(ValueError, match="unfinished"):
        gp.PreparedDataset(out)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_stale_lock_names_its_remedy(clouds, out, monkeypatch, capsys, code):
    def no_locks(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", no_locks)
    assert run(clouds, out) == 0
    (out / ".running").touch()
    assert run(clouds, out) == 2
    Path(capsys.readouterr().err.rpartition("delete ")[2].strip()).unlink()
    assert run(clouds, out) == 0


@pytest.fixture
def version1(tmp_path, out):
    """The released dataset in `out`, pointed at a copy of its inputs, which this returns."""
    scans = shutil.copytree(RELEASED / "scans", tmp_path / "scans")
    manifest = shutil.copytree(RELEASED / "dataset", out) / "manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/scans", str(scans)))
    return scans


def test_version_1_resumes_and_gains_checksums(version1, out, capsys, monkeypatch):
    assert run(version1, out, *RELEASED_OPTIONS) == 0
    assert "0 voxelized, 5 already there" in capsys.readouterr().out
    assert_holds(out, list_files(version1))
    document = json.loads((out / "manifest.json").read_text())
    assert all(frame["checksum"] for frame in document["frames"])
    forbid_reading(monkeypatch)
    assert run(version1, out, *RELEASED_OPTIONS) == 0


def test_an_open_version_1_dataset_survives_the_upgrade(version1, out):
    frames = gp.PreparedDataset(out)
    expected = list(frames)
    assert run(version1, out, *RELEASED_OPTIONS) == 0
    for actual, frame in zip(frames, expected, strict=True):
        assert_same(actual, frame)


def test_version_1_keeps_its_frames_for_inputs_that_return(version1, out, capsys):
    assert run(version1 / "0000.bin", out, *RELEASED_OPTIONS) == 0
    assert read_shards(RELEASED / "dataset").items() <= read_shards(out).items()
    assert run(version1, out, *RELEASED_OPTIONS) == 0
    assert "0 voxelized, 5 already there" in capsys.readouterr().out


def test_version_1_damage_is_repaired_though_it_has_no_checksums(version1, out, capsys):
    for path in (out / "shards").iterdir():
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert run(version1, out, *RELEASED_OPTIONS) == 0
    assert " 0 voxelized" not in capsys.readouterr().out
    assert_holds(out, list_files(version1))


def test_an_unfinished_version_1_run_resumes_without_writing_again(version1, out, capsys):
    """Its shards are known by their names alone, so those must be made as they were."""
    config = gp.PreparedDataset(out).config
    settings = shard_builder.RunSettings(out, config, ColumnRequest(config.columns), None, "cpu", 1)
    stamps = json.loads((RELEASED / "stamps.json").read_text())
    released_frames = [
        sources.Frame(path, None, 0, stamp) for path, stamp in stamps.items() if "2" not in path
    ]
    shard = out / "shards" / shard_builder.compute_shard_name(settings, released_frames)
    content = shard.read_bytes()

    (version1 / "0002.bin").unlink()
    shutil.rmtree(out / "shards")
    current_frames = list(sources.list_frames(map(str, list_files(version1)), None))
    shard.parent.mkdir()
    shard.with_name(shard_builder.compute_shard_name(settings, current_frames)).write_bytes(content)
    document = json.loads((out / "manifest.json").read_text())
    unfinished = document | {"complete": False, "frames": [], "failures": []}
    (out / "manifest.json").write_text(json.dumps(unfinished))
    assert run(version1, out, *RELEASED_OPTIONS) == 0
    assert "0 voxelized, 4 already there" in capsys.readouterr().out
    assert list(read_shards(out).values()) == [content]
    assert_holds(out, list_files(version1))
