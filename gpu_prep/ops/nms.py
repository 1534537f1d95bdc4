"""`apply_nms`: greedy non-maximum suppression of every sample and class in one call."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArraySpec, ArrayT, get_dtype_name, to_numpy
from gpu_prep.core.overlap_specs import INVALID_COUNT, NmsSpec
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.box_arrays import MAX_BOXES, require_array, validate_box_values, validate_boxes
from gpu_prep.ops.box_conversion import shift_to_centre
from gpu_prep.ops.clouds import MAX_BATCH_CLOUDS
from gpu_prep.ops.operator import create_dynamic_size, define_operator, is_tracing
from gpu_prep.ops.samples import is_z_bottom

METRICS = ("bev", "3d", "axis-aligned", "center-distance")
MAX_SAMPLE_BOXES = 2**22
MAX_CANDIDATES = 2**20  # of a sample, after `max_candidates`
MAX_PADDED_INDICES = 2**26

PerBox = ArrayLike | Sequence[ArrayLike]


class NmsInputs(NamedTuple):
    """The samples' arrays, concatenated and contiguous."""

    boxes: Array
    scores: Array
    labels: Array | None
    starts: list[int]  # each sample's first row, and then the row count


class NmsOutputs(NamedTuple):
    indices: Array
    counts: Array


@overload
def apply_nms(
    boxes: ArrayT,
    scores: PerBox,
    threshold: float,
    labels: PerBox | None = ...,
    metric: str = ...,
    max_candidates: int | None = ...,
    max_output: int | None = ...,
    backend: str | None = ...,
    *,
    z: str = ...,
    min_score: float | None = ...,
    padded: Literal[False] = ...,
) -> ArrayT: ...
@overload
def apply_nms(
    boxes: Sequence[ArrayT],
    scores: PerBox,
    threshold: float,
    labels: PerBox | None = ...,
    metric: str = ...,
    max_candidates: int | None = ...,
    max_output: int | None = ...,
    backend: str | None = ...,
    *,
    z: str = ...,
    min_score: float | None = ...,
    padded: Literal[False] = ...,
) -> list[ArrayT]: ...
@overload
def apply_nms(
    boxes: ArrayT | Sequence[ArrayT],
    scores: PerBox,
    threshold: float,
    labels: PerBox | None = ...,
    metric: str = ...,
    max_candidates: int | None = ...,
    max_output: int | None = ...,
    backend: str | None = ...,
    *,
    z: str = ...,
    min_score: float | None = ...,
    padded: Literal[True],
) -> tuple[ArrayT, ArrayT]: ...
def apply_nms(
    boxes: ArrayT | Sequence[ArrayT],
    scores: PerBox,
    threshold: float,
    labels: PerBox | None = None,
    metric: str = "bev",
    max_candidates: int | None = None,
    max_output: int | None = None,
    backend: str | None = None,
    *,
    z: str = "centre",
    min_score: float | None = None,
    padded: bool = False,
) -> ArrayT | list[ArrayT] | tuple[ArrayT, ArrayT]:
    """Take boxes by descending score, and keep each unless it conflicts with a kept one.

    Equal scores are taken by ascending index. A NaN score or a box that is not finite is refused.

    Args:
        boxes: [N,7] or wider: x, y, z, length, width, height, heading. A batch is a list of such
            arrays, or [B,N,7].
        scores: [N], or one such array per sample.
        threshold: boxes conflict if their IoU is above it. With "center-distance" they conflict
            if their centres are at most this far apart in x and y; it is not squared.
        labels: integers in the shape of `scores`. Only boxes with equal labels conflict.
        metric: "bev" or "3d" as in `compute_box_iou`; "axis-aligned", which is "bev" with every
            heading taken as 0; or "center-distance".
        max_candidates: consider only this many of a sample's highest scores.
        max_output: keep at most this many boxes per sample.
        backend: "cpu" or "triton". By default, the one for the data's device.
        z: "centre" or "bottom": what a box's z is.
        min_score: consider only the boxes with at least this score.
        padded: return fixed shapes and do not synchronize, so that a CUDA graph can capture the
            call. It requires `max_output`. A GPU cannot raise without synchronizing, so there a
            sample that would be refused gets a count of -1 and no indices.

    Returns:
        The int64 indices of the kept boxes by descending score, or for a batch a list of them.
        If `padded`, `(indices, count)`: int64 [max_output] ending in -1 and an int32 scalar, or for
        a batch [B,max_output] and [B].
    """
    spec = _validate_settings(metric, threshold, min_score, max_candidates)
    if is_z_bottom(z) and spec.metric == "3d":
        boxes = shift_to_centre("boxes", boxes, backend)
    arrays = _to_list("boxes", boxes), _to_list("scores", scores), _to_list("labels", labels)
    is_list = isinstance(boxes, (list, tuple))
    if max_output is not None:
        max_output = checks.validate_int("max_output", max_output, 0)
    if padded:
        if max_output is None:
            raise ValueError("padded=True requires max_output, got max_output=None")
        indices, counts = suppress_boxes_padded(backend, *arrays, spec, max_output, is_list)
        return indices, counts
    kept = suppress_boxes(backend, *arrays, spec, max_output, is_tracing())
    return kept if is_list or len(arrays[0][0].shape) == 3 else kept[0]


