"""Format 1: each cell's start, then the frustum points of all cells."""

from typing import Any

import numpy as np

from gpu_prep.bev_plan.header import HEADER_WORDS, write_header
from gpu_prep.core.specs import PlanShape


def write(shape: PlanShape, spans: np.ndarray, entries: np.ndarray) -> bytes:
    """Serialize one sample's tables."""
    lengths = spans[:, 1] - spans[:, 0]
    points = decode_entries(gather_entries(spans, entries), shape)
    parts: list[Any] = [write_header(1, shape, lengths), [0], np.cumsum(lengths), points]
    return np.concatenate(parts, dtype="<u4", casting="unsafe").tobytes()


def gather_entries(spans: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return the entries that the spans cover, in cell order. The result may be a view."""
    lengths = spans[:, 1] - spans[:, 0]
    shift = spans[:, 0] - (np.cumsum(lengths, dtype=np.int32) - lengths)
    if not shift[lengths > 0].any():
        return entries[: lengths.sum()]
    offsets = np.repeat(shift, lengths)
    return entries.take(offsets + np.arange(len(offsets), dtype=np.int32))


def compute_capacity(shape: PlanShape) -> int:
    """Return the size in bytes of a plan that keeps every point."""
    return 4 * (HEADER_WORDS + shape.cells + 1 + shape.points)


def encode_entries(points: Any, shape: PlanShape) -> Any:
    """Convert NumPy or torch frustum indices, `((n * D + d) * fH + h) * fW + w`, to entries."""
    image = shape.height * shape.width
    layer = points // image
    pixel = layer // shape.depths * image + points % image
    return (pixel << shape.depth_bits) | (layer % shape.depths)


def decode_entries(entries: np.ndarray, shape: PlanShape) -> np.ndarray:
    """The inverse of `encode_entries`."""
    image, pixels = shape.height * shape.width, entries >> shape.depth_bits
    depths = entries & ((1 << shape.depth_bits) - 1)
    return pixels + (pixels // image * (shape.depths - 1) + depths) * image
