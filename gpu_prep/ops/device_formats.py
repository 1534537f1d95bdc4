"""Results in the byte order in which an accelerator stores them."""

from gpu_prep.core.arrays import (
    Array,
    ArrayLike,
    ArraySpec,
    ArrayT,
    get_array_kind,
    get_dtype_name,
    to_numpy,
)
from gpu_prep.core.quantized import Quantized
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator


def device_bytes(bev: ArrayLike | Quantized, channels_last: bool = True) -> bytes:
    """A pool's result as a device stores it. `tobytes()` gives the order of the axes instead.

    Args:
        bev: [B,C,H,W] from `bev_pool`, plain or `Quantized`, with any strides and on any device.
        channels_last: whether the device stores [B,H,W,C], as SiMa's EV74 does, or [B,C,H,W].

    Returns:
        The elements' bytes, in that order.
    """
    array = to_numpy(bev.codes if isinstance(bev, Quantized) else bev)
    if array.ndim != 4:
        raise ValueError(f"bev must have shape [B, C, H, W], got {list(array.shape)}")
    return (array.transpose(0, 2, 3, 1) if channels_last else array).tobytes()


def tiled_canvas_format(tiled: ArrayLike) -> dict[str, str | int | list[int]]:
    """How SiMa describes an "mla-tiled" canvas.

    Args:
        tiled: uint8 [B,H,W,2C], from `pillar_scatter`.

    Returns:
        Its `format`, `slice_shape`, `axes` and `storage_bytes`.
    """
    get_array_kind(tiled)
    _infer_untiled(tiled)
    batch, rows, columns, width = map(int, tiled.shape)
    return {
        "format": "MLA_TILED_BF16_COMPACT",
        "slice_shape": [1, 1, 1, width // 2],
        "axes": [0, 1, 2, 3],
        "storage_bytes": batch * rows * columns * width,
    }


def untile_canvas(tiled: ArrayT) -> ArrayT:
    """Convert an "mla-tiled" canvas back to dense values.

    Args:
        tiled: uint8 [B,H,W,2C].

    Returns:
        bfloat16 [B,H,W,C].
    """
    return _untile_canvas(None, tiled)


def _infer_untiled(tiled: Array) -> ArraySpec:
    if get_dtype_name(tiled) != "uint8" or len(tiled.shape) != 4 or tiled.shape[3] % 32:
        raise ValueError(
            "a tiled canvas is uint8 [B, H, W, 2C] with C a multiple of 16, "
            f"got {get_dtype_name(tiled)} {list(tiled.shape)}"
        )
    return ArraySpec((*tiled.shape[:3], tiled.shape[3] // 2), "bfloat16")


@define_operator(_infer_untiled, inputs=["tiled"])
def _untile_canvas(ctx: BackendContext, tiled: Array) -> Array:
    canvas = ctx.allocate(*_infer_untiled(tiled))
    if ctx.backend == "cpu":  # NumPy would copy a byte at a time
        ctx.get_kernels("scatter").untile(ctx.to_contiguous(tiled, "uint8"), canvas)
    else:
        pairs = canvas.view(tiled.dtype)
        pairs[..., 0::2], pairs[..., 1::2] = tiled.chunk(2, 3)
    return canvas
