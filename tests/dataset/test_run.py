import os
import pickle
import re
import signal
import subprocess
import sys

import filelock
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import zstandard
from torch.utils.data import DataLoader

import gpu_prep as gp
from tests.support.backends import assert_same
from tests.support.bags import edit_metadata, write_bag, write_mcap, write_split_bag
from tests.support.clouds import make_points
from tests.support.runs import PRESET, assert_holds, read_shards, run, run_command, write_clouds


@pytest.mark.parametrize(
    "settings",
    [
        "layout=packed",
        "layout=padded encoding=mean",
        "layout=padded voxel_size=[0.2,0.2,1] dtype=bfloat16",
        "layout=flat bounds=xy encoding=decorate",
        "layout=cmt alignment=[64,3]",
        "layout=ctm alignment=64 overflow=merge dtype=int8 quantization.zero_point=8",
        "layout=cmt",
    ],
)
def test_frames_are_what_voxelize_returns(tmp_path, out, backend, settings):
    clouds = write_clouds(tmp_path / "in", 3)
    (clouds / "empty.bin").touch()
    options = [f"--set={s}" for s in ["max_voxels=90", "max_points_per_voxel=2", *settings.split()]]
    assert (
        run(clouds, out, *options, "--backend", backend.name, "--batch-size=3", "--workers=1") == 0
    )
    assert_holds(out, sorted(clouds.iterdir()))
    for path in (out / "shards").iterdir():  # the format's own library accepts the file
        for library in (safetensors.numpy, safetensors.torch):
            assert library.load_file(path)["0.dropped"].shape == (4,)


def test_the_header_fits_long_escaped_paths(tmp_path, out):
    clouds = write_clouds(tmp_path / ('\\"\U0001f600' * 40) / ("\u00e9" * 120), 3)
    assert run(clouds, out) == 0
    assert_holds(out, sorted(clouds.iterdir()))


def test_only_occupied_voxels_are_stored(tmp_path, out):
    run(write_clouds(tmp_path / "in", 1), out, "--fill", "time=0", config="sima-pointpillars")
    assert gp.PreparedDataset(out)[0].features.nbytes == 25_600_000
    assert sum(map(len, read_shards(out).values())) < 10_000


def test_files_directories_globs_and_lists_in_path_order(tmp_path, out):
    a, b = write_clouds(tmp_path / "a[1]", 3), write_clouds(tmp_path / "b" / "deep", 12)
    (a / "labels.txt").write_text("Car 0 0 0")
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf# split\r\nb/deep/0003.bin\r\n\r\n")
    inputs = b / "001*.bin", a, a / "0001.bin", "--list", tmp_path / "list.txt"
    assert run_command("run", *inputs, "--config", PRESET, "--out", out) == 0
    assert_holds(out, [*sorted(a.glob("*.bin")), *(b / f"{i:04}.bin" for i in (3, 10, 11))])


@pytest.mark.parametrize(("kind", "name"), [("ros1", "a.bag"), ("mcap", "bag")])
def test_each_message_of_a_bag_is_a_frame(tmp_path, out, kind, name):
    clouds = [make_points(*range(1, 1 + n % 7), n) for n in range(70)]
    (tmp_path / "in").mkdir()
    bag = write_bag(tmp_path / "in" / name, kind, {"/top": clouds, "/other": clouds[:2]})
    assert run(tmp_path / "in", out, "--topic", "/top") == 0
    frames = gp.PreparedDataset(out)
    assert (frames.source(69), len(read_shards(out)) > 2) == ((str(bag), 69), True)
    for frame, cloud in zip(frames, clouds, strict=True):
        assert_same(frame, gp.voxelize(cloud, frames.config))


@pytest.mark.parametrize("kind", ["sqlite3", "mcap"])
def test_each_frame_of_a_split_bag_is_the_message_it_names(tmp_path, out, kind):
    clouds = [make_points(1 + n / 2) for n in range(120)]
    parts = [(20, clouds[:40]), (15, clouds[40:80]), (28, clouds[80:])]  # the clock steps back
    bag = write_split_bag(tmp_path / "bag", kind, parts)
    assert run(bag, out) == 0
    frames = gp.PreparedDataset(out)
    assert [frames.source(i) for i in range(len(frames))] == [(str(bag), n) for n in range(120)]
    for frame, cloud in zip(frames, clouds, strict=True):
        assert_same(frame, gp.voxelize(cloud, frames.config))


