"""The toy's model parts. Each loops over samples, classes or boxes."""

import math
from types import SimpleNamespace

import torch
from torch import nn

import gpu_prep as gp
from gpu_prep.compat.grids import make_raw_config


def create_object(type_name, **attributes):
    return type(type_name, (SimpleNamespace,), {})(**attributes)


class Det3DDataPreprocessor:
    def __init__(self, voxel_layer, voxel_type="hard"):
        self.voxel, self.voxel_type, self.voxel_layer = True, voxel_type, voxel_layer

    def voxelize(self, points, data_samples):
        voxels, cells, counts = zip(*map(self.voxel_layer, points), strict=True)
        coors = torch.cat([nn.functional.pad(c, (1, 0), value=i) for i, c in enumerate(cells)])
        size = torch.tensor(self.voxel_layer.voxel_size)
        centers = (coors[:, 1:].flip(1) + 0.5) * size
        centers += torch.tensor(self.voxel_layer.point_cloud_range[:3])
        outputs = {"voxels": torch.cat(voxels), "num_points": torch.cat(counts)}
        return outputs | {"coors": coors, "voxel_centers": centers}


class NaiveSyncBatchNorm1d(nn.BatchNorm1d):
    def forward(self, input):
        return super().forward(input)


class PFNLayer(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, features):
        return self.norm(self.linear(features).transpose(1, 2)).relu().amax(2)


class PillarFeatureNet(nn.Module):
    def __init__(
        self,
        in_channels,
        feat_channels,
        with_voxel_center=False,
        norm_cfg=nn.BatchNorm1d,
        with_cluster_center=False,
    ):
        super().__init__()
        layer = PFNLayer()
        layer.norm = norm_cfg(feat_channels[0])
        layer.linear = nn.Linear(in_channels, feat_channels[0], bias=False)
        self.pfn_layers = nn.ModuleList([layer])

    def forward(self, features, num_points, coors):
        return self.pfn_layers[0](features)


class PointPillarsScatter:
    ny, nx = 3, 4

    def forward(self, voxel_features, coors, batch_size=None):
        canvas = voxel_features.new_zeros(batch_size or 1, voxel_features.shape[1], 3, 4)
        for features, (sample, _, y, x) in zip(voxel_features, coors, strict=True):
            canvas[sample if batch_size else 0, :, y, x] = features
        return canvas


class AnchorTrainMixin:
    def anchor_target_3d(self, *arguments, **options):
        return self.assign_batch(*arguments, **options)


