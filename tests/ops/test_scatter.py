import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep.core.threads import limit_threads
from tests.support import bev_oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_points, make_unit_grid, seeds
from tests.support.oracle import DTYPES

FEATURES = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
CORNERS = np.int32([[2, 4], [0, 0], [0, 0], [0, 0]])


def random_request(rng, dtype, channels, batch, pillars, size):
    """Features of random bits, NaN payloads included, and garbage past each count."""
    bits = rng.integers(0, 256, (batch, pillars, channels * np.dtype(DTYPES[dtype]).itemsize))
    coordinates = rng.integers(0, size, (batch, pillars, 2), np.int32)
    count = rng.integers(0, pillars + 1, batch)
    coordinates[np.arange(pillars) >= count[:, None]] = 2**30
    return bits.astype(np.uint8).view(DTYPES[dtype]), coordinates, count


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@given(dtype=st.sampled_from(list(DTYPES)), channels=st.sampled_from([1, 5, 16, 70]), seed=seeds)
def test_random_requests(backend, layout, dtype, channels, seed):
    rng = np.random.default_rng(seed)
    size, fill = rng.integers(1, 12, 2).tolist(), -7 * (dtype == "int8")
    request = random_request(rng, dtype, channels, rng.integers(1, 4), rng.choice([1, 9, 60]), size)
    expected = bev_oracle.scatter(*request, *size, fill)
    canvas = backend.pillar_scatter(*request, *size, fill, layout)
    assert_same(canvas, expected if layout == "nhwc" else expected.transpose(0, 3, 1, 2))
    assert canvas.flags.c_contiguous


def test_later_rows_win_across_chunks(backend):
    features, coordinates, _ = random_request(np.random.default_rng(0), "int8", 3, 2, 2500, 20)
    request = features, coordinates % 20, [2500, 1100], 20, 20
    assert_same(backend.pillar_scatter(*request), bev_oracle.scatter(*request))


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_canvas_of_many_blocks_on_the_cpu(layout):
    request = *random_request(np.random.default_rng(3), "float32", 70, 2, 9000, 101), 101, 101
    expected = bev_oracle.scatter(*request)
    with limit_threads(3):
        canvas = gp.pillar_scatter(*request, layout=layout)
    assert_same(canvas, expected if layout == "nhwc" else expected.transpose(0, 3, 1, 2))


def test_tiled_bytes_and_their_inverse(backend):
    request = *random_request(np.random.default_rng(1), "bfloat16", 48, 2, 9, 4), 4, 4
    dense = bev_oracle.scatter(*request)
    tiled = backend.pillar_scatter(*request, layout="mla-tiled")
    bits = dense.view(np.uint16)
    assert_same(tiled, np.concatenate([bits & 255, bits >> 8], axis=3).astype(np.uint8))
    assert_same(gp.untile_canvas(tiled), dense)
    assert_same(gp.untile_canvas(backend.tensor(tiled)), dense)


def test_padding_rows_are_not_written(backend):
    expected = np.zeros((1, 3, 5, 2), np.float32)
    expected[0, 2, 4], expected[0, 0, 0] = FEATURES[:2]
    assert_same(backend.pillar_scatter(FEATURES, CORNERS, 2, 3, 5), expected)
    assert_same(backend.pillar_scatter(FEATURES[None, :, None], CORNERS, [2], 3, 5), expected)


def test_no_rows_at_all(backend):
    canvas = backend.pillar_scatter(FEATURES[:0], np.zeros((0, 4), np.int32), [0, 0], 2, 2)
    assert_same(canvas, np.zeros((2, 2, 2, 2), np.float32))


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "packed"},
        {"layout": "padded"},
        {"layout": "padded", "point_cloud_range": (0, 0, 0, 4, 4, 2)},
        {"layout": "cmt"},
        {"layout": "cmt", "alignment": (10, 3)},
        {"layout": "ctm", "alignment": 10},
    ],
)
def test_every_coordinate_form_of_voxelize(backend, settings):
    clouds, config = (
        [make_points((0.5, 3.5), (2.5, 1.5)), make_points(), make_points((1.5, 0.5))],
        make_unit_grid(**settings),
    )
    out = gp.voxelize(clouds, config)
    order = {"ctm": (0, 3, 2, 1), "cmt": (0, 2, 3, 1)}.get(config.layout)
    first_points = (out.features.transpose(order) if order else out.features)[..., 0, :]
    expected = np.zeros((3, 4, 4, 4), np.float32)
    expected[[0, 0, 2], [3, 1, 0], [0, 2, 1]] = np.vstack(clouds)
    canvas = backend.pillar_scatter(first_points, out.coordinates, out.count, *config.canvas_size)
    assert_same(canvas, expected)
    if order:
        assert_same(backend.pillar_scatter(first_points, out.coordinates, None, 4, 4), expected)
    else:
        with pytest.raises(ValueError, match="need a count"):
            backend.pillar_scatter(first_points, out.coordinates, None, 4, 4)


@pytest.mark.parametrize("row", [(0, 0, -1, -1), (1, -1, -1, -1), (0, -1, -1, 0), (0, -1, -2, -1)])
def test_without_a_count_only_the_unused_mark_is_skipped(backend, row):
    rows = np.int32([[[(0, -1, -1, -1), (0, 0, 1, 0), row]]])
    features = np.float32([[[1], [2], [3]]])
    canvas = backend.pillar_scatter(features[:, :2], rows[:, :, :2], None, 2, 1)
    assert canvas.ravel().tolist() == [0, 2]
    with pytest.raises(ValueError, match="row 2 of cloud 0"):
        backend.pillar_scatter(features, rows, None, 2, 1)


