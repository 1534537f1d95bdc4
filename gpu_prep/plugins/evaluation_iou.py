"""Stands in for the `numba.cuda` rotated IoU of the KITTI and ONCE evaluations."""

import numpy as np

import gpu_prep as gp


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """Float32 [N,K] overlaps of (x, y, length, width, clockwise angle) rectangles, on the CPU.

    The intersection is divided by the union for `criterion` -1, by the query box's area for 0,
    by the box's area for 1, and by nothing otherwise.
    """
    rows, columns = _convert_rectangles(boxes), _convert_rectangles(query_boxes)
    overlap = gp.compute_box_iou(rows, columns, normalize=criterion == -1)
    if criterion not in (0, 1):
        return overlap
    areas = columns[:, 3] * columns[:, 4] if criterion == 0 else rows[:, 3:4] * rows[:, 4:5]
    return np.divide(overlap, areas, out=np.zeros_like(overlap), where=overlap > 0)


def _convert_rectangles(rectangles: np.ndarray) -> np.ndarray:
    """[N,7] boxes. A non-finite rectangle becomes an empty box, which overlaps nothing."""
    boxes = np.ones((len(rectangles), 7), np.float32)
    boxes[:, [0, 1, 3, 4, 6]] = rectangles
    boxes[:, 6] *= -1
    boxes[:, 3:5] = np.abs(boxes[:, 3:5])  # KITTI's DontCare labels have sizes of -1
    boxes[~np.isfinite(boxes).all(axis=1)] = 0
    return boxes
