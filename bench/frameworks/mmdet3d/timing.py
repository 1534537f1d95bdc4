"""Time the pipeline and whole steps. The fast paths alternate with the framework's own code."""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.frameworks.mmdet3d import checkout
from gpu_prep.tools.timing import machine

_WARMUP_STEPS, _BATCH_SIZE = 3, 4


def time_loaders(root: Path, names: Sequence[str], options: argparse.Namespace) -> int:
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    for name in names:
        config = checkout.load_config(root, name, options.extent)
        datasets = [checkout.build_dataset(config, True, enabled) for enabled in (False, True)]
        calls = [functools.partial(dataset.__getitem__, 0) for dataset in datasets]
        print_medians(f"{name}, one training sample", calls, options.steps)
    return 0


def time_steps(root: Path, names: Sequence[str], options: argparse.Namespace) -> int:
    for name in names:
        config = checkout.load_config(root, name, options.extent)
        for training, batch_size in ((True, _BATCH_SIZE), (False, 1)):
            batch = checkout.load_batch(config, training, batch_size)
            calls = [_bind_step(config, batch, training, enabled) for enabled in (False, True)]
            title = f"{name}, {'training' if training else 'inference'} on {batch_size}"
            print_medians(title, calls, options.steps)
    return 0


def _bind_step(config: Any, batch: Any, training: bool, fast_paths: bool) -> Callable[[], None]:
    model = checkout.build_model(config, fast_paths).train(training)
    optimizer = checkout.build_optimizer(config, model)

    def run_step() -> None:
        checkout.set_fast_paths(fast_paths)  # the NMS function reads it on each call
        inputs = batch | {"data_samples": copy.deepcopy(batch["data_samples"])}
        with torch.set_grad_enabled(training):
            model.train_step(inputs, optimizer) if training else model.test_step(inputs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return run_step


def print_medians(title: str, calls: Sequence[Callable[[], object]], step_count: int) -> None:
    """`calls` are the framework's own code, and then the fast paths."""
    seconds: list[list[float]] = [[], []]
    for _ in range(_WARMUP_STEPS + step_count):
        for call, durations in zip(calls, seconds, strict=True):
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
    off, on = (1e3 * statistics.median(durations[_WARMUP_STEPS:]) for durations in seconds)
    print(f"{title}: {off:.1f} ms off, {on:.1f} ms on, {off / on:.1f}x", flush=True)
