"""`compute_box_iou` against exact clipping, and its gradient against finite differences."""

import functools

import numpy as np
import pytest
import torch

import gpu_prep as gp
from testkit.detections import load_objects, simulate_candidates, simulate_objects
from tests.support import overlap_oracle as oracle
from tests.support.backends import assert_same
from tests.support.overlap_oracle import make_car

BOX = [31.7, -12.4, 0, 4.6, 1.9, 1.7, 0.83]
CASES = [
    (BOX, BOX, 1),
    (BOX, [*BOX[:6], 0.83 + np.pi], 1),
    (BOX, [*BOX[:3], 1.9, 4.6, 1.7, 0.83 + np.pi / 2], 1),
    (BOX, [*BOX[:3], 4.7, *BOX[4:]], 0.978723),
    ([60, 40, 0, 6, 1.5, 2, 0.96], [58.7, 40.91, 0, 5.5, 1.4, 2, 0.98], 0),
    (make_car(0), make_car(4), 0),
    ([0, 0, 0, 2, 2, 2, 0], [0, 0, 0, 2, 2, 2, np.pi / 4], 0.707107),
    (make_car(0), [0, 0, 0, -4, 2, 2, 0], 0),
    (make_car(0), [0, 0, 0, -4, -2, 2, 0], 0),
    (make_car(0), [0, 0, 0, 4, 2, 0, 0], 0),
    ([0] * 7, [0] * 7, 0),
]
FAMILIES = "random", "equal", "parallel", "touching", "nested", "tiny", "huge", "thin", "far"


@functools.cache
def make_pairs(family, count=120):
    """Return two float32 [count,7] arrays, whose rows make pairs of one difficult kind."""
    rng = np.random.default_rng(FAMILIES.index(family))
    a = simulate_objects(count, FAMILIES.index(family)).astype(np.float64)
    a[::5, 6] = rng.integers(-4, 5, len(a[::5])) * np.pi / 2
    noise = rng.normal(size=(count, 7)) * 10 ** rng.uniform(-8, -2, (count, 1))
    noise *= rng.random((count, 7)) < 0.5
    if family == "thin":
        a[:, :2], a[:, 4] = a[:, :2] / 100, 10 ** rng.uniform(-5, -2, count)
    b, along, across = a.copy(), np.zeros(count), np.zeros(count)
    if family in ("equal", "thin"):
        b += noise * np.minimum(a[:, 4:5] * 100, 1) / 2
    elif family == "parallel":
        along, across = (
            rng.uniform(-1, 1, (2, count)) * a[:, 3:5].T * (rng.random((2, count)) < 0.6)
        )
        b += noise
    elif family == "touching":
        along, across = a[:, 3] + noise[:, 0], rng.choice([0, 0.5, 1], count) * a[:, 4]
        b[:, 6] += noise[:, 6]
    elif family == "nested":
        b[:, 3:6] *= 10 ** rng.uniform(-3, 0, (count, 1))
        along = (a[:, 3] - b[:, 3]) / 2 * rng.choice([0, 0.3, 1], count)
    else:
        b[:, :3] += rng.normal(size=(count, 3))
        b[:, 3:] = simulate_objects(count, 99)[:, 3:]
    b[:, 0] += along * np.cos(a[:, 6]) - across * np.sin(a[:, 6])
    b[:, 1] += along * np.sin(a[:, 6]) + across * np.cos(a[:, 6])
    quarters = rng.integers(-2, 3, count)
    b[:, 6] += quarters * np.pi / 2
    b[quarters % 2 == 1, 3:5] = b[quarters % 2 == 1, 4:2:-1]
    exponents = {"tiny": (-30, -2), "huge": (2, 30)}.get(family, (0, 0))
    scale, shift = 10 ** rng.uniform(*exponents, (count, 1)), 10 ** rng.uniform(3, 7, (count, 2))
    for boxes in a, b:
        boxes[:, :6] *= scale
        boxes[:, :2] += shift * (family == "far")
    return a.astype(np.float32), b.astype(np.float32)


@functools.cache
def compute_expected(family, mode):
    pairs = zip(*make_pairs(family), strict=True)
    return np.array([oracle.compute_iou(a, b, mode) for a, b in pairs])


def test_known_cases(backend):
    a, b, expected = (np.float32(column) for column in zip(*CASES, strict=True))
    actual = backend.compute_box_iou(a, b, paired=True)
    np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)
    assert_same(actual[expected == 0], expected[expected == 0])
    assert_same(np.diag(backend.compute_box_iou(a, b)), actual)


