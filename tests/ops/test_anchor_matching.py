import tracemalloc

import numpy as np
import pytest

import gpu_prep as gp
from gpu_prep.core.threads import limit_threads
from tests.support import target_oracle
from tests.support.backends import assert_same
from tests.support.target_oracle import create_random_boxes

RULES = "openpcdet", "mmdet"
SIZES = [[4, 2, 2], [1, 0.5, 2]]


def create_cars(*positions):
    return np.float32([[x, 0, 0, 4, 2, 2, 0] for x in positions]).reshape(-1, 7)


def match_one_class(backend, anchors, boxes, *arguments, **options):
    anchor_labels, labels = np.zeros(len(anchors), np.int32), np.zeros(len(boxes), np.int64)
    return backend.match_anchors(
        anchors, anchor_labels, boxes, labels, *arguments, **options
    ).tolist()


def create_grid(extent, cell_size):
    limits = -extent, -extent, -3, extent, extent, 1
    size = cell_size, cell_size, 4
    config = gp.load_config("pointpillars-kitti", point_cloud_range=limits, voxel_size=size)
    return gp.generate_anchors(config, 1, SIZES, [0, 0])


def test_positive_ignored_and_background_anchors(backend):
    anchors, boxes = create_cars(0, 2, 10), create_cars(0.5, 50)
    assert match_one_class(backend, anchors, boxes, 0.6, 0.45) == [[0, -2, -1]]


def test_the_rules_differ_for_the_best_anchor_of_another_box(backend):
    arguments = backend, create_cars(0, 1, 10), create_cars(0.2, 2.5), 0.6, 0.45
    assert match_one_class(*arguments) == [[0, 0, -1]]
    assert match_one_class(*arguments, "mmdet") == [[0, 1, -1]]
    assert match_one_class(*arguments, "mmdet", min_positive_iou=0.5) == [[0, 0, -1]]


def test_ties_and_thresholds_that_are_met_exactly(backend):
    anchors, boxes = create_cars(0, 1, 2), create_cars(0, 0)  # the IoUs are 1, 0.6 and 1/3
    assert match_one_class(backend, anchors, boxes, 0.6, 1 / 3) == [[0, 0, -2]]
    assert match_one_class(backend, anchors, boxes, 0.6, 1 / 3, "mmdet") == [[1, 0, -2]]


def test_a_heading_of_exactly_45_degrees_follows_each_framework(backend):
    anchors, boxes = create_cars(0, 0), create_cars(0)
    anchors[1, 6], boxes[0, 6] = np.pi / 2, np.pi / 4
    assert match_one_class(backend, anchors, boxes, 0.6, 0.45) == [[-1, 0]]
    assert match_one_class(backend, anchors, boxes, 0.6, 0.45, "mmdet") == [[0, -1]]


def test_no_boxes_and_no_anchors(backend):
    assert match_one_class(backend, create_cars(0, 1), create_cars(), 0.6, 0.45) == [[-1, -1]]
    assert match_one_class(backend, create_cars(), create_cars(0), 0.6, 0.45) == [[]]


def test_invalid_rows_are_skipped_or_ignored(backend):
    anchors, boxes = create_cars(np.nan, 0, 0, 0, 0, 9), create_cars(0, np.inf, 0, 0, 0, 0, 0)
    anchors[3, 3], boxes[2, 3:5], boxes[3, 6], boxes[5, 3:5] = 0, (-4, -2), np.nan, 3e38
    anchor_labels, labels = np.int64([0, -1, 2**32, 0, 0, 0]), np.int64([-1, 0, 0, 0, 2**32, 0, 0])
    matches = backend.match_anchors(anchors, anchor_labels, boxes, labels, [0.6], 0.45, check=False)
    assert matches.tolist() == [[-2, -2, -2, -2, 6, -1]]


