"""Copies of a framework, unmodified and with each recipe, each in a separate process."""

import contextlib
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.frameworks import recipes
from gpu_prep.tools.timing import machine

SOURCE_SUFFIXES = ".py", ".yaml", ".cpp", ".h"


class Copy:
    """Calls functions in a process that imports from the copy, and runs in its directory."""

    def __init__(self, name: str, root: Path, install_stand_ins: Callable[[], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.pool = (
            name,
            ProcessPoolExecutor(1, context, _initialize_process, (root, install_stand_ins)),
        )

    def __call__(self, function: Callable[..., Any], *arguments: Any, seed: int = 0) -> Any:
        return self.pool.submit(_call_seeded, function, arguments, seed, True).result()

    def measure_seconds(self, function: Callable[..., Any], *arguments: Any, seed: int) -> float:
        return self.pool.submit(_call_seeded, function, arguments, seed, False).result()


def _initialize_process(root: Path, install_stand_ins: Callable[[], None]) -> None:
    os.chdir(root)
    sys.path.insert(0, str(root))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    install_stand_ins()


def _call_seeded(
    function: Callable[..., Any], arguments: Any, seed: int, return_result: bool
) -> Any:
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(seed)
    start = time.perf_counter()
    result = function(*arguments)
    return result if return_result else time.perf_counter() - start


def _list_ignored_files(directory: str, names: list[str]) -> list[str]:
    files = [name for name in names if not Path(directory, name).is_dir()]
    return [".git", "data", *(name for name in files if not name.endswith(SOURCE_SUFFIXES))]


@contextlib.contextmanager
def create_copies(
    section: str, path: Path, install_stand_ins: Callable[[], None], repairs: Sequence[str] = ()
) -> Iterator[list[Copy]]:
    """The original, with the `repairs` diffs that it needs to run, and the two changes."""
    changes = {"original": list(repairs)}
    changes |= {
        f"{name} change": recipes.read_diffs(section, name) for name in ("smallest", "fastest")
    }
    with contextlib.ExitStack() as stack:
        directory, copies = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, diffs in changes.items():
            root = shutil.copytree(path, directory / name.split()[0], ignore=_list_ignored_files)
            for diff in diffs:
                recipes.apply_diff(diff, root)
            copies.append(Copy(name, root, install_stand_ins))
            stack.callback(copies[-1].pool.shutdown)
        yield copies


Entry = tuple[str, Copy, Callable[..., Any], tuple[Any, ...]]


def bind_entries(
    copies: Sequence[Copy], function: Callable[..., Any], *arguments: Any
) -> list[Entry]:
    return [(copy.name, copy, function, arguments) for copy in copies]


def print_timings(title: str, entries: Sequence[Entry], rounds: int) -> None:
    """Print median times. The entries alternate call by call, after one untimed round."""
    times = [
        [
            copy.measure_seconds(function, *arguments, seed=round_index)
            for _, copy, function, arguments in entries
        ]
        for round_index in range(rounds + 1 if rounds else 0)
    ]
    medians = [statistics.median(column) for column in zip(*times[1:], strict=True)]
    for entry, median in zip(entries, medians, strict=False):
        print(f"{title}, {entry[0]}: {1e3 * median:.1f} ms, {medians[0] / median:.1f}x", flush=True)


def print_agreement(title: str, fraction: float | None = None) -> None:
    print(f"agrees: {title}" + ("" if fraction is None else f" ({fraction:.3%})"), flush=True)
