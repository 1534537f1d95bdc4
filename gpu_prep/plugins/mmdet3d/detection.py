"""The fast paths from a head's predictions to boxes: multiclass NMS, and `CenterHead`'s."""

import functools
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.plugins import decisions, fast_paths, model_steps
from gpu_prep.plugins.mmdet3d import box_ops, verified_revision

_NMS_STEP = "multiclass NMS"


def install_multiclass_nms(module: ModuleType) -> None:
    """Replace the loop over classes in `box3d_multiclass_nms` by one call."""
    original: Any = getattr(module, "box3d_multiclass_nms", None)
    if original is None:
        decisions.record(_NMS_STEP, False, f"{module.__name__} has no box3d_multiclass_nms")
        return

    @functools.cache
    def is_replaced(is_enabled: bool) -> bool:
        digests = verified_revision.get_digests(_NMS_STEP)
        return decisions.decide(_NMS_STEP, fast_paths.find_modification(digests))

    def dispatch(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if is_replaced(decisions.are_fast_paths_enabled()):
            return _suppress_per_class(*args, **kwargs) or original(*args, **kwargs)
        return original(*args, **kwargs)

    fast_paths.wrap_function(module, "box3d_multiclass_nms", dispatch)


def _suppress_per_class(
    mlvl_bboxes: Tensor,
    mlvl_bboxes_for_nms: Tensor,
    mlvl_scores: Tensor,
    score_thr: float,
    max_num: int,
    cfg: Any,
    mlvl_dir_scores: Tensor | None = None,
    mlvl_attr_scores: Tensor | None = None,
    mlvl_bboxes2d: Tensor | None = None,
) -> tuple[Tensor, ...] | None:
    """Boxes, scores, labels and the optional attributes. None if no box can be selected."""
    labels, rows = (mlvl_scores[:, :-1] > score_thr).T.nonzero(as_tuple=True)
    if len(rows) == 0 or max_num < 1:
        return None
    scores, corners = mlvl_scores[rows, labels], mlvl_bboxes_for_nms[rows]
    kept = gp.apply_nms(
        box_ops.convert_corners(corners, corners[:, 4:5]),
        scores.detach().float(),
        cfg.nms_thr,
        labels,
        "bev" if cfg.use_rotate_nms else "axis-aligned",
        max_output=max_num + 1,
    )
    # The original orders by class, and by score alone only if it has to discard boxes.
    kept = kept[:max_num] if len(kept) > max_num else kept[labels[kept].argsort(stable=True)]
    rows, attributes = rows[kept], (mlvl_dir_scores, mlvl_attr_scores, mlvl_bboxes2d)
    selected = (values[rows] for values in attributes if values is not None)
    return mlvl_bboxes[rows], scores[kept], labels[kept], *selected


def select_center_decoder(head: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    if head.test_cfg is None:
        raise ValueError("the head has no test_cfg")
    fast_paths.require_settings(
        bbox_coder=(type(head.bbox_coder).__name__, "CenterPointBBoxCoder"),
        norm_bbox=(bool(head.norm_bbox), True),
    )
    if head.bbox_coder.post_center_range is None:
        raise ValueError("post_center_range=None has no fast path")
    return _decode_centers


def _decode_centers(
    original: Callable[..., list[Any]],
    head: Any,
    preds_dicts: Sequence[Sequence[Mapping[str, Tensor]]],
    batch_input_metas: Sequence[Mapping[str, Any]],
    *args: object,
    **kwargs: object,
) -> list[Any]:
    """`CenterHead.predict_by_feat`, for all tasks and samples at once."""
    coder, settings = head.bbox_coder, head.test_cfg
    if settings["nms_type"] not in ("circle", "rotate") or not settings["post_max_size"]:
        return original(head, preds_dicts, batch_input_metas, *args, **kwargs)
    boxes, scores, labels = _decode_candidates(head, [task[0] for task in preds_dicts])
    is_valid = _is_in_range(boxes, coder.post_center_range)
    if coder.score_threshold:
        is_valid &= scores > coder.score_threshold
    rectangles = box_ops.convert_rectangles(boxes[..., :2], boxes[..., 3:5], boxes[..., 6:7])
    kept = _suppress_candidates(rectangles, scores.detach(), is_valid, settings)
    is_kept = kept >= 0
    if settings["nms_type"] == "rotate" and len(settings["post_center_limit_range"]):
        is_in_range = _is_in_range(boxes, settings["post_center_limit_range"])
        is_kept &= is_in_range.gather(2, kept.clamp_min(0))
    samples, tasks, slots = is_kept.nonzero(as_tuple=True)
    selection, sizes = (samples, tasks, kept[samples, tasks, slots]), is_kept.sum((1, 2)).tolist()
    boxes, scores, labels = boxes[selection], scores[selection], labels[selection].int()
    boxes[:, 2] -= boxes[:, 5] * 0.5
    instances_type = pkgutil.resolve_name("mmengine.structures:InstanceData")
    parts = (values.split(sizes) for values in (boxes, scores, labels))
    return [
        instances_type(
            bboxes_3d=metadata["box_type_3d"](sample_boxes, coder.code_size),
            scores_3d=sample_scores,
            labels_3d=sample_labels,
        )
        for metadata, sample_boxes, sample_scores, sample_labels in zip(
            batch_input_metas, *parts, strict=True
        )
    ]


def _decode_candidates(head: Any, tasks: Sequence[Mapping[str, Tensor]]) -> tuple[Tensor, ...]:
    """Each task's highest peaks: boxes [B,tasks,K,7 or 9] with z at the centre, scores, labels."""
    coder, peaks = head.bbox_coder, []
    for index, task in enumerate(tasks):
        maps = [task[name] for name in ("reg", "height", "dim", "rot", "vel") if name in task]
        scores, channels, values = model_steps.gather_peaks(task["heatmap"], maps, coder.max_num)
        peaks.append((scores, channels + sum(head.num_classes[:index]), values))
    scores, labels, values = (torch.stack(column, 1) for column in zip(*peaks, strict=True))
    x, y = (
        values[..., axis, None] * coder.out_size_factor * coder.voxel_size[axis]
        + coder.pc_range[axis]
        for axis in range(2)
    )
    headings = torch.atan2(values[..., 6:7], values[..., 7:8])
    columns = x, y, values[..., 2:3], values[..., 3:6].exp(), headings, values[..., 8:]
    return torch.cat(columns, -1), scores, labels


def _is_in_range(boxes: Tensor, limits: Sequence[float]) -> Tensor:
    constant = model_steps.get_constant(tuple(map(float, limits)), torch.float32, boxes.device)
    return ((boxes[..., :3] >= constant[:3]) & (boxes[..., :3] <= constant[3:])).all(-1)


def _suppress_candidates(
    boxes: Tensor, scores: Tensor, is_valid: Tensor, settings: Mapping[str, Any]
) -> Tensor:
    """The kept indices of each sample and task, [B,tasks,post_max_size] ending in -1."""
    suppress: Any = functools.partial(
        gp.apply_nms, max_output=settings["post_max_size"], min_score=0, padded=True
    )
    if settings["nms_type"] == "rotate":
        is_valid = is_valid & (scores >= settings["score_threshold"])
        ranks, limit = torch.where(is_valid, scores.float(), -1), settings["pre_max_size"]
        batch = boxes.flatten(0, 1), ranks.flatten(0, 1)
        kept, _ = suppress(*batch, settings["nms_thr"], max_candidates=limit)
        return kept.unflatten(0, scores.shape[:2])
    ranks = torch.where(is_valid, scores.float(), -1)
    tasks = zip(boxes.unbind(1), ranks.unbind(1), settings["min_radius"], strict=False)
    # `circle_nms` compares the squared distance with `min_radius`.
    results = [suppress(*task[:2], math.sqrt(task[2]), metric="center-distance") for task in tasks]
    return torch.stack([kept for kept, _ in results], 1)
