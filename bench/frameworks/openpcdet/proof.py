"""Run the checks for each config, in parallel. A failure is printed and stops no other check."""

import argparse
import collections
import fnmatch
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from bench import results
from bench.frameworks.openpcdet import checkout, comparisons, cpu_extensions, datasets
from testkit import scenes, workloads

CHECKS = "scripts", "extensions", "samples", "targets", "build", "model"
_SCRIPT_CONFIG = "kitti_models/pointpillar"
_TARGET_HEADS = "AnchorHeadSingle", "AnchorHeadMulti", "CenterHead"


def run_checks(root: Path, options: argparse.Namespace) -> int:
    """Return 1 if any check failed."""
    checkout.activate(root)
    datasets.write_kitti(root)
    paths = sorted(Path("cfgs").glob("*_models/*.yaml"))
    shipped = [f"{path.parent.name}/{path.stem}" for path in paths]
    names = [n for pattern in options.configs for n in fnmatch.filter(shipped, pattern)]
    jobs = [
        (root, check, name, options)
        for check in options.checks
        for name in ([_SCRIPT_CONFIG] if check in CHECKS[:2] else dict.fromkeys(names))
    ]
    rows = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = as_completed([pool.submit(_run_check, *job) for job in jobs])
        for row in filter(None, (future.result() for future in futures)):
            print("{status}: {check} {config} ({seconds} s): {detail}".format(**row), flush=True)
            rows.append(row)
    counts = collections.Counter((row["check"], row["status"]) for row in rows)
    for (check, status), count in sorted(counts.items()):
        print(f"{check}: {count} {status}")
    if options.out:
        results.write(options.out, sorted(rows, key=lambda row: (row["check"], row["config"])))
    return int(any(row["status"] == "FAILED" for row in rows))


def _run_check(root: Path, check: str, name: str, options: argparse.Namespace) -> Any:
    checkout.activate(root)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // options.jobs))
    start, status = time.perf_counter(), "passed"
    try:
        config = checkout.load_config(name, options.extent)
        if (
            check == "targets"
            and config.MODEL.get("DENSE_HEAD", {}).get("NAME") not in _TARGET_HEADS
        ):
            return None
        directory = datasets.write_dataset(config, root, f"{check}/{name}", options.point_stride)
        detail = {
            "scripts": lambda: _run_scripts(root, config, options.epochs),
            "extensions": lambda: _compare_extensions(root),
            "samples": lambda: comparisons.compare_samples(config, directory),
            "targets": lambda: comparisons.compare_targets(config, directory),
            "build": lambda: _build_model(config, directory),
            "model": lambda: comparisons.compare_models(config, directory),
        }[check]()
    except Exception as error:
        is_unavailable = isinstance(error, ImportError) or str(error).startswith("cannot call ")
        lacks_weights = isinstance(error, FileNotFoundError) and ".pth" in str(error)
        status, detail = "unavailable", str(error)[:100]
        if not (is_unavailable or lacks_weights):
            status, detail = "FAILED", traceback.format_exc(-3)[-2500:]
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    seconds = round(time.perf_counter() - start, 1)
    return {"check": check, "config": name, "status": status, "seconds": seconds, "detail": detail}


def _build_model(config: Any, directory: Path) -> str:
    checkout.set_fast_paths(True)
    model = checkout.build_model(config, checkout.build_loader(config, directory, False, 1).dataset)
    return f"{sum(parameter.numel() for parameter in model.parameters())} parameters"


def _compare_extensions(root: Path) -> str:
    """Compare two stand-ins with OpenPCDet's C++ code, whose IoU has a 1 cm corner margin."""
    checkout.set_fast_paths(True)
    cloud = workloads.load_cloud("centerpoint-nuscenes")
    boxes = torch.from_numpy(scenes.simulate_boxes(cloud, 200)[:, :7].copy())
    inputs = {"points_in_boxes_cpu": torch.from_numpy(cloud[::5, :3].copy())}
    details = []
    for name, (module_name, _) in cpu_extensions.FUNCTIONS.items():
        other = inputs.get(name, boxes.flip(0) + 0.1)
        dtype = torch.int32 if name in inputs else torch.float32
        actual, expected = torch.zeros(2, len(boxes), len(other), dtype=dtype)
        getattr(import_module(f"pcdet.ops.{module_name}"), name)(boxes, other, actual)
        cpu_extensions.compile_function(root, name)(boxes, other, expected)
        error = float((actual - expected).abs().max())
        assert expected.any() and error < 0.03, f"{name} differs by {error}"
        details.append(f"{name} within {error:.1g}")
    return ", ".join(details)


def _run_scripts(root: Path, config: Any, epochs: int) -> str:
    """Run OpenPCDet's train.py and test.py through `gpu-prep launch`, to KITTI's AP table."""
    checkout.set_fast_paths(True)
    limits = str(config.DATA_CONFIG.POINT_CLOUD_RANGE)
    checkpoint = f"output/{_SCRIPT_CONFIG}/default/ckpt/checkpoint_epoch_{epochs}.pth"
    training = f"--epochs {epochs} --ckpt_save_interval {epochs} --merge_all_iters_to_one_epoch"
    for script, options in (
        ("train.py", f"{training} --wo_gpu_stat --fix_random_seed"),
        ("test.py", f"--ckpt {root / checkpoint}"),
    ):
        command, directory = [f"tools/{script}"], root
        if not torch.cuda.is_available():
            command, directory = (
                [str(Path(__file__).with_name("run_script.py")), script],
                root / "tools",
            )
        command += ["--cfg_file", f"cfgs/{_SCRIPT_CONFIG}.yaml", "--workers", "2", *options.split()]
        command += ["--set", "DATA_CONFIG.POINT_CLOUD_RANGE", limits]
        process = subprocess.run(
            [sys.executable, "-m", "gpu_prep", "launch", *command],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": _get_python_path()},
            capture_output=True,
            text=True,
        )
        has_table = "Car AP_R40@0.70" in process.stderr
        assert process.returncode == 0 and has_table, f"{script}: {process.stderr[-2000:]}"
    table = process.stderr.partition("Car AP_R40@0.70")[2].splitlines()
    return f"Car at IoU 0.7 on the training frames: {table[2]}; {table[3]}"


def _get_python_path() -> str:
    """This repository, and the inherited entries."""
    return os.pathsep.join([str(Path(results.__file__).parents[1]), os.environ["PYTHONPATH"]])
