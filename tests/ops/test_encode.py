import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep.ops.backend import BackendContext
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import (
    draw_config,
    draw_quantization,
    make_edge_case_cloud,
    make_points,
    make_unit_grid,
    seeds,
)


def random_layers(rng, inputs, widths):
    shapes = zip(widths, (inputs, *(2 * width for width in widths)), strict=False)
    return [(np.float32(rng.normal(size=s)), np.float32(rng.normal(size=s[0]))) for s in shapes]


@pytest.mark.parametrize(
    ("encoding", "columns", "widths", "dtype"),
    [
        ("decorate", 4, (64,), "float32"),
        ("decorate", 4, (1,), "int8"),
        ("decorate-xy-legacy", 5, (5, 75), "bfloat16"),
        ("normalize", 5, (5, 5, 5), "float32"),
        ("raw", 4, (17,), "float16"),
    ],
)
@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@given(data=st.data(), seed=seeds)
def test_random_batches(backend, encoding, columns, widths, dtype, data, seed):
    config = data.draw(draw_config(encoding, dtype, columns))
    config = config.replace(layout="padded") if config.layout in ("ctm", "cmt") else config
    options = {"dynamic": config.layout != "padded" and data.draw(st.booleans()), "dtype": dtype}
    options["quantization"] = data.draw(draw_quantization()) if dtype == "int8" else None
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 40], rng.choice([1, 3]), p=[0.1, 0.1, 0.8])
    clouds = [make_edge_case_cloud(rng, config, size) for size in sizes]
    layers = random_layers(rng, config.channels, widths)
    out = backend.encode_pillars(clouds, config, layers, **options)
    assert_same(out, oracle.encode_pillars(clouds, config, layers, **options))
    assert out.config.quantization == options["quantization"]


def test_only_an_empty_slot_adds_the_row_of_zeros(backend):
    layers = [(np.float32([[-1, 0, 0, 0]]), np.float32([3]))]
    cloud, config = make_points(0.5, 0.25, 1.5, 0.125), make_unit_grid(max_points_per_voxel=2)
    assert backend.encode_pillars(cloud, config, layers).features.tolist() == [[2.75], [3]]
    assert backend.encode_pillars(cloud, config, layers, True).features.tolist() == [[2.875], [1.5]]


def test_a_later_layer_sums_the_maxima_first(backend):
    first = np.zeros((1, 4), "f4"), np.float32([1])
    second = np.float32([[1, -(2**25)]]), np.float32([2**25])
    assert backend.encode_pillars(
        make_points(0.5), make_unit_grid(), [first, second]
    ).features.tolist() == [[1]]


def test_nan_propagates_and_zero_is_positive(backend):
    weight = np.float32([[0, 0, 0, np.inf], [-0.0] * 4, [0, 0, 0, -np.inf]])
    layers = [(weight, np.float32([0, -0.0, 0]))]
    features = backend.encode_pillars(
        make_points(0.5, 0.5, 1.5), make_unit_grid(), layers, True
    ).features
    assert features.view("u4").tolist() == [[0x7FC00000, 0, 0x7FC00000], [0x7F800000, 0, 0]]


@pytest.mark.parametrize("voxel_layout", ["packed", "padded"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("nchw", {}),
        ("nhwc", {"quantization": gp.Quantization(scale=0.25, zero_point=-7)}),
        ("mla-tiled", {"dtype": "bfloat16"}),
    ],
)
def test_the_canvas_is_the_scatter_of_the_pillars(backend, voxel_layout, layout, options):
    rng = np.random.default_rng(0)
    config = make_unit_grid(
        layout=voxel_layout, overflow="merge", max_voxels=6, voxel_size=(1, 2, 1)
    )
    clouds = [make_edge_case_cloud(rng, config, size) for size in (40, 3, 0)]
    layers, options = random_layers(rng, 4, [16]), options | {"point_count": [30, 3, 0]}
    out = gp.encode_pillars(clouds, config, layers, **options)
    canvas = backend.encode_canvas(clouds, config, layers, layout=layout, **options)
    if out.quantization:
        assert (canvas.scale, canvas.zero_point) == (0.25, -7)
    settings = out.coordinates, out.count, 2, 4, getattr(canvas, "zero_point", 0), layout
    assert_same(getattr(canvas, "codes", canvas), gp.pillar_scatter(out.features, *settings))


