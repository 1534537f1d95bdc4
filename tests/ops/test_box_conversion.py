"""`convert_boxes` against each convention's columns, written out."""

import itertools

import numpy as np
import pytest
import torch

import gpu_prep as gp
from tests.support.backends import assert_same

ROTATED = np.float32(-0.25) - np.float32(np.pi / 2)
ROWS = {
    "openpcdet": [1, 2, 3, 4, 5, 7, 0.25, 8, 9, 10],
    "mmdet3d": [1, 2, -0.5, 4, 5, 7, 0.25, 8, 9, 10],
    "bevfusion": [1, 2, -0.5, 5, 4, 7, ROTATED, 8, 9, 10],
    "centerpoint": [1, 2, 3, 5, 4, 7, 8, 9, ROTATED, 10],
}
PAIRS = list(itertools.product(ROWS, repeat=2))


def make_boxes(convention, column_count):
    """With fewer than 9 columns a box has no velocity, and an eighth column is a class."""
    row = ROWS[convention]
    row = row if column_count >= 9 else [value for value in row if value not in (8, 9)]
    return np.float32([row[:column_count]] * 3)


@pytest.mark.parametrize("column_count", [7, 8, 9, 10])
def test_every_pair_of_conventions(backend, column_count):
    for source, target in PAIRS:
        actual = backend.convert_boxes(make_boxes(source, column_count), source, target)
        assert_same(actual, make_boxes(target, column_count))


def test_other_columns_keep_their_bits_and_a_computed_nan_is_canonical(backend):
    boxes = np.full((1, 9), 0xFFC00123, np.uint32).view(np.float32)
    expected = boxes.copy()
    expected[0, [2, 6]] = np.nan
    assert_same(backend.convert_boxes(boxes, "openpcdet", "bevfusion"), expected)
    assert_same(backend.convert_boxes(boxes, "bevfusion", "bevfusion"), boxes)


def test_the_result_has_the_form_of_the_input(backend):
    boxes, expected = make_boxes("openpcdet", 9), make_boxes("mmdet3d", 9)
    for index in 0, None, slice(0), slice(None, None, 2):
        actual = backend.convert_boxes(np.float64(boxes)[index], "openpcdet", "mmdet3d")
        assert_same(actual, expected[index])
    ragged = backend.convert_boxes([boxes, boxes[:1]], "openpcdet", "mmdet3d")
    assert_same(ragged[1], expected[:1])
    assert not np.shares_memory(gp.convert_boxes(boxes, "mmdet3d", "mmdet3d"), boxes)


@pytest.mark.parametrize("column_count", [7, 10])
def test_the_gradient_is_the_transposed_linear_part(column_count):
    identity = torch.eye(column_count, requires_grad=True)
    for source, target in PAIRS:
        converted = gp.convert_boxes(identity, source, target)
        linear = converted.detach() - gp.convert_boxes(torch.zeros(column_count), source, target)
        torch.testing.assert_close(torch.autograd.grad(converted, identity, identity)[0], linear.T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 6)), "openpcdet", "mmdet3d"), r"7 to 128 columns, got shape \[2, 6\]"),
        ((np.zeros((2, 7)), "kitti", "mmdet3d"), "source must be one of"),
        ((np.zeros((2, 7)), "mmdet3d", None), "target must be one of"),
        (([[0] * 7], "openpcdet", "mmdet3d"), "boxes must be an array"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.convert_boxes(*arguments)
