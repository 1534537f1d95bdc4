"""Voxelize in five launches, for one cloud or a ragged batch."""

from gpu_prep.triton_kernels.assign import assign_voxels, get_cloud_totals
from gpu_prep.triton_kernels.emit import emit_voxels

__all__ = ["assign_voxels", "emit_voxels", "get_cloud_totals"]
