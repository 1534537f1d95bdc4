"""Objects in a street, and the scored candidates that a detector would predict around them."""

import numpy as np

from testkit.data import get_data_directory

SIZES = np.array([[4.6, 1.9, 1.7], [6.9, 2.5, 2.8], [0.7, 0.7, 1.8], [2, 0.8, 1.5]])
LABEL_FILE = "labels/sweep_ca9a282c.tsv"


def simulate_objects(count: int, seed: int = 0, extent: float = 50) -> np.ndarray:
    """Return float32 [count,7] boxes with centres within `extent` metres in x and y."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform((-extent, -extent, -1.2), (extent, extent, -0.6), (count, 3))
    sizes = rng.choice(SIZES, count) * rng.uniform(0.9, 1.1, (count, 3))
    return np.column_stack([centres, sizes, rng.uniform(-np.pi, np.pi, count)]).astype(np.float32)


def load_objects() -> np.ndarray:
    """Return a nuScenes sweep's labelled boxes, or as many simulated ones without the real data."""
    if (directory := get_data_directory()) is None:
        return simulate_objects(69)
    return np.loadtxt(directory / LABEL_FILE, np.float32, skiprows=1, usecols=range(7))


def simulate_candidates(
    objects: np.ndarray, count: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `count` boxes scattered around `objects`, their scores, and labels of 3 classes."""
    rng = np.random.default_rng(seed)
    source = rng.integers(0, len(objects), count)
    boxes = objects[source].astype(np.float64)
    boxes[:, :3] += rng.normal(0, 0.15, (count, 3)) * boxes[:, 4:5]
    boxes[:, 3:6] *= rng.lognormal(0, 0.08, (count, 3))
    boxes[:, 6] += rng.normal(0, 0.1, count)
    return boxes.astype(np.float32), rng.random(count, np.float32), source % 3
