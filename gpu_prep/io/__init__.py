"""Reading point cloud files into float32 arrays, with columns matched by name."""

from gpu_prep.io.reading import read_frames, read_points
from gpu_prep.io.request import ColumnRequest

__all__ = ["ColumnRequest", "read_frames", "read_points"]
