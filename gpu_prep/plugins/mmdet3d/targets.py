"""Target assignment for `Anchor3DHead` and `CenterHead`, batched and without synchronization."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.plugins import fast_paths, model_steps

_ANCHOR_GENERATORS = "Anchor3DRangeGenerator", "AlignedAnchor3DRangeGenerator"


def _get_box_tensor(instances: Any) -> Tensor:
    return getattr(instances.bboxes_3d, "tensor", instances.bboxes_3d)


def _pad_samples(samples: Sequence[Tensor], value: int, device: torch.device) -> Tensor:
    """Stack [K,...] tensors to [B,max(K,1),...], in two launches whatever the batch size."""
    length, row_shape = max(1, *map(len, samples)), samples[0].shape[1:]
    padding = torch.full((length, *row_shape), value, dtype=samples[0].dtype, device=device)
    parts = [part for rows in samples for part in (rows.to(device), padding[len(rows) :])]
    return torch.cat(parts).view(len(samples), length, *row_shape)


def _pad_instances(instances: Sequence[Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """Boxes [B,K,C] with z at the centre, and labels [B,K]. Padding has size 0 and label -1."""
    boxes = _pad_samples([_get_box_tensor(sample) for sample in instances], 0, device)
    boxes[..., 2].add_(boxes[..., 5], alpha=0.5)
    return boxes, _pad_samples([sample.labels_3d for sample in instances], -1, device)


def _validate_anchor_generator(head: Any) -> None:
    if (name := type(head.prior_generator).__name__) not in _ANCHOR_GENERATORS:
        raise ValueError(f"anchor_generator={name!r} has no fast path")


class AnchorCache:
    """`Anchor3DHead.get_anchors`, which otherwise generates the same anchors in every step."""

    def __init__(self, head: Any, arguments: Mapping[str, Any]) -> None:
        _validate_anchor_generator(head)
        self.key: object = None

    def __call__(
        self,
        original: Callable[..., list[list[Tensor]]],
        head: Any,
        featmap_sizes: Sequence[Sequence[int]],
        input_metas: Sequence[object],
        device: object = "cuda",
    ) -> list[list[Tensor]]:
        key = list(map(tuple, featmap_sizes)), device, head.prior_generator
        if key != self.key:
            with torch.inference_mode(False):
                (self.levels,) = original(head, featmap_sizes, [None], device)
            self.key = key
        return [list(self.levels)] * len(input_metas)


class AnchorAssigner:
    """`anchor_target_3d`. An anchor's label for `match_anchors` is its assigner's index.

    The two totals are float32 scalar tensors, since reading them as integers would synchronize.
    """

    def __init__(self, head: Any, arguments: Mapping[str, Any]) -> None:
        if head.train_cfg is None:
            raise ValueError("the head has no train_cfg")
        _validate_anchor_generator(head)
        self.has_assigner_per_size = isinstance(head.bbox_assigner, list)
        assigners = head.bbox_assigner if self.has_assigner_per_size else [head.bbox_assigner]
        fast_paths.require_settings(
            sampling=(head.sampling, False),
            bbox_coder=(type(head.bbox_coder).__name__, "DeltaXYZWLHRBBoxCoder"),
            dir_limit_offset=(head.dir_limit_offset, 0),
        )
        for assigner in assigners:
            _validate_assigner(assigner)
        self.positive_iou = [assigner.pos_iou_thr for assigner in assigners]
        self.negative_iou = [assigner.neg_iou_thr for assigner in assigners]
        self.min_positive_iou = [assigner.min_pos_iou for assigner in assigners]
        self.levels: Sequence[Tensor] = ()

    def __call__(
        self,
        original: Callable[..., tuple[Any, ...]],
        head: Any,
        anchor_list: Sequence[Sequence[Tensor]],
        batch_gt_instances_3d: Sequence[Any],
        batch_input_metas: Sequence[object],
        batch_gt_instances_ignore: object = None,
        label_channels: int = 1,
        num_classes: int = 1,
        sampling: bool = True,
    ) -> tuple[Any, ...]:
        instances, levels = batch_gt_instances_3d, anchor_list[0]
        if not self._is_supported(anchor_list, instances):
            options = batch_gt_instances_ignore, label_channels, num_classes, sampling
            return original(head, anchor_list, instances, batch_input_metas, *options)
        if list(map(id, levels)) != list(map(id, self.levels)):
            self._prepare_anchors(levels)
        boxes, labels = _pad_instances(instances, self.anchors.device)
        is_per_class = self.has_assigner_per_size and head.assign_per_class
        matches = self._match_boxes(boxes, labels if is_per_class else None)
        box_indices = matches.long() % boxes.shape[1]  # in range for negative matches too
        is_positive = matches >= 0

        matched = boxes.gather(1, box_indices[..., None].expand(-1, -1, boxes.shape[2]))
        residuals = (matched - self.anchors).div_(self.scales)
        torch.div(matched[..., 3:6], self.anchors[:, 3:6], out=residuals[..., 3:6]).log_()
        headings = (residuals[..., 6] + self.anchors[:, 6]).sub_(head.dir_offset)
        directions = (headings.remainder_(2 * math.pi) >= math.pi) & is_positive

        flags = boxes.new_empty(2, *matches.shape)
        positives, negatives = flags[0].copy_(is_positive), torch.eq(matches, -1, out=flags[1])
        positive_weight = head.train_cfg.pos_weight if head.train_cfg.pos_weight > 0 else 1
        targets = (
            torch.where(is_positive, labels.gather(1, box_indices), num_classes),
            torch.add(negatives, positives, alpha=positive_weight),
            residuals.masked_fill_(~is_positive[..., None], 0),
            positives[..., None].expand_as(residuals),
            directions.long(),
            positives,
        )
        for sample in () if is_per_class else instances:  # the original's side effect
            if len(sample.bboxes_3d):
                sample.bboxes_3d = _get_box_tensor(sample).to(boxes.device)
        sizes = [level.numel() // level.shape[-1] for level in levels]
        totals = flags.sum(2).clamp_min_(1).sum(1)
        return *(list(target.split(sizes, 1)) for target in targets), *totals

    def _is_supported(self, anchor_list: Sequence[Sequence[Any]], instances: Sequence[Any]) -> bool:
        """Whether all samples share float32 anchors, with a size for each assigner."""
        level = anchor_list[0][0]
        if not isinstance(level, Tensor) or level.dtype != torch.float32:
            return False
        if self.has_assigner_per_size and level.shape[-3:-2] != (len(self.positive_iou),):
            return False
        formats = {(_get_box_tensor(s).shape[1], _get_box_tensor(s).dtype) for s in instances}
        is_shared = len({tuple(map(id, levels)) for levels in anchor_list}) == 1
        return is_shared and formats == {(level.shape[-1], torch.float32)}

    def _prepare_anchors(self, levels: Sequence[Tensor]) -> None:
        """Compute the terms of `DeltaXYZWLHRBBoxCoder.encode` that depend on the anchors alone."""
        anchors = torch.cat([level.flatten(0, -2) for level in levels])
        anchors[:, 2] += anchors[:, 5] / 2
        self.anchors, self.scales, self.levels = anchors, torch.ones_like(anchors), list(levels)
        self.scales[:, :2] = (anchors[:, 4:5] ** 2 + anchors[:, 3:4] ** 2).sqrt()
        self.scales[:, 2] = anchors[:, 5]
        rotation_count = levels[0].shape[-2] if self.has_assigner_per_size else 1
        indices = torch.arange(len(anchors), dtype=torch.int32, device=anchors.device)
        self.anchor_labels = indices // rotation_count % len(self.positive_iou)

    def _match_boxes(self, boxes: Tensor, labels: Tensor | None) -> Tensor:
        """Without `labels`, every assigner gets its own copy of all boxes."""
        if labels is None:
            assigner_count, (batch_size, box_count) = len(self.positive_iou), boxes.shape[:2]
            indices = tuple(range(assigner_count))
            labels = model_steps.get_constant(indices, torch.int32, boxes.device)[:, None]
            labels = labels.expand(batch_size, -1, box_count).flatten(1)
            boxes = boxes[:, None].expand(-1, assigner_count, -1, -1).flatten(1, 2)
        return gp.match_anchors(
            self.anchors,
            self.anchor_labels,
            boxes,
            labels,
            self.positive_iou,
            self.negative_iou,
            "mmdet",
            min_positive_iou=self.min_positive_iou,
            check=False,
        )


def _validate_assigner(assigner: Any) -> None:
    fast_paths.require_settings(assigner=(type(assigner).__name__, "Max3DIoUAssigner"))
    calculator = assigner.iou_calculator
    fast_paths.require_settings(
        iou_calculator=(type(calculator).__name__, "BboxOverlapsNearest3D"),
        coordinate=(getattr(calculator, "coordinate", None), "lidar"),
        gt_max_assign_all=(assigner.gt_max_assign_all, True),
        match_low_quality=(assigner.match_low_quality, True),
        ignore_iof_thr=(assigner.ignore_iof_thr, min(assigner.ignore_iof_thr, 0)),
    )
    positive, negative, minimum = assigner.pos_iou_thr, assigner.neg_iou_thr, assigner.min_pos_iou
    if not (isinstance(negative, float) and 0 < negative <= positive <= 1 and 0 < minimum <= 1):
        raise ValueError(
            f"pos_iou_thr={positive}, neg_iou_thr={negative} and min_pos_iou={minimum} "
            "have no fast path"
        )


def select_center_assigner(head: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    if head.train_cfg is None:
        raise ValueError("the head has no train_cfg")
    fast_paths.require_settings(norm_bbox=(bool(head.norm_bbox), True))
    for name in ("out_size_factor", "min_radius"):
        if not isinstance(head.train_cfg[name], int):
            raise ValueError(f"{name}={head.train_cfg[name]!r} has no fast path")
    if any(len(set(names)) != len(names) for names in head.class_names):
        raise ValueError(f"a task repeats a class in class_names={head.class_names}")
    return _assign_centers


def _assign_centers(
    original: Callable[..., tuple[list[Tensor], ...]],
    head: Any,
    batch_gt_instances_3d: Sequence[Any],
) -> tuple[list[Tensor], ...]:
    """`CenterHead.get_targets`: heatmaps, box values, cell indices and masks for each task."""
    instances, settings = batch_gt_instances_3d, head.train_cfg
    slot_count, class_counts = settings["max_objs"] * settings["dense_reg"], head.num_classes
    for sample in instances:
        box_count, column_count = _get_box_tensor(sample).shape
        is_lidar = type(sample.bboxes_3d).__name__ == "LiDARInstance3DBoxes"
        if not is_lidar or column_count != 9 or box_count > slot_count:
            return original(head, instances)
    device = instances[0].labels_3d.device
    boxes, labels = _pad_instances(instances, device)
    grid = settings["voxel_size"], settings["point_cloud_range"], *settings["grid_size"][:2]
    heatmap, cells, values = gp.build_center_targets(
        boxes,
        labels,
        model_steps.get_grid_config(*grid),
        sum(class_counts),
        settings["out_size_factor"],
        min_radius=settings["min_radius"],
        min_overlap=settings["gaussian_overlap"],
        check=False,
    )

    # A task's slots hold its boxes ordered by class, skipped boxes included: [tasks,B,slots].
    first_labels = tuple(sum(class_counts[:task]) for task in range(len(class_counts) + 1))
    queries = model_steps.get_constant((first_labels,) * len(boxes), torch.int64, device)
    sorted_labels, order = labels.sort(stable=True)
    starts = torch.searchsorted(sorted_labels, queries).T[..., None]
    positions = starts[:-1] + torch.arange(slot_count, device=device)
    is_filled = positions < starts[1:]
    samples = torch.arange(len(boxes), device=device)[:, None]
    indices = order[samples, positions.clamp_max_(boxes.shape[1] - 1)]
    cells = cells[samples, indices]
    masks = is_filled & (cells >= 0)
    return (
        list(heatmap.split(class_counts, 1)),
        list(torch.where(masks[..., None], values[samples, indices], 0)),
        list((cells * masks).long()),
        list(masks.view(torch.uint8)),
    )
