"""In place of BEVDet's `mmdet3d.ops.bev_pool_v2.bev_pool.bev_pool_v2`."""

from collections.abc import Sequence

from torch import Tensor

from gpu_prep.bev_plan.header import check_shape
from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, to_numpy
from gpu_prep.core.specs import PlanShape
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.bev_plan import MAX_BATCH_POINTS, MAX_SAMPLES, PlanTables, infer_tables
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.ops.operator import define_operator

RULES = (
    "every interval must lie within the ranks",
    "ranks_depth must be distinct depth indices, one sample after another",
    "each interval must have its own cell of its own sample's grid",
    "ranks_feat must match ranks_depth",
)


def bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[int],
    interval_starts: Tensor,
    interval_lengths: Tensor,
) -> Tensor:
    """Pool depth [B,N,D,H,W] and feat [B,N,H,W,C] into float32 [B,C,Z,Y,X].

    The ranks are checked on every call, which synchronizes once on a GPU.
    `BevDetPool` needs no ranks.
    """
    batch, nz, ny, nx, channels = map(int, bev_feat_shape)
    if depth.ndim != 5 or feat.shape != (batch, depth.shape[1], *depth.shape[3:], channels):
        raise ValueError(
            f"depth must be [{batch},N,D,H,W] and feat [{batch},N,H,W,{channels}], "
            f"not {list(depth.shape)} and {list(feat.shape)}"
        )
    cameras, depths, height, width = map(int, depth.shape[1:])
    shape = PlanShape(cameras, depths, height, width, nz * ny, nx, 1)
    check_shape(shape)
    max_samples = min(MAX_SAMPLES, MAX_BATCH_POINTS // max(shape.points, shape.cells))
    checks.validate_int("the number of samples", batch, 1, max_samples)
    ranks = [ranks_depth, ranks_feat, ranks_bev, interval_starts, interval_lengths]
    tables = tuple(tabulate_ranks(None, ranks, batch, shape))
    plan = BevPlan(shape, "xy", 1, batch, {str(depth.device): tables})
    bev = bev_pool(depth.float().permute(0, 1, 3, 4, 2), feat.float(), plan, channels_last=False)
    return bev.view(batch, channels, nz, ny, nx)


@define_operator(infer_tables, inputs=["ranks"])
def tabulate_ranks(
    ctx: BackendContext, ranks: list[Array], samples: int, shape: PlanShape
) -> PlanTables:
    """The three ranks, and the intervals' starts and lengths, checked and as a plan's tables."""
    shapes = [list(array.shape) for array in ranks]
    if set(map(len, shapes)) != {1} or shapes != shapes[:1] * 3 + shapes[3:4] * 2:
        raise ValueError(f"the ranks must have one length, and the intervals another: {shapes}")
    spans, entries = ctx.allocate_all(infer_tables(samples, shape))
    ranks = [ctx.to_contiguous(array, "int32") for array in ranks]
    faults = ctx.get_kernels("ranks").tabulate(ranks, shape, spans, entries)
    if not ctx.is_capturing() and (faults := to_numpy(faults)).any():
        raise ValueError(next(rule for bit, rule in enumerate(RULES) if (faults >> bit & 1).any()))
    return PlanTables(spans, entries)