def test_awkward_bags_in_a_searched_directory(tmp_path, out, monkeypatch):
    clouds, directory = (
        [make_points(1 + n / 2) for n in range(40)],
        write_clouds(tmp_path / "in", 0),
    )
    write_bag(directory / "a.bag", "sqlite3", {"/top": clouds}, compression="file")
    edit_metadata(write_bag(directory / "b", "mcap", {"/top": clouds}), storage_identifier="")
    cut = write_mcap(directory / "c.mcap", clouds)
    cut.write_bytes(cut.read_bytes()[:-40])
    decompressed, decompress = [], zstandard.open
    monkeypatch.setattr(zstandard, "open", lambda *a: decompressed.append(a) or decompress(*a))
    assert run(directory, out) == 0
    frames = gp.PreparedDataset(out)
    for frame, cloud in zip(frames, clouds * 3, strict=True):
        assert_same(frame, gp.voxelize(cloud, frames.config))
    assert len(decompressed) == 1
    assert {path.suffix for path in (out / "shards").iterdir()} == {".safetensors"}


def test_a_search_reports_every_skipped_file(tmp_path, out, capsys):
    directory = write_clouds(tmp_path / "in", 2)
    bag = write_bag(directory / "bag", "sqlite3", {"/top": [make_points(1)]})
    for name in ("a.jpg", "b.jpg", "c.e57", "label.txt", ".hidden.bin", "bag/copy.db3"):
        (directory / name).touch()
    write_clouds(bag, 1)
    (directory / "again").symlink_to(directory)
    (directory / "drive").symlink_to(tmp_path / "unmounted")
    np.arange(4000).tofile(directory / "labels.bin")
    for _ in range(2):
        assert run(directory, directory / "out") == 1
        printed = capsys.readouterr()
        counts = dict(map(reversed, re.findall(r"(\d+) skipped: (\S+ \S+ \S+)", printed.out)))
        assert counts == {
            "files without a": "3",
            ".txt files, which": "1",
            "hidden files and": "1",
            "storage files that": "1",
            "links to an": "1",
            "dangling symbolic links,": "1",
        }
        assert ("c.e57" in printed.out, "labels.bin" in printed.err) == (True, True)
    assert len(gp.PreparedDataset(directory / "out")) == 4
    assert run(directory / "**" / "*.jpg", out) == 2
    assert "skipped: files without a" in capsys.readouterr().err


@pytest.mark.parametrize("spelling", ["list", "file", "directory", "pattern"])
def test_a_parent_reference_after_a_symbolic_link(tmp_path, spelling):
    actual = write_clouds(tmp_path / "real/velodyne", 1)
    write_clouds(tmp_path / "velodyne", 1, size=150)  # where lexical normalization leads
    (tmp_path / "real/splits").mkdir()
    (link := tmp_path / "splits").symlink_to(tmp_path / "real/splits")
    (link / "train.txt").write_text("../velodyne/0000.bin\n")
    name = {"file": "0000.bin", "directory": "", "pattern": "*.bin"}.get(spelling)
    inputs = f"--list={link}/train.txt" if name is None else link / "../velodyne" / name
    assert run(inputs, link / "../out") == 0
    assert_holds(tmp_path / "real/out", [actual / "0000.bin"])
    assert len(gp.PreparedDataset(link / "../out")) == 1


def test_outputs_of_our_commands_are_never_inputs(tmp_path, out, capsys):
    data = write_clouds(tmp_path / "data", 2)
    scans, options = sorted(data.iterdir()), ["--config", PRESET, "--set=layout=flat", "--out"]
    for directory in (data / "dump", data):
        assert run_command("dump", scans[0], *options, directory) == 0
    assert run_command("export", data, "--format=bin", *options, data / "export") == 0
    assert run(data, data / "prepared") == 0
    (data / "link").symlink_to(data / "export/features")
    shell_glob = [*data.glob("[!.]*"), *data.glob("*/*/*.bin")]
    for inputs in ([data], [data / "**/*.bin"], shell_glob):
        capsys.readouterr()
        assert run_command("run", *inputs, "--config", PRESET, "--out", out) == 0
        assert "skipped: outputs of gpu-prep" in capsys.readouterr().out
        assert_holds(out, scans)
    assert run(data / "export", out) == 2
    assert "skipped: outputs of gpu-prep" in capsys.readouterr().err


