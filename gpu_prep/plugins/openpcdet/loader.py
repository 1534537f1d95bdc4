"""A DataLoader for `build_dataloader` that voxelizes in the main process, on the GPU.

Its workers send only the points, through shared memory. Its batches have OpenPCDet's keys, with
`points` and the voxels already as `load_data_to_gpu` would leave them. Indexing the dataset, or
loading it in any other way, still gives complete NumPy samples.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import gpu_prep as gp
from gpu_prep.plugins import decisions, fast_paths
from gpu_prep.plugins.openpcdet import point_kernels, processing, step_queues, verified_revision

Batch = dict[str, Any]

STEP = "voxelization on the GPU"
_SHARED_MEMORY_DIRECTORY = "/dev/shm"
_SHARED_BYTES_PER_SAMPLE = 2**25  # for two prefetched batches of ten-sweep clouds, with headroom
_LOADER_SETTINGS = (
    "batch_sampler",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)


def install_loader(module: ModuleType) -> None:
    """Make `pcdet.datasets.build_dataloader` return a `VoxelizingLoader`."""
    if getattr(module, "DataLoader", None) is DataLoader:
        module.DataLoader = VoxelizingLoader  # type: ignore[attr-defined]


def allow_ragged_image_settings(module: ModuleType) -> None:
    """Let `collate_batch` stack the ragged `img_process_infos`, as it did before NumPy 1.24."""
    template, key = getattr(module, "DatasetTemplate", None), "img_process_infos"
    if template is None or not isinstance(vars(template).get("collate_batch"), staticmethod):
        return
    original = template.collate_batch

    def collate_batch(batch_list: Sequence[Batch], *args: object, **kwargs: object) -> Batch:
        samples = [s | {key: np.array(s[key], object)} if key in s else s for s in batch_list]
        return original(samples, *args, **kwargs)

    fast_paths.wrap_function(template, "collate_batch", collate_batch)
    template.collate_batch = staticmethod(collate_batch)


class VoxelizingLoader(DataLoader):
    """An ordinary DataLoader unless the dataset, its steps and its collate function are known."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = getattr(self.dataset, "dataset_cfg", None) or {}
        has_sweeps = "MAX_SWEEPS" in config or (config.get("SEQUENCE_CONFIG") or {}).get("ENABLED")
        if has_sweeps and not fast_paths.get_fast_paths(self.dataset):
            decisions.decide("sweeps", f"{type(self.dataset).__name__} has no fast path")
        self.is_deferring = decisions.decide(STEP, self._find_fallback_reason())

    def __iter__(self) -> Any:
        dataset: Any = self.dataset
        if not self.is_deferring or self.collate_fn is not dataset.collate_batch:
            return super().__iter__()
        settings = {name: getattr(self, name) for name in _LOADER_SETTINGS}
        deferring: Any = _DeferringDataset(dataset)
        return _BatchIterator(iter(DataLoader(deferring, collate_fn=deferring.pack, **settings)))

    def _find_fallback_reason(self) -> str | None:
        dataset: Any = self.dataset
        dataset_type = type(dataset)
        method = f"{dataset_type.__module__}:{dataset_type.__name__}.__getitem__"
        if method.removeprefix("pcdet.") not in verified_revision.DIGESTS["datasets"]:
            return f"{dataset_type.__name__} is an unknown dataset class"
        if self.batch_sampler is None or self.persistent_workers:
            return "the loader has no batch sampler, or has persistent workers"
        if getattr(self.collate_fn, "__qualname__", None) != "DatasetTemplate.collate_batch":
            return "the loader has another collate function"
        digests = {method: verified_revision.get_digests("datasets")[method]}
        if reason := fast_paths.find_modification(digests | verified_revision.get_digests(STEP)):
            return reason
        processor = dataset.data_processor
        fast_processor = fast_paths.get_fast_paths(processor).get("forward")
        if processing.VOXELIZE_STEP not in getattr(fast_processor, "steps", ()):
            return f"{processing.VOXELIZE_STEP} is not replaced"
        names = [step_queues.get_step_name(processor, s) for s in processor.data_processor_queue]
        voxel_steps = [name for name in names if name.startswith(processing.VOXELIZE_STEP)]
        if len(voxel_steps) != 1 or names[-1:] != voxel_steps:
            return f"the last processing step is not the only {processing.VOXELIZE_STEP}"
        if processor.data_processor_queue[-1].keywords["config"].get("DOUBLE_FLIP", False):
            return "DOUBLE_FLIP=True has no fast path"
        required = _SHARED_BYTES_PER_SAMPLE * (self.batch_size or 1) * self.num_workers
        directory = _SHARED_MEMORY_DIRECTORY
        if os.path.isdir(directory) and shutil.disk_usage(directory).free < required:
            return f"{directory} has less than {required >> 20} MiB free"
        return None


class _Proxy:
    """Forwards attribute reads to `wrapped`."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):  # as looked up during unpickling
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __len__(self) -> int:
        return len(self.wrapped)


class _DeferringDataset(_Proxy):
    """Yields samples without voxels, and collates them."""

    def __getitem__(self, index: int) -> Batch:
        token = processing.defer_voxelization.set(True)
        try:
            return self.wrapped[index]
        finally:
            processing.defer_voxelization.reset(token)

    def pack(self, samples: Sequence[Batch]) -> Batch:
        if not all(map(step_queues.has_float32_points, samples)):
            return self.wrapped.collate_batch([_voxelize_on_host(sample) for sample in samples])
        configs = [sample.pop(processing.VOXEL_CONFIG_KEY, None) for sample in samples]
        points = gp.PointCollate()([sample.pop("points") for sample in samples])
        batch = self.wrapped.collate_batch(samples)
        return batch | {"points": points, processing.VOXEL_CONFIG_KEY: configs[0]}


def _voxelize_on_host(sample: Batch) -> Batch:
    if (config := sample.pop(processing.VOXEL_CONFIG_KEY, None)) is not None:
        voxels = gp.voxelize(sample["points"], config)
        sample |= {"voxels": voxels.features, "voxel_num_points": voxels.num_points}
        sample["voxel_coords"] = voxels.coordinates[:, 1:]
    return sample


class _BatchIterator(_Proxy):
    """Completes each batch. OpenPCDet's training loop reads the wrapped iterator's `_dataset`."""

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        return complete_batch(next(self.wrapped))


def complete_batch(batch: Batch) -> Batch:
    """Move the packed points to the current GPU, if there is one, and voxelize them there."""
    if processing.VOXEL_CONFIG_KEY not in batch:
        return batch
    config = batch.pop(processing.VOXEL_CONFIG_KEY)
    packed = batch["points"].to("cuda" if torch.cuda.is_available() else "cpu", non_blocking=True)
    batch["points"] = _prepend_sample_indices(packed.points, packed.sizes)
    if config is not None:
        voxels = packed.voxelize(config)
        batch["voxels"] = voxels.features
        batch["voxel_coords"] = voxels.coordinates.float()
        batch["voxel_num_points"] = voxels.num_points.float()
    return batch


def _prepend_sample_indices(points: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    if points.is_cpu:
        return torch.from_numpy(point_kernels.prepend_sample_indices(points.numpy(), sizes))
    output = points.new_empty(len(points), points.shape[1] + 1)
    output[:, 1:] = points
    for sample_index, sample_points in enumerate(output.split(list(sizes))):
        sample_points[:, 0].fill_(sample_index)
    return output
