"""Results of `train_centerpoint.py`: average precision, and a picture of a scan from above."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from detection_data import CLASSES, Frame
from PIL import Image, ImageDraw, ImageFont

import gpu_prep as gp

MIN_IOU = 0.5, 0.25, 0.25  # in 3-D, for each class: the lower of KITTI's two sets of thresholds
CONFIDENT_SCORE = 0.3
CLASS_COLORS = "#ff9f1c", "#ff4d8d", "#3ec9ff"
TRUTH_COLOR, POINT_COLOR, BACKGROUND_COLOR = "#ffffff", (150, 162, 180), (14, 17, 30)


class ClassResult(NamedTuple):
    average_precision: float
    object_count: int
    true_positives: int  # among the detections with at least CONFIDENT_SCORE
    false_positives: int


def match_detections(detected_boxes: np.ndarray, boxes: np.ndarray, min_iou: float) -> np.ndarray:
    """Return which detections are true positives. Earlier ones choose first; a box matches once."""
    iou = gp.compute_box_iou(detected_boxes, boxes, "3d")
    is_match = np.zeros(len(detected_boxes), bool)
    for index, row in enumerate(iou):
        if row.max(initial=0) >= min_iou:
            is_match[index] = True
            iou[:, row.argmax()] = 0
    return is_match


def evaluate_class(
    label: int, detections: Sequence[gp.Detections], truths: Sequence[tuple[np.ndarray, np.ndarray]]
) -> ClassResult:
    """`detections` are by descending score, and `truths` has each frame's boxes and labels."""
    matches, scores, object_count = [], [], 0
    for detected, (boxes, labels) in zip(detections, truths, strict=True):
        selected, boxes = detected.labels == label, boxes[labels == label]
        matches.append(match_detections(detected.boxes[selected], boxes, MIN_IOU[label]))
        scores.append(detected.scores[selected])
        object_count += len(boxes)
    all_scores = np.concatenate(scores)
    is_match = np.concatenate(matches)[np.argsort(-all_scores, kind="stable")]
    precision = is_match.cumsum() / np.arange(1, len(is_match) + 1)
    interpolated = np.maximum.accumulate(precision[::-1])[::-1]
    average_precision = interpolated[is_match].sum() / object_count if object_count else np.nan
    confident = is_match[: np.count_nonzero(all_scores >= CONFIDENT_SCORE)]
    return ClassResult(average_precision, object_count, confident.sum(), (~confident).sum())


def draw_scan(frame: Frame, detections: gp.Detections, config: gp.VoxelConfig) -> Image.Image:
    """Draw the points, the true boxes and the confident detections, with x right and y up."""
    x_min, y_min, _, x_max, y_max, _ = config.point_cloud_range
    scale = 1000 / max(x_max - x_min, y_max - y_min)
    size = round((x_max - x_min) * scale), round((y_max - y_min) * scale)

    def to_pixels(xy: np.ndarray) -> np.ndarray:
        return (xy - (x_min, y_max)) * (scale, -scale)

    pixels = np.full((size[1], size[0], 3), BACKGROUND_COLOR, np.uint8)
    positions = to_pixels(frame.points[:, :2])
    columns, rows = positions[((positions >= 0) & (positions < size)).all(1)].astype(int).T
    pixels[rows, columns] = POINT_COLOR
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)

    def draw_box(box: np.ndarray, color: str, line_width: int) -> None:
        cos, sin = np.cos(box[6]), np.sin(box[6])
        corners = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1), (1, 1)]) * box[3:5] / 2
        outline = to_pixels(corners @ [[cos, sin], [-sin, cos]] + box[:2])
        draw.line(outline.ravel().tolist(), color, line_width)

    for box, score, label in zip(*detections, strict=True):
        if score >= CONFIDENT_SCORE:
            draw_box(box, CLASS_COLORS[label], 3)
    for box in frame.boxes:
        draw_box(box, TRUTH_COLOR, 1)
    draw.rectangle((0, 0, 140, 104), BACKGROUND_COLOR)
    legend = zip(("Ground truth", *CLASSES), (TRUTH_COLOR, *CLASS_COLORS), strict=True)
    for line, (name, color) in enumerate(legend):
        draw.text((12, 8 + 22 * line), name, color, ImageFont.load_default(18))
    return image
