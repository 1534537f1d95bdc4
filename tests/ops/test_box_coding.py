"""The anchor grid, the residual coder, and decoding a centre head."""

import math

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep.core.arrays import get_array_kind, to_numpy
from tests.support.target_oracle import create_random_boxes

CONFIG = gp.load_config(
    "pointpillars-kitti", point_cloud_range=(0, -4, -3, 12, 4, 1), voxel_size=(0.5, 0.25, 4)
)
SIZES = [[4, 2, 1.5], [1, 0.5, 2]]
RNG = np.random.default_rng(0)
BOXES, ANCHORS = (
    create_random_boxes(RNG, 10, 50, 9).reshape(2, 5, 9),
    create_random_boxes(RNG, 5, 50, 9),
)
HEATMAP, VALUES = (
    RNG.normal(size=(2, 3, 8, 6)).astype("f4"),
    RNG.normal(size=(2, 10, 8, 6)).astype("f4"),
)


def test_anchors_are_ordered_by_row_column_size_and_heading():
    boxes, labels = gp.generate_anchors(CONFIG, 4, SIZES, [-1, 0.5])
    assert (boxes.dtype, labels.dtype) == (np.float32, np.int32)
    assert labels.tolist() == [0, 0, 1, 1] * 48
    expected = [5, -2.5, 0.5, 1, 0.5, 2, math.pi / 2]
    assert boxes.reshape(8, 6, 2, 2, 7)[1, 2, 1, 1] == pytest.approx(expected)


def test_anchors_at_the_endpoints_with_bottom_heights_and_labels():
    options = {"labels": [3, 3], "placement": "endpoints", "z": "bottom"}
    boxes, labels = gp.generate_anchors(CONFIG, 4, np.array(SIZES), [-1, 0.5], [0], **options)
    assert boxes[[0, -1], :3].tolist() == [[0, -4, -0.25], [12, 4, 1.5]]
    assert labels.tolist() == [3] * 96


def test_the_residuals_of_a_known_box():
    box, anchor = np.float32([6, 12, 1, 6, 4, 1, 1]), np.float32([1, 2, 0, 3, 4, 2, 0])
    sizes = [math.log(2), 0, math.log(0.5)]
    assert gp.encode_box_residuals(box, anchor) == pytest.approx([1, 2, 0.5, *sizes, 1])
    residuals = gp.encode_box_residuals(box, anchor, heading="cos-sin", z="bottom")
    assert residuals == pytest.approx([1, 2, 0.25, *sizes, math.cos(1) - 1, math.sin(1)])
    assert np.isfinite(gp.encode_box_residuals(0 * box, anchor)).all()


@pytest.mark.parametrize("heading", ["difference", "cos-sin"])
@pytest.mark.parametrize("z", ["centre", "bottom"])
def test_decoding_inverts_encoding(heading, z):
    residuals = gp.encode_box_residuals(BOXES, ANCHORS, heading=heading, z=z)
    error = gp.decode_box_residuals(residuals, ANCHORS, heading=heading, z=z) - BOXES
    if heading == "cos-sin":
        error[..., 6] = np.sin(error[..., 6] / 2)
    assert abs(error).max() < 2e-5


@pytest.mark.parametrize("z", ["centre", "bottom"])
def test_decoding_inverts_the_centre_targets(z):
    boxes = np.float32([[7.3, -2.2, -1, 4, 2, 1.5, 2.5, 1, -2], [1.1, 3.9, 0, 1, 0.5, 2, -1, 0, 3]])
    heatmap, cells, values = gp.build_center_targets(boxes, [0, 2], CONFIG, 3, 4, z=z)
    dense = np.zeros((1, 10, 48), np.float32)
    dense[0][:, cells[0]] = values[0].T
    detections = gp.decode_center_boxes(heatmap, dense.reshape(1, 10, 8, 6), CONFIG, 4, 2, z=z)
    assert (detections.labels.tolist(), detections.scores.tolist()) == ([[0, 2]], [[1, 1]])
    np.testing.assert_allclose(detections.boxes[0], boxes, atol=1e-5)


