"""The drop-ins that convert their arguments, against the native calls that do the same work."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from bench.implementations import ImplementationList, Target
from gpu_prep import compat
from gpu_prep.tools.timing.measure import Case, make_byte_verifier
from testkit import scenes, workloads


def create_ranks_case(target: Target, name: str, preset: Any, batch: int, planar: bool) -> Case:
    """The native pool has its plan at hand. BEVDet's `feat` is `planar`: a view of [B,N,C,H,W]."""
    view = workloads.load_view(target.full_size, preset)
    plan = scenes.make_batch_plan(view, batch)
    depth, feat = (np.stack([x] * batch) for x in workloads.make_pool_inputs(plan, "float32"))
    inputs = [np.moveaxis(depth, 4, 2).copy(), np.moveaxis(feat, 4, 2).copy() if planar else feat]

    def op(backend: str, depth: Any, feat: Any, *ranks: Any) -> Any:
        shape = batch, 1, view.nx[1], view.nx[0], 80
        feat = feat.movedim(2, 4) if planar else feat
        return compat.bev_pool_v2(depth, feat, *ranks[:3], shape, *ranks[3:])[:, :, 0]  # type: ignore[call-arg]

    def native(depth: Any, feat: Any, *_: Any) -> Any:
        return gp.bev_pool(
            depth, feat if planar else feat.movedim(4, 2), plan, "chw", channels_last=False
        )

    implementations = ImplementationList(
        target, op, [*inputs, *scenes.compute_bevdet_ranks(plan)], capturable=False
    )
    implementations.add_peer("gp.bev_pool", lambda: native, implementations.verify)
    return implementations.build_case(name)


def create_scatter_case(target: Target, name: str, preset: str, batch: int, channels: int) -> Case:
    """The mean of a few channels, or the maximum of many, as mmdet3d's dynamic encoders take."""
    config, mean = gp.load_config(preset), channels < 16
    cloud = workloads.load_cloud(preset)[: None if target.full_size else 100]
    voxels = gp.dynamic_voxelize([cloud] * batch, config)
    coors = np.where(voxels.point_voxel[:, None] < 0, -1, voxels.coordinates[voxels.point_voxel])
    values = workloads.make_values((len(coors), channels), "float32")
    scatter = compat.DynamicScatter(config.voxel_size, config.point_cloud_range, mean)

    def native(values: Any, _: Any, cloud: Any) -> Any:
        groups = gp.dynamic_voxelize([cloud] * batch, config)
        return gp.reduce_voxels(values, groups, "mean" if mean else "max")

    implementations = ImplementationList(
        target, lambda _, v, c, p: scatter(v, c), [values, coors, cloud], False
    )
    order, verify = (
        torch.from_numpy(np.lexsort(voxels.coordinates.T[::-1])),
        implementations.expected[0],
    )
    implementations.add_peer(
        "native calls", lambda: native, lambda x: make_byte_verifier(verify)(x.cpu()[order])
    )
    return implementations.build_case(name)


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    rows: list[tuple[Any, ...]] = [
        (create_ranks_case, "bev_pool_v2, a batch of 8", "bevdet-nuscenes", 8, True),
        (create_ranks_case, "bev_pool_v2, channels-last feat", "bevdet-nuscenes", 1, False),
        (create_ranks_case, "bev_pool_v2, BEVFusion's size", "bevfusion-nuscenes", 1, True),
        (create_ranks_case, "bev_pool_v2, BEVDet's size", "bevdet-nuscenes", 1, True),
        (create_scatter_case, "DynamicScatter, mean, a batch of 4", "centerpoint-nuscenes", 4, 5),
        (create_scatter_case, "DynamicScatter, mean, voxels", "voxelnet-nuscenes", 1, 5),
        (create_scatter_case, "DynamicScatter, mean, KITTI", "pointpillars-kitti", 1, 4),
        (create_scatter_case, "DynamicScatter, mean, pillars", "centerpoint-nuscenes", 1, 5),
        (create_scatter_case, "DynamicScatter, max of 64 channels", "centerpoint-nuscenes", 1, 64),
    ]
    for build, name, *arguments in rows:
        yield f"drop-in {name}", functools.partial(build, target, f"drop-in {name}", *arguments)
