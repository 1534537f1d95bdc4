"""Small modules with the interfaces of OpenPCDet's, written as loops over single boxes."""

from types import SimpleNamespace

import torch
from torch import nn

import gpu_prep as gp

RANGE, VOXEL_SIZE = [-8, -6, -2, 8, 6, 2], [0.5, 0.5, 4]


class PFNLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(10, 8, bias=False), nn.BatchNorm1d(8, eps=1e-3)

    def forward(self, rows):
        return self.norm(self.linear(rows).transpose(1, 2)).relu().amax(2)


class PillarVFE(nn.Module):
    def __init__(self, model_cfg, num_point_features, voxel_size, point_cloud_range, **kwargs):
        super().__init__()
        self.pfn_layers = nn.ModuleList([PFNLayer()])

    def forward(self, batch_dict):
        voxels, counts = batch_dict["voxels"], batch_dict["voxel_num_points"][:, None, None]
        centers = (batch_dict["voxel_coords"][:, None].flip(2)[..., :3] + 0.5) * torch.tensor(
            VOXEL_SIZE
        ) + torch.tensor(RANGE[:3])
        xyz, (layer,) = voxels[..., :3], self.pfn_layers
        rows = torch.cat([voxels, xyz - xyz.sum(1, True) / counts, xyz - centers], 2)
        rows = rows * (torch.arange(voxels.shape[1])[:, None] < counts)
        return batch_dict | {"pillar_features": layer(rows)}


class PointPillarScatter(nn.Module):
    nx, ny = 32, 24

    def forward(self, batch_dict):
        canvas = torch.zeros(batch_dict["batch_size"], 8, self.ny, self.nx)
        sample, _, y, x = batch_dict["voxel_coords"].long().T
        canvas[sample, :, y, x] = batch_dict["pillar_features"]
        return batch_dict | {"spatial_features": canvas}


class ResidualCoder:
    code_size, encode_angle_by_sincos = 7, False


class AxisAlignedTargetAssigner:
    match_height, pos_fraction, norm_by_num_examples = False, None, False

    def __init__(self, use_multihead):
        self.use_multihead, self.box_coder = use_multihead, ResidualCoder()
        self.class_names, self.anchor_class_names = ["a", "b", "c"], ["c", "a"]
        self.matched_thresholds = {"a": 0.6, "c": 0.5}
        self.unmatched_thresholds = {"a": 0.3, "c": 0.2}

    def assign_targets(self, all_anchors, gt_boxes_with_classes):
        samples = []
        for boxes in gt_boxes_with_classes:
            sets = [
                self.assign_set(name, anchors, boxes)
                for name, anchors in zip(self.anchor_class_names, all_anchors, strict=True)
            ]
            if self.use_multihead:
                sets = [rows.movedim((3, 4), (0, 1)).reshape(-1, 8) for rows in sets]
            samples.append(torch.cat(sets, 0 if self.use_multihead else 4).reshape(-1, 8))
        labels, residuals = torch.stack(samples)[..., 0].int(), torch.stack(samples)[..., 1:]
        weights = (labels > 0).float()
        return {"box_cls_labels": labels, "box_reg_targets": residuals, "reg_weights": weights}

    def assign_set(self, name, anchors, boxes):
        label, flat = self.class_names.index(name) + 1, anchors.reshape(-1, 7)
        boxes = boxes[boxes[:, 7] == label, :7]
        thresholds = self.matched_thresholds[name], self.unmatched_thresholds[name]
        labels = [torch.zeros(len(rows), dtype=torch.int32) for rows in (flat, boxes)]
        matches = gp.match_anchors(flat, labels[0], boxes, labels[1], *thresholds)[0]
        rows = torch.zeros(len(flat), 8)
        rows[matches == -2, 0], rows[matches >= 0, 0] = -1, label
        matched = boxes[matches[matches >= 0].long()]
        rows[matches >= 0, 1:] = gp.encode_box_residuals(matched, flat[matches >= 0])
        return rows.view(*anchors.shape[:5], 8)