def test_equal_scores_are_taken_by_ascending_index():
    heatmap = np.round(HEATMAP)  # it has both zeros
    boxes, scores, labels = gp.decode_center_boxes(heatmap, 0 * VALUES[:, :8], CONFIG, 4, 1000)
    order = np.argsort(-heatmap.reshape(2, -1), kind="stable")
    np.testing.assert_array_equal(labels * 48 + (boxes[..., 1] + 4) * 6 + boxes[..., 0] / 2, order)
    np.testing.assert_array_equal(scores, np.take_along_axis(heatmap.reshape(2, -1), order, 1))


def call_each_function(boxes, anchors, heatmap, values):
    residuals = gp.encode_box_residuals(boxes, anchors)
    decoded = gp.decode_box_residuals(residuals, anchors)
    return residuals, decoded, *gp.decode_center_boxes(heatmap, values, CONFIG, 4, 5)


@pytest.mark.parametrize("kind", ["torch", "compiled", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_kinds_of_array_and_compilation(kind):
    inputs, function = (BOXES, ANCHORS, HEATMAP, VALUES), call_each_function
    expected = function(*inputs)
    if kind == "cupy":
        inputs = map(pytest.importorskip("cupy").asarray, inputs)
    else:
        inputs = (
            torch.tensor(x, device="cuda" if torch.cuda.is_available() else "cpu") for x in inputs
        )
    if kind == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    for actual, reference in zip(function(*inputs), expected, strict=True):
        assert get_array_kind(reference) == "numpy"
        assert get_array_kind(actual) == kind.replace("compiled", "torch")
        np.testing.assert_allclose(to_numpy(actual), reference, rtol=1e-5, atol=1e-5)


def test_gradients():
    inputs = [
        torch.tensor(x[:2], dtype=torch.float64, requires_grad=True) for x in (BOXES[0], ANCHORS)
    ]
    assert torch.autograd.gradcheck(gp.encode_box_residuals, inputs)
    assert torch.autograd.gradcheck(gp.decode_box_residuals, inputs, fast_mode=True)
    heatmap, values = (torch.tensor(x, requires_grad=True) for x in (HEATMAP, VALUES))
    boxes, scores, _ = gp.decode_center_boxes(heatmap, values, CONFIG, 4, 5)
    (boxes[..., 2].sum() + scores.sum()).backward()
    assert heatmap.grad.sum() == values.grad[:, 2].sum() == 10


def test_half_precision_outputs_are_decoded_in_float32():
    values = torch.zeros(2, 8, 8, 6, dtype=torch.bfloat16)
    detections = gp.decode_center_boxes(torch.tensor(HEATMAP).half(), values, CONFIG, 4)
    assert detections.boxes.dtype == detections.scores.dtype == torch.float32
    boxes = gp.decode_box_residuals(torch.zeros(5, 9).half(), torch.tensor(ANCHORS))
    np.testing.assert_array_equal(boxes, ANCHORS)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (gp.generate_anchors, (CONFIG, 4, [4, 2, 1], [0]), "each row of sizes must be a list"),
        (gp.generate_anchors, (CONFIG, 4, [[4, 0, 1]], [0]), "sizes must be positive"),
        (gp.generate_anchors, (CONFIG, 4, SIZES, [0]), "z_positions must have 2"),
        (gp.generate_anchors, (CONFIG, 4, SIZES, [0, 0], []), "0 headings"),
        (gp.generate_anchors, (CONFIG, 1, SIZES, [0, 0], [0] * 50_000), "the anchor count"),
        (gp.encode_box_residuals, (BOXES[..., :7], ANCHORS), r"9 columns.*got shape \[2, 5, 7\]"),
        (gp.encode_box_residuals, (BOXES, ANCHORS[:4]), "broadcast"),
        (gp.encode_box_residuals, (BOXES.tolist(), ANCHORS), "boxes must be an array"),
        (gp.decode_box_residuals, (BOXES, ANCHORS[:, :6]), "anchors must have 7"),
        (gp.decode_box_residuals, (BOXES, torch.tensor(ANCHORS)), "numpy.* torch"),
        (gp.decode_center_boxes, (HEATMAP, VALUES, CONFIG, 2), r"\[B, classes, 16, 12\].*stride=2"),
        (gp.decode_center_boxes, (HEATMAP, VALUES[:, :9], CONFIG, 4), "values must be"),
        (gp.decode_center_boxes, (HEATMAP.astype(int), VALUES, CONFIG, 4), "floating-point"),
    ],
)
def test_bad_input_is_refused(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(*arguments)
