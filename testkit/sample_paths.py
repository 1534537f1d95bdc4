"""What only a GPU can show about boxes, augmentation, sweeps and depth maps."""

from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep import simulate
from gpu_prep.tools.timing.measure import make_byte_verifier
from testkit import scenes


def _run_sample_ops(cloud: Any, boxes: Any, paste: Any, matrix: Any, *calibration: Any) -> Any:
    poses = [gp.pose_matrix((0.6, 0, 0, 0.8), (offset, 0, 0)) for offset in (0, 1)]
    return (
        gp.points_in_boxes(cloud, boxes, check=False),
        gp.points_in_boxes(cloud, boxes, all_boxes=True, check=False),
        gp.augment_boxes(boxes, matrix, check=False),
        gp.augment(cloud, matrix, boxes, padded=True, return_index=True, check=False),
        gp.augment(cloud, matrix, boxes, paste, vectors=[(3, 4)], check=False),
        gp.merge_sweeps([cloud, paste], poses, [1, 0], vectors=[(3, 4)]),
        gp.depth_maps(cloud, *calibration, keep="block-min", stride=16, check=False),  # type: ignore[call-arg,misc]
    )


def check_replayed_sample_ops_follow_their_inputs() -> None:
    """Each call has the same shapes, and other addresses and values."""
    retained = []
    for seed in range(4):
        cloud, matrix = simulate.cloud(2000, seed=seed), gp.random_matrix(seed, shift=1)
        boxes = scenes.simulate_boxes(cloud, 5, seed)[:, :7].copy()
        calibration = simulate.calibration(seed, cameras=2).values()
        arrays = cloud, boxes, scenes.simulate_objects(boxes, 5, 9, seed), matrix, *calibration
        tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
        retained.append([tensor.cuda() for tensor in tensors])
        make_byte_verifier(_run_sample_ops(*tensors))(_run_sample_ops(*retained[-1]))
