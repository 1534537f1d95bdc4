"""Time whole steps in OpenPCDet's own code, with the plugin's fast paths off and on."""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import gpu_prep as gp
from bench import results
from bench.frameworks.openpcdet import checkout, cpu_extensions, datasets
from gpu_prep.tools.timing import machine

MODELS = {
    "PointPillars, KITTI": "kitti_models/pointpillar",
    "Pillar CenterPoint, nuScenes": "nuscenes_models/cbgs_dyn_pp_centerpoint",
}
_WHOLE_SCANS = "KITTI, whole scans"
LOADERS = {
    "KITTI": "kitti_models/pointpillar",
    _WHOLE_SCANS: "kitti_models/pointpillar",
    "nuScenes": "nuscenes_models/cbgs_pp_multihead",
}
_CANDIDATE_COUNT = 500  # scores above the threshold in one frame, as from a trained model


class StageTimer:
    """Attributes time to the innermost open stage, and synchronizes at each boundary."""

    def __init__(self) -> None:
        self.enabled, self.start = False, 0.0
        self.stack: list[str] = []
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def measure(self, stage: str) -> Iterator[None]:
        self._close_interval()
        self.stack.append(stage)
        yield
        self._close_interval()
        self.stack.pop()

    def instrument(self, owner: Any, method_name: str, stage: str) -> None:
        setattr(owner, method_name, self.measure(stage)(getattr(owner, method_name)))

    def _close_interval(self) -> None:
        if self.enabled:
            now = _read_clock()
            if self.stack:
                self.seconds[self.stack[-1]] += now - self.start
            self.start = now


def _read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_steps(root: Path, options: argparse.Namespace) -> int:
    checkout.activate(root)
    datasets.write_kitti(root)
    rows: list[dict[str, Any]] = []
    for (model, name), mode in itertools.product(MODELS.items(), ("training", "inference")):
        for fast_paths in (False, True):
            checkout.set_fast_paths(fast_paths)
            config = checkout.load_config(name, options.extent)
            directory = datasets.write_dataset(config, root, name)
            row = {"model": model, "config": name, "mode": mode, "fast_paths": fast_paths}
            rows.append(row | _measure_steps(config, directory, mode == "training", options))
            print(rows[-1], flush=True)
        print(f"{model}, {mode}: {rows[-2]['step_ms'] / rows[-1]['step_ms']:.2f}x", flush=True)
    if options.out:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        results.write(
            options.out,
            rows,
            device=device,
            extent=options.extent,
            torch_threads=torch.get_num_threads(),
        )
    return 0


def _measure_steps(config: Any, directory: Path, training: bool, options: Any) -> dict[str, Any]:
    batch_size, workers = (options.batch_size, options.workers) if training else (1, 0)
    loader = checkout.build_loader(config, directory, training, batch_size, workers)
    model, timer = checkout.build_model(config, loader.dataset), StageTimer()
    head = model.dense_head
    for owner, method_name, stage in (
        (model.vfe, "forward", "pillar encoder"),
        (model.map_to_bev_module, "forward", "scatter"),
        (head, "assign_targets", "targets"),
        (head, "get_loss", "loss"),
        (head, "generate_predicted_boxes", "decoding and NMS"),
        (model, "post_processing", "decoding and NMS"),
    ):
        timer.instrument(owner, method_name, stage)
    batches = iter(loader)
    step = (_prepare_training if training else _prepare_inference)(model, config, batches, timer)
    # The warm-up compiles. On a GPU it also uses up the batches that were prefetched meanwhile,
    # and the stages are timed in a second pass, since they synchronize.
    has_gpu = torch.cuda.is_available()
    _run_steps(step, 2 + 2 * workers if has_gpu else 1)
    _reset_peak_memory()
    timer.enabled = not has_gpu
    seconds, peak_bytes = _run_steps(step, options.steps), _read_peak_memory()
    if has_gpu:
        timer.enabled = True
        _run_steps(step, options.steps)
    return {
        "batch_size": batch_size,
        "workers": workers,
        "steps": options.steps,
        "step_ms": round(1e3 * seconds / options.steps, 2),
        "stages_ms": {k: round(1e3 * v / options.steps, 2) for k, v in timer.seconds.items()},
        "peak_memory_mb": round(peak_bytes / 1e6),
    }


def _run_steps(step: Callable[[], None], count: int) -> float:
    """The seconds that `count` steps take."""
    start = _read_clock()
    for _ in range(count):
        step()
    return _read_clock() - start


