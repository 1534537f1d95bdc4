"""Select a backend, and convert arrays between the caller's kind and the backend's.

The CPU backend works on NumPy arrays and the Triton backend on torch tensors. Conversions share
memory wherever the strides allow it.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from gpu_prep.core import checks, memory, process, streams
from gpu_prep.core.arrays import (
    BFLOAT16,
    Array,
    ArraySpec,
    disable_inference_mode,
    get_array_kind,
    get_device,
    get_dtype_name,
    permute,
    to_numpy,
    to_torch,
)
from gpu_prep.core.internals import get_private_api

BACKENDS = ("cpu", "triton")
MIN_COMPUTE_CAPABILITY = 7, 5
MAX_CACHED_CONSTANTS = 64

_constants: dict[tuple[str, str], Array] = {}  # by key and device, the oldest first
_captured_constants: dict[int, Array] = {}  # a CUDA graph reads these whenever it is replayed


class BackendContext:
    """One call's backend, device and stream: `with BackendContext(backend, arrays) as ctx`.

    Inside the block, the arrays' device and the caller's stream on it are current.
    """

    _scope: Any = None

    def __init__(self, backend: str | None, arrays: Sequence[Array]) -> None:
        location = _get_location(arrays[0])
        for array in arrays[1:]:
            if (other := _get_location(array)) != location:
                locations = f"{' on '.join(location)} and {' on '.join(other)}"
                raise TypeError(
                    f"the arrays must be of one kind and on one device, got {locations}"
                )
        self.kind, self.device = location
        if self.device != "cpu":
            self.backend = _select_gpu_backend(backend, self.device)
        else:
            self.backend = "cpu" if backend is None else _select_backend(backend, "cpu")
        if self.backend == "cpu":
            self.shares_arrays_with_caller = self.kind == "numpy"
        else:
            self._torch_device = _parse_device(self.device)
            self.shares_arrays_with_caller = self.kind == "torch"

    def __enter__(self) -> "BackendContext":
        if self.device == "cpu":
            if not process.is_flushing_subnormals():
                return self
            manager = process.preserve_subnormals()
        elif self.kind == "cupy":
            manager = streams.use_cupy_stream(self._torch_device.index)
        else:
            cuda = sys.modules["torch"].cuda
            if cuda.current_device() == self._torch_device.index:
                return self
            manager = cuda.device(self._torch_device)
        self._scope = contextlib.ExitStack()
        self._scope.enter_context(manager)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._scope is not None:
            self._scope.close()

    def get_kernels(self, module_name: str) -> ModuleType:
        """The backend's module of this name. Both backends' modules have the same signatures."""
        return _import_backend_module(self.backend, module_name)

    def run_cached(
        self,
        function: Callable[..., Sequence[Array]],
        *arguments: Any,
        row_parameters: Sequence[str] = (),
    ) -> Sequence[Array]:
        """`function(self, *arguments)`. On a GPU, its launches are replayed for repeated shapes.

        The function may validate, allocate and launch, and returns the arrays that it allocated,
        or None for some. It must depend on nothing but its arguments: backend arrays, lists of
        them, configs and hashable values. `row_parameters` names the kernel parameters that take
        the first array's length, if nothing else depends on more than its number of chunks.
        """
        if self.device == "cpu":
            return function(self, *arguments)
        replay = _import_backend_module("triton", "replay")
        return replay.run_cached(function, self, arguments, self._torch_device, row_parameters)

    def to_backend_array(self, array: Array) -> Array:
        """`array` in the backend's form, with its own strides and no autograd history."""
        if self.backend == "cpu":
            return to_numpy(array)
        tensor = array if isinstance(array, sys.modules["torch"].Tensor) else to_torch(array)
        return tensor.detach() if tensor.requires_grad else tensor

    def to_caller_array(self, array: Array) -> Array:
        """A result in the caller's kind of array. Callers with other DLPack arrays get torch."""
        if self.shares_arrays_with_caller:
            return array
        if self.kind == "numpy":
            return to_numpy(array)
        torch = sys.modules["torch"]
        if self.kind == "cupy":  # a bare capsule skips the stream ordering, which already holds
            return sys.modules["cupy"].from_dlpack(torch.to_dlpack(array))
        return to_torch(array) if array.dtype is BFLOAT16 else torch.from_numpy(array)

    def record_stream_use(self, *tables: Array) -> list[Array]:
        """`to_backend_array` for long-lived tables, which another stream may write or free."""
        arrays = list(map(self.to_backend_array, tables))
        if self.device == "cpu":
            return arrays
        state, handle = streams.get_tensor_state(arrays[0]), self._get_stream_handle()
        if handle in state.recorded_streams or self.is_capturing():
            return arrays
        cuda = sys.modules["torch"].cuda
        streams.wait_for_write(arrays[0])
        if self.kind == "cupy":
            self._scope.callback(streams.keep_until_read, arrays, cuda.current_stream())
        else:
            stream = cuda.current_stream()
            for array in arrays:
                array.record_stream(stream)
            state.recorded_streams.add(handle)
        return arrays

    def get_derived(self, table: Array, key: Hashable) -> Array | None:
        """What `keep_derived` has kept with a table for the current stream, if anything."""
        cache = None if self.device == "cpu" else streams.get_tensor_state(table).derived
        if not cache:
            return None
        if not self.is_capturing():
            return cache.get((key, self._get_stream_handle()))
        # Capture begins with a synchronization, so a result from any stream is complete.
        results = [result for (other, _), result in cache.items() if other == key]
        return cache.setdefault((key, None), results[0]) if results else None  # never evicted

    def keep_derived(self, table: Array, key: Hashable, result: Array) -> None:
        """Cache a GPU result that depends only on a constant table, until the table is freed."""
        cache = None if self.device == "cpu" else streams.get_tensor_state(table).derived
        if cache is not None and not self.is_capturing():
            for oldest in [entry for entry in cache if entry[1] is not None][:-1]:
                cache.pop(oldest, None)
            cache[key, self._get_stream_handle()] = result

    def _get_stream_handle(self) -> int:
        return get_private_api("stream handle")(self._torch_device.index)

    def copy_to_device(self, name: str, array: Array) -> Array:
        """`to_backend_array` for a small array that may be on the host or on another device."""
        if (device := get_device(array)) != self.device:
            if self.is_capturing():
                raise ValueError(
                    f"under graph capture, {name} must already be on {self.device}, got {device}"
                )
            # A copy from pageable memory is staged at once, so it needs no synchronization.
            array = to_torch(array).to(self.device, non_blocking=isinstance(array, np.ndarray))
        return self.to_backend_array(array)

    def get_constant(self, key: str, create: Callable[[], np.ndarray]) -> Array:
        """A small read-only array on the device, cached by `key`."""
        constant = _constants.get((key, self.device))
        if constant is None:
            with disable_inference_mode():
                constant = create() if self.device == "cpu" else to_torch(create()).to(self.device)
            _constants[key, self.device] = constant
            for oldest in list(_constants)[:-MAX_CACHED_CONSTANTS]:
                _constants.pop(oldest, None)
        if self.is_capturing():
            _captured_constants[id(constant)] = constant
        return self.record_stream_use(constant)[0]

    def to_contiguous(self, array: Array, dtype: str) -> Array:
        """A backend array as C-contiguous `dtype`, copied only if it is not that already."""
        if self.backend == "triton":
            expected = getattr(sys.modules["torch"], dtype)
            return (array if array.dtype is expected else array.to(expected)).contiguous()
        flags = array.flags
        if flags.c_contiguous and flags.aligned and array.dtype == dtype:
            return array
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(array, dtype, order="C")

    def to_index_array(self, array: Array) -> Array:
        """A backend array of integers, contiguous: int32 if it is, or else int64."""
        return self.to_contiguous(array, "int32" if get_dtype_name(array) == "int32" else "int64")

    def allocate(self, shape: Sequence[int], dtype: str, axes: Any = None) -> Array:
        """A new, uninitialised array in the backend's form. The arguments are an `ArraySpec`."""
        if self.backend == "cpu":
            array = memory.empty(shape, dtype)
        else:
            torch = sys.modules["torch"]
            array = torch.empty(shape, dtype=getattr(torch, dtype), device=self._torch_device)
        return array if axes is None else permute(array, axes)

    def allocate_all(self, specs: Iterable[ArraySpec | None]) -> list[Array]:
        """An array for each spec, and None for None."""
        return [None if spec is None else self.allocate(*spec) for spec in specs]

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, which forbids synchronization."""
        return self.device != "cpu" and sys.modules["torch"].cuda.is_current_stream_capturing()


def has_gpu() -> bool:
    """Whether the Triton backend can run on the current CUDA device. This imports torch."""
    import torch

    if not torch.cuda.is_available():
        return False
    try:
        _select_gpu_backend(None, f"cuda:{torch.cuda.current_device()}")
    except ValueError:
        return False
    return True


def is_interpreter_requested() -> bool:
    """Whether the environment asks for Triton's interpreter. This imports nothing."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def to_backend_device(array: np.ndarray, backend: str) -> Array:
    """Host data where `backend` can use it: on the GPU, unless Triton is being interpreted."""
    if backend == "triton" and not is_interpreter_requested():
        import torch

        if torch.cuda.is_available():
            return to_torch(array).cuda()
    _select_backend(backend, "cpu")
    return array


