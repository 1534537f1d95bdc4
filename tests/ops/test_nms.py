"""`apply_nms` against a literal greedy loop."""

import importlib.util
import tracemalloc

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep.core.arrays import to_numpy
from testkit.detections import load_objects, simulate_candidates, simulate_objects
from tests.support.backends import assert_same
from tests.support.overlap_oracle import make_car, suppress

METRICS = "bev", "3d", "axis-aligned", "center-distance"
CARS, SCORES = np.float32([make_car(0), make_car(1), make_car(9)]), np.float32([0.5, 0.7, 0.6])


def compute_expected(boxes, scores, threshold, labels=None, metric="bev", **limits):
    if metric == "center-distance":
        offsets = boxes[:, None, :2].astype(np.float64) - boxes[:, :2]
        conflicts = np.hypot(offsets[..., 0], offsets[..., 1]) <= np.float32(threshold)
    else:
        boxes = boxes * np.float32([1] * 6 + [metric != "axis-aligned"])
        iou = gp.compute_box_iou(boxes, boxes, "3d" if metric == "3d" else "bev")
        conflicts = iou > np.float32(threshold)
    if labels is not None:
        conflicts &= labels[:, None] == labels
    return np.int64(suppress(conflicts, scores, **limits))


def make_scene(seed, count):
    """Return candidates with tied scores, and with boxes that are huge, tiny, empty or far away."""
    rng = np.random.default_rng(seed)
    objects = simulate_objects(count // 4 + 1, seed, extent=2 * count**0.5)
    boxes, scores, labels = simulate_candidates(objects, count, seed)
    kinds = rng.integers(0, 40, count)
    for kind, factor in enumerate([1e20, 12, 1e-3, 0, -1]):
        boxes[kinds == kind, 3:5] *= factor
    boxes[kinds == 5, :2] = 1e30
    return boxes, np.round(scores - 0.5, 1), labels * 2**32 - 1


@pytest.fixture
def small_stages(monkeypatch):
    """Let 150 candidates span several chunks, groups and stages of the Triton kernels."""
    sizes = {"STAGE_SIZE": 128, "GROUP_SIZE": 64, "CHUNK_BITS": 6, "SORT_WARPS": 1}
    for name, value in sizes.items() if importlib.util.find_spec("triton") else ():
        monkeypatch.setattr(f"gpu_prep.triton_kernels.nms.{name}", value)


def test_the_known_case(backend):
    bars = [[x, y, 0, 6, 1, 2, 0.7854] for x, y in ((0, 0), (1, 1), (1, -1))]
    boxes = np.float32([bars[0], make_car(20), bars[1], make_car(20.5), bars[2]])
    kept = backend.apply_nms(boxes, np.float32([0.6, 0.3, 0.9, 0.8, 0.5]), 0.5)
    assert_same(kept, np.int64([2, 3, 4]))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("seed", range(8))
def test_random_scenes_match_the_greedy_loop(metric, seed):
    rng = np.random.default_rng(seed)
    boxes, scores, labels = make_scene(seed, 100 * seed + 1)
    arguments = boxes, scores, rng.choice([0, 0.01, 0.3, 0.6, 1]), labels if seed % 2 else None
    limits = {"max_candidates": 250, "max_output": 90, "min_score": -0.25}
    limits = {name: value for name, value in limits.items() if rng.random() < 0.4}
    expected = compute_expected(*arguments, metric, **limits)
    assert_same(gp.apply_nms(*arguments, metric, **limits), expected)


def test_candidates_around_labelled_objects_match_the_greedy_loop():
    boxes, scores, _ = simulate_candidates(load_objects(), 4096)
    assert_same(gp.apply_nms(boxes, scores, 0.2), compute_expected(boxes, scores, 0.2))


@pytest.mark.triton
@pytest.mark.usefixtures("small_stages")
@pytest.mark.parametrize(
    ("metric", "count", "limits"),
    [
        ("bev", 150, {}),
        ("3d", 40, {"min_score": 0}),
        ("axis-aligned", 1100, {"max_candidates": 30}),
        ("center-distance", 330, {"max_output": 210}),
    ],
)
def test_triton_matches_the_greedy_loop_across_stages(triton_backend, metric, count, limits):
    boxes, scores, labels = make_scene(0, count)
    arguments = boxes, scores, 0.25, labels if metric == "center-distance" else None, metric
    expected = compute_expected(*arguments, **limits)
    assert_same(triton_backend.apply_nms(*arguments, **limits), expected)


@pytest.mark.usefixtures("small_stages")
def test_a_suppressed_box_suppresses_nothing_along_a_chain(backend):
    boxes, scores = np.float32([make_car(3 * x) for x in range(140)]), np.zeros(140, "f4")
    assert_same(backend.apply_nms(boxes, scores, 0.1), np.arange(0, 140, 2))


@pytest.mark.usefixtures("small_stages")
def test_a_value_at_the_threshold_conflicts_only_by_distance(backend):
    boxes, scores = np.float32([make_car(0), [0, 0, 0, 2, 2, 2, 0]]), np.float32([2, 1])
    assert backend.apply_nms(boxes, scores, 0.5).tolist() == [0, 1]
    boxes[1, :2] = 3, 4
    assert backend.apply_nms(boxes, scores, 5, metric="center-distance").tolist() == [0]
    assert backend.apply_nms(boxes, scores, 4.9999, metric="center-distance").tolist() == [0, 1]


def test_z_can_be_the_bottom():
    boxes = np.float32([make_car(0), [0, 0, 1, 4, 2, 1, 0]])  # the IoU is 0.2, or 0.5 by bottoms
    assert gp.apply_nms(boxes, SCORES[:2], 0.4, metric="3d").tolist() == [1, 0]
    assert gp.apply_nms(boxes, SCORES[:2], 0.4, metric="3d", z="bottom").tolist() == [1]


@pytest.mark.usefixtures("small_stages")
def test_scores_are_ordered_by_value_and_then_by_index(backend):
    scores = np.float32([-0.0, -np.inf, 1e-45, 0.0, np.inf, -1, -0.0, -1e-45])
    boxes = np.float32([make_car(9 * x) for x in range(8)])
    assert backend.apply_nms(boxes, scores, 0.5).tolist() == [4, 2, 0, 3, 6, 7, 5, 1]


@pytest.mark.usefixtures("small_stages")
def test_batches_equal_their_samples(backend, monkeypatch):
    repeats = 7  # for more samples than one launch takes
    if (backend.name, backend.device) == ("triton", "cpu"):
        monkeypatch.setattr("gpu_prep.triton_kernels.nms.MAX_SAMPLES", 2)
        repeats = 1
    boxes, scores, labels = (np.split(array, [15, 15]) * repeats for array in make_scene(1, 24))
    expected = [compute_expected(boxes[b], scores[b], 0.1, labels[b]) for b in range(3)] * repeats
    kept = backend.apply_nms(boxes, scores, 0.1, labels)
    assert [to_numpy(indices).tolist() for indices in kept] == [e.tolist() for e in expected]
    indices, counts = backend.apply_nms(boxes, scores, 0.1, labels, max_output=6, padded=True)
    assert_same(indices, np.int64([[*sample, *[-1] * 6][:6] for sample in expected]))
    assert_same(counts, np.int32([min(len(sample), 6) for sample in expected]))
    stacked = backend.apply_nms(np.stack([CARS, CARS]), np.stack([SCORES, -SCORES]), 0.5)
    assert [to_numpy(indices).tolist() for indices in stacked] == [[1, 2], [0, 2]]


@pytest.mark.usefixtures("small_stages")
def test_one_padded_sample_has_no_batch_axis(backend):
    indices, count = backend.apply_nms(CARS, SCORES, 0.5, max_output=70, padded=True)
    assert_same(indices, np.int64([1, 2] + [-1] * 68))
    assert_same(count, np.array(2, np.int32))


@pytest.mark.usefixtures("small_stages")
def test_no_candidates_give_no_indices(backend):
    assert_same(backend.apply_nms(CARS[:0], SCORES[:0], 0.5), np.int64([]))
    for limit in {"max_candidates": 0}, {"max_output": 0}, {"min_score": 1}:
        assert_same(backend.apply_nms(CARS, SCORES, 0.5, **limit), np.int64([]))


@pytest.mark.usefixtures("small_stages")
def test_invalid_values_are_refused_even_beyond_the_limits(backend):
    with pytest.raises(ValueError, match=r"scores\[2\] = nan"):
        backend.apply_nms(CARS, SCORES * np.float32([1, 1, np.nan]), 0.5, max_candidates=1)
    boxes = CARS.copy()
    boxes[0, 5] = np.inf
    with pytest.raises(ValueError, match=r"must be finite.*boxes\[1\]\[0\]"):
        backend.apply_nms([CARS, boxes], [SCORES, SCORES], 0.5, min_score=0.6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": CARS[:, :5]}, r"boxes must have 2 or 3 dimensions.*\[3, 5\]"),
        ({"boxes": CARS.tolist()}, "boxes must be an array"),
        ({"boxes": []}, "number of samples in boxes"),
        ({"boxes": [CARS, np.zeros((1, 9))]}, r"must have shape \[N, 7\], got \[1, 9\]"),
        ({"scores": SCORES[:2]}, r"scores must have one entry per box.*\[3\], got \[2\]"),
        ({"scores": SCORES[:, None]}, "scores must have one entry per box"),
        ({"scores": np.arange(3)}, "scores must have a dtype of floats, got int64"),
        ({"scores": torch.zeros(3)}, "of one kind"),
        ({"scores": SCORES * np.nan, "padded": True, "max_output": 2}, "must not be NaN"),
        ({"labels": SCORES}, "labels must have a dtype of ints, got float32"),
        ({"labels": np.arange(4)}, "labels must have one entry per box"),
        ({"threshold": 50}, "threshold must be between 0 and 1"),
        ({"threshold": -1, "metric": "center-distance"}, "threshold must be at least 0"),
        ({"threshold": np.nan}, "threshold must be finite"),
        ({"min_score": np.nan}, "min_score must be finite"),
        ({"metric": "circle"}, "metric must be one of"),
        ({"max_candidates": -1}, "max_candidates must be between"),
        ({"max_output": 1.5}, "max_output must be"),
        ({"padded": True}, "padded=True requires max_output"),
        ({"padded": True, "max_output": 2**30}, "at most 67,108,864"),
        ({"boxes": np.broadcast_to(CARS[0], (2**21, 7))}, "requires max_candidates <= 1,048,576"),
        ({"boxes": np.broadcast_to(CARS[0], (2**23, 7))}, "at most 4,194,304 rows per sample"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.apply_nms(**{"boxes": CARS, "scores": SCORES, "threshold": 0.5, **changes})


def make_pairs_on_a_grid(count):
    """Return boxes in overlapping pairs, and the index of each pair's higher score."""
    boxes, pairs = np.tile(CARS[0], (count, 1)), np.arange(count) // 2
    boxes[:, 0], boxes[:, 1] = pairs % 256 * 6 + np.arange(count) % 2, pairs // 256 * 3
    scores = np.random.default_rng(0).permutation(count).astype(np.float32)
    winners = np.arange(0, count, 2) + scores.reshape(-1, 2).argmax(1)
    return boxes, scores, winners[np.argsort(-scores[winners])]


def test_memory_is_linear_at_100_000_candidates():
    boxes, scores, expected = make_pairs_on_a_grid(100_000)
    gp.apply_nms(CARS, SCORES, 0.5)
    tracemalloc.start()
    try:
        assert_same(gp.apply_nms(boxes, scores, 0.5), expected)
        assert tracemalloc.get_traced_memory()[1] < 250 * len(boxes)
    finally:
        tracemalloc.stop()


@pytest.mark.gpu
def test_gpu_memory_is_linear_at_100_000_candidates(triton_backend):
    boxes, scores, expected = make_pairs_on_a_grid(100_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_same(triton_backend.apply_nms(boxes, scores, 0.5), expected)
    assert torch.cuda.max_memory_allocated() - before < 250 * len(boxes)
