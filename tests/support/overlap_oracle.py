"""Box overlap by Sutherland-Hodgman clipping in rational arithmetic, and literal greedy NMS."""

import math
from fractions import Fraction

import numpy as np


def make_car(x, y=0.0, z=0.0):
    return [x, y, z, 4, 2, 2, 0]


def compute_corners(box):
    x, y, _, length, width = (Fraction(float(value)) for value in box[:5])
    cos, sin = Fraction(math.cos(box[6])), Fraction(math.sin(box[6]))
    offsets = [(i * length / 2, j * width / 2) for i, j in ((1, -1), (1, 1), (-1, 1), (-1, -1))]
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in offsets]


def list_edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def compute_area(a, b):
    if math.dist(a[:2], b[:2]) > math.hypot(*a[3:5]) + math.hypot(*b[3:5]):
        return Fraction(0)
    polygon = compute_corners(a)
    for (x0, y0), (x1, y1) in list_edges(compute_corners(b)):
        vertices = [(x, y, (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0)) for x, y in polygon]
        polygon = []
        for (x, y, side), (next_x, next_y, next_side) in list_edges(vertices):
            if side >= 0:
                polygon.append((x, y))
            if side * next_side < 0:
                fraction = side / (side - next_side)
                polygon.append((x + fraction * (next_x - x), y + fraction * (next_y - y)))
    return sum((p[0] * q[1] - p[1] * q[0] for p, q in list_edges(polygon)), Fraction(0)) / 2


def compute_iou(a, b, mode="bev", normalize=True):
    if min(*a[3:6], *b[3:6]) <= 0:
        return 0.0
    overlap = compute_area(a, b)
    a, b = ([Fraction(float(value)) for value in box] for box in (a, b))
    measures = [math.prod(box[3 : 6 if mode == "3d" else 5]) for box in (a, b)]
    if mode == "3d":
        top, bottom = min(a[2] + a[5] / 2, b[2] + b[5] / 2), max(a[2] - a[5] / 2, b[2] - b[5] / 2)
        overlap *= max(top - bottom, 0)
    return float(overlap / (sum(measures) - overlap) if normalize else overlap)


def suppress(conflicts, scores, max_candidates=None, max_output=None, min_score=-np.inf):
    """Return the kept indices, given the boolean [N,N] matrix of conflicts."""
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[:max_candidates]
    kept = []
    for index in order:
        if scores[index] >= min_score and not conflicts[index, kept].any():
            kept.append(index)
    return kept[:max_output]