class Anchor3DHead(AnchorTrainMixin):
    """Two anchor sizes and two rotations on each cell of 1 m."""

    sampling, dir_limit_offset, dir_offset = False, 0, -0.78

    def __init__(self, assigner_count, assign_per_class=False, pos_weight=-1, **overrides):
        calculator = create_object("BboxOverlapsNearest3D", coordinate="lidar")
        settings = {"gt_max_assign_all": True, "match_low_quality": True, "ignore_iof_thr": -1}
        settings |= {"iou_calculator": calculator, "neg_iou_thr": 0.3, "min_pos_iou": 0.2}
        assigners = [
            create_object("Max3DIoUAssigner", pos_iou_thr=positive, **settings | overrides)
            for positive in (0.5, 0.6)
        ]
        self.bbox_assigner = assigners if assigner_count == 2 else assigners[0]
        self.assign_per_class, self.train_cfg = (
            assign_per_class,
            SimpleNamespace(pos_weight=pos_weight),
        )
        self.prior_generator = create_object("Anchor3DRangeGenerator")
        self.bbox_coder = create_object("DeltaXYZWLHRBBoxCoder")

    def get_anchors(self, featmap_sizes, input_metas, device="cpu"):
        levels = []
        for height, width in featmap_sizes:
            axes = (torch.arange(float(count)) for count in (height, width, 2, 2))
            y, x, size, rotation = torch.meshgrid(*axes, indexing="ij")
            columns = x, y, size - 1, 2 + size, 1 + size / 2, 1 + size, rotation * 1.57
            levels.append(torch.stack(columns, -1)[None])
        return [levels] * len(input_metas)

    def assign_batch(
        self,
        anchor_list,
        instances,
        metas,
        ignored=None,
        label_channels=1,
        num_classes=1,
        sampling=True,
    ):
        anchors = torch.cat([level.view(-1, 7) for level in anchor_list[0]])
        samples = [self.assign_sample(anchors, sample, num_classes) for sample in instances]
        sizes = [level.numel() // 7 for level in anchor_list[0]]
        *targets, matches = map(torch.stack, zip(*samples, strict=True))
        totals = (sum(max(int(row.sum()), 1) for row in m) for m in (matches >= 0, matches == -1))
        return *(list(target.split(sizes, 1)) for target in targets), *totals

    def assign_sample(self, anchors, sample, class_count):
        boxes, classes = getattr(sample.bboxes_3d, "tensor", sample.bboxes_3d), sample.labels_3d
        is_list, matches = isinstance(self.bbox_assigner, list), torch.full((len(anchors),), -1)
        for index, assigner in enumerate(self.bbox_assigner if is_list else [self.bbox_assigner]):
            is_member = (torch.arange(len(anchors)) // 2 % 2 == index) | (not is_list)
            labels = ((classes == index) | (not self.assign_per_class)).long() - 1
            matches[is_member] = gp.match_anchors(
                anchors[is_member],
                torch.zeros(int(is_member.sum()), dtype=torch.int32),
                boxes,
                labels,
                assigner.pos_iou_thr,
                assigner.neg_iou_thr,
                "mmdet",
                min_positive_iou=assigner.min_pos_iou,
            )[0].long()
        labels, directions = torch.full_like(matches, class_count), torch.zeros_like(matches)
        residuals, weights = torch.zeros_like(anchors), (matches != -2).float()
        for row in (matches >= 0).nonzero().flatten():
            box, labels[row] = boxes[matches[row]], classes[matches[row]]
            residuals[row] = gp.encode_box_residuals(box, anchors[row], z="bottom")
            directions[row] = int((box[6] - self.dir_offset) % (2 * math.pi) / math.pi)
            weights[row] = abs(self.train_cfg.pos_weight)
        positives = (matches >= 0).float()
        box_weights = positives[:, None].expand(-1, 7)
        return labels, weights, residuals, box_weights, directions, positives, matches


class CenterHead:
    """Two tasks on a heatmap of 6 rows and 8 columns of 1 m."""

    class_names, num_classes, norm_bbox = (["a"], ["b", "c"]), (1, 2), True

    def __init__(self, nms_type="rotate", max_objs=12):
        self.train_cfg = {"max_objs": max_objs, "dense_reg": 1, "grid_size": [16, 12, 1]}
        self.train_cfg |= {"voxel_size": [0.5, 0.5, 8], "point_cloud_range": [0, 0, -4, 8, 6, 4]}
        self.train_cfg |= {"out_size_factor": 2, "min_radius": 1, "gaussian_overlap": 0.1}
        self.test_cfg = {"nms_type": nms_type, "min_radius": [4, 2], "nms_thr": 0.1}
        self.test_cfg |= {"pre_max_size": 9, "post_max_size": 5, "score_threshold": 0.75}
        self.test_cfg["post_center_limit_range"] = [1, 0, -9, 9, 9, 9]
        self.bbox_coder = create_object(
            "CenterPointBBoxCoder", max_num=20, code_size=9, score_threshold=0.7, out_size_factor=2
        )
        vars(self.bbox_coder).update(
            voxel_size=[0.5, 0.5], pc_range=[0, 0], post_center_range=[-9, 1, -9, 9, 9, 9]
        )

    def get_targets(self, instances):
        config, tasks = make_raw_config([0.5, 0.5, 8], [0, 0, -4, 8, 6, 4], 3), []
        for labels in ([0], [1, 2]):
            samples = []
            for sample in instances:
                rows = torch.cat([(sample.labels_3d == label).nonzero()[:, 0] for label in labels])
                rows = rows[: self.train_cfg["max_objs"]]
                boxes, channels = sample.bboxes_3d.tensor[rows], sample.labels_3d[rows] - labels[0]
                heatmap, cells, values = gp.build_center_targets(
                    boxes, channels, config, len(labels), 2, min_radius=1, z="bottom"
                )
                padding = 0, self.train_cfg["max_objs"] - len(rows)
                cells = nn.functional.pad(cells[0].long(), padding, value=-1)
                values = nn.functional.pad(values[0], (0, 0, *padding))
                samples.append((heatmap[0], values, cells.clamp_min(0), (cells >= 0).byte()))
            tasks.append(map(torch.stack, zip(*samples, strict=True)))
        return tuple(map(list, zip(*tasks, strict=True)))

    def predict_by_feat(self, preds_dicts, batch_input_metas):
        results = []
        for sample in range(len(batch_input_metas)):
            tasks = [self.detect(task[0], sample, i) for i, task in enumerate(preds_dicts)]
            boxes, scores, labels = map(torch.cat, zip(*tasks, strict=True))
            boxes[:, 2] -= boxes[:, 5] / 2
            results.append(SimpleNamespace(bboxes_3d=boxes, scores_3d=scores, labels_3d=labels))
        return results

    def detect(self, maps, sample, task):
        scores, indices = maps["heatmap"][sample].sigmoid().flatten().topk(20)
        rows, columns = indices // 8 % 6, indices % 8
        peaks = {name: values[sample, :, rows, columns].T for name, values in maps.items()}
        centers = peaks["reg"] + torch.stack([columns, rows], 1)
        headings = torch.atan2(*peaks["rot"].split(1, 1))
        boxes = torch.cat([centers, peaks["height"], peaks["dim"].exp(), headings, peaks["vel"]], 1)
        is_circle = self.test_cfg["nms_type"] == "circle"
        kept = ((scores > (0.7 if is_circle else 0.75)) & (centers[:, 1] >= 1)).nonzero()[:, 0]
        options = {"threshold": 0.1, "max_candidates": 9}
        if is_circle:
            options = {"threshold": (2, 2**0.5)[task], "metric": "center-distance"}
        kept = kept[gp.apply_nms(boxes[kept], scores[kept], **options)[:5]]
        if not is_circle:
            kept = kept[(centers[kept, 0] >= 1) & (centers[kept, 0] <= 9)]
        return boxes[kept], scores[kept], (indices[kept] // 48 + task).int()


def box3d_multiclass_nms(boxes, corners, scores, score_thr, max_num, cfg, mlvl_dir_scores):
    rows, labels = [], []
    for label, class_scores in enumerate(scores[:, :-1].T):
        candidates = (class_scores > score_thr).nonzero()[:, 0]
        metric = "bev" if cfg.use_rotate_nms else "axis-aligned"
        kept = gp.apply_nms(boxes[candidates], class_scores[candidates], cfg.nms_thr, None, metric)
        rows.append(candidates[kept])
        labels.append(torch.full_like(kept, label))
    rows, labels = torch.cat(rows), torch.cat(labels)
    if len(rows) > max_num:
        best = scores[rows, labels].topk(max_num).indices
        rows, labels = rows[best], labels[best]
    return boxes[rows], scores[rows, labels], labels, mlvl_dir_scores[rows]
