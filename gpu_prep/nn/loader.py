"""Voxelizing a DataLoader's next batch on the GPU while the model works on this one."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.arrays import Device
from gpu_prep.nn.packed import PackedPoints, map_tensors
from gpu_prep.ops.voxels import Voxels

_END = object()


class VoxelLoader:
    """Wraps a DataLoader that uses `PointCollate`, and yields what `VoxelCollate` would.

    Batches arrive on `device`, labels included, ready for the stream that is current when they
    are requested. Give the DataLoader `pin_memory=True`, so that the copies overlap too. A
    sample's `Augmentation` is applied on `device`, with no synchronization.
    """

    def __init__(
        self,
        loader: Iterable[object],
        config: VoxelConfig,
        device: Device = "cuda",
        backend: str | None = None,
    ) -> None:
        self.loader, self.config, self.backend = loader, config, backend
        self.device = torch.device(device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(
                f"device={device!r} needs a CUDA device, and there is none; pass device='cpu', "
                "or use VoxelCollate"
            )

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        if self.device.type == "cuda":
            return self._prefetch_batches(batches)
        return map(self._prepare_batch, batches)

    def _prepare_batch(self, batch: Any) -> Any:
        def prepare_value(value: Any) -> Any:
            value = value.to(self.device, non_blocking=self.device.type == "cuda")
            is_packed = isinstance(value, PackedPoints)
            return value.voxelize(self.config, self.backend) if is_packed else value

        values: list[Any] = []
        map_tensors(values.append, batch)
        if not any(isinstance(value, PackedPoints) for value in values):
            raise ValueError(
                "VoxelLoader needs a DataLoader with collate_fn=PointCollate(), "
                f"got a {type(batch).__name__} with no PackedPoints"
            )
        return map_tensors(prepare_value, batch)

    def _prefetch_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        index = torch.cuda.current_device() if self.device.index is None else self.device.index

        def start_batch() -> tuple[Any, Any]:
            # The dataset runs on the caller's stream. So does the work on tensors that are already
            # on a GPU, which that stream may still be writing, and may overwrite or free later.
            if (batch := next(batches, _END)) is _END:
                return batch, None
            on_gpu = any(tensor.is_cuda for tensor in _list_tensors(batch))
            stream = torch.cuda.current_stream(index) if on_gpu else _get_side_stream(index)
            with torch.cuda.stream(stream):
                return self._prepare_batch(batch), stream.record_event()

        batch, ready_event = start_batch()
        while batch is not _END:
            following = start_batch()
            stream = torch.cuda.current_stream(index)
            stream.wait_event(ready_event)
            for tensor in _list_tensors(batch):
                tensor.record_stream(stream)  # so that the side stream does not reuse its memory
            yield batch
            batch, ready_event = following


@functools.cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    """One for all loaders: torch reuses freed memory only on the stream that allocated it."""
    return torch.cuda.Stream(device_index)


def _list_tensors(batch: Any) -> list[torch.Tensor]:
    tensors: list[Any] = []

    def append_tensors(value: Any) -> None:
        if isinstance(value, PackedPoints):
            value._map_tensors(tensors.append)  # type: ignore[arg-type]
        else:
            tensors.extend(value.arrays().values() if isinstance(value, Voxels) else [value])

    map_tensors(append_tensors, batch)
    return [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
