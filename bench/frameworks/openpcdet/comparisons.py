"""Compare a config's samples and its model's results with the fast paths on and off."""

import copy
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.frameworks.openpcdet import checkout
from gpu_prep.plugins import decisions

MAX_TARGET_LAUNCHES = 40
_VOXEL_KEYS = "voxels", "voxel_coords", "voxel_num_points"


def compare_samples(config: Any, directory: Path) -> str:
    """One seed must give the same labels, and the same points in the same order, for 4 samples."""
    decisions.clear_decisions()
    errors, shares = [0.0], [1.0]
    for training in (True, False):
        expected_batches = _load_batches(config, directory, training, fast_paths=False)
        actual_batches = _load_batches(config, directory, training, fast_paths=True)
        for expected, actual in zip(expected_batches, actual_batches, strict=True):
            assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
            for key in expected.keys() - {"points", *_VOXEL_KEYS}:
                np.testing.assert_array_equal(actual[key], expected[key], key)
            if "points" in expected:
                np.testing.assert_allclose(actual["points"], expected["points"], 0, 1e-4)
                errors.append(np.abs(actual["points"] - expected["points"]).max())
            if "voxels" in expected:
                shares.append(_measure_voxel_agreement(actual, expected))
    assert min(shares) > 0.995, f"only {min(shares):.3%} of the voxels agree"
    return f"points within {max(errors):.0e} m, {min(shares):.2%} of voxels{_describe_fallbacks()}"


def _load_batches(config: Any, directory: Path, training: bool, fast_paths: bool) -> list[Any]:
    checkout.set_fast_paths(fast_paths)
    checkout.set_seed(1)
    loader = checkout.build_loader(copy.deepcopy(config), directory, training, batch_size=2)
    batches = list(itertools.islice(loader, 2))
    return [{key: _convert_to_numpy(value) for key, value in b.items()} for b in batches]


def _convert_to_numpy(value: Any) -> Any:
    if isinstance(value, list):  # of calibration objects
        return len(value)
    return value.cpu().numpy() if isinstance(value, Tensor) else value


def _measure_voxel_agreement(actual: Any, expected: Any) -> float:
    """The share of voxels with the same points. Rounding moves a few points across a cell edge."""
    keys = [
        b["voxel_coords"].astype(np.int64) @ (2**48, 2**32, 2**16, 1) for b in (actual, expected)
    ]
    _, rows, expected_rows = np.intersect1d(*keys, return_indices=True)
    is_equal = np.abs(actual["voxels"][rows] - expected["voxels"][expected_rows]).max((1, 2)) < 1e-4
    is_equal &= actual["voxel_num_points"][rows] == expected["voxel_num_points"][expected_rows]
    return is_equal.sum() / max(map(len, keys))


def _describe_fallbacks() -> str:
    steps = [d.step for d in decisions.get_decisions().values() if not d.replaced]
    return f"; not replaced: {', '.join(steps)}" if steps else ""


def compare_models(config: Any, directory: Path) -> str:
    """Take a training step and detect, from the same weights and batch."""
    from pcdet.models import load_data_to_gpu

    torch.backends.cudnn.allow_tf32 = False
    checkout.set_fast_paths(True)
    checkout.set_seed(1)
    loaders = [checkout.build_loader(config, directory, mode, 2) for mode in (True, False)]
    batches = [next(iter(loader)) for loader in loaders]
    for batch in batches:
        load_data_to_gpu(batch)
    results = []
    for fast_paths in (False, True):
        checkout.set_fast_paths(fast_paths)
        decisions.clear_decisions()
        model = checkout.build_model(copy.deepcopy(config), loaders[0].dataset)
        results.append(_train_and_detect(model, config, *copy.deepcopy(batches)))
    (expected_loss, expected_gradient, expected_boxes), (loss, gradient, boxes) = results
    assert abs(loss / expected_loss - 1) < 1e-3, f"the loss is {loss}, expected {expected_loss}"
    error = float((gradient - expected_gradient).norm() / expected_gradient.norm())
    assert error < 0.05, f"the gradient's relative error is {error}"
    assert len(expected_boxes), "no box was detected"
    differences = (boxes[:, None] - expected_boxes).abs() / (1 + expected_boxes.abs())
    match_count = int((differences.amax(2).amin(0) < 1e-2).sum())
    assert match_count >= 0.95 * max(len(boxes), len(expected_boxes)), (
        f"{match_count} of {len(boxes)} boxes match, expected {len(expected_boxes)}"
    )
    return (
        f"loss {loss:.4f} (off: {expected_loss:.4f}), gradient error {error:.0e}, "
        f"{match_count} of {len(expected_boxes)} boxes{_describe_fallbacks()}"
    )


def _train_and_detect(
    model: Any, config: Any, training_batch: Any, test_batch: Any
) -> tuple[float, Tensor, Tensor]:
    """The loss, the flattened gradients, and rows of box, score, label and sample."""
    from train_utils.optimization import build_optimizer

    optimizer = build_optimizer(model, config.OPTIMIZATION)
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.momentum = 1.0  # one step then gives usable statistics
    loss = model.train()(training_batch)[0]["loss"].mean()
    loss.backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    # Adam's first update is the gradient's sign, which would amplify rounding differences.
    optimizer.lr = 1e-9
    optimizer.step()
    if getattr(model, "backbone_2d", None) is not None:
        model.backbone_2d.register_forward_hook(_add_feature_noise)
    model.model_cfg.POST_PROCESSING.SCORE_THRESH = 0.01
    with torch.no_grad():
        predictions = model.eval()(test_batch)[0]
    rows = [
        torch.column_stack([p["pred_boxes"], p["pred_scores"], p["pred_labels"] + 100 * index])
        for index, p in enumerate(predictions)
    ]
    return loss.item(), gradient.cpu(), torch.cat(rows).cpu()


def _add_feature_noise(module: Any, inputs: Any, batch: Any) -> None:
    """Break the score ties of empty regions, whose order `torch.topk` does not define."""
    features = batch["spatial_features_2d"]
    noise = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    batch["spatial_features_2d"] = features + noise.to(features.device)


def compare_targets(config: Any, directory: Path) -> str:
    """Compare the head's targets. On a GPU, also count launches and forbid synchronization."""
    checkout.set_fast_paths(True)
    checkout.set_seed(1)
    loader = checkout.build_loader(config, directory, True, 4)
    boxes = torch.from_numpy(next(iter(loader))["gt_boxes"]).cuda()
    stride = config.MODEL.DENSE_HEAD.TARGET_ASSIGNER_CONFIG.get("FEATURE_MAP_STRIDE")
    arguments = [tuple((loader.dataset.grid_size[1::-1] // stride).tolist())] if stride else []
    results = []
    for fast_paths in (False, True):
        checkout.set_fast_paths(fast_paths)
        head = checkout.build_model(copy.deepcopy(config), loader.dataset).dense_head
        modified_boxes = boxes.clone()
        targets = head.assign_targets(modified_boxes, *arguments)
        results.append(targets | {"gt_boxes": modified_boxes})
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-4)
    if not boxes.is_cuda:
        return "equal"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            head.assign_targets(boxes, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    launch_count = sum(event.device_type.name == "CUDA" for event in profile.events())
    assert 0 < launch_count <= MAX_TARGET_LAUNCHES, f"{launch_count} launches"
    return f"equal, in {launch_count} launches without synchronization"
