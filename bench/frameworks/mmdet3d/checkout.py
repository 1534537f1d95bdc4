"""Import mmdetection3d with the plugin, and build its datasets and models."""

import copy
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from bench.frameworks.mmdet3d import datasets
from bench.frameworks.openpcdet.checkout import set_fast_paths, set_seed
from gpu_prep.plugins import decisions

MAIN_CONFIGS = (
    "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class",
    "pointpillars/pointpillars_hv_fpn_sbn-all_8xb4-2x_nus-3d",
    "centerpoint/centerpoint_pillar02_second_secfpn_8xb4-cyclic-20e_nus-3d",
)


def activate(root: Path, working_directory: Path) -> None:
    """Import the checkout with the plugin. The configs read `data/` in `working_directory`."""
    import_module("gpu_prep.plugins.mmdet3d")
    sys.path[:] = [str(root), *map(os.path.abspath, sys.path)]
    os.chdir(working_directory)
    decisions.logger.setLevel(logging.WARNING)
    import_module("mmdet3d.utils").register_all_modules()
    import_module("mmengine").MMLogger.get_current_instance().setLevel("ERROR")
    warnings.simplefilter("ignore")


def load_config(root: Path, name: str, extent: float | None = None) -> Any:
    """A config such as "second/second_...", with its range cut to about `extent` metres."""
    config = import_module("mmengine").Config.fromfile(root / "configs" / f"{name}.py")
    layer = config.model.get("data_preprocessor", {}).get("voxel_layer")
    if extent and layer and layer.get("voxel_size") and layer.get("point_cloud_range"):
        cell_count = math.ceil(extent / layer.voxel_size[0] / 32) * 32  # the strides divide 32
        length = cell_count * layer.voxel_size[0]
        start = 0 if layer.point_cloud_range[0] >= 0 else -length / 2
        for section in _walk_sections(list(config.values())):
            _shrink_section(section, (start, -length / 2, start + length, length / 2), cell_count)
    return config


def _walk_sections(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _walk_sections(item)


def _shrink_section(section: Any, bounds: tuple[float, ...], cell_count: int) -> None:
    def shrink_range(limits: Any) -> list[float]:
        return [*bounds[:2], limits[2], *bounds[2:], limits[5]]

    replacements = {
        "point_cloud_range": shrink_range,
        "ranges": lambda ranges: list(map(shrink_range, ranges)),
        "pc_range": lambda _: list(bounds[:2]),
        "output_shape": lambda _: [cell_count, cell_count],
        "grid_size": lambda size: [cell_count, cell_count, size[2]],
        "sparse_shape": lambda shape: [shape[0], cell_count, cell_count],
    }
    for key in replacements.keys() & section.keys():
        section[key] = replacements[key](section[key])


def build_dataset(config: Any, training: bool, fast_paths: bool = True) -> Any:
    """The dataset without its resampling wrappers. Its files are written on first use."""
    settings = config.train_dataloader if training else config.test_dataloader
    while "dataset" in settings:
        settings = settings.dataset
    datasets.write_dataset(settings.type, settings.data_root)
    set_fast_paths(fast_paths)
    set_seed(1)
    return import_module("mmdet3d.registry").DATASETS.build(copy.deepcopy(settings))


def load_batch(config: Any, training: bool, batch_size: int) -> Any:
    dataset = build_dataset(config, training)
    samples = [dataset[index % len(dataset)] for index in range(batch_size)]
    return import_module("mmengine.dataset").pseudo_collate(samples)


def build_model(config: Any, fast_paths: bool = True) -> Any:
    """The detector, on a GPU if there is one, with the same initial weights on every call."""
    set_fast_paths(fast_paths)
    set_seed(0)
    model = import_module("mmdet3d.registry").MODELS.build(copy.deepcopy(config.model))
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def build_optimizer(config: Any, model: Any) -> Any:
    return import_module("mmengine.optim").build_optim_wrapper(model, config.optim_wrapper)
