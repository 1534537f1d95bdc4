"""The rows of `test_routes` for box conversion, overlap and NMS."""

import numpy as np

import gpu_prep as gp
from testkit.detections import simulate_candidates, simulate_objects
from tests.functional.rows import Row

BOXES, SCORES, LABELS = simulate_candidates(simulate_objects(4), 9)
MOVING_BOXES = np.column_stack([BOXES, BOXES[:, :2]])

ROWS = [
    Row(
        "convert_boxes",
        lambda boxes, backend: gp.convert_boxes(boxes, "mmdet3d", "centerpoint", backend),
        [MOVING_BOXES],
        differentiable=(0,),
    ),
    Row(
        "compute_box_iou",
        lambda a, b, backend: gp.compute_box_iou(a, b, "3d", backend=backend),
        [MOVING_BOXES[:5], BOXES[5:]],
        differentiable=(0, 1),
    ),
    Row(
        "apply_nms",
        lambda boxes, scores, backend: gp.apply_nms(
            [boxes[:6], boxes[6:]], [scores[:6], scores[6:]], 0.2, backend=backend
        ),
        [BOXES, SCORES],
    ),
    Row(
        "apply_nms padded",
        lambda boxes, scores, labels, backend: gp.apply_nms(
            boxes, scores, 0.2, labels, max_output=7, backend=backend, min_score=0.1, padded=True
        ),
        [BOXES[None], SCORES[None], LABELS[None]],
    ),
]

NOT_OPS = set()
