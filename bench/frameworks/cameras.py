"""Samples for the camera frameworks: real points and cameras, each with its augmentation."""

import functools

import numpy as np
import torch
from torch import Tensor

import gpu_prep as gp
from testkit import workloads


@functools.cache
def create_samples(batch_size: int, shift: float) -> tuple[list[Tensor], list[Tensor]]:
    """The augmented clouds, and the plan's four matrices with a batch axis."""
    cloud = workloads.load_cloud("centerpoint-nuscenes")
    lidar_augmentation = np.stack(
        [gp.random_matrix(index, flip_x=0.5, shift=shift) for index in range(batch_size)]
    )
    pose, intrinsics, image_augmentation = (
        np.stack([matrices] * batch_size) for matrices in workloads.load_calibration()[:3]
    )
    for index in range(batch_size):  # the image is rotated and flipped too
        image_augmentation[index] = (
            gp.random_matrix(index, flip_y=0, turn=0.09, scale=(1, 1)) @ image_augmentation[index]
        )
    image_augmentation[1::2, :, 0] *= -1
    image_augmentation[1::2, :, 0, 3] += 704
    clouds = gp.augment([torch.from_numpy(cloud)] * batch_size, lidar_augmentation, seed=0)
    return clouds, list(
        map(torch.from_numpy, (pose, intrinsics, image_augmentation, lidar_augmentation))
    )


def create_features(*shape: int) -> Tensor:
    return torch.from_numpy(workloads.make_values(shape, "float32"))
