"""Degenerate boxes, and clouds that lie on their faces."""

import numpy as np
from hypothesis import given, settings

import gpu_prep as gp
from tests.support.clouds import SPECIAL, seeds


def property_test(test):
    """A property test. Interpreted kernels are slow, so they get a fifth of the examples."""

    def run(backend):
        examples = settings.default.max_examples // (1 if backend.name == "cpu" else 5)
        settings(max_examples=max(examples, 2))(given(seeds)(lambda seed: test(backend, seed)))()

    run.__name__ = test.__name__
    return run


def make_random_boxes(rng, count, columns=7):
    boxes = rng.normal(0, 4, (count, columns))
    boxes[:, 3:6] = rng.choice([0, 0.5, 1, 2, 5], (count, 3)) * rng.choice([1, 1.1], (count, 1))
    boxes[:, 6] *= rng.choice([0, 1, 1, 3000], count)
    boxes[:, 6] += rng.integers(-2, 3, count) * np.pi / 2
    boxes[:, :2] += rng.choice([0] * 20 + [1e4], (count, 2))
    return boxes.astype(np.float32)


def make_cloud_around(rng, boxes, size, margin=0.0):
    """Four columns. Most points are within a few floats of a face, and some are special."""
    points = rng.normal(0, 4, (size, 4))
    if len(boxes):
        selected = boxes[rng.integers(len(boxes), size=size)].astype(float)
        fraction = rng.choice([-1, 1, 0.3, -0.9, 0, 1.5], (size, 3))
        along, across, up = (fraction * (selected[:, 3:6] / 2 + (margin, margin, 0))).T
        cos, sin = np.cos(selected[:, 6]), np.sin(selected[:, 6])
        offsets = np.stack([along * cos - across * sin, along * sin + across * cos, up], 1)
        points[:, :3] = selected[:, :3] + offsets
    points = points.astype(np.float32)
    special = rng.random(points.shape) < 0.02
    points[special] = rng.choice(SPECIAL, special.sum())
    return points


def make_random_matrix(rng):
    angle = rng.choice([0, 1, np.pi])
    return gp.random_matrix(rng, flip_x=0.5, turn=angle, scale=(0.5, 2), shift=rng.choice([0, 1]))
