"""NumPy, torch and CuPy arrays, without importing torch or CuPy for a caller who has not."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from gpu_prep.core.streams import use_cupy_stream

if TYPE_CHECKING:
    import torch


class ArrayLike(Protocol):
    """A NumPy array, a torch tensor, a CuPy array, or any other array that supports DLPack."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> object: ...


ArrayT = TypeVar("ArrayT", bound=ArrayLike)  # in public signatures: the result is of this kind too
Device: TypeAlias = "torch.device | str | int"
Array = Any  # in internal signatures, where the same code serves every kind

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_DLPACK_MANAGED = 13  # kDLCUDAManaged


class ArraySpec(NamedTuple):
    """An output array: it is allocated contiguous, and its axes are then permuted by `axes`."""

    shape: Sequence[int]
    dtype: str
    axes: tuple[int, ...] | None = None


def is_torch_loaded() -> bool:
    return "torch" in sys.modules


# What `torch.compiler.assume_constant_result` sets. Tracing `sys.modules` iterates over it while
# the compiler imports modules.
vars(is_torch_loaded)["_dynamo_marked_constant"] = True


def get_array_kind(array: Array) -> str:
    """One of "numpy", "torch", "cupy", and "dlpack" for any other array."""
    kind = _get_type_kind(type(array))  # type: ignore[arg-type]
    if kind == "dlpack" and not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"expected a NumPy, torch, CuPy or DLPack array, got {type(array).__name__}"
        )
    return kind


@functools.cache
def _get_type_kind(array_type: type) -> str:
    for kind, class_name in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(array_type, getattr(sys.modules.get(kind), class_name, ())):
            return kind
    return "dlpack"


def get_dtype_name(array: Array) -> str:
    """The element type as NumPy spells it, whatever the kind of array."""
    dtype = array.dtype
    return dtype.type.__name__ if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]


def to_numpy(array: Array) -> np.ndarray:
    """A view of host data, or a host copy of device data."""
    if isinstance(array, np.ndarray):
        return array
    tensor = array if get_array_kind(array) == "torch" else to_torch(array)
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True) if tensor.requires_grad or not tensor.is_cpu else tensor.numpy()


def to_torch(array: Array) -> Any:
    """A tensor that is safe to use on torch's current stream.

    It shares the array's memory, unless torch cannot describe the array's strides, or CuPy's
    current stream is not torch's.
    """
    import torch

    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, np.ndarray):
        if array.dtype == BFLOAT16:
            return to_torch(array.view("int16")).view(torch.bfloat16)
        if not (array.flags.writeable and array.dtype.isnative and _has_element_strides(array)):
            array = array.astype(array.dtype.newbyteorder("="), order="K")
        return torch.from_numpy(array)
    if get_array_kind(array) != "cupy":
        return _import_dlpack(array)
    consumer = torch.cuda.current_stream(array.device.id)
    with use_cupy_stream(array.device.id) as producer:
        view = _view_cupy_array(array)
        if producer == consumer:
            return view
        # CuPy may overwrite or free the array on its stream, so the copy runs on that stream too.
        with torch.cuda.stream(consumer):
            tensor = torch.empty_like(view)
        producer.wait_stream(consumer)
        tensor.copy_(view)
        consumer.wait_stream(producer)
        return tensor


def _has_element_strides(array: Array) -> bool:
    """Whether every stride is a whole, non-negative number of elements."""
    strides, size = array.strides, array.itemsize
    return min(strides, default=0) >= 0 and math.gcd(size, *strides) == size


def _view_cupy_array(array: Array) -> Any:
    if not _has_element_strides(array) or array.data.ptr % array.itemsize:
        # A copy of whole elements could make misaligned loads.
        array = array[..., None].view("uint8").copy().view(array.dtype)[..., 0]
    if array.dtype == BFLOAT16:
        return _import_dlpack(array.view("int16")).view(sys.modules["torch"].bfloat16)
    return _import_dlpack(array)


def _import_dlpack(array: Array) -> Any:
    torch = sys.modules["torch"]
    if min(getattr(array, "strides", None) or [0]) < 0:
        array = array.copy()
    if array.__dlpack_device__()[0] != _DLPACK_MANAGED:
        return torch.from_dlpack(array)
    if not hasattr(array, "__cuda_array_interface__"):
        raise TypeError("torch cannot read this array's managed memory; copy it to the GPU")
    # torch refuses managed memory through DLPack, and takes it through the CUDA array interface.
    tensor = torch.as_tensor(array)
    # As for device memory, the producer makes the current stream wait for its own.
    array.__dlpack__(stream=torch.cuda.current_stream(tensor.device).cuda_stream or 1)
    return tensor


def permute(array: Array, axes: tuple[int, ...]) -> Array:
    return array.permute(axes) if get_array_kind(array) == "torch" else array.transpose(axes)


def get_element_strides(array: Array) -> tuple[int, ...]:
    if get_array_kind(array) not in ("numpy", "cupy"):
        return (array if hasattr(array, "stride") else to_torch(array)).stride()
    size, strides = array.itemsize, array.strides
    if not array.dtype.isnative or math.gcd(size, *strides) != size:
        raise ValueError(
            f"the array must have aligned elements in native byte order, got dtype {array.dtype} "
            f"with strides {strides}"
        )
    return tuple([step // size for step in strides])


def get_byte_range(array: Array) -> tuple[int, int]:
    """The addresses that a NumPy array or a tensor spans."""
    if isinstance(array, np.ndarray):
        start, strides = array.ctypes.data, array.strides
    elif array.is_contiguous():
        return (start := array.data_ptr()), start + array.nbytes
    else:
        start, strides = array.data_ptr(), tuple(step * array.itemsize for step in array.stride())
    if 0 in array.shape:
        return 0, 0
    extents = [(length - 1) * step for length, step in zip(array.shape, strides, strict=True)]
    backward = sum(extent for extent in extents if extent < 0)
    return start + backward, start + sum(extents) - backward + array.itemsize


def mark_written(arrays: Iterable[Array]) -> None:
    """Tell autograd that a kernel has overwritten these, as torch's own in-place ops do."""
    if torch := sys.modules.get("torch"):
        torch.autograd.graph.increment_version([a for a in arrays if isinstance(a, torch.Tensor)])


def get_device(array: Array) -> str:
    """The device as torch spells it: "cpu", "cuda:0" and so on."""
    kind = get_array_kind(array)
    if kind == "numpy" or (kind == "torch" and array.is_cpu):
        return "cpu"
    if kind == "cupy":
        return f"cuda:{array.device.id}"
    tensor = array if kind == "torch" else to_torch(array)
    return f"cuda:{tensor.get_device()}" if tensor.is_cuda else str(tensor.device)


def disable_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """Disable `torch.inference_mode`, so that cached tensors can later be saved for backward."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.is_inference_mode_enabled():
        return torch.inference_mode(False)
    return contextlib.nullcontext()
