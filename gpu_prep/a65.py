"""Whether a request would also run on SiMa's application core, the A65.

Each check returns the reasons why not, so an empty list means that it would.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpu_prep.bev_plan import format1, format2_writer
from gpu_prep.bev_plan.header import check_shape
from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.config.bev_view import BevView
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, get_dtype_name, get_element_strides
from gpu_prep.core.quantized import Quantized, unwrap_quantized
from gpu_prep.core.specs import PlanShape
from gpu_prep.ops.bev_pool import AXES, check_pool_inputs

__all__ = ["check_pool", "check_scatter", "plan_capacity"]

DTYPES = ("int8", "bfloat16")
VECTOR_CHANNELS = 16


def check_scatter(
    features: ArrayLike | Quantized, count: int | Sequence[int] | ArrayLike | None = None
) -> list[str]:
    """Why SiMa's A65 could not run `pillar_scatter(features, coordinates, count, ...)`.

    It takes one sample of int8 or bfloat16, with a multiple of 16 channels. Packed features do not
    show how many samples they hold, so give their `count`.
    """
    array, _ = unwrap_quantized("features", features, None, per_channel=True)
    if len(array.shape) < 2:
        raise ValueError(f"features must be [M, C] or [B, M, C], not {list(array.shape)}")
    if count is not None:
        samples = math.prod(np.shape(count))  # type: ignore[arg-type]
    else:
        samples = array.shape[0] if sum(length != 1 for length in array.shape[:-1]) > 1 else 1
    return _check_input("features", array, samples) + check_channels("features", array.shape[-1])


def check_pool(
    depth: ArrayLike | Quantized,
    context: ArrayLike | Quantized,
    plan: BevPlan,
    axes: str = "hwc",
) -> list[str]:
    """Why SiMa's A65 could not run `bev_pool` with the same arguments.

    It takes one sample of int8 or bfloat16 and a plan of order "xy". Its inputs are both
    contiguous channels-last, or both dense with `axes="chw"`. A format-2 plan must not use more
    cache slots than fit for the context's channels and dtype.
    """
    arrays = (
        unwrap_quantized("depth", depth, None)[0],
        unwrap_quantized("context", context, None)[0],
    )
    axes = checks.validate_choice("axes", axes, AXES)
    check_pool_inputs(*arrays, plan, axes)
    samples = arrays[0].shape[0] if len(arrays[0].shape) == 5 else 1
    reasons = _check_input("depth and context", arrays[0], samples)
    if plan.order != "xy":
        reasons.append(f"the plan must have order 'xy', not {plan.order!r}")
    planar = axes == "chw" and all(map(_is_dense, arrays))
    if not planar and not all(is_channels_last(array, axes) for array in arrays):
        strides = " and ".join(str(list(get_element_strides(array))) for array in arrays)
        reasons.append(
            "depth and context must both be channels-last and dense, or both dense 'chw'; "
            f"their element strides are {strides} with axes={axes!r}"
        )
    if plan.format == 2:
        reasons += _check_plan_cache(plan, arrays[1], axes)
    return reasons


def plan_capacity(view: BevView, cameras: int) -> int:
    """Return the worst-case size in bytes of a format-1 plan for `view` and `cameras`."""
    if not isinstance(view, BevView):
        raise TypeError(f"view must be a BevView or a view from load_config, not {view!r}")
    frustum = checks.validate_int("cameras", cameras, 1), len(view.ds), len(view.ys), len(view.xs)
    shape = PlanShape(*frustum, *view.nx)
    check_shape(shape)
    return format1.compute_capacity(shape)


def check_channels(name: str, channels: int) -> list[str]:
    reason = f"{name} must have a multiple of {VECTOR_CHANNELS} channels, not {channels}"
    return [reason] if channels % VECTOR_CHANNELS else []


def is_channels_last(array: Array, axes: str) -> bool:
    """Whether the array is contiguous in the order N, H, W, C."""
    return _is_dense(array, (-4, -3, -2, -1) if axes == "hwc" else (-4, -2, -1, -3))


def _is_dense(array: Array, order: tuple[int, ...] = (-4, -3, -2, -1)) -> bool:
    """Whether one sample is contiguous with its axes in `order`, outermost first."""
    shape, strides = [array.shape[axis] for axis in order], get_element_strides(array)
    return all(
        shape[i] == 1 or strides[axis] == math.prod(shape[i + 1 :]) for i, axis in enumerate(order)
    )


def _check_plan_cache(plan: BevPlan, context: Array, axes: str) -> list[str]:
    from gpu_prep.bev_plan.format2_reader import count_used_slots  # it imports Numba

    channels, dtype = context.shape[-1 if axes == "hwc" else -3], get_dtype_name(context)
    if channels > format2_writer.MAX_CHANNELS:
        return [f"format 2 takes at most {format2_writer.MAX_CHANNELS} channels, not {channels}"]
    slots = plan._tiling.slots if plan._tiling else count_used_slots(plan.to_bytes())
    max_slots = format2_writer.count_cache_slots(plan.shape, channels, dtype)
    reason = (
        f"the format-2 plan caches {slots} image columns, but only {max_slots} fit; build it with "
        f"context_channels={channels} and dtype={dtype!r}"
    )
    return [reason] if slots > max_slots else []


def _check_input(name: str, array: Array, samples: int) -> list[str]:
    reasons = [] if samples == 1 else [f"{name} must hold one sample, not {samples}"]
    if get_dtype_name(array) not in DTYPES:
        reasons.append(f"{name} must be {' or '.join(DTYPES)}, not {get_dtype_name(array)}")
    return reasons
