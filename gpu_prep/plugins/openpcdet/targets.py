"""Target assignment for anchor heads and `CenterHead`, batched and without synchronization."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.plugins import fast_paths
from gpu_prep.plugins.model_steps import get_constant, get_grid_config


class AnchorAssigner:
    """`AxisAlignedTargetAssigner.assign_targets`. An anchor's label is its set's index."""

    def __init__(self, assigner: Any, arguments: Mapping[str, Any]) -> None:
        names = assigner.anchor_class_names
        self.positive_iou = [assigner.matched_thresholds[name] for name in names]
        self.negative_iou = [assigner.unmatched_thresholds[name] for name in names]
        fast_paths.require_settings(
            MATCH_HEIGHT=(bool(assigner.match_height), False),
            POS_FRACTION=(assigner.pos_fraction, None),
            NORM_BY_NUM_EXAMPLES=(bool(assigner.norm_by_num_examples), False),
            BOX_CODER=(type(assigner.box_coder).__name__, "ResidualCoder"),
        )
        if len(set(names)) != len(names):
            raise ValueError(f"ANCHOR_GENERATOR_CONFIG repeats a class_name in {names}")
        for negative, positive in zip(self.negative_iou, self.positive_iou, strict=True):
            if not 0 < negative <= positive <= 1:
                raise ValueError(f"{negative=} and {positive=} thresholds have no fast path")
        # Indexed by OpenPCDet's class, where 0 is padding.
        self.labels = -1, *(names.index(n) if n in names else -1 for n in assigner.class_names)
        self.anchor_sets: Sequence[Tensor] = ()

    def __call__(
        self,
        original: Callable[..., dict[str, Tensor]],
        assigner: Any,
        all_anchors: Sequence[Tensor],
        gt_boxes_with_classes: Tensor,
    ) -> dict[str, Tensor]:
        boxes, coder = gt_boxes_with_classes, assigner.box_coder
        column_count = coder.code_size - coder.encode_angle_by_sincos
        if boxes.shape[1] == 0 or boxes.shape[2] <= column_count:
            return original(assigner, all_anchors, boxes)
        if list(map(id, all_anchors)) != list(map(id, self.anchor_sets)):
            self._flatten_anchors(all_anchors, assigner.use_multihead, column_count)
        classes = boxes[..., -1].int()
        labels = get_constant(self.labels, torch.int32, boxes.device)[classes]
        thresholds = self.positive_iou, self.negative_iou
        matches = gp.match_anchors(
            self.anchors, self.anchor_labels, boxes, labels, *thresholds, check=False
        )
        is_positive, box_indices = matches >= 0, matches.clamp_min(0).long()
        heading = "cos-sin" if coder.encode_angle_by_sincos else "difference"
        boxes = boxes[..., :column_count]
        if boxes.is_cpu:  # encoding only the positives needs their count, which is free here
            samples, anchors = is_positive.nonzero(as_tuple=True)
            residuals = boxes.new_zeros(*matches.shape, coder.code_size)
            residuals[samples, anchors] = gp.encode_box_residuals(
                boxes[samples, box_indices[samples, anchors]],
                self.anchors[anchors],
                heading=heading,
            )
        else:
            matched = boxes.gather(1, box_indices[..., None].expand(-1, -1, column_count))
            residuals = gp.encode_box_residuals(matched, self.anchors, heading=heading)
            residuals = torch.where(is_positive[..., None], residuals, 0)
        return {
            # Background is -1 in `matches` and 0 here, and an ignored anchor is -2 and -1.
            "box_cls_labels": torch.where(is_positive, classes.gather(1, box_indices), matches + 1),
            "box_reg_targets": residuals,
            "reg_weights": is_positive.to(residuals.dtype),
        }

    def _flatten_anchors(self, sets: Sequence[Tensor], multihead: bool, column_count: int) -> None:
        """Order the [z,y,x,size,rotation,C] sets, and their labels, as the head's predictions."""

        def flatten(tensors: Sequence[Tensor]) -> Tensor:
            if multihead:
                return torch.cat([t.permute(3, 4, 0, 1, 2, 5).flatten(0, 4) for t in tensors])
            return torch.cat([t.flatten(3, 4) for t in tensors], 3).flatten(0, 3)

        labels = [torch.full_like(t[..., :1], i, dtype=torch.int32) for i, t in enumerate(sets)]
        self.anchors = flatten([anchors[..., :column_count] for anchors in sets])
        self.anchor_labels, self.anchor_sets = flatten(labels).flatten(), list(sets)


