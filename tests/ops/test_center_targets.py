import numpy as np
import pytest
import torch

import gpu_prep as gp
from tests.support import target_oracle
from tests.support.backends import assert_same
from tests.support.target_oracle import create_random_boxes


def create_config(x_range=(-8, 8), y_range=(-8, 8), size=(0.4, 0.4)):
    limits = x_range[0], y_range[0], -3, x_range[1], y_range[1], 1
    return gp.load_config("pointpillars-kitti", point_cloud_range=limits, voxel_size=(*size, 4))


SMALL = create_config((0, 8), (-2, 2))
PEDESTRIAN = np.float32([[7.7, -1.1, 0, 0.7, 0.7, 1.7, 0]])
ZERO = np.int64([0])


def test_a_gaussian_at_the_border_does_not_wrap_around(backend):
    heatmap, cells, values = backend.build_center_targets(PEDESTRIAN, ZERO, SMALL, 1, 1)
    assert heatmap.shape == (1, 1, 10, 20)
    assert heatmap[0, 0, 2, 19] == 1
    assert heatmap[0, 0, 2, 18] == pytest.approx(0.486752, abs=1e-6)
    assert np.count_nonzero(heatmap) == 15
    assert not heatmap[..., 0].any()
    assert cells.tolist() == [[2 * 20 + 19]]
    expected = [0.25, 0.25, 0, *np.log([0.7, 0.7, 1.7]), 0, 1]
    assert values[0, 0] == pytest.approx(expected, abs=1e-5)


def test_a_second_call_gives_the_same_bytes_and_inputs_are_unchanged(backend):
    boxes, labels = create_random_boxes(np.random.default_rng(0), 4, 2), np.int64([1, 0, -1, 1])
    boxes[2, 3] = 0
    original = boxes.copy(), labels.copy()
    first, second = (backend.build_center_targets(boxes, labels, SMALL, 2, 1) for _ in range(2))
    for actual, expected in zip((*second, boxes, labels), (*first, *original), strict=True):
        assert_same(actual, expected)


