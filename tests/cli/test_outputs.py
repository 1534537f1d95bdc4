"""No command overwrites an input or a file of another type, or leaves a partial output."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from gpu_prep.dataset import writing
from tests.support.runs import PRESET, run_command, write_clouds

CONFIG = f"--config={PRESET}"
DIRECTORY_COMMANDS = [["dump", "--format=npy"], ["dump", "--format=raw"], ["export"]]


@pytest.fixture
def scan(tmp_path):
    return write_clouds(tmp_path / "in", 2) / "0000.bin"


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


@pytest.mark.parametrize("target", ["input", "link", "scan", "empty scan", "json"])
@pytest.mark.parametrize(
    "option",
    [
        "inspect --png",
        "verify --png",
        "bench --json",
        "demo --out",
        "run --out",
        "dump --out",
        "export --out",
    ],
)
def test_an_output_option_refuses_a_users_file(scan, tmp_path, capsys, option, target):
    (tmp_path / "link.png").symlink_to(scan)
    (tmp_path / "empty.bin").touch()
    (tmp_path / "calibration.json").write_text('{"camera2lidar": []}')
    names = {"link": "link.png", "scan": "in/0001.bin", "empty scan": "empty.bin"}
    path = scan if target == "input" else tmp_path / names.get(target, "calibration.json")
    before, inputs = read_tree(tmp_path), [] if option == "demo --out" else [scan, CONFIG]
    assert run_command(*option.split(), path, *inputs) == 2
    assert f"output path {path}" in capsys.readouterr().err
    assert read_tree(tmp_path) == before


def test_an_output_replaces_its_own_type_unless_that_is_an_input(scan, tmp_path):
    picture, link = tmp_path / "report.png", tmp_path / "latest.png"
    picture.touch()
    link.symlink_to(picture)
    for path in (picture, link):
        assert run_command("inspect", scan, CONFIG, "--png", path) == 0
    assert (link.is_symlink(), Image.open(picture).format) == (True, "PNG")
    assert run_command("inspect", scan, picture, CONFIG, "--png", link) == 2


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        writing.write_file(pipe, [b"ab", b"c"], writing.PNG)
        assert (reader.read(), pipe.is_fifo()) == (b"abc", True)


def test_a_short_write_is_detected_and_keeps_the_old_file(tmp_path):
    def generate_chunks():
        yield bytes(2**16)
        os.truncate(next(tmp_path.glob(".gpu-prep-*")), 5)

    (path := tmp_path / "a.png").write_bytes(writing.PNG.signature)
    with pytest.raises(OSError, match=r"a\.png: only 5 of 65,536 bytes"):
        writing.write_file(path, generate_chunks(), writing.PNG)
    assert read_tree(tmp_path) == {"a.png": writing.PNG.signature}


@pytest.mark.parametrize("arguments", DIRECTORY_COMMANDS, ids=" ".join)
@pytest.mark.parametrize(
    "function", [(writing, "_write_chunks"), (Path, "replace")], ids=["write", "rename"]
)
def test_a_full_disk_at_any_step_leaves_nothing(scan, tmp_path, monkeypatch, arguments, function):
    arguments, original = [*arguments, scan, CONFIG, "--out"], getattr(*function)
    assert run_command(*arguments, tmp_path / "expected") == 0

    def fail_once(*values):
        if next(countdown, 1) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(*values)

    monkeypatch.setattr(*function, fail_once)
    for step in range(6):  # both commands write six files
        countdown = iter(range(step, -1, -1))
        assert run_command(*arguments, tmp_path / "out") == 2
        assert os.listdir(tmp_path / "out") == []
    assert run_command(*arguments, tmp_path / "out") == 0
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")


KILLED_DUMP = """
import os, signal, sys
from gpu_prep import cli
from gpu_prep.dataset import writing
write = writing.write_file
writing.write_file = lambda *a: write(*a) and os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""


def test_a_killed_command_can_be_repeated(scan, tmp_path):
    arguments = "dump", scan, CONFIG, "--out", tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_DUMP, *arguments])
    assert (killed.returncode, run_command(*arguments)) == (-signal.SIGKILL, 0)
    assert len(read_tree(tmp_path / "out")) == 6


@pytest.mark.parametrize("arguments", DIRECTORY_COMMANDS, ids=" ".join)
def test_a_concurrent_command_is_refused(scan, tmp_path, monkeypatch, capsys, arguments):
    assert run_command(*arguments, scan, CONFIG, "--out", tmp_path / "expected") == 0
    write, statuses = writing.write_file, []

    def start_second_command(*values):
        monkeypatch.setattr(writing, "write_file", write)
        other = scan.with_name("0001.bin")
        statuses.append(run_command(*arguments, other, CONFIG, "--out", tmp_path / "out"))
        return write(*values)

    monkeypatch.setattr(writing, "write_file", start_second_command)
    assert (run_command(*arguments, scan, CONFIG, "--out", tmp_path / "out"), statuses) == (0, [2])
    assert "another run is writing" in capsys.readouterr().err
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")