def _validate_settings(metric: str, threshold: Any, min_score: Any, max_candidates: Any) -> NmsSpec:
    metric = checks.validate_choice("metric", metric, METRICS)
    threshold = checks.validate_float("threshold", threshold)
    if threshold < 0 or (threshold > 1 and metric != "center-distance"):
        expected = "at least 0" if metric == "center-distance" else "between 0 and 1"
        raise ValueError(f"threshold must be {expected} with metric={metric!r}, got {threshold}")
    if min_score is None or min_score == -math.inf:
        min_score = -math.inf
    else:
        min_score = checks.to_float32(checks.validate_float("min_score", min_score))
    if max_candidates is None:
        max_candidates = MAX_SAMPLE_BOXES
    max_candidates = checks.validate_int("max_candidates", max_candidates, 0)
    return NmsSpec(metric, checks.to_float32(threshold), min_score, max_candidates)


def _to_list(name: str, value: Any) -> list[Array]:
    if value is None and name == "labels":
        return []
    arrays = list(value) if isinstance(value, (list, tuple)) else [value]
    checks.validate_int(f"the number of samples in {name}", len(arrays), 1, MAX_BATCH_CLOUDS)
    for array in arrays:
        require_array(name, array)
    return arrays


def _list_sample_sizes(name: str, arrays: Sequence[Array], ndim: int) -> list[int]:
    """Return the samples' row counts. One sample has `ndim` dimensions."""
    shapes = [array.shape for array in arrays]
    if len(shapes) == 1 and len(shapes[0]) == ndim + 1:
        checks.validate_int(f"the number of samples in {name}", shapes[0][0], 1, MAX_BATCH_CLOUDS)
        return [shapes[0][1]] * shapes[0][0]
    for shape in shapes:
        if len(shape) != ndim or shape[1:] != shapes[0][1:]:
            expected = ", ".join(["N", *map(str, shapes[0][1:ndim])])
            raise ValueError(f"a sample of {name} must have shape [{expected}], got {list(shape)}")
    return [shape[0] for shape in shapes]


def _validate_per_box(
    name: str, arrays: list[Array], sizes: list[int], dtypes: tuple[str, ...]
) -> None:
    if (actual := _list_sample_sizes(name, arrays, 1)) != sizes:
        raise ValueError(f"{name} must have one entry per box: sample sizes {sizes}, got {actual}")
    for array in arrays:
        if not get_dtype_name(array).startswith(dtypes) and 0 not in array.shape:
            raise TypeError(
                f"{name} must have a dtype of {dtypes[0]}s, got {get_dtype_name(array)}"
            )


def _concatenate(ctx: BackendContext, arrays: list[Array], dtype: str) -> Array:
    if len(arrays) == 1:
        return ctx.to_contiguous(arrays[0], dtype)
    concatenate = np.concatenate if ctx.backend == "cpu" else sys.modules["torch"].cat
    return concatenate([ctx.to_contiguous(array, dtype) for array in arrays])


def _prepare_inputs(
    ctx: BackendContext, boxes: list[Array], scores: list[Array], labels: list[Array], spec: NmsSpec
) -> NmsInputs:
    for array in boxes:
        validate_boxes("boxes", array)
    sizes = _list_sample_sizes("boxes", boxes, 2)
    starts, max_size = [0, *itertools.accumulate(sizes)], max(sizes)
    if max_size > MAX_SAMPLE_BOXES or starts[-1] > MAX_BOXES:
        raise ValueError(
            f"boxes must have at most {MAX_SAMPLE_BOXES:,} rows per sample and {MAX_BOXES:,} per "
            f"batch, got {max_size:,} and {starts[-1]:,}"
        )
    if min(max_size, spec.max_candidates) > MAX_CANDIDATES:
        raise ValueError(
            f"a sample of {max_size:,} boxes requires max_candidates <= {MAX_CANDIDATES:,}"
        )
    _validate_per_box("scores", scores, sizes, ("float", "bfloat"))
    joined_labels = None
    if labels:
        _validate_per_box("labels", labels, sizes, ("int", "uint"))
        is_int32 = all(get_dtype_name(array) == "int32" for array in labels)
        joined_labels = _concatenate(ctx, labels, "int32" if is_int32 else "int64")
    joined_boxes = _concatenate(ctx, boxes, "float32")
    return NmsInputs(joined_boxes, _concatenate(ctx, scores, "float32"), joined_labels, starts)


def _count_samples(boxes: list[Array]) -> int:
    return boxes[0].shape[0] if len(boxes) == 1 and boxes[0].ndim == 3 else len(boxes)


