import numpy as np
import pytest

import gpu_prep as gp
from tests.support import sample_oracle as oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_points
from tests.support.scenes import (
    make_cloud_around,
    make_random_boxes,
    make_random_matrix,
    property_test,
)

BOX = np.float32([[0, 0, 0, 4, 2, 2, 0]])
TILT = [[1, 0, 0], [0, 0.9998, -0.02], [0, 0.02, 0.9998]]


def test_sides_are_open_the_top_is_closed_and_the_first_box_wins(backend):
    points = make_points(
        (2, 0, 0), (1.99, 0, 1), (0, 1, 0), (0, 0, -1), (0, 1.9, 0), (0, 0, 1.01), np.nan
    )
    boxes = np.float32([*BOX, [0, 0, 0, 4, 2, 2, np.pi / 2]])
    assert backend.points_in_boxes(points, boxes).tolist() == [-1, 0, 1, 0, 1, -1, -1]
    actual = backend.points_in_boxes(points, boxes, 0.01, "bottom")
    assert actual.tolist() == [0, 0, 0, -1, 1, 0, -1]


@property_test
def test_points_in_boxes_equals_the_oracle(backend, seed):
    rng = np.random.default_rng(seed)
    boxes = [make_random_boxes(rng, count, 9) for count in rng.permutation([0, 3, 70])]
    margins, z = rng.choice([0, 0.01, -0.3], 3).tolist(), rng.choice(["centre", "bottom"])
    sizes = rng.permutation([rng.integers(2), 37, 300])
    clouds = [make_cloud_around(rng, *sample) for sample in zip(boxes, sizes, margins, strict=True)]
    actual = backend.points_in_boxes(clouds, boxes, margins, z)
    masks = backend.points_in_boxes(clouds, boxes, margins, z, all_boxes=True)
    for index, mask, *sample in zip(actual, masks, clouds, boxes, margins, strict=True):
        assert_same(index, oracle.points_in_boxes(*sample, z))
        assert_same(mask, oracle.compute_box_masks(*sample, z))


@property_test
def test_augment_boxes_equals_the_oracle(backend, seed):
    rng = np.random.default_rng(seed)
    columns, z = rng.choice([7, 8, 10]), rng.choice(["centre", "bottom"])
    boxes = [make_random_boxes(rng, count, columns) for count in (rng.integers(2), 300)]
    boxes[1][::9, -1] = np.uint32(0xFFC12345).view(np.float32)
    boxes[1][::7, 7:] = np.nan  # as nuScenes' unknown velocities are
    boxes[1][1::50] = 0
    matrices = [make_random_matrix(rng) * np.float32([1, 1, rng.choice([-1, 1]), 1]) for _ in boxes]
    for transformed, *sample in zip(
        backend.augment_boxes(boxes, matrices, z), boxes, matrices, strict=True
    ):
        assert_same(transformed, oracle.augment_boxes(*sample, z))


@pytest.mark.parametrize("z", ["centre", "bottom"])
def test_moved_boxes_hold_the_moved_points(z):
    rng = np.random.default_rng(0)
    boxes, points = make_random_boxes(rng, 30), rng.normal(0, 4, (3000, 4)).astype("f4")
    boxes[:, 6] = rng.uniform(-4, 4, 30)
    before = gp.points_in_boxes(points, boxes, z=z)
    assert (before >= 0).sum() > 50
    for _ in range(20):
        matrix = make_random_matrix(rng) * np.float32([1, 1, rng.choice([-1, 1]), 1])
        transformed = gp.augment(points, matrix), gp.augment_boxes(boxes, matrix, z)
        assert_same(gp.points_in_boxes(*transformed, z=z), before)


def test_a_flip_a_quarter_turn_and_a_scale():
    matrix = [[0, 2, 0, 10], [2, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]]
    transformed = gp.augment_boxes(np.float32([[1, 2, 3, 4, 2, 1, 0.5, 1, 0, 7]]), matrix)
    assert_same(transformed, np.float32([[14, 2, 6, 8, 4, 2, np.pi / 2 - 0.5, 0, 2, 7]]))


