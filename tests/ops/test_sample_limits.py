"""Precision and size limits that the ops on points, boxes and sweeps share."""

import tracemalloc

import numpy as np
import pytest

import gpu_prep as gp
from gpu_prep import simulate
from tests.support.backends import assert_same

CLOUD = np.random.default_rng(0).normal(0, 9, (40, 4))
BOX, EYE, CAMERAS = np.array([[0.1, 0, 0, 4, 2, 2, 0]]), np.eye(4), simulate.calibration(cameras=1)
MAP_OFFSET = np.array([0, 4_320_978.61, 0, 0, 0, 0, 0])
TO_MAP = gp.pose_matrix((1, 0, 0, 0), MAP_OFFSET[:3])

POINT_CALLS = {
    "augment": lambda ops, cloud: ops.augment(cloud, EYE),
    "paste": lambda ops, cloud: ops.augment(CLOUD, paste=cloud),
    "merge_sweeps": lambda ops, cloud: ops.merge_sweeps([CLOUD, cloud], [EYE] * 2, [1, 0]),
    "points_in_boxes": lambda ops, cloud: ops.points_in_boxes(cloud, BOX),
    "depth_maps": lambda ops, cloud: ops.depth_maps(cloud, **CAMERAS, stride=64),
    "PointCollate": lambda ops, cloud: gp.PointCollate()([cloud]).points,
}
BOX_CALLS = {
    "augment_boxes": lambda ops, boxes: ops.augment_boxes(boxes, EYE),
    "points_in_boxes": lambda ops, boxes: ops.points_in_boxes(CLOUD, boxes),
    "remove": lambda ops, boxes: ops.augment(CLOUD, remove=boxes),
}


@pytest.mark.parametrize("name", POINT_CALLS)
def test_float64_map_coordinates_are_refused(backend, name):
    with pytest.raises(ValueError, match=r"column 1 of .* 43209.*subtract an origin"):
        POINT_CALLS[name](backend, CLOUD + MAP_OFFSET[:4])


@pytest.mark.parametrize("name", POINT_CALLS)
def test_local_float64_points_with_an_outlier_are_rounded(name):
    cloud = np.vstack([CLOUD, [1e30, np.nan, -np.inf, 65535.123]])
    assert_same(POINT_CALLS[name](gp, cloud), POINT_CALLS[name](gp, np.float32(cloud)))


@pytest.mark.parametrize("name", BOX_CALLS)
def test_float64_boxes_at_map_coordinates_are_refused(backend, name):
    with pytest.raises(ValueError, match="subtract an origin"):
        BOX_CALLS[name](backend, BOX + MAP_OFFSET)


@pytest.mark.parametrize("value", [300 << 16 | 11, 1_532_402_927.65])
def test_one_packed_label_or_epoch_time_is_refused(backend, value):
    with pytest.raises(ValueError, match="column 3 of points"):
        backend.augment(np.vstack([CLOUD, [0, 0, 0, value]]), seed=1)


def test_a_matrix_with_a_map_translation_is_refused(backend):
    for call in (
        lambda: backend.augment(CLOUD, TO_MAP),
        lambda: backend.augment_boxes(BOX, TO_MAP),
        lambda: backend.depth_maps(CLOUD, **CAMERAS | {"camera2lidar": TO_MAP[None]}),
    ):
        with pytest.raises(ValueError, match="translates by more than 16384 m"):
            call()


def repeat_row(rows, count):
    """A view that takes no memory until it is converted."""
    return np.broadcast_to(rows[0], (count, *rows.shape[1:]))


@pytest.mark.parametrize(
    "call",
    [
        *(lambda f=f: f(gp, repeat_row(CLOUD, 2**25 + 1)) for f in POINT_CALLS.values()),
        *(lambda f=f: f(gp, repeat_row(BOX, 2**25)) for f in BOX_CALLS.values()),
        lambda: gp.augment(repeat_row(CLOUD, 2**25), paste=CLOUD),
        lambda: gp.merge_sweeps([repeat_row(CLOUD, 2**25)] * 9, [EYE] * 9, [0] * 9),
        lambda: gp.merge_sweeps(repeat_row(CLOUD[None], 2**20), [EYE], [0]),
        lambda: gp.merge_sweeps([CLOUD], repeat_row(EYE[None], 2**24), [0]),
        lambda: gp.points_in_boxes(repeat_row(CLOUD, 2**25), repeat_row(BOX, 65), all_boxes=True),
        lambda: gp.depth_maps([repeat_row(CLOUD, 2**25)] * 2, **simulate.calibration()),
        lambda: gp.PointCollate()([repeat_row(CLOUD, 2**25)] * 9),
    ],
)
def test_a_request_past_a_limit_is_refused_before_allocating(call):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"limit|between|must have shape"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
