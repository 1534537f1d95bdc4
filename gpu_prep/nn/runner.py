"""Voxelizing into the same memory again and again, as one CUDA graph."""

from collections.abc import Sequence

import torch

from gpu_prep.core import checks
from gpu_prep.core.arrays import ArrayLike, disable_inference_mode, mark_written, to_torch
from gpu_prep.ops.clouds import MAX_CLOUD_POINTS, as_cloud_list, check_floating
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import Voxels


class VoxelizeRunner:
    """Overwrites `out` with the voxels of any clouds of up to `capacity` points each.

    `out` is an earlier result in a fixed layout, as torch tensors, and sets the config, the
    batch size and the device. On a GPU a call is a copy and a graph replay on the current stream,
    with no allocation; it synchronizes only if the points are in host memory.
    """

    def __init__(self, out: Voxels, capacity: int, backend: str | None = None) -> None:
        if not isinstance(out, Voxels) or not isinstance(out.features, torch.Tensor):
            raise TypeError("out must be a result of voxelize that holds torch tensors")
        self.out, self.backend = out, backend
        self.capacity = checks.validate_int("capacity", capacity, 1, MAX_CLOUD_POINTS)
        shape = len(out.count), self.capacity, len(out.config.columns)
        with disable_inference_mode():
            self._points = torch.zeros(shape, dtype=torch.float32, device=out.count.device)
            self._counts = torch.zeros(len(out.count), dtype=torch.int32, device=out.count.device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._voxelize()  # checks `out`, and compiles the kernels before they are captured
        if self._points.is_cuda:
            self._graph = torch.cuda.CUDAGraph()
            # Other threads, such as a DataLoader's that pins memory, may go on using CUDA.
            with (
                torch.cuda.device(self._points.device),
                torch.cuda.graph(
                    self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
                ),
            ):
                self._voxelize()

    def __call__(self, points: ArrayLike | Sequence[ArrayLike]) -> Voxels[torch.Tensor]:
        """Returns `out`."""
        clouds = [to_torch(cloud).detach() for cloud in as_cloud_list(points)]
        batch, capacity, columns = self._points.shape
        if len(clouds) != batch:
            raise ValueError(f"this runner takes {batch} clouds at a time, not {len(clouds)}")
        for cloud in clouds:
            if cloud.ndim != 2 or cloud.shape[1] != columns or len(cloud) > capacity:
                raise ValueError(
                    f"this runner takes clouds of [N, {columns}] with N up to its capacity, "
                    f"{capacity}; not {list(cloud.shape)}"
                )
            check_floating(cloud)
        for index, cloud in enumerate(clouds):
            self._points[index, : len(cloud)].copy_(cloud)
            self._counts[index].fill_(len(cloud))
        if self._graph is None:
            self._voxelize()
        else:
            with torch.cuda.device(self._points.device):
                mark_written(self.out.arrays().values())
                self._graph.replay()
        return self.out

    def _voxelize(self) -> None:
        voxelize(self._points, self.out.config, self._counts, self.backend, out=self.out)
