"""Whether a request would also run on SiMa's vector core, the EV74.

Each check returns the reasons why not, so an empty list means that it would.
"""

from collections.abc import Sequence

from gpu_prep import a65
from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.core.arrays import ArrayLike
from gpu_prep.core.quantized import Quantized, unwrap_quantized

__all__ = ["check_pool", "check_scatter"]


def check_scatter(
    features: ArrayLike | Quantized, count: int | Sequence[int] | ArrayLike | None = None
) -> list[str]:
    """Why SiMa's EV74 could not run this scatter. Its limits are the A65's."""
    return a65.check_scatter(features, count)


def check_pool(
    depth: ArrayLike | Quantized,
    context: ArrayLike | Quantized,
    plan: BevPlan,
    axes: str = "hwc",
    *,
    channels_last: bool = True,
) -> list[str]:
    """Why SiMa's EV74 could not run `bev_pool` with the same arguments.

    Beyond the A65's limits, it needs a multiple of 16 channels, and everything channels-last.
    """
    reasons, axes = a65.check_pool(depth, context, plan, axes), axes.lower()
    array, _ = unwrap_quantized("context", context, None)
    reasons += a65.check_channels("context", array.shape[-1 if axes == "hwc" else -3])
    if not a65.is_channels_last(array, axes):
        reasons.append("context must be stored channels-last and dense")
    if not channels_last:
        reasons.append("the output must be stored channels-last")
    return reasons