@pytest.mark.parametrize(
    ("rows", "count", "message"),
    [
        ([[1, 1], [3, 0]], [2], r"row 1 of cloud 0 has \(y, x\) = \(3, 0\)"),
        ([[1, 1], [0, 5]], [2], "outside the canvas"),
        ([[1, 1], [0, -1]], [2], "outside the canvas"),
        ([[1, 1], [0, 2**32]], [2], "outside the canvas"),
        ([[0, 1, 1], [1, 0, 0]], [2], r"\(z, y, x\)"),
        ([[0, 0, 1, 1], [1, 0, 0, 0]], [2], r"\(batch, z, y, x\)"),
        ([[1, 1], [9, 9]], [3], r"count\[0\] is 3, outside 0..2"),
        ([[0, 0, 1, 1], [0, 0, 9, 9]], [1, -1], r"count\[1\] is -1"),
        ([[0, 0, 1, 1], [1, 0, 9, 9]], [1, 2], r"count\[1\] is 2, outside 0..1"),
    ],
)
def test_a_bad_row_is_an_error_and_never_written(backend, rows, count, message):
    request = FEATURES[:2], np.array(rows), count, 3, 5
    with pytest.raises(ValueError, match=message):
        backend.pillar_scatter(*request)
    canvas = backend.pillar_scatter(*request, check=False)
    assert np.argwhere(canvas.any(axis=3)).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero_point": 3}, "must be 0"),
        ({"layout": "mla-tiled"}, "bfloat16"),
        (
            {"features": FEATURES.astype(DTYPES["bfloat16"]), "layout": "mla-tiled"},
            "multiple of 16",
        ),
        ({"features": FEATURES[:3]}, "do not fit"),
        ({"features": FEATURES.reshape(2, 2, 2)}, "do not fit"),
        ({"features": FEATURES.astype(np.float64)}, "float64"),
        ({"count": [1, 1]}, "do not fit"),
        ({"count": 1.0}, "integers"),
        ({"coordinates": CORNERS.astype(np.float32)}, "integers"),
        ({"features": torch.from_numpy(FEATURES).requires_grad_()}, "one kind"),
        ({"rows": 0}, "rows"),
        ({"rows": 2**20, "columns": 2**20}, "limit"),
    ],
)
def test_refusals(changes, message):
    request = {"features": FEATURES, "coordinates": CORNERS, "count": 2, "rows": 3, "columns": 5}
    with pytest.raises((ValueError, TypeError), match=message):
        gp.pillar_scatter(**request | changes)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_reach_only_the_rows_that_were_written(backend, layout, dtype):
    _, coordinates, _ = random_request(np.random.default_rng(2), "int8", 1, 2, 30, 4)
    coordinates, count = coordinates % 4, [30, 11]
    features = torch.randn(2, 30, 6, generator=torch.manual_seed(0)).to(backend.device, dtype)
    features.requires_grad_()
    dense = features.new_zeros(2, 4, 4, 6)
    for b, used in enumerate(count):
        for m, (y, x) in enumerate(coordinates[b, :used]):
            dense[b, y, x] = features[b, m]
    dense = dense if layout == "nhwc" else dense.permute(0, 3, 1, 2)
    canvas = gp.pillar_scatter(
        features, backend.tensor(coordinates), count, 4, 4, layout=layout, backend=backend.name
    )
    upstream = torch.randn_like(dense)
    gradients = [torch.autograd.grad(out, features, upstream)[0] for out in (canvas, dense)]
    assert_same(*gradients)


def test_marks_are_carried(backend):
    codes = FEATURES.astype(np.int8)
    canvas = backend.pillar_scatter(gp.Quantized(codes, 0.5, -3), CORNERS, 2, 3, 5)
    assert (canvas.scale, canvas.zero_point, canvas.axis) == (0.5, -3, None)
    assert_same(canvas.codes, backend.pillar_scatter(codes, CORNERS, 2, 3, 5, zero_point=-3))
    per_channel = gp.Quantized(codes, [0.5, 2.0], [4, 4], axis=-1)
    for layout, axis in (("nhwc", 3), ("nchw", 1)):
        canvas = backend.pillar_scatter(per_channel, CORNERS, 2, 3, 5, 4, layout)
        assert (canvas.scale, canvas.axis) == ([0.5, 2.0], axis)


@pytest.mark.parametrize(
    ("mark", "zero_point", "message"),
    [
        ((0.5, 3), 0, "has zero point 3"),
        ((0.0, 0), None, "positive"),
        ((float("inf"), 0), None, "finite"),
        (([1, 1], 0), None, "1 entries"),
        (([1, 1, 1], 0, 1), None, "2 entries"),
        (([1, 1, 1, 1], 0, 0), None, "last axis"),
        (([1, 1], [0, 1], 1), None, "one zero point"),
        ((1, 200), None, "between -128 and 127"),
    ],
)
def test_bad_quantization_parameters(mark, zero_point, message):
    with pytest.raises(ValueError, match=message):
        gp.pillar_scatter(gp.Quantized(FEATURES.astype("i1"), *mark), CORNERS, 2, 3, 5, zero_point)


def test_a_batch_size_is_not_taken_for_a_count():
    features, cells = (
        np.ones((3, 2), np.float32),
        np.int32([[0, 0, 0, 0], [0, 0, 1, 1], [1, 0, 1, 1]]),
    )
    with pytest.raises(ValueError, match="not the batch size"):
        gp.pillar_scatter(features, cells, 2, 2, 2)
    assert gp.pillar_scatter(features[:2], cells[:2], 2, 2, 2).sum() == 4
    assert gp.pillar_scatter(features, cells, [2], 2, 2).sum() == 4
