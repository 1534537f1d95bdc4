"""The fast path of `DataAugmentor`: pasting and world transforms in one pass over the points.

OpenPCDet's own steps still draw every random number and transform the labels, on a substitute
cloud that reveals their effect on the points. Any other step receives the real, updated cloud.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import gpu_prep as gp
from gpu_prep.plugins.openpcdet import step_queues
from gpu_prep.plugins.openpcdet.extensions import CPU_MARGIN

Sample = dict[str, Any]

_PASTE_STEP = "gt_sampling"
_AFFINE_STEPS = tuple(
    f"random_world_{name}" for name in ("flip", "rotation", "scaling", "translation")
)
# The images of these points under an affine step are its matrix.
_ORIGIN_AND_BASIS = np.eye(4, 3, -1, np.float32)


class FusedAugmentor:
    """Reads the queue on every call, since `disable_augmentation` rebuilds it during training."""

    def __init__(self, augmentor: Any, arguments: Mapping[str, Any]) -> None:
        supported = _PASTE_STEP, *_AFFINE_STEPS
        self.steps = step_queues.select_steps(augmentor, augmentor.data_augmentor_queue, supported)

    def __call__(
        self, original: Callable[..., Sample], augmentor: Any, data_dict: Sample
    ) -> Sample:
        queue: list[Any] = []
        group: list[Any] | None = None
        for step in augmentor.data_augmentor_queue:
            name = step_queues.get_step_name(augmentor, step)
            if name not in self.steps:
                queue.append(step)
                group = None
            elif group is None or name == _PASTE_STEP:
                group = [step]
                queue.append(functools.partial(_apply_fused_steps, group, name == _PASTE_STEP))
            else:
                group.append(step)
        return original(SimpleNamespace(data_augmentor_queue=queue), data_dict)


def _apply_fused_steps(steps: Sequence[Any], starts_with_paste: bool, data_dict: Sample) -> Sample:
    if not step_queues.has_float32_points(data_dict):
        return functools.reduce(lambda sample, step: step(data_dict=sample), steps, data_dict)
    points, remove, paste, matrix = data_dict["points"], None, None, None
    if starts_with_paste:
        sampler, *steps = steps
        scene_box_count = np.count_nonzero(data_dict["gt_boxes_mask"])
        empty_cloud = data_dict["points"] = points[:0]
        data_dict = sampler(data_dict=data_dict)
        if data_dict["points"] is not empty_cloud:
            paste = data_dict["points"]
            remove = data_dict["gt_boxes"][scene_box_count:, :7].astype(np.float32)
            remove[:, 3:6] += np.float32(sampler.sampler_cfg.REMOVE_EXTRA_WIDTH)
    for step in steps:
        data_dict["points"] = _ORIGIN_AND_BASIS.copy()
        data_dict = step(data_dict=data_dict)
        images, step_matrix = data_dict["points"].astype(np.float64), np.eye(4)
        step_matrix[:3, :3], step_matrix[:3, 3] = (images[1:] - images[0]).T, images[0]
        matrix = step_matrix if matrix is None else step_matrix @ matrix
    data_dict["points"] = gp.augment(points, matrix, remove, paste, CPU_MARGIN)
    return data_dict
