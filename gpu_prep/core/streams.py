"""CUDA stream ordering between CuPy and torch, and for tensors that outlive a call.

One rule covers CuPy: whatever reads or writes an array does so on that array's device and on
CuPy's current stream of that device. The functions here import torch only when they are called.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

# torch caches freed memory for each stream separately, so the caches are emptied after this many.
MAX_FOREIGN_STREAMS = 32

_foreign_streams: set[int] = set()
# By stream handle and tensor id: an event, and tensors that kernels before it may still read.
_pending_reads: dict[tuple[int, int], tuple[Any, Sequence[Any]]] = {}


class TensorState:
    """What is known about a long-lived, read-only CUDA tensor, such as a plan's table."""

    def __init__(self, reference: Any) -> None:
        self.reference = reference  # a weak reference, whose callback deletes this state
        self.written_event: Any = None  # None if the host has synchronized since it was written
        self.recorded_streams: set[int] = set()
        # What kernel launchers have computed from the tensor. It is None unless the tensor is
        # known to be constant: a CUDA graph rewrites the tensors that it produced.
        self.derived: dict[Any, Any] | None = None


_states: dict[int, TensorState] = {}


def get_tensor_state(tensor: Any) -> TensorState:
    key = id(tensor)
    state = _states.get(key)
    if state is None:
        # The callback runs no Python code, so it cannot swallow a KeyboardInterrupt.
        reference = weakref.ref(tensor, functools.partial(_states.pop, key))
        state = _states.setdefault(key, TensorState(reference))
    return state


def mark_constant(tensor: Any) -> None:
    """Allow results to be cached with a tensor that will never be written again."""
    get_tensor_state(tensor).derived = {}


def record_write(tensor: Any) -> None:
    """Note that work queued on the current stream writes `tensor`."""
    event = sys.modules["torch"].cuda.Event()
    event.record()
    get_tensor_state(tensor).written_event = event


def wait_for_write(tensor: Any) -> None:
    """Make the current stream of the tensor's device wait for what `record_write` noted."""
    state = _states.get(id(tensor))
    if state is not None and state.written_event is not None:
        sys.modules["torch"].cuda.current_stream(tensor.device).wait_event(state.written_event)


def keep_until_read(tensors: Sequence[Any], stream: Any) -> None:
    """Hold references to `tensors` until the work now queued on a CuPy stream has finished.

    `Tensor.record_stream` would use the stream when the tensor is freed, and CuPy may have
    destroyed it by then. An event stays valid after its stream is destroyed.
    """
    key = stream.cuda_stream, id(tensors[0])
    if key not in _pending_reads and len(_pending_reads) > 1:
        for other, (event, _) in _pending_reads.copy().items():
            if event.query():
                _pending_reads.pop(other, None)
    _pending_reads[key] = stream.record_event(), tensors


@contextlib.contextmanager
def use_cupy_stream(device_index: int) -> Iterator[Any]:
    """Make a device current in both libraries, and CuPy's stream on it torch's current stream."""
    import torch

    cupy = sys.modules["cupy"]
    with torch.cuda.device(device_index), cupy.cuda.Device(device_index):
        handle = cupy.cuda.get_current_stream().ptr
        stream = torch.cuda.current_stream()
        if handle == stream.cuda_stream:
            yield stream
            return
        was_capturing = torch.cuda.is_current_stream_capturing()
        stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            if was_capturing or torch.cuda.is_current_stream_capturing():
                raise ValueError(
                    "CuPy's graph capture cannot keep the op's memory alive; capture with "
                    "torch.cuda.graph, and make its stream CuPy's current one"
                )
            _foreign_streams.add(handle)
            if len(_foreign_streams) > MAX_FOREIGN_STREAMS:
                _foreign_streams.clear()
                torch.cuda.empty_cache()
            yield stream
