"""Import a temporary copy of OpenPCDet with the plugin, and build its loaders and models."""

import functools
import logging
import math
import os
import random
import shutil
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpu_prep.plugins import decisions, stand_ins

LOGGER = logging.getLogger(__name__)
_MAX_GRID_CELLS = (
    2**29
)  # spconv's voxel generator allocates 4 bytes per cell: 13 GB for Argoverse 2
# Only Argoverse 2's conversion and evaluation need these, and the checks run neither.
_ARGOVERSE_IMPORTS = "av2", "av2.utils", "av2.utils.io", "pcdet.datasets.argo2.argo2_utils.so3"


def copy_sources(source: Path, destination: Path) -> Path:
    """OpenPCDet writes its outputs into its checkout, so everything runs in a copy."""
    for name in ("pcdet", "tools"):
        shutil.copytree(source / name, destination / name)
    return destination


@functools.cache
def activate(root: Path) -> None:
    """Make the copy importable with the plugin active, and enter its `tools` directory."""
    import_module("gpu_prep.plugins.openpcdet")
    for name in _ARGOVERSE_IMPORTS:
        stand_ins.install_fallback(name, {"__path__": []}, "Install av2.")
    sys.path[:] = [str(root), str(root / "tools"), *map(os.path.abspath, sys.path)]
    os.chdir(root / "tools")
    warnings.simplefilter("ignore")
    decisions.logger.setLevel(logging.WARNING)
    torch.hub.download_url_to_file = stand_ins.create_unavailable(  # for the image backbones
        "torch.hub.download_url_to_file", "the checks do not download weights"
    )
    redirect_cuda_calls()


def redirect_cuda_calls() -> None:
    """Keep tensors on the CPU if there is no GPU. OpenPCDet calls `.cuda()` throughout."""
    if not torch.cuda.is_available():
        for owner in (torch.Tensor, torch.nn.Module):
            owner.cuda = lambda self, *_, **__: self  # type: ignore[method-assign,assignment]
        torch.cuda.FloatTensor = torch.FloatTensor  # type: ignore[attr-defined]


def set_fast_paths(enabled: bool) -> None:
    """Applies to the loaders and models that are built next."""
    os.environ[decisions.FAST_PATHS_VARIABLE] = str(int(enabled))


def set_seed(seed: int) -> None:
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(seed)


def load_config(name: str, extent: float | None = None) -> Any:
    """A config such as "kitti_models/second", with its range cut to about `extent` metres."""
    from easydict import EasyDict
    from pcdet.config import cfg_from_yaml_file

    path, tools = Path("cfgs", f"{name}.yaml").resolve(), Path.cwd()
    if "_BASE_CONFIG_: ../" in path.read_text():  # one config names its base relative to itself
        os.chdir(path.parent)
    try:
        config = cfg_from_yaml_file(path, EasyDict())
    finally:
        os.chdir(tools)
    data = config.DATA_CONFIG
    sizes = [step.VOXEL_SIZE for step in data.DATA_PROCESSOR if "VOXEL_SIZE" in step]
    limits = data.POINT_CLOUD_RANGE
    if sizes and np.prod(np.subtract(limits[3:], limits[:3]) / sizes[0]) > _MAX_GRID_CELLS:
        extent = min(extent or 100, 100)
    if extent and sizes:
        length = math.ceil(extent / sizes[0][0] / 32) * 32 * sizes[0][0]  # the strides divide 32
        start = 0 if limits[0] >= 0 else -length / 2
        limits[:2], limits[3:5] = (start, -length / 2), (start + length, length / 2)
        if settings := config.MODEL.get("DENSE_HEAD", {}).get("POST_PROCESSING"):
            settings.MAX_OBJ_PER_SAMPLE = 50  # must not exceed the heatmap's cell count
    return config


def build_loader(
    config: Any, directory: Path, training: bool, batch_size: int, workers: int = 0
) -> Any:
    """OpenPCDet's loader, whose one epoch repeats the dataset a thousand times."""
    from pcdet.datasets import build_dataloader

    return build_dataloader(
        config.DATA_CONFIG,
        config.CLASS_NAMES,
        batch_size,
        dist=False,
        root_path=directory,
        workers=workers,
        seed=0,
        logger=LOGGER,
        training=training,
        merge_all_iters_to_one_epoch=config.DATA_CONFIG.DATASET != "CustomDataset",
        total_epochs=1000,
    )[1]


def build_model(config: Any, dataset: Any) -> Any:
    """The detector, with the same initial weights on every call."""
    from pcdet.models import build_network

    set_seed(0)
    return build_network(config.MODEL, len(config.CLASS_NAMES), dataset).cuda()