class CenterAssigner:
    """`CenterHead.assign_targets`, for all heads at once.

    Like the original, it overwrites each box's class in `gt_boxes` with the class within its head.
    """

    def __init__(self, head: Any, arguments: Mapping[str, Any]) -> None:
        names, heads = list(head.class_names), head.class_names_each_head
        channel_names = [name for head_names in heads for name in head_names]
        if sorted(channel_names) != sorted(names):
            raise ValueError(f"CLASS_NAMES_EACH_HEAD={heads} does not partition the classes")
        # Indexed by OpenPCDet's class: its heatmap channel, head, and class within that head.
        rows = [(-1, -1, 0)]
        for name in names:
            index = next(i for i, head_names in enumerate(heads) if name in head_names)
            local_index = heads[index].index(name)
            if any(names[local_index] in head_names for head_names in heads[index + 1 :]):
                raise ValueError(f"OpenPCDet also assigns {name!r} to a later head")
            rows.append((channel_names.index(name), index, local_index + 1))
        self.table = tuple(rows)

    def __call__(
        self,
        original: Callable[..., dict[str, list[Tensor]]],
        head: Any,
        gt_boxes: Tensor,
        feature_map_size: Any = None,
        **kwargs: object,
    ) -> dict[str, list[Tensor]]:
        settings, device = head.model_cfg.TARGET_ASSIGNER_CONFIG, gt_boxes.device
        stride, slot_count = settings.FEATURE_MAP_STRIDE, settings.NUM_MAX_OBJS
        if not 0 < gt_boxes.shape[1] <= slot_count or not isinstance(stride, int):
            return original(head, gt_boxes, feature_map_size, **kwargs)
        height, width = feature_map_size
        classes = get_constant(self.table, torch.int32, device)[gt_boxes[..., -1].int()]
        channels, head_indices, local_classes = classes.unbind(-1)
        gt_boxes[..., -1] = local_classes
        heatmap, cells, values = gp.build_center_targets(
            gt_boxes[..., :7],
            channels,
            get_grid_config(
                head.voxel_size, head.point_cloud_range, width * stride, height * stride
            ),
            len(self.table) - 1,
            stride,
            "clamp",
            min_radius=settings.MIN_RADIUS,
            min_overlap=settings.GAUSSIAN_OVERLAP,
            check=False,
        )

        # Compact each head's boxes into its first slots: [heads,B,slots] indices of boxes.
        class_counts = [len(names) for names in head.class_names_each_head]
        heads = get_constant(tuple(range(len(class_counts))), torch.int32, device)
        counts = (head_indices == heads[:, None, None]).cumsum(-1, dtype=torch.int32)
        ordinals = torch.arange(1, slot_count + 1, dtype=torch.int32, device=device)
        indices = torch.searchsorted(counts, ordinals.expand(*counts.shape[:2], -1).contiguous())
        is_filled = indices < gt_boxes.shape[1]
        indices = indices.clamp_max(gt_boxes.shape[1] - 1)
        samples = torch.arange(len(gt_boxes), device=device)[:, None]

        cells = torch.where(is_filled, cells[samples, indices], -1).long()
        masks = cells >= 0
        sine, cosine = values[..., 6:7], values[..., 7:8]
        values = torch.cat([values[..., :6], cosine, sine, gt_boxes[..., 7:-1]], -1)
        sources = torch.where(is_filled[..., None], gt_boxes[samples, indices], 0)
        return {
            "heatmaps": [part.contiguous() for part in heatmap.split(class_counts, 1)],
            "target_boxes": list(torch.where(masks[..., None], values[samples, indices], 0)),
            "inds": list(cells.clamp_min(0)),
            "masks": list(masks.long()),
            "heatmap_masks": [],
            "target_boxes_src": list(sources),
        }
