"""Run the checks for each config. A failure is printed and stops no other check."""

import argparse
import collections
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.frameworks.mmdet3d import checkout, comparisons
from gpu_prep.plugins import decisions

CHECKS = "samples", "targets", "build", "model", "scripts"


def run_checks(root: Path, names: Sequence[str], options: argparse.Namespace) -> int:
    """Return 1 if any check failed."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for check in options.checks:
        for name in checkout.MAIN_CONFIGS[:1] if check == "scripts" else names:
            status, detail = _run_check(root, check, name, options.extent)
            print(f"{status}: {check} {name}: {detail}", flush=True)
            counts[check, status] += 1
    for (check, status), count in sorted(counts.items()):
        print(f"{check}: {count} {status}")
    return int(any(status == "FAILED" for _, status in counts))


def _run_check(root: Path, check: str, name: str, extent: float | None) -> tuple[str, str]:
    run = {
        "samples": comparisons.compare_samples,
        "targets": comparisons.compare_targets,
        "build": _build_model,
        "model": comparisons.compare_models,
        "scripts": lambda config: _run_scripts(root, config),
    }[check]
    decisions.clear_decisions()
    try:
        return "passed", run(checkout.load_config(root, name, extent)) + _describe_fallbacks()
    except Exception as error:
        if isinstance(error, ImportError) or str(error).startswith("cannot "):
            return "unavailable", str(error).partition(":")[0]
        if check == "samples" and not decisions.are_fast_paths_enabled():
            return "broken as shipped", f"{type(error).__name__}: {str(error)[:80]}"
        return "FAILED", traceback.format_exc(-4)[-2500:]


def _describe_fallbacks() -> str:
    """The steps that have a fast path and did not take it. Each check enables them last."""
    steps = [
        f"{decision.step} ({decision.reason})"
        for decision in decisions.get_decisions().values()
        if not decision.replaced and decision.reason != "it has no fast path"
    ]
    return f"; not replaced: {', '.join(steps)}" if steps else ""


def _build_model(config: Any) -> str:
    parameters = checkout.build_model(config).parameters()
    return f"{sum(parameter.numel() for parameter in parameters)} parameters"


def _run_scripts(root: Path, config: Any) -> str:
    """Train with spawned workers, resume, and test to KITTI's AP table, by `gpu-prep launch`."""
    checkout.build_dataset(config, True)
    config.train_cfg.max_epochs = 1
    config.train_dataloader.update(batch_size=2, num_workers=1)
    config.train_dataloader.dataset.times = 1
    config.test_dataloader.update(num_workers=0, persistent_workers=False)
    config.env_cfg.mp_cfg.mp_start_method = "spawn"
    config.model.test_cfg.score_thr = 0.001
    config.default_hooks.checkpoint.interval = 1
    config.dump("config.py")
    no_validation = "--cfg-options val_cfg=None val_dataloader=None val_evaluator=None"
    no_workers = "train_dataloader.num_workers=0 train_dataloader.persistent_workers=False"
    resume = f"--resume {no_validation} {no_workers} train_cfg.max_epochs=2"
    for script, options, expected_text in (
        ("train.py", no_validation, "checkpoint at 1 epochs"),
        ("train.py", resume, "resumed epoch: 1"),
        ("test.py", "work_dirs/config/epoch_2.pth", "Car AP40@0.70"),
    ):
        command = [str(root / "tools" / script), "config.py", *options.split()]
        process = subprocess.run(
            [sys.executable, "-m", "gpu_prep", "launch", *command],
            env=os.environ | {"PYTHONPATH": _get_python_path()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        is_complete = process.returncode == 0 and expected_text in process.stdout
        assert is_complete, f"{script} {options}: {process.stdout[-2000:]}"
    return "train.py ran and resumed, and test.py printed KITTI's AP table"


def _get_python_path() -> str:
    """The inherited entries, and this repository."""
    return os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[3])])
