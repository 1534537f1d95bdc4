"""Matching anchors to ground-truth boxes by the IoU of axis-aligned rectangles."""

from collections.abc import Sequence
from typing import Any

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArraySpec, ArrayT, get_dtype_name
from gpu_prep.core.target_specs import MatchSpec
from gpu_prep.ops import labelled_boxes
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator
from gpu_prep.ops.samples import MAX_COLUMNS

MAX_ANCHORS = 2**26
MAX_ELEMENTS = 2**31 - 1  # of the anchors, and of the result
MAX_THRESHOLDS = 256  # they are kernel parameters, which may take 4 KiB

Thresholds = float | Sequence[float] | ArrayLike


def match_anchors(
    anchors: ArrayT,
    anchor_labels: ArrayLike | Sequence[int],
    boxes: ArrayLike | Sequence[ArrayLike],
    labels: ArrayLike | Sequence[object],
    positive_iou: Thresholds,
    negative_iou: Thresholds,
    rule: str = "openpcdet",
    *,
    min_positive_iou: Thresholds | None = None,
    check: bool = True,
    backend: str | None = None,
) -> ArrayT:
    """Assign each anchor to a box of its label, for a batch and without synchronizing.

    Anchors and boxes are rotated to the nearest axis and compared by the IoU of those rectangles.
    Every anchor that attains a box's highest IoU is positive, whatever the thresholds. A box is
    skipped, and an anchor ignored, if its label is negative or its length or width is not positive.

    Args:
        anchors: [A,7] or wider, shared by all samples.
        anchor_labels: [A]: each anchor's class index from 0.
        boxes: one sample's [K,7] or wider, a list of them, or a padded [B,K,7] array. They may be
            on the host.
        labels: each box's class index from 0, in the structure of `boxes`.
        positive_iou: an anchor takes its best box at this IoU or more. Each threshold is one
            number, or a list with one number per label.
        negative_iou: an anchor whose best IoU is below this is background.
        rule: which box an anchor takes when it attains a box's highest IoU. With "openpcdet" it
            takes its own best box. With "mmdet" it takes the last box whose highest IoU it attains.
        min_positive_iou: for "mmdet": a box whose highest IoU is below this makes no anchor
            positive. The default is 0.
        check: raise for a non-finite row, or a label that has no thresholds, in host arrays.
            Without it, and on a GPU, such a box is skipped and such an anchor is ignored.
        backend: "cpu" or "triton". By default, the one for the anchors' device.

    Returns:
        int32 [B,A]: the index of each anchor's box, -1 for background, or -2 to ignore the anchor.
    """
    if not hasattr(anchors, "shape"):
        raise TypeError(f"anchors must be an array, got {type(anchors).__name__}")
    boxes, labels = labelled_boxes.list_samples(boxes, labels)
    mmdet_rule = checks.validate_choice("rule", rule, ("openpcdet", "mmdet")) == "mmdet"
    if min_positive_iou is not None and not mmdet_rule:
        raise ValueError(f"min_positive_iou={min_positive_iou} requires rule='mmdet', got {rule!r}")
    spec = _create_spec(
        mmdet_rule,
        positive_iou=positive_iou,
        negative_iou=negative_iou,
        min_positive_iou=0.0 if min_positive_iou is None else min_positive_iou,
    )
    return _match_anchors(
        backend,
        anchors=anchors,
        anchor_labels=anchor_labels,
        boxes=boxes,
        labels=labels,
        spec=spec,
        check=bool(check),
    )