def test_types_and_scales_on_the_command_line(tmp_path, out):
    points = make_points(1, 2, 3)
    np.rec.fromarrays(points.T * 51, formats="f8,f8,f8,u1").tofile(tmp_path / "a.bin")
    scales = ",".join(f"{name}=1/51" for name in ("x", "y", "z", "intensity"))
    columns = "x:float64,y:float64,z:float64,intensity:uint8"
    assert run(tmp_path / "a.bin", out, "--columns", columns, "--scale", scales) == 0
    frames = gp.PreparedDataset(out)
    assert_same(frames[0], gp.voxelize(points, frames.config))


def test_a_channel_past_float16_is_named(tmp_path, out, capsys):
    np.save(tmp_path / "a.npy", np.float32([[1, 1, 0, 70_000], [2, 2, 0, 65_519]]))
    options = "--config", PRESET, "--set", "dtype=float16"
    for _ in range(2):
        assert run_command("run", tmp_path / "a.npy", *options, "--out", out) == 0
        assert "WARNING: intensity has 1 value stored as inf" in capsys.readouterr().out
    assert gp.PreparedDataset(out)[0].features[:, 0, 3].tolist() == [np.inf, 65_504]
    assert run_command("inspect", tmp_path / "a.npy", *options) == 0
    assert "become inf in intensity (1)" in capsys.readouterr().out.splitlines()[0]


def test_a_data_loader_joins_frames(clouds, out):
    run(clouds, out)
    frames = pickle.loads(pickle.dumps(gp.PreparedDataset(out)))
    points = [gp.read_points(path) for path in sorted(clouds.iterdir())]
    batches = list(DataLoader(frames, 32, num_workers=2))
    assert len(batches) == 3
    for number, batch in enumerate(batches):
        assert_same(batch, gp.voxelize(points[32 * number : 32 * number + 32], frames.config))


