"""The decision log, the source revision check and checkpoint loading."""

import logging.handlers
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch

from gpu_prep.plugins import compatibility, decisions, revisions

SOURCE = """
class Head:
    def forward(self, x):
        return x + 1

    def decode(self):
        return 0
"""


def test_each_decision_is_logged_once(write_modules, monkeypatch):
    handler = logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(decisions.logger, "handlers", [handler])
    for _ in range(2):
        assert decisions.decide("scatter")
        assert not decisions.decide("targets", "MATCH_HEIGHT=True")
    os.environ["GPU_PREP_FAST_PATHS"] = "0"
    assert not decisions.decide("scatter")
    os.environ["RANK"] = "1"
    decisions.decide("NMS")
    assert [record.getMessage() for record in handler.buffer] == [
        "replaced: scatter",
        "not replaced: targets; MATCH_HEIGHT=True",
        "not replaced: scatter; GPU_PREP_FAST_PATHS=0",
    ]


def test_an_invalid_setting_is_refused(monkeypatch):
    monkeypatch.setenv("GPU_PREP_FAST_PATHS", "maybe")
    with pytest.raises(ValueError, match="GPU_PREP_FAST_PATHS must be 0 or 1, got 'maybe'"):
        decisions.decide("scatter")


@pytest.mark.parametrize(
    ("old", "new", "matches"),
    [
        ("return x + 1", '"""Docstring."""\n        return (x+1)  # comment', True),
        ("return 0", "return 1", True),
        ("x + 1", "x + 2", False),
        ("x + 1", "x + 1.0", False),
        ("def forward", "def renamed", False),
    ],
)
def test_only_a_change_of_the_definition_is_a_mismatch(write_modules, old, new, matches):
    write_modules({"toy/__init__.py": "1 / 0", "toy/a.py": SOURCE})
    write_modules({"toy/b.py": SOURCE.replace(old, new)})
    digest = revisions.compute_digest("toy.a:Head.forward")
    assert digest == "1404033d9e8b"  # on every Python version
    reason = revisions.describe_mismatch({"toy.b:Head.forward": digest})
    assert reason is None if matches else "toy.b:Head.forward" in reason
    assert revisions.describe_mismatch({"toy.absent": digest})


@pytest.mark.parametrize("option", ["--local_rank", "--local-rank"])
def test_the_rank_option_is_spelled_as_the_script_declares_it(tmp_path, monkeypatch, option):
    (tmp_path / "train.py").write_text(f"parser.add_argument({option!r})")
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py"), "--local-rank=1", "--epochs=2"])
    compatibility.restore_local_rank_option()
    assert sys.argv[1:] == [f"{option}=1", "--epochs=2"]


@pytest.mark.parametrize("package", [b"numpy.core", b"numpy._core"])
def test_checkpoints_with_numpy_values_load_with_weights_only(tmp_path, package):
    compatibility.allow_checkpoint_types()
    torch.save({"lr": np.float64(0.5), "steps": np.arange(3)}, tmp_path / "new.pth")
    with (
        zipfile.ZipFile(tmp_path / "new.pth") as source,
        zipfile.ZipFile(tmp_path / "old.pth", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", package))
    checkpoint = torch.load(tmp_path / "old.pth", weights_only=True)
    assert checkpoint["lr"] == 0.5 and checkpoint["steps"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("value", [np.array([None]), logging.Formatter])
def test_other_objects_are_still_refused(tmp_path, value):
    compatibility.allow_checkpoint_types()
    torch.save(value, tmp_path / "model.pth")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "model.pth")