def test_height_counts_only_in_3d(backend):
    car, raised = np.float32([make_car(0)]), np.float32([make_car(0, z=z) for z in (1, 2, 3)])
    assert_same(backend.compute_box_iou(car, raised, "3d"), np.float32([[1 / 3, 0, 0]]))
    assert backend.compute_box_iou(car, raised, "3d", normalize=False).tolist() == [[8, 0, 0]]
    assert backend.compute_box_iou(car, raised, normalize=False).tolist() == [[8, 8, 8]]


def test_z_can_be_the_bottom(backend):
    car, flat = np.float32([make_car(0)]), np.float32([[0, 0, 1, 4, 2, 1, 0]])
    assert backend.compute_box_iou(car, flat, "3d", z="bottom").tolist() == [[0.5]]
    assert backend.compute_box_iou(car, flat, "3d").item() == pytest.approx(0.2)


@pytest.mark.parametrize("mode", ["bev", "3d"])
@pytest.mark.parametrize("family", FAMILIES)
def test_pairs_match_exact_clipping(family, mode):
    (a, b), expected = make_pairs(family), compute_expected(family, mode)
    actual = gp.compute_box_iou(a, b, mode, paired=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
    assert expected.any()
    assert actual.max() <= 1
    assert not actual[expected == 0].any()
    assert (gp.compute_box_iou(a, a, mode, paired=True) == 1).all()
    assert_same(gp.compute_box_iou(b, a, mode, paired=True), actual)
    assert_same(np.diag(gp.compute_box_iou(a, b, mode)), actual)


@pytest.mark.parametrize("mode", ["bev", "3d"])
@pytest.mark.parametrize("family", ["random", "nested"])
def test_the_intersection_matches_exact_clipping(family, mode):
    a, b = (boxes[:40] for boxes in make_pairs(family))
    expected = [oracle.compute_iou(*pair, mode, False) for pair in zip(a, b, strict=True)]
    errors = abs(gp.compute_box_iou(a, b, mode, paired=True, normalize=False) - expected)
    smaller = np.minimum(*(boxes[:, 3 : 6 if mode == "3d" else 5].prod(1) for boxes in (a, b)))
    assert (errors <= 1e-3 * smaller).all()


@pytest.mark.triton
@pytest.mark.parametrize(("mode", "normalize"), [("bev", True), ("3d", True), ("3d", False)])
def test_the_backends_give_equal_bytes(triton_backend, mode, normalize):
    a, b = (np.concatenate(side) for side in zip(*map(make_pairs, FAMILIES), strict=True))
    for arguments in (a, b, mode, True), (a[::28], b[::28][:35], mode, False):
        expected = gp.compute_box_iou(*arguments, normalize)
        assert_same(triton_backend.compute_box_iou(*arguments, normalize), expected)


def test_the_broad_phase_rejects_no_overlap_in_a_street():
    a, b = (simulate_candidates(load_objects(), count, count)[0] for count in (300, 2100))
    pairs = np.repeat(a, len(b), 0), np.tile(b, (len(a), 1))
    expected = gp.compute_box_iou(*pairs, paired=True).reshape(len(a), len(b))
    assert 0.005 < (expected > 0).mean() < 0.2
    assert_same(gp.compute_box_iou(a, b), expected)


def test_batches_equal_their_samples(backend):
    boxes = simulate_candidates(simulate_objects(5), 14)[0]
    a, b = boxes[:6].reshape(2, 3, 7), boxes[6:].reshape(2, 4, 7)
    expected = np.stack([gp.compute_box_iou(a[sample], b[sample]) for sample in range(2)])
    assert_same(backend.compute_box_iou(a, b), expected)
    assert_same(backend.compute_box_iou(a, b[:, :3], paired=True), expected.diagonal(0, 1, 2))
    ragged = backend.compute_box_iou([a[0], a[1]], [b[0, :0], b[1]])
    assert ragged[0].shape == (3, 0)
    assert_same(ragged[1], expected[1])


def test_other_dtypes_strides_and_extra_columns_are_accepted(backend):
    cars = np.array([make_car(0), make_car(2)])
    wide = np.column_stack([cars, [np.nan, 1], [np.inf, 2]])
    expected = np.float32([[1, 1 / 3], [1 / 3, 1]])
    assert_same(backend.compute_box_iou(cars, wide), expected)
    assert_same(backend.compute_box_iou(np.float32(wide)[:, :7], np.float16(cars)), expected)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("column", "value"), [(1, np.nan), (2, np.inf), (4, -np.inf), (6, 1e9)])
def test_an_invalid_box_is_refused_or_gives_nan(backend, paired, column, value):
    valid, invalid = np.float32([[make_car(0), make_car(90)]] * 2)
    invalid[1, column] = value
    with pytest.raises(ValueError, match=r"columns of b must be finite.*b\[1\]"):
        backend.compute_box_iou(valid, invalid, paired=paired)
    expected = np.float32([1, np.nan] if paired else [[1, 0], [np.nan, np.nan]])
    assert_same(backend.compute_box_iou(invalid, valid, paired=paired, check=False), expected)