def _list_output_starts(boxes: list[Array], spec: NmsSpec, max_output: int | None) -> list[int]:
    """Return the offsets of the samples' indices in a buffer without padding to `max_output`."""
    limit = spec.max_candidates if max_output is None else min(max_output, spec.max_candidates)
    sizes = _list_sample_sizes("boxes", boxes, 2)
    return [0, *itertools.accumulate(min(size, limit) for size in sizes)]


def _launch_suppression(
    ctx: BackendContext,
    boxes: list[Array],
    scores: list[Array],
    labels: list[Array],
    spec: NmsSpec,
    max_output: int | None,
    padded_specs: NmsOutputs | None,
) -> list[Array]:
    inputs = _prepare_inputs(ctx, boxes, scores, labels, spec)
    if padded_specs is None or max_output is None:
        starts = _list_output_starts(boxes, spec, max_output)
        specs = NmsOutputs(ArraySpec(starts[-1:], "int64"), ArraySpec([len(starts) - 1], "int32"))
    else:
        starts, specs = [sample * max_output for sample in range(len(inputs.starts))], padded_specs
    outputs = ctx.allocate_all(specs)
    ctx.get_kernels("nms").suppress_boxes(*inputs, spec, starts, *outputs)
    return outputs


def _run_suppression(ctx: BackendContext, boxes: list[Array], *arguments: Any) -> Sequence[Array]:
    if len(boxes) > 1:  # a concatenation cannot be replayed
        return _launch_suppression(ctx, boxes, *arguments)
    return ctx.run_cached(_launch_suppression, boxes, *arguments)


def _read_counts(
    ctx: BackendContext, boxes: list[Array], scores: list[Array], counts: Array
) -> list[int]:
    """Return `counts` on the host, or raise for the first invalid sample."""
    values = counts.tolist() if counts.ndim else [counts.item()]
    if INVALID_COUNT in values:
        sample = values.index(INVALID_COUNT)
        suffix = f"[{sample}]" if len(values) > 1 else ""
        sample_boxes = boxes[0][sample] if boxes[0].ndim == 3 else boxes[sample]
        sample_scores = scores[0][sample] if scores[0].ndim == 2 else scores[sample]
        validate_box_values(f"boxes{suffix}", ctx.to_contiguous(sample_boxes, "float32"))
        index = np.isnan(to_numpy(ctx.to_contiguous(sample_scores, "float32"))).argmax()
        raise ValueError(f"scores must not be NaN, got scores{suffix}[{index}] = nan")
    return values


def _infer_indices(boxes: list[Array]) -> list[ArraySpec]:
    return [ArraySpec((create_dynamic_size(),), "int64") for _ in range(_count_samples(boxes))]


@define_operator(_infer_indices, inputs=["boxes", "scores", "labels"])
def suppress_boxes(
    ctx: BackendContext,
    boxes: list[Array],
    scores: list[Array],
    labels: list[Array],
    spec: NmsSpec,
    max_output: int | None,
    copy: bool,
) -> list[Array]:
    """Return each sample's kept indices. They are views of one buffer unless `copy` is set."""
    if ctx.is_capturing():
        raise ValueError("under graph capture apply_nms requires padded=True, got padded=False")
    indices, counts = _run_suppression(ctx, boxes, scores, labels, spec, max_output, None)
    starts = _list_output_starts(boxes, spec, max_output)
    lengths = _read_counts(ctx, boxes, scores, counts)
    kept = [indices[starts[b] : starts[b] + length] for b, length in enumerate(lengths)]
    return [array + 0 for array in kept] if copy else kept


def _infer_padded_indices(boxes: list[Array], max_output: int, is_list: bool) -> NmsOutputs:
    batch_shape = (_count_samples(boxes),) if is_list or boxes[0].ndim == 3 else ()
    indices = ArraySpec((*batch_shape, max_output), "int64")
    return NmsOutputs(indices, ArraySpec(batch_shape, "int32"))


@define_operator(_infer_padded_indices, inputs=["boxes", "scores", "labels"])
def suppress_boxes_padded(
    ctx: BackendContext,
    boxes: list[Array],
    scores: list[Array],
    labels: list[Array],
    spec: NmsSpec,
    max_output: int,
    is_list: bool,
) -> NmsOutputs:
    if (index_count := _count_samples(boxes) * max_output) > MAX_PADDED_INDICES:
        raise ValueError(
            f"max_output times the batch size must be at most {MAX_PADDED_INDICES:,} with "
            f"padded=True, got {index_count:,}"
        )
    specs = _infer_padded_indices(boxes, max_output, is_list)
    indices, counts = _run_suppression(ctx, boxes, scores, labels, spec, max_output, specs)
    if ctx.device == "cpu":
        _read_counts(ctx, boxes, scores, counts)
    return NmsOutputs(indices, counts)