def create_random_request(seed):
    rng = np.random.default_rng(seed)
    config = create_config((-8.4, 8.4), (-5, 4), [(0.2, 0.25), (0.4, 0.5)][seed % 2])
    columns = (7, 9, 8, 10)[seed % 4]
    boxes = [create_random_boxes(rng, count, 7, columns) for count in rng.integers(0, 9, 2)]
    labels = [rng.integers(-1, 2, len(sample)) for sample in boxes]
    boxes[0][::4, 3 + seed % 2] = -(seed % 3)
    options = {
        "outside": ("skip", "clamp")[seed // 2 % 2],
        "min_radius": int(rng.integers(0, 3)),
        "min_overlap": float(rng.choice([0.1, 0.5, 0.7])),
    }
    return (boxes, labels, config, 2, int(rng.integers(1, 4))), options


def test_the_cpu_matches_the_definition():
    for seed in range(200):
        (boxes, labels, *arguments), options = create_random_request(seed)
        targets = gp.build_center_targets(boxes, labels, *arguments, **options)
        for sample, count in enumerate(map(len, boxes)):
            heatmap, cells, values = target_oracle.build_center_targets(
                boxes[sample], labels[sample], *arguments, **options
            )
            assert_same(targets.heatmap[sample], heatmap)
            assert_same(targets.cells[sample, :count], cells)
            np.testing.assert_array_max_ulp(targets.values[sample, :count], values, 1)
            assert (targets.cells[sample, count:] == -1).all()
            assert not targets.values[sample, count:].any()


def assert_backends_agree(triton_backend, *arguments, **options):
    expected = gp.build_center_targets(*arguments, **options)
    actual = triton_backend.build_center_targets(*arguments, **options)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
    return expected


@pytest.mark.triton
@pytest.mark.parametrize("seed", range(4))
def test_triton_gives_the_cpu_bytes(triton_backend, seed):
    arguments, options = create_random_request(seed)
    assert_backends_agree(triton_backend, *arguments, **options, z=("centre", "bottom")[seed % 2])


@pytest.mark.triton
def test_extreme_values_and_more_boxes_than_one_step(triton_backend):
    boxes, labels = np.tile(np.float32([4, 0, 0, 1, 1, 1, 0, 0, 0]), (140, 1)), np.full(140, -1)
    labels[-14:] = 0
    boxes[-12:-6, 5] = 1e-45, 3e38, 0, -1, np.nextafter(np.float32(1), 0), 1.5
    boxes[-6, 3], boxes[-5, 3:5], boxes[-4, 7:] = 1e-44, 3e38, (np.nan, -0.0)
    boxes[-3, 0], boxes[-2, 4], boxes[-1, 6], labels[-13] = np.nan, np.inf, 1e6, 2**32
    boxes[-14, 0] = 3e38
    targets = assert_backends_agree(triton_backend, boxes, labels, SMALL, 1, 1, check=False)
    assert (targets.cells[0, -14:] >= 0).tolist() == [False] * 2 + [True] * 9 + [False] * 3
    with np.errstate(divide="ignore", invalid="ignore"):
        expected = np.log(boxes[-12:-6, 5].astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(targets.values[0, -12:-6, 5], expected)
    assert np.isnan(targets.values[0, -4, 8])
    assert (targets.heatmap == 1).all()


def test_logarithms_are_accurate_for_every_exponent():
    boxes = np.tile(PEDESTRIAN, (5000, 1))
    boxes[:, 5] = np.random.default_rng(0).integers(1, 0x7F800000, 5000, np.int32).view(np.float32)
    values = gp.build_center_targets(boxes, np.zeros(5000, int), SMALL, 1, 1).values
    expected = np.log(boxes[:, 5].astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(values[0, :, 5], expected, 1)


def test_centres_outside_the_grid(backend):
    boxes = np.tile(PEDESTRIAN, (4, 1))
    boxes[:, 0] = -0.3, -0.4, 8, 1e9
    arguments = boxes, np.zeros(4, np.int32), SMALL, 1, 1
    _, cells, values = backend.build_center_targets(*arguments)
    assert cells.tolist() == [[40, -1, -1, -1]]  # truncation maps -0.75 to column 0
    assert values[0, 0, 0] == pytest.approx(-0.75)
    _, cells, values = backend.build_center_targets(*arguments, "clamp")
    assert cells.tolist() == [[40, 40, 59, 59]]
    assert values[0, :, 0].tolist() == [0, 0, 0.5, 0.5]


def test_padded_and_ragged_batches_agree(backend):
    rng, config = np.random.default_rng(1), create_config(size=(2, 2))
    counts = [2, 0, *[1] * 15]  # more samples than one padding launch takes
    boxes = [create_random_boxes(rng, count, 7, 10) for count in counts]
    labels = [np.zeros(count, np.int32) for count in counts]
    padded_boxes, padded_labels = np.full((17, 2, 10), np.nan), np.full((17, 2), -1, np.int8)
    for sample, count in enumerate(counts):
        padded_boxes[sample, :count], padded_labels[sample, :count] = boxes[sample], 0
    boxes[1], labels[1] = np.array([]), np.array([])
    expected = gp.build_center_targets(padded_boxes, padded_labels, config, 1, 1)
    for pair in zip(
        backend.build_center_targets(boxes, labels, config, 1, 1), expected, strict=True
    ):
        assert_same(*pair)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_batch_without_boxes(backend, batch_size):
    boxes, labels = [np.zeros((0, 9), np.float32)] * batch_size, [[]] * batch_size
    heatmap, cells, values = backend.build_center_targets(boxes, labels, SMALL, 2, 2)
    assert_same(heatmap, np.zeros((batch_size, 2, 5, 10), np.float32))
    assert (cells.shape, values.shape) == ((batch_size, 0), (batch_size, 0, 10))


def test_z_at_the_bottom_gives_the_centre():
    values = gp.build_center_targets(PEDESTRIAN, [0], SMALL, 1, 1, z="bottom").values
    assert values[0, 0, 2] == np.float32(0.85)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": [3]}, r"labels\[0, 0\] is 3.*class_count, which is 3"),
        ({"labels": [0.0]}, "labels must hold integers, got dtype float64"),
        ({"labels": [0, 0]}, r"labels must have shape \[1\]"),
        ({"boxes": [PEDESTRIAN] * 2, "labels": [ZERO]}, "labels has 1 samples, but boxes has 2"),
        ({"boxes": [PEDESTRIAN], "labels": ZERO}, "labels must be a list"),
        ({"boxes": [PEDESTRIAN[None]], "labels": [ZERO]}, r"got \[1, 1, 7\]"),
        ({"boxes": [PEDESTRIAN, np.ones((1, 9))], "labels": [ZERO] * 2}, "of 7 and of 9 columns"),
        ({"boxes": PEDESTRIAN[:, :6]}, r"got \[1, 6\]"),
        ({"boxes": PEDESTRIAN * np.nan}, r"boxes\[0, 0\] must be finite"),
        ({"boxes": PEDESTRIAN.astype(complex)}, "boxes must hold real numbers"),
        ({"config": "pointpillars-kitti"}, "config must be a VoxelConfig"),
        ({"class_count": 0}, "class_count"),
        ({"stride": 11}, "stride=11 .* 0 x 1 cells"),
        ({"stride": 1.5}, "stride"),
        ({"outside": "drop"}, "outside"),
        ({"min_overlap": 1}, "min_overlap"),
        ({"min_radius": -1}, "min_radius"),
        ({"config": create_config(size=(1e-4, 1e-4))}, "the heatmap may have at most"),
        (
            {
                "boxes": np.broadcast_to(PEDESTRIAN, (2**15, 2**10, 7)),
                "labels": np.broadcast_to(0, (2**15, 2**10)),
            },
            "at most 1048576 rows",
        ),
    ],
)
def test_bad_input_is_refused(changes, message):
    arguments = {
        "boxes": PEDESTRIAN,
        "labels": ZERO,
        "config": SMALL,
        "class_count": 3,
        "stride": 1,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        gp.build_center_targets(**arguments | changes)


def test_new_sample_lengths_do_not_recompile():
    def build_heatmap(boxes, labels):
        return gp.build_center_targets(boxes, labels, SMALL, 1, 1).heatmap

    graphs = []
    compiled = torch.compile(
        build_heatmap, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for counts in [(2, 3, 4), (9, 8, 5), (5, 9, 8), (5, 8, 9), (8, 5, 9)]:
        boxes = [torch.tensor(PEDESTRIAN).repeat(count, 1) for count in counts]
        labels = [torch.zeros(count, dtype=torch.int64) for count in counts]
        assert_same(compiled(boxes, labels), build_heatmap(boxes, labels))
    assert len(graphs) == 2  # one with static shapes, and one with dynamic shapes
