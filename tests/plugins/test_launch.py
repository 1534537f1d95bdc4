"""`gpu-prep launch`, and activation in child processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_prep import cli
from gpu_prep.plugins.launcher import build_launch_spec

CHECKOUT = {"pcdet/__init__.py": "", "tools/train.py": "", "tools/cfgs/a.yaml": "", "data/x": ""}


def test_openpcdet_scripts_run_in_the_tools_directory(write_modules, monkeypatch):
    monkeypatch.chdir(root := write_modules(CHECKOUT))
    arguments = "tools/train.py --cfg_file tools/cfgs/a.yaml --ckpt=data/x --extra_tag data"
    spec = build_launch_spec(arguments.split(), fast_paths=False)
    expected = "train.py --cfg_file cfgs/a.yaml --ckpt=../data/x --extra_tag data"
    assert spec.command == [sys.executable, *expected.split()]
    assert spec.working_directory == root / "tools"
    assert str(root) in spec.environment["PYTHONPATH"].split(os.pathsep)
    assert spec.environment["GPU_PREP_FAST_PATHS"] == "0"


@pytest.mark.parametrize("script", ["missing.py", "missing-program"])
def test_a_missing_script_is_refused(capsys, script):
    assert cli.main(["launch", script, "--epochs", "1"]) == 2
    assert repr(script) in capsys.readouterr().err


def test_the_script_keeps_its_arguments_exit_status_and_sitecustomize(write_modules):
    script = """
    import sys, sitecustomize
    print(__name__, sys.argv[1:], sitecustomize.value, "gpu_prep" in sys.modules)
    sys.exit(7)
    """
    root = write_modules({"script.py": script, "site/sitecustomize.py": "value = 3"})
    paths = os.pathsep.join([str(root / "site"), str(Path(cli.__file__).parents[2])])
    command = [sys.executable, "-m", "gpu_prep", "launch", "script.py", "--help", "a b"]
    environment = os.environ | {"PYTHONPATH": paths}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, "__main__ ['--help', 'a b'] 3 False\n")
