"""The voxel generator, and the fast paths of `PointFeatureEncoder` and `DataProcessor`."""

import contextvars
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

import gpu_prep as gp
from gpu_prep.compat.grids import make_raw_config
from gpu_prep.plugins import decisions, fast_paths, numpy_shuffle
from gpu_prep.plugins.openpcdet import point_kernels, step_queues

Sample = dict[str, Any]

_CROP_STEP, _SHUFFLE_STEP = "mask_points_and_boxes_outside_range", "shuffle_points"
VOXELIZE_STEP = "transform_points_to_voxels"
# While `defer_voxelization` is set, a sample gets its config under this key and no voxels.
VOXEL_CONFIG_KEY = "gpu_prep_voxel_config"
defer_voxelization = contextvars.ContextVar("defer_voxelization", default=False)


class VoxelGenerator:
    """Stands in for `VoxelGeneratorWrapper`, with the results of spconv 2 on the CPU."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_points_per_voxel: int,
        max_num_voxels: int,
    ) -> None:
        self.config = make_raw_config(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )

    def generate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Voxels [P,T,F], their (z, y, x) cells [P,3], and their point counts [P]."""
        voxels = gp.voxelize(points, self.config)
        return voxels.features, voxels.coordinates[:, 1:].copy(), voxels.num_points


def install_voxel_generator(module: ModuleType) -> None:
    """Replace the generator in `data_processor` unless spconv itself is installed."""
    spec = importlib.util.find_spec("spconv")
    if spec is None or spec.origin is None:  # a stand-in has no file
        decisions.record("VoxelGeneratorWrapper", True, "spconv is not installed")
        module.VoxelGeneratorWrapper = VoxelGenerator  # type: ignore[attr-defined]


def select_feature_encoder(encoder: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    config = encoder.point_encoding_config
    fast_paths.require_settings(
        encoding_type=(config.encoding_type, "absolute_coordinates_encoding"),
        used_feature_list=(list(encoder.used_feature_list), list(encoder.src_feature_list)),
        filter_sweeps=(bool(config.get("filter_sweeps", False)), False),
    )
    return _keep_all_features


def _keep_all_features(original: Callable[..., Sample], encoder: Any, data_dict: Sample) -> Sample:
    if data_dict["points"].shape[-1] != len(encoder.src_feature_list):
        return original(encoder, data_dict)
    data_dict["use_lead_xyz"] = True
    return data_dict


def _crop_points(processor: Any, step: Any, sample: Sample, shuffle: bool = False) -> Sample:
    points, sample["points"] = sample["points"], None  # the step then filters only the boxes
    sample = step(data_dict=sample)
    indices = point_kernels.find_points_in_range(points, processor.point_cloud_range)
    sample["points"] = (
        numpy_shuffle.shuffle_rows(points, indices) if shuffle else points.take(indices, axis=0)
    )
    return sample


def _shuffle_points(processor: Any, step: Any, sample: Sample) -> Sample:
    if _is_shuffle_enabled(processor, step):
        sample["points"] = numpy_shuffle.shuffle_rows(sample["points"])
    return sample


def _is_shuffle_enabled(processor: Any, step: Any) -> bool:
    return bool(step.keywords["config"].SHUFFLE_ENABLED[processor.mode])


def _voxelize_points(processor: Any, step: Any, sample: Sample) -> Sample:
    processor.voxel_generator = processor.voxel_generator or _create_generator(processor, step)
    is_stand_in = isinstance(processor.voxel_generator, VoxelGenerator)
    if defer_voxelization.get() and is_stand_in and sample["use_lead_xyz"]:
        sample[VOXEL_CONFIG_KEY] = processor.voxel_generator.config
        return sample
    return step(data_dict=sample)


def _create_generator(processor: Any, step: Any) -> VoxelGenerator:
    config = step.keywords["config"]
    return VoxelGenerator(
        config.VOXEL_SIZE,
        processor.point_cloud_range,
        processor.num_point_features,
        config.MAX_POINTS_PER_VOXEL,
        config.MAX_NUMBER_OF_VOXELS.get(processor.mode),
    )


def _keep_sample(processor: Any, step: Any, sample: Sample) -> Sample:
    return sample


STEP_FUNCTIONS = {
    _CROP_STEP: _crop_points,
    _SHUFFLE_STEP: _shuffle_points,
    VOXELIZE_STEP: _voxelize_points,
    f"{VOXELIZE_STEP}_placeholder": _keep_sample,
}


class Processor:
    """`DataProcessor.forward`, with the steps in STEP_FUNCTIONS replaced."""

    def __init__(self, processor: Any, arguments: Mapping[str, Any]) -> None:
        queue = processor.data_processor_queue
        for step in queue:
            if step_queues.get_step_name(processor, step) == VOXELIZE_STEP:
                _create_generator(processor, step)  # raises for a grid past gpu-prep's limits
        self.steps = step_queues.select_steps(processor, queue, STEP_FUNCTIONS)

    def __call__(
        self, original: Callable[..., Sample], processor: Any, data_dict: Sample
    ) -> Sample:
        queue = [
            (step_queues.get_step_name(processor, s), s) for s in processor.data_processor_queue
        ]
        while queue:
            name, step = queue.pop(0)
            if name not in self.steps or not step_queues.has_float32_points(data_dict):
                data_dict = step(data_dict=data_dict)
            elif name == _CROP_STEP and queue and queue[0][0] in self.steps & {_SHUFFLE_STEP}:
                shuffle = _is_shuffle_enabled(processor, queue.pop(0)[1])  # one copy for both
                data_dict = _crop_points(processor, step, data_dict, shuffle)
            else:
                data_dict = STEP_FUNCTIONS[name](processor, step, data_dict)
        return data_dict
