"""Centre targets and anchor matches, written out from their definitions in dense NumPy."""

import numpy as np

F = np.float32


def create_random_boxes(rng, count, extent, columns=7):
    """Boxes from pedestrians to buses, with centres up to 10% outside +-extent."""
    boxes = rng.normal(0, 2, (count, columns))
    boxes[:, :2] = rng.uniform(-1.1 * extent, 1.1 * extent, (count, 2))
    boxes[:, 3:6] = np.exp(rng.uniform(-1, 2.4, (count, 3)))
    boxes[:, 6] = rng.uniform(-7, 7, count)
    return boxes.astype(F)


def compute_radius(length, width, overlap):
    """The smallest of CornerNet's three roots, each divided by 2."""
    total, area = length + width, width * length
    first = total + np.sqrt(total * total - F(4) * (area * F(1 - overlap) / F(1 + overlap)))
    second = F(2) * total + np.sqrt(F(4) * total * total - F(16) * (F(1 - overlap) * area))
    b = F(-2 * overlap) * total
    third = b + np.sqrt(b * b - F(16 * overlap) * (F(overlap - 1) * width * length))
    return int(min(first, second, third) / 2)


def build_center_targets(
    boxes, labels, config, class_count, stride, outside="skip", min_radius=2, min_overlap=0.1
):
    """One sample's heatmap, cells and values. Transcendental functions are taken in float64."""
    extent = np.array(config.grid[:2]) // stride
    low, size = F(config.point_cloud_range[:2]), F(config.voxel_size[:2])
    heatmap = np.zeros((class_count, extent[1], extent[0]))
    cells = np.full(len(boxes), -1, np.int32)
    values = np.zeros((len(boxes), 10 if boxes.shape[1] >= 9 else 8))
    rows, columns = np.indices(heatmap.shape[1:])
    for index, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        center = (box[:2] - low) / size / F(stride)
        center = np.clip(center, 0, F(extent - 0.5)) if outside == "clamp" else center
        cell = np.trunc(center)
        if label < 0 or box[3:5].min() <= 0 or (cell < 0).any() or (cell >= extent).any():
            continue
        radius = max(min_radius, compute_radius(*(box[3:5] / size / F(stride)), min_overlap))
        dx, dy, sigma = columns - int(cell[0]), rows - int(cell[1]), (2 * radius + 1) / 6
        gaussian = np.exp(-(dx * dx + dy * dy) / (2 * sigma * sigma))
        gaussian[np.maximum(abs(dx), abs(dy)) > radius] = 0
        heatmap[label] = np.maximum(heatmap[label], gaussian)
        cells[index] = cell[1] * extent[0] + cell[0]
        exact = box.astype(np.float64)
        heading = np.sin(exact[6]), np.cos(exact[6])
        values[index, :8] = *(center - cell), exact[2], *np.log(exact[3:6]), *heading
        values[index, 8:] = box[7 : values.shape[1] - 1]
    return heatmap.astype(F), cells, values.astype(F)


def compute_rectangles(boxes, rule):
    angle = abs(boxes[:, 6:7] - np.floor(boxes[:, 6:7] / F(np.pi) + F(0.5)) * F(np.pi))
    swap = angle > F(np.pi / 4) if rule == "mmdet" else angle >= F(np.pi / 4)
    half = np.where(swap, boxes[:, [4, 3]], boxes[:, [3, 4]]) / F(2)
    return boxes[:, :2] - half, boxes[:, :2] + half


def match_anchors(anchors, anchor_labels, boxes, labels, positive, negative, rule, minimum=None):
    """One sample's matches. The thresholds are lists."""
    (low, high), (box_low, box_high) = (compute_rectangles(b, rule) for b in (anchors, boxes))
    sides = np.minimum(high[:, None], box_high) - np.maximum(low[:, None], box_low)
    intersection = np.maximum(sides, 0).prod(2)
    union = (high - low).prod(1)[:, None] + (box_high - box_low).prod(1) - intersection
    iou = intersection / np.maximum(union, F(1e-6))
    iou[(anchor_labels[:, None] != labels) | (labels < 0)] = 0
    best_iou = iou.max(1, initial=0)
    best_box = iou.argmax(1) if len(boxes) else 0
    matches = np.where((best_iou < F(negative)[anchor_labels]) & (anchor_labels >= 0), -1, -2)
    matches = np.where(best_iou >= F(positive)[anchor_labels], best_box, matches)
    for box, highest in enumerate(iou.max(0, initial=0)):
        if highest > 0 and (minimum is None or highest >= F(minimum[labels[box]])):
            matches = np.where(
                iou[:, box] == highest, box if rule == "mmdet" else best_box, matches
            )
    return matches.astype(np.int32)
