"""Build the command, environment and working directory for `gpu-prep launch`."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_prep.plugins import child_processes, decisions

_PLUGIN_PACKAGES = {"openpcdet": "pcdet", "mmdet3d": "mmdet3d"}
_OPENPCDET_SCRIPTS = "train.py", "test.py", "demo.py"
_OPENPCDET_PATH_OPTIONS = "--cfg_file", "--ckpt", "--ckpt_dir", "--pretrained_model", "--data_path"


class LaunchSpec(NamedTuple):
    """The arguments of the process to execute."""

    command: list[str]
    environment: dict[str, str]
    working_directory: Path


def build_launch_spec(arguments: Sequence[str], fast_paths: bool = True) -> LaunchSpec:
    """`arguments` start with a Python script, a shell script or a program such as torchrun."""
    if not arguments:
        raise ValueError("launch needs a script or a program, as in `gpu-prep launch train.py`")
    decisions.are_fast_paths_enabled()  # validates the variable
    environment, directory = dict(os.environ), Path.cwd()
    if not fast_paths:
        environment[decisions.FAST_PATHS_VARIABLE] = "0"
    script = Path(os.path.abspath(arguments[0]))
    interpreter = {".py": sys.executable, ".sh": "bash"}.get(script.suffix)
    if not (script.is_file() if interpreter else shutil.which(arguments[0])):
        raise ValueError(f"the script or program {arguments[0]!r} does not exist")
    checkout = _find_checkout([*(script.parents if interpreter else ()), directory])
    if checkout is not None:
        child_processes.prepend_entry(environment, "PYTHONPATH", str(checkout))
        tools = checkout / "tools"
        is_tool = script.parent == tools and script.name in _OPENPCDET_SCRIPTS
        if is_tool and (checkout / "pcdet").is_dir() and directory != tools:
            # OpenPCDet's configs name their base configs and datasets relative to tools/.
            arguments, directory = [script.name, *_rebase_paths(arguments[1:], tools)], tools
    for plugin in _PLUGIN_PACKAGES:
        child_processes.propagate_plugin(plugin, environment)
    command = [interpreter, *arguments] if interpreter else list(arguments)
    return LaunchSpec(command, environment, directory)


def _find_checkout(directories: Sequence[Path]) -> Path | None:
    """The first directory that contains a framework's package, which need not be installed."""
    for directory in directories:
        if any((directory / name / "__init__.py").is_file() for name in _PLUGIN_PACKAGES.values()):
            return directory
    return None


def _rebase_paths(arguments: Sequence[str], directory: Path) -> list[str]:
    """Rewrite the path options that exist from the working directory relative to `directory`."""

    def rebase(option: str, value: str) -> str:
        is_path = option in _OPENPCDET_PATH_OPTIONS and os.path.exists(value)
        if not is_path or os.path.isabs(value):
            return value
        return os.path.relpath(value, directory.resolve())

    rebased = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        option, separator, value = argument.partition("=")
        is_joined = separator and option in _OPENPCDET_PATH_OPTIONS
        rebased.append(
            f"{option}={rebase(option, value)}" if is_joined else rebase(previous, argument)
        )
    return rebased
