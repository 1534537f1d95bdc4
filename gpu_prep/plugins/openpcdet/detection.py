"""The fast paths from a head's predictions to boxes: NMS, and `CenterHead`'s decoding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.plugins import decisions, fast_paths
from gpu_prep.plugins.model_steps import gather_peaks, sanitize_boxes
from gpu_prep.plugins.openpcdet import verified_revision

_METRICS = {"nms_gpu": "bev", "nms_normal_gpu": "axis-aligned"}


def install_nms(module: ModuleType) -> None:
    """Replace `class_agnostic_nms` by one call, which stops at NMS_POST_MAXSIZE boxes."""
    original = getattr(module, "class_agnostic_nms", None)

    @functools.cache
    def is_replaced(enabled: bool) -> bool:
        digests = verified_revision.get_digests("NMS")
        return decisions.decide("NMS", fast_paths.find_modification(digests))

    def select_boxes(
        box_scores: Tensor, box_preds: Tensor, nms_config: Any, score_thresh: float | None = None
    ) -> tuple[Tensor, Tensor]:
        if nms_config.NMS_TYPE not in _METRICS or not is_replaced(
            decisions.are_fast_paths_enabled()
        ):
            return original(box_scores, box_preds, nms_config, score_thresh)  # type: ignore[misc]
        if score_thresh is None:
            scores = box_scores.detach().float().nan_to_num(torch.inf)  # as torch.topk ranks NaN
            selected = _apply_nms(box_preds, scores, nms_config)
        else:
            candidates = (box_scores >= score_thresh).nonzero().flatten()
            scores = box_scores.detach()[candidates].float()
            selected = candidates[_apply_nms(box_preds[candidates], scores, nms_config)]
        return selected, box_scores[selected]

    if original is not None:
        fast_paths.wrap_function(module, "class_agnostic_nms", select_boxes)


def _apply_nms(boxes: Tensor, scores: Tensor, config: Any, **options: Any) -> Any:
    return gp.apply_nms(
        sanitize_boxes(boxes),
        scores,
        config.NMS_THRESH,
        metric=_METRICS[config.NMS_TYPE],
        max_candidates=config.NMS_PRE_MAXSIZE,
        max_output=config.NMS_POST_MAXSIZE,
        **options,
    )


def select_center_decoder(head: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    config = head.model_cfg.POST_PROCESSING
    rectify = bool(config.get("USE_IOU_TO_RECTIFY_SCORE", False))
    fast_paths.require_settings(USE_IOU_TO_RECTIFY_SCORE=(rectify, False))
    if config.NMS_CONFIG.NMS_TYPE not in _METRICS:
        raise ValueError(f"NMS_TYPE={config.NMS_CONFIG.NMS_TYPE!r} has no fast path")
    return _decode_centers


def _decode_centers(
    original: Callable[..., Any],
    head: Any,
    batch_size: int,
    pred_dicts: Sequence[Mapping[str, Tensor]],
) -> list[dict[str, Tensor]]:
    """`CenterHead.generate_predicted_boxes`, with one NMS call for all heads and samples."""
    config = head.model_cfg.POST_PROCESSING
    boxes, scores, labels = _decode_candidates(head, pred_dicts, config.MAX_OBJ_PER_SAMPLE)
    limits = config.POST_CENTER_LIMIT_RANGE
    is_valid = scores > (-1 if config.SCORE_THRESH is None else config.SCORE_THRESH)
    for axis in range(3):
        is_valid &= (boxes[..., axis] >= limits[axis]) & (boxes[..., axis] <= limits[axis + 3])
    ranks = torch.where(is_valid, scores.detach().float(), -1).flatten(0, 1)
    kept, _ = _apply_nms(boxes.flatten(0, 1), ranks, config.NMS_CONFIG, min_score=0, padded=True)
    kept = kept.view(*scores.shape[:2], -1)
    is_kept = kept >= 0
    samples, heads, slots = is_kept.nonzero(as_tuple=True)
    selection, counts = (samples, heads, kept[samples, heads, slots]), is_kept.sum((1, 2))
    outputs = {"pred_boxes": boxes, "pred_scores": scores, "pred_labels": labels}
    sizes = counts.tolist()
    parts = {key: values[selection].split(sizes) for key, values in outputs.items()}
    return [{key: parts[key][index] for key in parts} for index in range(batch_size)]


def _decode_candidates(
    head: Any, predictions: Sequence[Mapping[str, Tensor]], count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's `count` highest peaks: boxes [B,heads,count,7 or 9], scores and classes."""
    names = ["center", "center_z", "dim", "rot"]
    names += ["vel"] * ("vel" in head.separate_head_cfg.HEAD_ORDER)
    columns = []
    for prediction, class_ids in zip(predictions, head.class_id_mapping_each_head, strict=True):
        maps = [prediction[name] for name in names]
        scores, channels, values = gather_peaks(prediction["hm"], maps, count)
        columns.append((values, scores, class_ids[channels]))
    values, scores, class_ids = (torch.stack(c, 1) for c in zip(*columns, strict=True))
    centers = [
        values[..., axis] * head.feature_map_stride * head.voxel_size[axis]
        + head.point_cloud_range[axis]
        for axis in range(2)
    ]
    headings = torch.atan2(values[..., 7:8], values[..., 6:7])
    parts = values[..., 2:3], values[..., 3:6].exp(), headings, values[..., 8:]
    return torch.cat([torch.stack(centers, -1), *parts], -1), scores, class_ids + 1