def _load_batch(batches: Iterator[Any], timer: StageTimer) -> Any:
    from pcdet.models import load_data_to_gpu

    with timer.measure("loading"):
        load_data_to_gpu(batch := next(batches))
    return batch


def _prepare_training(
    model: Any, config: Any, batches: Iterator[Any], timer: StageTimer
) -> Callable[[], None]:
    """The calls of one iteration of OpenPCDet's `train_one_epoch`."""
    from train_utils.optimization import build_optimizer

    optimizer = build_optimizer(model.train(), config.OPTIMIZATION)
    optimizer.lr = config.OPTIMIZATION.LR / config.OPTIMIZATION.DIV_FACTOR

    def train() -> None:
        batch = _load_batch(batches, timer)
        with timer.measure("convolutions"):
            loss = model(batch)[0]["loss"].mean()
        with timer.measure("backward"):
            loss.backward()
        with timer.measure("optimizer"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.OPTIMIZATION.GRAD_NORM_CLIP)
            optimizer.step()
            optimizer.zero_grad()

    return train


@torch.no_grad()
def _prepare_inference(
    model: Any, config: Any, batches: Iterator[Any], timer: StageTimer
) -> Callable[[], None]:
    """From a file to boxes on the host. The untrained model is calibrated to detect some."""
    batch, head = _load_batch(batches, timer), model.dense_head
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.momentum = 1.0
    model.train()(dict(batch))
    classifiers = [h.hm[-1] for h in head.heads_list] if hasattr(head, "heads_list") else []
    classifiers = classifiers or [head.conv_cls]
    threshold = config.MODEL.DENSE_HEAD.get("POST_PROCESSING", config.MODEL.POST_PROCESSING)
    logit = math.log(threshold.SCORE_THRESH / (1 - threshold.SCORE_THRESH))

    def shift_bias(layer: Any, inputs: Any, logits: torch.Tensor) -> None:
        cutoff = logits.flatten().topk(_CANDIDATE_COUNT // len(classifiers)).values[-1]
        layer.bias += logit - cutoff - 1e-3

    hooks = [layer.register_forward_hook(shift_bias) for layer in classifiers]
    model.eval()(dict(batch))
    for hook in hooks:
        hook.remove()

    @torch.no_grad()
    def detect() -> None:
        batch = _load_batch(batches, timer)
        del batch["gt_boxes"]  # or the model also computes its recall
        with timer.measure("convolutions"):
            prediction = model(batch)[0][0]
        with timer.measure("decoding and NMS"):
            for values in prediction.values():
                values.cpu()

    return detect


def _reset_peak_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM


def _read_peak_memory() -> int:
    """Bytes allocated by torch on a GPU, or else this process's resident bytes."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_loaders(root: Path, options: argparse.Namespace) -> int:
    """Median times from files to a training batch's voxels. The variants alternate."""
    checkout.activate(root)
    datasets.write_kitti(root)
    torch.set_num_threads(1)
    gp.set_num_threads(1)
    machine.keep_freed_memory()
    patches = [
        mock.patch.object(
            import_module(f"pcdet.ops.{module}"), name, cpu_extensions.compile_function(root, name)
        )
        for name, (module, _) in cpu_extensions.FUNCTIONS.items()
    ]
    variants = {"compiled extensions": patches, "fast paths off": [], "fast paths on": []}
    rows = []
    for dataset, name in LOADERS.items():
        config, calls = checkout.load_config(name), {}
        config.DATA_CONFIG.FOV_POINTS_ONLY = dataset != _WHOLE_SCANS
        directory = datasets.write_dataset(config, root, name)
        for variant, variant_patches in variants.items():
            checkout.set_fast_paths(variant == "fast paths on")
            batches = iter(checkout.build_loader(config, directory, True, options.batch_size))
            calls[variant] = functools.partial(_time_batch, batches, variant_patches)
        rounds = [[call() for call in calls.values()] for _ in range(options.steps + 1)][1:]
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for variant, median in zip(variants, medians, strict=True):
            rows.append({"dataset": dataset, "variant": variant, "ms": round(1e3 * median, 1)})
            print(f"{dataset}, {variant}: {1e3 * median:.1f} ms, {medians[0] / median:.1f}x")
    if options.out:
        results.write(options.out, rows, batch_size=options.batch_size)
    return 0


def _time_batch(batches: Iterator[Any], patches: list[Any]) -> float:
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        start = _read_clock()
        _load_batch(batches, StageTimer())
        return _read_clock() - start