def test_stacks_stay_stacks_and_one_argument_serves_all():
    points = np.stack([make_points(0, 9), make_points(9, 1)])
    assert gp.points_in_boxes(points, BOX).tolist() == [[0, -1], [-1, 0]]
    assert gp.points_in_boxes(points, [None, BOX.tolist()]).tolist() == [[-1, -1], [-1, 0]]
    assert gp.points_in_boxes(points[0], []).tolist() == [-1, -1]
    assert_same(gp.augment_boxes(np.stack([BOX] * 3), np.eye(3)), np.stack([BOX] * 3))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (gp.points_in_boxes, (make_points(0), BOX[:, :6]), "7. or wider"),
        (gp.points_in_boxes, (make_points(0), BOX[0]), r"got \[7\]"),
        (
            gp.points_in_boxes,
            ([make_points(0)] * 2, [BOX, BOX * np.nan]),
            r"box 0 .* finite.*sample 1",
        ),
        (gp.points_in_boxes, (make_points(0), BOX + 1e5), "heading within"),
        (gp.points_in_boxes, (make_points(0), [BOX, BOX]), "for 2 samples"),
        (gp.points_in_boxes, (make_points(0), BOX, np.nan), "margin"),
        (gp.points_in_boxes, (make_points(0), BOX, 0, "top"), "z must be"),
        (gp.points_in_boxes, (make_points(0).astype(int), BOX), "floating"),
        (gp.points_in_boxes, (make_points(0).tolist(), BOX), "must be an array"),
        (gp.augment_boxes, (BOX, TILT), "rotation about z"),
        (gp.augment_boxes, (BOX, np.diag([1, 1, 1.01])), "one scale"),
        (gp.augment_boxes, (BOX, [[1, 0.01, 0], [0, 1, 0], [0, 0, 1]]), "made of flips"),
        (gp.augment_boxes, (BOX, np.zeros((4, 4))), "made of flips"),
        (gp.augment_boxes, (BOX, gp.random_matrix(0, shift=1).T), "transposed"),
        (gp.augment_boxes, ([BOX, np.ones((1, 9))], np.eye(4)), "all have 7"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(*arguments)


@pytest.mark.parametrize("scale", [1e-20, 0.05, 1, 30, 1e30])
@pytest.mark.parametrize("offset", [0, 5e6])
def test_a_fine_grid_misses_no_box(scale, offset):
    """The CPU's grid gets its full resolution, wraps around, and saturates."""
    rng = np.random.default_rng(0)
    boxes = make_random_boxes(rng, 40)
    boxes[:, :3] *= 10
    boxes[0, 3:5] = 400, 0.2
    boxes[:, :6] *= scale
    boxes[:, 0] += offset * scale
    cloud = make_cloud_around(rng, boxes, 3000)
    masks = oracle.compute_box_masks(cloud, boxes)
    assert masks.sum() > 100
    large_cloud = np.vstack([cloud, np.zeros((600_000, 4), np.float32)])
    assert_same(gp.points_in_boxes(large_cloud, boxes)[:3000], oracle.points_in_boxes(cloud, boxes))
    assert_same(gp.points_in_boxes(cloud, boxes, all_boxes=True), masks)


def test_overlapping_boxes_each_get_their_points(backend):
    points, boxes = (
        make_points(*np.linspace(-1.8, 2.7, 10)),
        np.float32([*BOX, [1, 0, 0, 4, 2, 2, 0]]),
    )
    points[:, 1:3] = 0
    assert backend.points_in_boxes(points, boxes, all_boxes=True).sum(1).tolist() == [8, 8]


def test_a_row_of_zeros_is_padding(backend):
    boxes = np.zeros((2, 3, 8), np.float32)
    boxes[0, 0] = *BOX[0], 2
    result = backend.augment_boxes(boxes, gp.random_matrix(0, shift=1))
    assert result[0, 0].all()
    assert_same(result.reshape(-1, 8)[1:], boxes.reshape(-1, 8)[1:])
    assert backend.points_in_boxes(np.zeros((1, 4), "f4"), boxes[1], 0.5).tolist() == [-1]


@pytest.mark.parametrize("labels", [[[2, 17], [0, 4]], [[0.9, 3], [0.5, 1]], [[1, 0], [2, 0]]])
def test_labels_in_the_velocity_columns_are_refused_or_copied(backend, labels):
    boxes, flip = np.float32(np.hstack([[*BOX, *BOX], labels])), np.diag([-1, -1, 1])
    with pytest.raises(ValueError, match="velocity=False"):
        backend.augment_boxes(boxes, flip)
    assert_same(backend.augment_boxes(boxes, flip, velocity=False)[:, 7:], boxes[:, 7:])
    assert (backend.augment_boxes(boxes, flip, velocity=True)[:, 7:] == -boxes[:, 7:]).all()


@pytest.mark.parametrize("empty", [[[], []], [np.array([])] * 2, np.zeros((2, 0, 7)), [None, []]])
def test_a_batch_with_no_box(backend, empty):
    clouds = [make_points(0), make_points(1, 2)]
    assert [index.tolist() for index in backend.points_in_boxes(clouds, empty)] == [[-1], [-1, -1]]
    assert list(map(len, backend.augment(clouds, remove=empty))) == [1, 2]
    if empty[0] is not None:
        assert [rows.shape for rows in gp.augment_boxes(empty, np.eye(4))] == [(0, 7)] * 2
    assert [rows.shape for rows in gp.augment_boxes([[], BOX], np.eye(4))] == [(0, 7), (1, 7)]