def _create_spec(mmdet_rule: bool, **thresholds: Any) -> MatchSpec:
    """Validate the thresholds, and repeat each single number to the length of the lists."""
    lengths, columns = {}, []
    for name, value in thresholds.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, (list, tuple)):
            lengths[name] = checks.validate_int(f"len({name})", len(value), 1, MAX_THRESHOLDS)
        else:
            value = [value]
        columns.append(checks.validate_floats(name, value, None))
    length = max([1, *lengths.values()])
    if any(other != length for other in lengths.values()):
        raise ValueError(f"the lists of thresholds must have equal lengths, got {lengths}")
    positive, negative, minimum = (column * (length // len(column)) for column in columns)
    for label in range(length):
        if not (0 < negative[label] <= positive[label] <= 1 and 0 <= minimum[label] <= 1):
            raise ValueError(
                "the thresholds must satisfy 0 < negative_iou <= positive_iou <= 1 and "
                f"0 <= min_positive_iou <= 1, got negative_iou={negative[label]}, positive_iou="
                f"{positive[label]} and min_positive_iou={minimum[label]} for label {label}"
            )
    return MatchSpec(
        positive, negative, minimum, length if lengths else checks.INT32_MAX, mmdet_rule
    )


def _describe_output(anchors: Array, anchor_labels: Array, batch_size: int) -> ArraySpec:
    shape = tuple(anchors.shape)
    if len(shape) != 2 or not 7 <= shape[1] <= MAX_COLUMNS:
        raise ValueError(
            f"anchors must be [A, C] with C from 7 to {MAX_COLUMNS}, got {list(shape)}"
        )
    labelled_boxes.validate_rows("anchors", anchors, "anchor_labels", anchor_labels, shape[:1])
    if shape[0] > MAX_ANCHORS or shape[0] * max(shape[1], batch_size) > MAX_ELEMENTS:
        raise ValueError(
            f"anchors may have at most {MAX_ANCHORS} rows, and it and the result at most "
            f"{MAX_ELEMENTS} elements; got {list(shape)} for {batch_size} samples"
        )
    return ArraySpec((batch_size, shape[0]), "int32")


def _infer_output(
    anchors: Array, anchor_labels: Array, boxes: list[Array], labels: list[Array]
) -> ArraySpec:
    batch_size = labelled_boxes.infer_padded_shape(boxes, labels)[0]
    return _describe_output(anchors, anchor_labels, batch_size)


@define_operator(_infer_output, inputs=["anchors"])
def _match_anchors(
    ctx: BackendContext,
    anchors: Array,
    anchor_labels: Array,
    boxes: list[Array],
    labels: list[Array],
    spec: MatchSpec,
    check: bool,
) -> Array:
    anchor_labels, *labels = map(labelled_boxes.to_array, (anchor_labels, *labels))
    arguments = anchors, anchor_labels, boxes, labels, spec, check
    if labelled_boxes.is_replayable(boxes, anchor_labels, *labels):
        return ctx.run_cached(_launch_matching, *arguments)[0]
    return _launch_matching(ctx, *arguments)[0]


def _launch_matching(
    ctx: BackendContext,
    anchors: Array,
    anchor_labels: Array,
    boxes: list[Array],
    labels: list[Array],
    spec: MatchSpec,
    check: bool,
) -> list[Array]:
    shape = labelled_boxes.infer_padded_shape(boxes, labels)
    output = _describe_output(anchors, anchor_labels, shape[0])
    anchors = ctx.to_contiguous(anchors, "float32")
    dtype = "int32" if get_dtype_name(anchor_labels) == "int32" else "int64"
    anchor_labels = labelled_boxes.to_dense(ctx, "anchor_labels", anchor_labels, dtype)
    padded_boxes, padded_labels = labelled_boxes.pad_batch(ctx, boxes, labels, shape)
    if check:
        bound = spec.label_count, "the number of thresholds"
        labelled_boxes.validate_values("anchors", anchors, "anchor_labels", anchor_labels, *bound)
        labelled_boxes.validate_values("boxes", padded_boxes, "labels", padded_labels, *bound)
    padded_boxes = ctx.copy_to_device("boxes", padded_boxes)
    padded_labels = ctx.copy_to_device("labels", padded_labels)
    matches = ctx.allocate(output.shape, output.dtype)
    ctx.get_kernels("anchor_matching").match_anchors(
        anchors, anchor_labels, padded_boxes, padded_labels, spec, matches
    )
    return [matches]
