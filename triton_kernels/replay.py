"""Record a call's allocations and launches once for each shape, and replay them.

Validating a request and working out its launch arguments costs the host several times as long as
the kernels run. Both depend only on the arguments' shapes, strides, dtypes and alignments. So the
second call with the same ones is recorded, and later calls only allocate, substitute the new
addresses and launch. A call that does anything else with a tensor, such as copying it, reading it
or using one that is not an argument, is never replayed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpu_prep.core.internals import get_private_api
from gpu_prep.triton_kernels.launch import INTERPRETED, RECORDED_LAUNCHES, cdiv
from gpu_prep.triton_kernels.workspace import CHUNK_POINTS

MAX_RECORDINGS = 512
SCRATCH_ALIGNMENT = 512  # bytes, as torch's allocator gives

_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_VIEWS = {"__getitem__", "contiguous", "detach", "permute", "reshape", "swapaxes", "to", "view"}
_QUERIES = {"__get__", "__len__", "data_ptr", "element_size", "get_device", "numel", "stride"}
_QUERIES |= {"dim", "is_contiguous", "is_floating_point", "size"}

_NOT_REPLAYABLE, _SEEN_ONCE = "not replayable", "seen once"
_recordings: dict[tuple[Any, ...], Any] = {}  # the oldest first


class _Launch(NamedTuple):
    run: Callable[..., None]
    grid: tuple[int, ...]
    values: list[Any]  # the launcher's arguments after the stream
    patches: list[tuple[int, int, int]]  # an index into `values`, one into the bases, and an offset


class _Recording(NamedTuple):
    """The bases are the addresses of the inputs, the outputs and the scratch, and a row count."""

    outputs: list[tuple[torch.Size, tuple[int, ...], torch.dtype] | None]
    scratch_bytes: int
    launches: list[_Launch]


def run_cached(
    function: Callable[..., Sequence[Any]],
    ctx: Any,
    arguments: Sequence[Any],
    device: torch.device,
    row_parameters: Sequence[str],
) -> Sequence[Any]:
    """See `BackendContext.run_cached`."""
    parts: list[Any] = [function, device.index]
    inputs, addresses = [], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            inputs.append(argument)
            parts.append(Tensor)
        elif type(argument) is list:
            inputs += argument
            # Kernels address the clouds of a batch by their offsets from the first.
            parts.append(tuple([t.data_ptr() - argument[0].data_ptr() for t in argument[1:]]))
            row_parameters = row_parameters if len(argument) == 1 else ()
        else:
            parts.append(getattr(argument, "json", argument))
    first_shape_index = len(parts)
    for tensor in inputs:
        addresses.append(address := tensor.data_ptr())
        parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address & 15
    shape = parts[first_shape_index]
    if row_parameters and shape:
        parts[first_shape_index] = cdiv(shape[0], CHUNK_POINTS), None, *shape[1:]
    key = tuple(parts)

    recording = _recordings.get(key)
    if type(recording) is _Recording:
        return _replay(recording, addresses, shape[0] if shape else 0, device)
    if recording is _SEEN_ONCE and len(set(map(id, inputs))) == len(inputs):
        outputs, _recordings[key] = _record(function, ctx, arguments, inputs, row_parameters)
        return outputs
    if recording is None and not INTERPRETED and all(tensor.is_cuda for tensor in inputs):
        _recordings[key] = _SEEN_ONCE
        if len(_recordings) > MAX_RECORDINGS:
            for oldest in list(_recordings)[: MAX_RECORDINGS // 4]:
                _recordings.pop(oldest, None)
    return function(ctx, *arguments)


def clear_recordings() -> None:
    """Call this after changing `TUNING`."""
    _recordings.clear()


def _replay(
    recording: _Recording, bases: list[int], row_count: int, device: torch.device
) -> list[Any]:
    outputs: list[Any] = []
    for output in recording.outputs:
        if output is None:
            outputs.append(None)
        else:
            tensor = torch.empty_strided(output[0], output[1], dtype=output[2], device=device)
            outputs.append(tensor)
            bases.append(tensor.data_ptr())
    if recording.scratch_bytes:
        scratch = torch.empty(recording.scratch_bytes, dtype=torch.uint8, device=device)
        bases.append(scratch.data_ptr())
    bases.append(row_count)
    stream = get_private_api("stream handle")(device.index)
    for run, grid, template, patches in recording.launches:
        values = template.copy()
        for index, base, offset in patches:
            values[index] = bases[base] + offset
        run(*grid, stream, *values)
    return outputs


class _TensorTracker(TorchFunctionMode):
    """Find the input or the allocation that each tensor is a view of."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        # By id. Each entry holds its tensor, so that no other can get the same id.
        self.roots = {id(tensor): (tensor, tensor) for tensor in inputs}
        self.allocations: list[Tensor] = []
        self.is_active, self.is_replayable = False, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        self.is_active = True
        if name in _ALLOCATIONS and result.is_cuda:
            self.allocations.append(result)
            self.roots[id(result)] = result, result
        elif name in _VIEWS and id(args[0]) in self.roots and _is_view(result, args[0]):
            self.roots[id(result)] = result, self.roots[id(args[0])][1]
        elif name not in _QUERIES or isinstance(result, Tensor):
            self.is_replayable = False
        return result


def _is_view(view: Tensor, source: Tensor) -> bool:
    return view.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _record(
    function: Callable[..., Sequence[Any]],
    ctx: Any,
    arguments: Sequence[Any],
    inputs: list[Tensor],
    row_parameters: Sequence[str],
) -> tuple[Sequence[Any], _Recording | str]:
    recorded: list[Any] = []
    token = RECORDED_LAUNCHES.set(recorded)
    try:
        with _TensorTracker(inputs) as tracker:
            outputs = function(ctx, *arguments)
    finally:
        RECORDED_LAUNCHES.reset(token)
    if not (tracker.is_active and tracker.is_replayable):
        return outputs, _NOT_REPLAYABLE

    # By the id of an input or an allocation: its base, and its offset from that.
    locations = {id(tensor): (base, 0) for base, tensor in enumerate(inputs)}
    for output in outputs:
        if output is not None:
            root = tracker.roots.get(id(output), (None, inputs[0]))[1]
            if id(root) in locations or output.nbytes != root.nbytes:
                return outputs, _NOT_REPLAYABLE
            locations[id(root)] = len(locations), 0
    scratch_base, scratch_bytes = len(locations), 0
    for tensor in tracker.allocations:
        if id(tensor) not in locations:
            locations[id(tensor)] = scratch_base, scratch_bytes
            scratch_bytes += (tensor.nbytes // SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT

    launches = []
    for run, grid, prefix, named_values in recorded:
        values, patches = list(prefix), []
        for name, value in named_values:
            if isinstance(value, Tensor):
                if id(value) not in tracker.roots:
                    return outputs, _NOT_REPLAYABLE
                root = tracker.roots[id(value)][1]
                base, offset = locations[id(root)]
                patches.append((len(values), base, offset + value.data_ptr() - root.data_ptr()))
            elif name in row_parameters:
                patches.append((len(values), -1, 0))
            values.append(None if isinstance(value, Tensor) else value)
        launches.append(_Launch(run, grid, values, patches))
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in outputs]
    return outputs, _Recording(layouts, scratch_bytes, launches)