def _get_location(array: Array) -> tuple[str, str]:
    kind = get_array_kind(array)
    if kind == "torch" and array.is_cuda:
        return kind, f"cuda:{array.get_device()}"
    return "torch" if kind == "dlpack" else kind, get_device(array)


def _select_backend(backend: str, device: str) -> str:
    backend = checks.validate_choice("backend", backend, BACKENDS)
    if backend == "cpu" and device != "cpu":
        raise ValueError(f"backend 'cpu' needs host data, but the data is on {device}")
    if backend == "triton":
        if sys.modules.get("triton") is None and importlib.util.find_spec("triton") is None:
            raise ValueError(
                "backend 'triton' needs Triton, which torch's CUDA builds for Linux install. "
                "With any other build: pip install triton"
            )
        if device == "cpu" and not (
            is_interpreter_requested() and _import_backend_module("triton", "launch").INTERPRETED
        ):
            raise ValueError(
                "backend 'triton' needs data on a CUDA device. To run its kernels slowly on the "
                "CPU, set TRITON_INTERPRET=1 before Triton is imported"
            )
    return backend


@functools.lru_cache(maxsize=64)
def _select_gpu_backend(backend: str | None, device: str) -> str:
    if not device.startswith("cuda"):
        raise ValueError(f"the data is on {device}; gpu-prep runs on the CPU and on CUDA devices")
    backend = _select_backend("triton" if backend is None else backend, device)
    import torch

    if torch.version.hip:
        raise ValueError(
            f"backend 'triton' needs an NVIDIA GPU, but torch is built for ROCm "
            f"{torch.version.hip}; move the data to the CPU"
        )
    if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        required, actual = (".".join(map(str, c)) for c in (MIN_COMPUTE_CAPABILITY, capability))
        raise ValueError(
            f"backend 'triton' needs compute capability {required} or later, but {device} has "
            f"{actual}; move the data to the CPU"
        )
    return backend


@functools.cache
def _parse_device(device: str) -> Any:
    return importlib.import_module("torch").device(device)


@functools.cache
def _import_backend_module(backend: str, module_name: str) -> ModuleType:
    package = "cpu" if backend == "cpu" else "triton_kernels"
    with process.guard_initialization():
        return importlib.import_module(f"gpu_prep.{package}.{module_name}")