CARS = np.float32([make_car(0), make_car(1)])
MANY_CARS = np.broadcast_to(CARS[0], (2**16, 7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CARS[:, :5], CARS), r"a must have 2 or 3 dimensions.*\[2, 5\]"),
        ((CARS, CARS[0]), r"b must have 2 or 3 dimensions.*\[7\]"),
        ((CARS, None), "b must be an array"),
        ((CARS, CARS > 0), "b must have a real dtype, got bool"),
        ((CARS, CARS, "2d"), "mode must be one of"),
        ((CARS, CARS[:1], "bev", True), "same rows with paired=True"),
        ((CARS[None], CARS), "same batch size"),
        (([CARS], CARS), "got 1 and no samples"),
        (([CARS], [CARS, CARS]), "got 1 and 2 samples"),
        ((CARS * np.nan, CARS[:0]), "columns of a must be finite"),
        ((MANY_CARS, MANY_CARS), "at most 2,147,483,648 pairs"),
        ((np.broadcast_to(CARS[0], (2**24, 7)), CARS), "at most 8,388,608 boxes"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.compute_box_iou(*arguments)


def compute_gradients(a, b, weights, *settings, backend="cpu", device="cpu"):
    leaves = [torch.tensor(boxes, device=device, requires_grad=True) for boxes in (a, b)]
    overlap = gp.compute_box_iou(*leaves, *settings, backend=backend, check=False)
    return torch.autograd.grad(overlap, leaves, torch.tensor(weights, device=device))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("mode", ["bev", "3d"])
def test_the_gradient_matches_finite_differences_of_exact_clipping(mode, normalize):
    pair = np.stack(make_pairs("random"))[:, :10]
    gradients = np.stack(compute_gradients(*pair, np.ones(10, "f4"), mode, True, normalize))
    assert np.count_nonzero(gradients) > 50
    for side, row, column in np.ndindex(pair.shape):
        step, boxes = np.zeros((2, 7)), pair[:, row].astype(np.float64)
        step[side, column] = 2.0**-24
        values = [oracle.compute_iou(*boxes + sign * step, mode, normalize) for sign in (1, -1)]
        expected = (values[0] - values[1]) * 2.0**23
        assert gradients[side, row, column] == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_gradient_of_a_box_with_itself_is_zero():
    boxes = simulate_objects(50)
    for gradient in compute_gradients(boxes, boxes, np.ones(50, "f4"), "3d", True):
        np.testing.assert_allclose(gradient, 0, atol=1e-12)


def test_the_matrix_gradient_sums_those_of_the_pairs():
    boxes = simulate_candidates(simulate_objects(3), 14)[0]
    a, b = boxes[:6].reshape(2, 3, 7), boxes[6:].reshape(2, 4, 7)
    weights = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
    pairs = [side.reshape(-1, 7) for side in np.broadcast_arrays(a[:, :, None], b[:, None])]
    terms = compute_gradients(*pairs, weights.ravel(), "3d", True)
    for actual, term, axis in zip(compute_gradients(a, b, weights, "3d"), terms, (2, 1)):  # noqa: B905
        assert actual.any()
        torch.testing.assert_close(actual, term.reshape(2, 3, 4, 7).sum(axis))


@pytest.mark.triton
@pytest.mark.parametrize(
    "settings", [("bev", False, True), ("3d", True, False), ("3d", True, True)]
)
def test_the_backends_give_equal_gradients(triton_backend, settings):
    a, b = (np.concatenate(side)[::15] for side in zip(*map(make_pairs, FAMILIES), strict=True))
    a, b = np.column_stack([a, a]).reshape(2, 36, 14), b.reshape(2, 36, 7)
    if settings[1]:
        a[0, 0, 1], b[0, 1] = np.nan, a[0, 1, :7]
    else:
        a = a[:, :3]
    shape = a.shape[:2] if settings[1] else (2, 3, 36)
    inputs = a, b, np.random.default_rng(0).normal(size=shape).astype("f4"), *settings
    actual = compute_gradients(*inputs, backend="triton", device=triton_backend.device)
    for gradient, expected in zip(actual, compute_gradients(*inputs), strict=True):
        assert_same(gradient, expected)


def test_gradient_descent_on_the_iou_fits_boxes():
    objects = simulate_objects(1)
    boxes = torch.tensor(simulate_candidates(objects, 8)[0], dtype=torch.float64).requires_grad_()
    optimizer = torch.optim.Adam([boxes], 0.005)
    for _ in range(300):
        optimizer.zero_grad()
        iou = gp.compute_box_iou(boxes, torch.tensor(objects), "3d")
        (-iou.sum()).backward()
        optimizer.step()
    assert iou.min() > 0.97