def test_changed_inputs_are_redone_and_the_rest_kept(clouds, out, capsys):
    run(clouds, out)
    before, changed = read_shards(out), clouds / "0005.bin"
    stamp = changed.stat()
    changed.write_bytes((clouds / "0006.bin").read_bytes())
    os.utime(changed, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert run(clouds, out) == 0
    assert_holds(out, sorted(clouds.iterdir()))
    assert len(read_shards(out).keys() - before.keys()) == 1 < len(before) == len(read_shards(out))
    changed.unlink()
    run(clouds, out)
    assert_holds(out, sorted(clouds.iterdir()))
    assert "1 earlier frame set aside" in capsys.readouterr().out


def test_a_bad_file_is_named_and_the_rest_finished(clouds, out, capsys):
    good, bad = sorted(clouds.iterdir()), clouds / "0007x.bin"
    bad.write_bytes(b"abcde")
    for _ in range(2):
        assert run(clouds, out) == 1
        assert str(bad) in capsys.readouterr().err
        assert_holds(out, good)
    assert [failure["source"] for failure in gp.PreparedDataset(out).failures] == [str(bad)]
    bad.write_bytes(bytes(16))
    assert run(clouds, out) == 0
    assert_holds(out, sorted(clouds.iterdir()))


def test_the_frame_of_an_input_that_goes_bad_is_set_aside(clouds, out, capsys):
    run(clouds, out)
    paths, frame = sorted(clouds.iterdir()), gp.PreparedDataset(out)[7]
    bad = paths.pop(7)
    bad.write_bytes(b"abcde")
    for _ in range(2):
        assert run(clouds, out) == 1
        assert "1 earlier frame of those set aside" in capsys.readouterr().out
        assert_holds(out, paths)
        [(_, shard, index)] = gp.PreparedDataset(out).failures[0]["earlier"]
        cells = safetensors.numpy.load_file(out / "shards" / shard)[f"{index}.cells"]
        assert_same(cells, frame.coordinates[:, 1:])
    bad.write_bytes(bytes(16))
    assert run(clouds, out) == 0
    assert shard not in read_shards(out)


def test_refusals_lose_nothing(clouds, out, tmp_path, capsys):
    run(clouds, out)
    before = read_shards(out), (out / "manifest.json").read_text()
    with filelock.FileLock(out / ".lock"):
        assert run(clouds, out) == 2
    assert run(clouds, out, "--set", "max_voxels=9") == 2
    assert run(write_clouds(tmp_path / "other", 1), out) == 2
    assert run(clouds, out, "--columns", "x,y,z") == 2
    errors = capsys.readouterr().err
    for reason in ("another run", "differs in max_voxels", "none from these", "no input could"):
        assert reason in errors
    assert (out / "manifest.json").read_text() == before[1]
    assert read_shards(out) == before[0]


INTERRUPT = """
import os, resource, signal, sys
from gpu_prep import cli
from gpu_prep.dataset import shards
write, calls = shards.write_shard, []

def interrupted(path, *rest):
    calls.append(path)
    if len(calls) == 3 and sys.argv[1] == "kill":
        (path.parent / "unfinished" / f".gpu-prep-{0:032}").write_bytes(b"half a shard")
        os.kill(os.getpid(), signal.SIGKILL)
    if len(calls) == 3:  # from here on, files cannot grow
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return write(path, *rest)

shards.write_shard = interrupted
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.parametrize(("scenario", "status"), [("kill", -signal.SIGKILL), ("full disk", 2)])
def test_the_same_command_resumes(clouds, out, tmp_path, capsys, scenario, status):
    run(clouds, tmp_path / "straight")
    arguments = "run", clouds, "--config", PRESET, "--out", out, "--workers=1"
    stopped = subprocess.run(
        [sys.executable, "-c", INTERRUPT, scenario, *arguments], capture_output=True
    )
    assert stopped.returncode == status
    assert b"Traceback" not in stopped.stderr
    with pytest.raises(ValueError, match="unfinished"):
        gp.PreparedDataset(out)
    capsys.readouterr()
    assert run_command(*arguments) == 0
    assert " 0 already there" not in capsys.readouterr().out
    assert read_shards(out) == read_shards(tmp_path / "straight")
    assert (out / "manifest.json").read_text() == (tmp_path / "straight/manifest.json").read_text()
    assert {path.suffix for path in (out / "shards").iterdir()} == {".safetensors"}


RAY = """
import os, signal, sys
from gpu_prep import cli
from gpu_prep.dataset import shard_builder
marker = sys.argv[1]

def die_once(settings, frames):
    if not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return shard_builder.build_shard(settings, frames)

sys.modules["gpu_prep.dataset.prepare"].build_shard = die_once
sys.exit(cli.main(sys.argv[2:]))
"""


def test_ray_finishes_after_a_worker_is_killed(clouds, out, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    write_bag(
        clouds / "bag", "sqlite3", {"/top": [make_points(1), make_points(2)]}, compression="file"
    )
    arguments = "run", clouds, "--config", PRESET, "--out", out, "--ray", "--workers=1"
    subprocess.run(
        [sys.executable, "-c", RAY, tmp_path / "died", *arguments], check=True, timeout=300
    )
    assert (tmp_path / "died").exists()
    run(clouds, tmp_path / "threads")
    assert read_shards(out) == read_shards(tmp_path / "threads")


RAY_CLUSTER = """
import os
from gpu_prep.dataset import workers
with workers.isolate_ray_environment():
    import ray
    # Ray counts GPUs without looking for them, so this needs none.
    ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False)
    with workers.start_ray_pool(None, 2, use_gpus=True) as pool:
        references, unfinished_counts = [], []
        for index in range(7):
            references.append(pool.submit(lambda _: os.getpid(), index))
            unfinished_counts.append(len(ray.wait(references, num_returns=index + 1, timeout=0)[1]))
        print(max(unfinished_counts), len(set(map(pool.get_result, references))))
"""


def test_a_ray_cluster_obeys_the_worker_count_and_reuses_gpu_workers(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    printed = subprocess.check_output([sys.executable, "-c", RAY_CLUSTER], timeout=300)
    max_unfinished, process_count = map(int, printed.split()[-2:])
    assert (max_unfinished <= 2, process_count) == (True, 1)