def class_agnostic_nms(box_scores, box_preds, nms_config, score_thresh=None):
    kept = []
    for index in box_scores.argsort(descending=True)[: nms_config.NMS_PRE_MAXSIZE].tolist():
        overlap = gp.compute_box_iou(box_preds[[index]], box_preds[kept])
        if box_scores[index] >= (score_thresh or 0) and (overlap <= nms_config.NMS_THRESH).all():
            kept.append(index)
    kept = torch.tensor(kept[: nms_config.NMS_POST_MAXSIZE], dtype=torch.int64)
    return kept, box_scores[kept]


class CenterHead:
    point_cloud_range, voxel_size, feature_map_stride = RANGE, VOXEL_SIZE, 2

    def __init__(self, model_cfg, class_names_each_head):
        self.model_cfg, self.class_names = model_cfg, ["a", "b", "c"]
        self.class_names_each_head = class_names_each_head
        self.class_id_mapping_each_head = [
            torch.tensor([self.class_names.index(name) for name in names])
            for names in class_names_each_head
        ]
        self.separate_head_cfg = SimpleNamespace(HEAD_ORDER=["vel"])

    def assign_targets(self, gt_boxes, feature_map_size):
        config = gp.load_config(
            "pointpillars-kitti", point_cloud_range=RANGE, voxel_size=VOXEL_SIZE
        )
        keys = "heatmaps", "target_boxes", "inds", "masks", "target_boxes_src"
        targets = {key: [] for key in (*keys, "heatmap_masks")}
        for class_ids in self.class_id_mapping_each_head:
            slots = torch.zeros(len(gt_boxes), 8, 10)
            for boxes, sample_slots in zip(gt_boxes, slots, strict=True):
                members = [box for box in boxes if box[-1] - 1 in class_ids]
                for index, box in enumerate(members):
                    box[-1] = class_ids.tolist().index(box[-1] - 1) + 1
                    sample_slots[index] = box
            heatmap, cells, values = gp.build_center_targets(
                slots, slots[..., -1].int() - 1, config, len(class_ids), 2, "clamp"
            )
            values = values[..., [0, 1, 2, 3, 4, 5, 7, 6, 8, 9]]
            parts = heatmap, values, cells.clamp_min(0).long(), (cells >= 0).long(), slots
            for key, part in zip(keys, parts, strict=True):
                targets[key].append(part)
        return targets

    def generate_predicted_boxes(self, batch_size, pred_dicts):
        config, results = self.model_cfg.POST_PROCESSING, []
        for sample in range(batch_size):
            heads = []
            for maps, class_ids in zip(pred_dicts, self.class_id_mapping_each_head, strict=True):
                scores = maps["hm"][sample].sigmoid()
                cutoff = scores.flatten().topk(config.MAX_OBJ_PER_SAMPLE).values[-1]
                channel, y, x = ((scores >= cutoff) & (scores > config.SCORE_THRESH)).nonzero().T
                at = {name: values[sample][:, y, x] for name, values in maps.items()}
                centers = at["center"][0] + x + RANGE[0], at["center"][1] + y + RANGE[1]
                heading = torch.atan2(at["rot"][1], at["rot"][0])
                columns = *centers, *at["center_z"], *at["dim"].exp(), heading, *at["vel"]
                rows = torch.stack([*columns, scores[channel, y, x], class_ids[channel] + 1], 1)
                rows = rows[rows[:, :3].abs().amax(1) <= config.POST_CENTER_LIMIT_RANGE[3]]
                heads.append(rows[class_agnostic_nms(rows[:, 9], rows, config.NMS_CONFIG)[0]])
            rows = torch.cat(heads)
            labels = rows[:, 10].long()
            results.append(
                {"pred_boxes": rows[:, :9], "pred_scores": rows[:, 9], "pred_labels": labels}
            )
        return results
