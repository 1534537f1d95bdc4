"""Identify the entries of the step queues that `DataAugmentor` and `DataProcessor` build."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpu_prep.plugins import decisions, fast_paths
from gpu_prep.plugins.openpcdet import verified_revision

_SAMPLER_CLASS = "pcdet.datasets.augmentor.database_sampler", "DataBaseSampler"


def get_step_name(owner: object, step: Any) -> str:
    """The config's NAME for a queue entry that `owner` built, or else the entry's type."""
    if (type(step).__module__, type(step).__name__) == _SAMPLER_CLASS:
        return "gt_sampling" if step.img_aug_type is None else "gt_sampling with IMG_AUG_TYPE"
    if isinstance(step, functools.partial) and getattr(step.func, "__self__", None) is owner:
        return step.func.__name__
    return type(step).__qualname__


def select_steps(owner: object, queue: Iterable[Any], supported: Iterable[str]) -> frozenset[str]:
    """The `supported` steps whose code is unmodified. Logs a decision for each queue entry."""
    reasons = {
        name: fast_paths.find_modification(verified_revision.get_digests(name))
        for name in supported
    }
    for step in queue:
        name = get_step_name(owner, step)
        decisions.decide(name, reasons.get(name, "it has no fast path"))
    return frozenset(name for name, reason in reasons.items() if reason is None)


def has_float32_points(sample: dict[str, Any]) -> bool:
    """Whether the sample has a cloud that gpu-prep's ops return in the same type."""
    points = sample.get("points")
    return isinstance(points, np.ndarray) and points.dtype == np.float32 and points.ndim == 2
