"""A drop-in replacement for the geometry, ranks and pooling of BEVDet's `LSSViewTransformer`."""

import numpy as np
import torch
from torch import Tensor, nn

from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.config.bev_view import BevView
from gpu_prep.core import checks
from gpu_prep.ops.bev_plan import bev_pool_plan
from gpu_prep.ops.bev_pool import bev_pool


class BevDetPool(nn.Module):
    """The lift and splat of BEVDet 2.x, configured by its view transformer's attributes.

    Args:
        frustum: the transformer's [D,fH,fW,3].
        grid_lower_bound: the grid's lower corner, as x, y, z.
        grid_interval: the cell size on each axis.
        grid_size: the number of cells on each axis.
        collapse_z: fold the z cells into the channels.
        accelerate: cache the first call's plan, for a fixed calibration.
    """

    def __init__(
        self,
        frustum: Tensor,
        grid_lower_bound: Tensor,
        grid_interval: Tensor,
        grid_size: Tensor,
        collapse_z: bool = True,
        accelerate: bool = False,
    ) -> None:
        super().__init__()
        lower = np.array(
            checks.validate_floats("grid_lower_bound", grid_lower_bound, 3), np.float32
        )
        steps = np.array(checks.validate_floats("grid_interval", grid_interval, 3), np.float32)
        self.view = BevView.from_checkpoint(frustum, lower + steps / 2, steps, grid_size, "yx")
        self.collapse_z, self.accelerate = collapse_z, accelerate
        self.plan: BevPlan | None = None

    def forward(self, depth: Tensor, feat: Tensor, *calibration: Tensor) -> Tensor:
        """Pool depth [B,N,D,fH,fW] and feat [B,N,C,fH,fW], or both with B and N as one axis.

        `calibration` is the transformer's `input[1:7]`: `sensor2ego` and `ego2global` (or, before
        BEVDet 2.1, `rots` and `trans`), `cam2imgs`, `post_rots`, `post_trans` and `bda`. The result
        is float32 [B,Z*C,Y,X], or [B,C,Z,Y,X] without `collapse_z`, stored channels-last.
        """
        if len(calibration) != 6:
            raise TypeError(
                f"calibration must be the 6 tensors of input[1:7], got {len(calibration)}"
            )
        pose, trans, cam2imgs, post_rots, post_trans, bda = calibration
        plan = self.plan
        if plan is None:
            pose = _append_translation(pose, trans) if pose.shape[-1] == 3 else pose
            plan = bev_pool_plan(
                pose, cam2imgs, _append_translation(post_rots, post_trans), bda, self.view
            )
            if self.accelerate:
                self.plan = plan
        depth, feat = (
            (x.unflatten(0, (-1, plan.shape.cameras)) if x.ndim == 4 else x).float()
            for x in (depth, feat)
        )
        bev = bev_pool(depth, feat, plan, "chw")
        return bev if self.collapse_z else bev.unflatten(1, (plan.shape.nz, -1)).transpose(1, 2)


def _append_translation(rotation: Tensor, translation: Tensor) -> Tensor:
    if rotation.shape[:-1] != translation.shape:
        raise ValueError(
            "a rotation must be [B,N,3,3] and its translation [B,N,3], "
            f"got {list(rotation.shape)} and {list(translation.shape)}"
        )
    return torch.cat([rotation, translation[..., None]], -1)