def create_random_request(seed, extent=5, max_box_count=8):
    """Odd seeds round the boxes to a lattice, which makes many IoUs equal."""
    rng = np.random.default_rng(seed)
    anchors, anchor_labels = create_grid(extent, 1)
    if seed % 3 == 2:
        order = rng.permutation(len(anchors))[:-7]
        anchors, anchor_labels = anchors[order], anchor_labels[order]
    boxes = [create_random_boxes(rng, n, extent, 8) for n in rng.integers(0, max_box_count, 2)]
    labels = [rng.integers(-1, 2, len(sample)) for sample in boxes]
    for sample, sample_labels in zip(boxes, labels, strict=True):
        sample[:, 3:6] = np.float32(SIZES)[sample_labels] * rng.uniform(0.6, 1.4, (len(sample), 3))
        if seed % 2:
            sample[:, :5] = np.ceil(sample[:, :5] * 2) / 2
    rule = RULES[seed // 2 % 2]
    minimum = [0.45, 0.2] if rule == "mmdet" and seed % 5 else None
    return anchors, anchor_labels, boxes, labels, [0.6, 0.5], [0.45, 0.35], rule, minimum


def assert_matches_definition(match, anchors, anchor_labels, boxes, labels, *options):
    actual = match(anchors, anchor_labels, boxes, labels, *options[:3], min_positive_iou=options[3])
    expected = [
        target_oracle.match_anchors(anchors, anchor_labels, *sample, *options)
        for sample in zip(boxes, labels, strict=True)
    ]
    assert_same(actual, np.stack(expected))


def test_the_cpu_matches_the_definition():
    for seed in range(120):
        assert_matches_definition(gp.match_anchors, *create_random_request(seed, 8, 30))


@pytest.mark.triton
@pytest.mark.parametrize("seed", range(4))
def test_triton_matches_the_definition(triton_backend, seed):
    assert_matches_definition(triton_backend.match_anchors, *create_random_request(seed))


@pytest.mark.triton
def test_a_thread_block_with_several_tiles_and_steps(triton_backend, monkeypatch):
    monkeypatch.setattr("gpu_prep.triton_kernels.anchor_matching.MAX_PARTIAL_MAXIMA", 2 * 70)
    anchors, anchor_labels = create_grid(7, 1)
    boxes, labels = create_random_boxes(np.random.default_rng(0), 70, 6), np.full(70, -1)
    labels[[0, 5, 63, 64, 69]] = 0, 1, 0, 0, 1
    options = [0.6, 0.5], [0.45, 0.35], "mmdet", None
    match = triton_backend.match_anchors
    assert_matches_definition(match, anchors, anchor_labels, [boxes], [labels], *options)


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_several_threads_match_the_definition(seed):
    with limit_threads(3):
        assert_matches_definition(gp.match_anchors, *create_random_request(seed, 80, 12))


def test_four_million_anchors_and_two_thousand_boxes_need_no_matrix():
    anchors, anchor_labels = create_grid(500, 1)
    chosen = np.random.default_rng(0).choice(len(anchors), 2000, replace=False)
    gp.match_anchors(anchors[:1], anchor_labels[:1], anchors[:1], [0], 1, 1)  # compiles
    tracemalloc.start()
    matches = gp.match_anchors(anchors, anchor_labels, anchors[chosen], anchor_labels[chosen], 1, 1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(anchors) == 4_000_000
    assert peak_bytes < 2 * matches.nbytes
    assert matches[0, chosen].tolist() == list(range(2000))
    assert np.count_nonzero(matches != -1) == 2000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"anchors": [create_cars(0)]}, "anchors must be an array, got list"),
        ({"anchors": create_cars(0)[None]}, r"anchors must be \[A, C\].*got \[1, 1, 7\]"),
        ({"anchors": create_cars(np.inf)}, r"anchors\[0\] must be finite"),
        ({"anchor_labels": [0, 0]}, r"anchor_labels must have shape \[1\]"),
        ({"anchor_labels": [1]}, r"anchor_labels\[0\] is 1.*thresholds, which is 1"),
        ({"labels": [1]}, r"labels\[0, 0\] is 1"),
        ({"negative_iou": [0.4, 0.4]}, "equal lengths"),
        ({"negative_iou": 0.7}, "got negative_iou=0.7, positive_iou=0.6"),
        ({"positive_iou": 60}, "positive_iou=60"),
        ({"positive_iou": float("nan")}, "positive_iou must be finite"),
        ({"positive_iou": []}, r"len\(positive_iou\)"),
        ({"rule": "second"}, "rule"),
        ({"min_positive_iou": 0.3}, "requires rule='mmdet'"),
        (
            {
                "anchors": np.broadcast_to(create_cars(0), (2**27, 7)),
                "anchor_labels": np.broadcast_to(0, 2**27),
            },
            "at most 67108864 rows",
        ),
    ],
)
def test_bad_input_is_refused(changes, message):
    arguments = {"anchors": create_cars(0), "anchor_labels": [0], "boxes": create_cars(0)}
    arguments |= {"labels": [0], "positive_iou": [0.6], "negative_iou": 0.45}
    with pytest.raises((ValueError, TypeError), match=message):
        gp.match_anchors(**arguments | changes)
