"""Compare a config's samples, targets and results with the fast paths on and off."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.frameworks.mmdet3d import checkout
from bench.frameworks.openpcdet.comparisons import MAX_TARGET_LAUNCHES

_SAMPLE_COUNT = 8


def compare_samples(config: Any) -> str:
    """One seed must give the same labels, and the same points in the same order."""
    errors = []
    for training in (True, False):
        runs = []
        for fast_paths in (False, True):
            dataset = checkout.build_dataset(config, training, fast_paths)
            samples = [dataset[index % len(dataset)] for index in range(_SAMPLE_COUNT)]
            views = [view for s in samples for view in (s if isinstance(s, list) else [s])]
            runs.append((views, np.random.random(), torch.rand(1).item()))
        assert runs[1][1:] == runs[0][1:], "the random generators' states differ"
        for expected, actual in zip(runs[0][0], runs[1][0], strict=True):
            np.testing.assert_equal(_get_labels(actual), _get_labels(expected))
            clouds = actual["inputs"]["points"], expected["inputs"]["points"]
            torch.testing.assert_close(*clouds, rtol=0, atol=1e-4)
            errors.append(float((clouds[0] - clouds[1]).abs().max()))
    return f"equal labels, points within {max(errors):.0e} m"


def _get_labels(sample: Any) -> dict[str, Any]:
    labels, instances = sample["data_samples"].metainfo, sample["data_samples"].gt_instances_3d
    if "bboxes_3d" in instances:
        labels |= {"boxes": instances.bboxes_3d.tensor, "classes": instances.labels_3d}
    return {key: v.numpy() if isinstance(v, Tensor) else v for key, v in labels.items()}


def compare_targets(config: Any) -> str:
    """Compare the head's targets. On a GPU, also count launches and forbid synchronization."""
    batch, results = checkout.load_batch(config, True, 4), []
    empty_sample = batch["data_samples"][-1]
    empty_sample.gt_instances_3d = empty_sample.gt_instances_3d[:0]
    for fast_paths in (False, True):
        model = checkout.build_model(config, fast_paths)
        samples = model.data_preprocessor.cast_data(copy.deepcopy(batch["data_samples"]))
        assign = _bind_assignment(config, model, [sample.gt_instances_3d for sample in samples])
        results.append([torch.tensor(float(r)) if not isinstance(r, list) else r for r in assign()])
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-4)
    if not torch.cuda.is_available():
        return "equal"
    launch_count = count_launches(assign)
    assert 0 < launch_count <= MAX_TARGET_LAUNCHES, f"{launch_count} launches"
    return f"equal, in {launch_count} launches without synchronization"


def _bind_assignment(config: Any, model: Any, instances: list[Any]) -> Callable[[], Any]:
    head = getattr(model, "pts_bbox_head", None) or getattr(model, "bbox_head", None)
    if type(head).__name__ == "CenterHead":
        return lambda: head.get_targets(instances)  # type: ignore[union-attr]
    if head is None or type(head).__name__ != "Anchor3DHead":
        raise NotImplementedError(f"cannot compare the targets of {type(head).__name__}")
    width, height, _ = model.data_preprocessor.voxel_layer.grid_shape
    stride = 8 if "sparse_shape" in config.pretty_text else 2
    strides = [stride << level for level in range(head.prior_generator.num_levels)]
    sizes, device = [(height // s, width // s) for s in strides], instances[0].labels_3d.device
    return lambda: head.anchor_target_3d(
        head.get_anchors(sizes, instances, device),
        instances,
        instances,
        num_classes=head.num_classes,
        sampling=head.sampling,
    )


def count_launches(call: Callable[[], object]) -> int:
    """The kernels and copies of `call`. It raises if `call` synchronizes."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def compare_models(config: Any) -> str:
    """Take a training step and detect, from the same weights and batches."""
    torch.backends.cudnn.allow_tf32 = False
    batches, results = [checkout.load_batch(config, mode, 2) for mode in (True, False)], []
    for fast_paths in (False, True):
        model = checkout.build_model(config, fast_paths)
        results.append(_train_and_detect(config, model, *copy.deepcopy(batches)))
    (expected_loss, expected_gradient, expected_boxes), (loss, gradient, boxes) = results
    assert abs(loss / expected_loss - 1) < 1e-3, f"the loss is {loss}, expected {expected_loss}"
    error = float((gradient - expected_gradient).norm() / expected_gradient.norm())
    assert error < 0.05, f"the gradient's relative error is {error}"
    assert len(expected_boxes), "no box was detected"
    differences = (boxes[:, None] - expected_boxes).abs() / (1 + expected_boxes.abs())
    match_count = int((differences.amax(2).amin(0) < 1e-2).sum())
    summary = f"{match_count} of {len(expected_boxes)} boxes"
    assert match_count >= 0.95 * max(len(boxes), len(expected_boxes)), f"{summary}: {len(boxes)}"
    return f"loss {loss:.4f} (off: {expected_loss:.4f}), gradient error {error:.0e}, {summary}"


def _train_and_detect(
    config: Any, model: Any, training_batch: Any, test_batch: Any
) -> tuple[float, Tensor, Tensor]:
    """The loss, the flattened gradients, and rows of box, score, label and sample."""
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.momentum = 1.0  # one step then gives usable statistics
    # Adam's first update is the gradient's sign, which would amplify rounding differences.
    config.optim_wrapper.optimizer.lr = 1e-9
    optimizer = checkout.build_optimizer(config, model)
    gradients: list[Tensor] = []

    def record_gradients(*_: object) -> None:
        gradients.extend(p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None)

    optimizer.optimizer.register_step_pre_hook(record_gradients)
    loss = model.train().train_step(training_batch, optimizer)["loss"]
    gradient = torch.cat(gradients)
    for name, module in model.named_children():
        if name.endswith("neck"):
            module.register_forward_hook(_add_feature_noise)
    with torch.no_grad():
        predictions = [sample.pred_instances_3d for sample in model.eval().test_step(test_batch)]
    rows = [
        torch.column_stack([p.bboxes_3d.tensor, p.scores_3d, p.labels_3d + 100 * index])
        for index, p in enumerate(predictions)
    ]
    return loss.item(), gradient, torch.cat(rows).cpu()


def _add_feature_noise(module: Any, inputs: Any, levels: Any) -> list[Tensor]:
    """Break the score ties of empty regions, whose order `torch.topk` does not define."""
    generator = torch.Generator().manual_seed(0)
    return [x + torch.randn(x.shape, generator=generator).to(x.device) for x in levels]