@pytest.mark.parametrize("dynamic", [False, True])
def test_crowded_pillars(backend, dynamic):
    """Their means take several tiles, and their rows several segments."""
    config = make_unit_grid(encoding="decorate", voxel_size=(2, 4, 1), max_points_per_voxel=140)
    rng = np.random.default_rng(0)
    clouds = [np.float32(rng.random((size, 4)) * [3, 4, 1, 9]) for size in (250, 40)]
    layers = random_layers(rng, config.channels, [5])
    expected = oracle.encode_pillars(clouds, config, layers, dynamic)
    assert_same(backend.encode_pillars(clouds, config, layers, dynamic), expected)


@pytest.mark.parametrize(
    ("settings", "cloud_count", "channels", "function"),
    [
        ({"layout": "padded", "max_voxels": 2**24}, 4, 4096, "encode_pillars"),
        ({"layout": "padded", "max_voxels": 2**24}, 32, 1, "encode_pillars"),
        ({"voxel_size": (2**-11, 2**-11, 1)}, 1, 4096, "encode_canvas"),
        ({"voxel_size": (2**-11, 2**-11, 1)}, 32, 1, "encode_canvas"),
    ],
)
def test_limits_come_before_any_allocation(
    backend, monkeypatch, settings, cloud_count, channels, function
):
    monkeypatch.delattr(BackendContext, "allocate")
    layers = [(np.zeros((channels, 4), "f4"), np.zeros(channels, "f4"))]
    with pytest.raises(ValueError, match="past the limit"):
        getattr(backend, function)(
            [make_points(0.5)] * cloud_count, make_unit_grid(**settings), layers
        )


def test_threads_do_not_change_the_bytes():
    config, rng = (
        make_unit_grid(voxel_size=(0.1, 0.1, 1), max_voxels=2000),
        np.random.default_rng(0),
    )
    cloud, layers = make_edge_case_cloud(rng, config, 30_000), random_layers(rng, 4, [64])
    results = []
    for threads in (1, 3, None):
        gp.set_num_threads(threads)
        results.append(gp.encode_pillars(cloud, config, layers, dynamic=True))
    assert_same(results[0], results[1])


LAYER = np.zeros((2, 4)), np.zeros(2)


@pytest.mark.parametrize(
    ("settings", "layers", "options", "message"),
    [
        ({"layout": "ctm"}, [LAYER], {}, "'packed' or 'padded', got 'ctm'"),
        ({"layout": "padded"}, [LAYER], {"dynamic": True}, "when it is dynamic"),
        ({"encoding": "mean"}, [LAYER], {}, "a row for each point"),
        ({}, [(np.zeros((2, 10)), np.zeros(2))], {}, "decorate or decorate-legacy"),
        ({}, [(np.zeros((2, 9)), np.zeros(2))], {}, "decorate-xy or decorate-xy-legacy"),
        ({}, [(np.zeros((2, 7)), np.zeros(2))], {}, "no encoding"),
        ({}, [LAYER, (np.zeros((2, 2)), np.zeros(2))], {}, "twice the last"),
        ({}, [(np.zeros((2, 4)), np.zeros(3))], {}, r"a bias \[out\]"),
        ({}, [(np.zeros((2, 4)), None)], {}, "floating-point"),
        ({}, [], {}, "one or more"),
        ({}, LAYER, {}, "pairs"),
        ({}, [LAYER], {"dtype": "int8"}, "needs a quantization"),
        ({"voxel_size": (1, 1, 0.5)}, [LAYER], {}, "one z cell"),
    ],
)
def test_refusals(backend, settings, layers, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        backend.encode_canvas(make_points(0.5), make_unit_grid(**settings), layers, **options)
