"""Reusing plans while the calibration does not change."""

import threading
from collections import OrderedDict
from typing import Any

import numpy as np

from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.config.bev_view import BevView
from gpu_prep.core import checks
from gpu_prep.core.arrays import get_device, to_numpy
from gpu_prep.ops.bev_plan import Matrix, bev_pool_plan


class PlanCache:
    """Called like `bev_pool_plan`; keeps the `capacity` most recently used plans.

    The key is the calibration's bytes, so changing a matrix in place is noticed; reading those
    bytes from a GPU synchronizes. Threads may share one cache.
    """

    def __init__(self, capacity: int = 8) -> None:
        self.capacity = checks.validate_int("capacity", capacity, 1)
        self._plans: OrderedDict[Any, BevPlan] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(
        self,
        camera2lidar: Matrix,
        camera_intrinsics: Matrix,
        img_aug_matrix: Matrix,
        lidar_aug_matrix: Matrix,
        view: BevView,
        format: int = 1,
        context_channels: int | None = None,
        backend: str | None = None,
        *,
        dtype: str = "float32",
        workers: int = 4,
        tile: tuple[int, int] | None = None,
        check: bool = True,
    ) -> BevPlan:
        matrices = camera2lidar, camera_intrinsics, img_aug_matrix, lidar_aug_matrix
        options: dict[str, Any] = {"dtype": dtype, "workers": workers, "tile": tile, "check": check}
        settings = format, context_channels, backend, sorted(options.items())
        key = *map(_compute_key, matrices), getattr(view, "json", None), repr(settings)
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
                return self._plans[key]
        plan = bev_pool_plan(*matrices, view, format, context_channels, backend, **options)
        with self._lock:
            plan = self._plans.setdefault(key, plan)
            while len(self._plans) > self.capacity:
                self._plans.popitem(last=False)
        return plan

    def __len__(self) -> int:
        return len(self._plans)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, (self.capacity,)

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()


def _compute_key(matrix: Any) -> tuple[Any, ...]:
    matrix = matrix if hasattr(matrix, "shape") else np.asarray(matrix)
    host = to_numpy(matrix)
    return get_device(matrix), host.dtype, host.shape, host.tobytes()
