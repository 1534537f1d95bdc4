"""The rows of `test_routes` for training targets."""

import numpy as np

import gpu_prep as gp
from tests.functional.rows import Row
from tests.support.clouds import make_unit_grid
from tests.support.target_oracle import create_random_boxes

RNG, CONFIG = np.random.default_rng(2), make_unit_grid()
BOXES = np.abs(create_random_boxes(RNG, 6, 3, 9))
LABELS = np.int64([0, 1, -1, 1, 0, 0])
ANCHORS = gp.generate_anchors(CONFIG, 1, [[2, 1, 1], [1, 1, 1]], [0, 0])

ROWS = [
    Row(
        "build_center_targets",
        lambda boxes, labels, other_boxes, other_labels, backend: gp.build_center_targets(
            [boxes, other_boxes], [labels, other_labels], CONFIG, 2, 1, backend=backend
        ),
        [BOXES[:4], LABELS[:4], BOXES[4:], LABELS[4:]],
    ),
    Row(
        "match_anchors",
        lambda *arrays, backend: gp.match_anchors(*arrays, [0.6, 0.5], 0.3, backend=backend),
        [*ANCHORS, BOXES.reshape(2, 3, 9), LABELS.reshape(2, 3)],
    ),
]

# A function of settings, and plain torch functions, which tests/ops/test_box_coding.py covers.
NOT_OPS = {
    "decode_box_residuals",
    "decode_center_boxes",
    "encode_box_residuals",
    "generate_anchors",
}
