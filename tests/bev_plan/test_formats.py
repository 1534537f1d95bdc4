"""Writing and loading plans, including damaged and foreign ones."""

import tracemalloc

import numpy as np
import pytest

import gpu_prep as gp
from gpu_prep import simulate
from gpu_prep.bev_plan.header import PlanError
from tests.support import bev_oracle
from tests.support.backends import assert_same
from tests.support.views import make_pool_inputs, make_small_plan, make_small_view

# One camera, 3 depths, 2x2 pixels, on a 2x1x1 grid in one tile. Cell 1 is spread over two chunks
# and two workers, in an order that the writer would not choose; slot 7 is loaded twice.
FOREIGN = [
    *(0x4C505642, 2, 1, 3, 2, 2, 2, 1, 1, 4, 99, 2, 99, 2, 1, 99, 20, 1, 37, 1),
    *(0, 2, 1 | 1 << 16, 1, 2, 7 | 1 << 8, 7 | 1 << 8 | 2 << 20, 1 | 2 << 10),
    *(3 | 15 << 14, 0 | 14 << 14),
    *(1 | 1 << 16, 1, 1, 7 | 0 << 8, 7 | 0 << 8 | 1 << 20, 1 | 1 << 10, 1 | 15 << 14),
    *(0, 1, 1 | 1 << 16, 1, 1, 0, 0 | 2 << 8 | 1 << 20, 1 | 1 << 10, 0),
]


def to_bytes(words):
    return np.array(words, "<u4").tobytes()


@pytest.mark.parametrize("format", [1, 2])
def test_round_trip_ignores_trailing_bytes(format):
    plan, _ = make_small_plan(format=format, order="yx")
    buffer = bytearray(plan.to_bytes() + b"\xff" * 7)
    loaded = gp.BevPlan.from_bytes(buffer, order="yx")
    buffer[:] = bytes(len(buffer))
    assert loaded.to_bytes() == plan.to_bytes()
    inputs = make_pool_inputs(np.random.default_rng(0), plan, 5)
    assert_same(gp.bev_pool(*inputs, loaded), gp.bev_pool(*inputs, plan))


@pytest.mark.parametrize(
    ("view", "options", "slots"),
    [
        ({}, {"context_channels": 1024, "workers": 1}, 2),
        ({}, {"context_channels": 1024, "dtype": "int8", "workers": 16, "tile": (2, 5)}, 10),
        ({"z_range": (-3, 3, 0.1)}, {"context_channels": 1}, 256),
        ({"feature_size": (300, 1), "depth_range": (1, 3, 0.025)}, {"context_channels": 1}, 27),
        ({"x_range": (500, 502, 1)}, {"context_channels": 8}, 0),
    ],
    ids=["two slots", "odd tiles", "many z cells", "windows past 16384", "empty"],
)
def test_format_2_keeps_order_within_its_limits(view, options, slots):
    view, calibration = make_small_view(**view), simulate.calibration(2, cameras=2)
    data = gp.bev_pool_plan(**calibration, view=view, format=2, **options).to_bytes()
    cells, used_slots = bev_oracle.read_format2(data)
    assert cells == bev_oracle.plan(calibration, view, by_column=True)
    assert used_slots <= slots
    assert gp.BevPlan.from_bytes(data).cell_lengths().sum() == sum(map(len, cells.values()))


@pytest.mark.parametrize(
    "frustum", [(1, 1, 1, 1), (3, 7, 3, 5), (2, 4095, 1, 4097), (8, 2**22, 1, 1)]
)
def test_format_1_loads_any_frustum_index(frustum):
    size = int(np.prod(frustum))
    points = np.unique([0, size - 1, *np.random.default_rng(0).integers(0, size, 5000)])
    plan = gp.BevPlan.from_bytes(
        bev_oracle.write_format1({0: points.tolist()}, (*frustum, 1, 1, 1))
    )
    camera, _, row, column = np.unravel_index(points, frustum)
    ranks = plan.to_bev_pool_v2()
    assert ranks["ranks_depth"].tolist() == points.tolist()
    assert (ranks["ranks_feat"] == (camera * frustum[2] + row) * frustum[3] + column).all()


def test_a_foreign_order_is_obeyed(backend):
    assert bev_oracle.read_format2(to_bytes(FOREIGN))[0] == {1: [11, 5, 2, 8]}
    depth = np.zeros(12, np.float32)
    depth[[11, 5, 2, 8]] = 2**24, 1, -(2**24), 0.5  # ascending order would give 2
    descending = bev_oracle.write_format1({1: [11, 5, 2, 8]}, (1, 3, 2, 2, 2, 1, 1))
    for data in (to_bytes(FOREIGN), descending):
        inputs = depth.reshape(1, 3, 2, 2), np.ones((1, 1, 2, 2), np.float32)
        bev = backend.bev_pool(*inputs, gp.BevPlan.from_bytes(data), axes="chw")
        assert bev.ravel().tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (0, 0, "not a BEV plan"),
        (1, 3, "format 3"),
        (2, 0, "positive"),
        (6, 2**31, "limited to"),
        (9, 5, "header says 5"),
        (9, 3, "do not add up"),
        (11, 17, "workers"),
        (13, 2000, "tile"),
        (16, 2**32 - 1, "truncated"),
        (18, 20, "damaged"),
        (20, 1, "outside the grid"),
        (21, 2**32 - 1, "damaged"),
        (25, 7 | 2 << 8, "column"),
        (26, 6 | 2 << 20, "empty slot"),
        (26, 7 | 2 << 8 | 2 << 20, "depths"),
        (27, 2 | 2 << 10, "outside the grid"),
        (28, 4 | 15 << 14, "windows"),
        (28, 3 | 14 << 14, "disagrees"),
        (29, 3 | 15 << 14, "twice"),
    ],
)
def test_damage_to_format_2_is_named(word, value, message):
    with pytest.raises(ValueError, match=message):
        gp.BevPlan.from_bytes(to_bytes([*FOREIGN[:word], value, *FOREIGN[word + 1 :]]))


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (10, 3, "longest"),
        (12, 1, "zero"),
        (16, 1, "cell starts"),
        (17, 4, "cell starts"),
        (19, 12, "point 12"),
        (19, 5, "twice"),
    ],
)
def test_damage_to_format_1_is_named(word, value, message):
    words = np.frombuffer(
        bev_oracle.write_format1({0: [1, 4], 1: [5]}, (1, 3, 2, 2, 2, 1, 1)), "<u4"
    ).copy()
    words[word] = value
    with pytest.raises(ValueError, match=message):
        gp.BevPlan.from_bytes(words)


@pytest.mark.parametrize("format", [1, 2])
def test_fuzzed_plans_are_refused_or_safe(format):
    rng = np.random.default_rng(format)
    data = make_small_plan(format=format, feature_size=(2, 2), z_range=(-3, 3, 6))[0].to_bytes()
    for length in range(0, len(data), 3):
        with pytest.raises(PlanError):
            gp.BevPlan.from_bytes(data[:length])
    loaded = 0
    for _ in range(4000):
        words = np.frombuffer(data, "<u4").copy()
        for index in rng.integers(0, rng.choice([30, len(words)]), rng.integers(1, 4)):
            flipped = words[index] ^ np.uint32(1 << rng.integers(32))
            words[index] = rng.choice([flipped, flipped, 0, 2**32 - 1, rng.integers(2**32)])
        try:
            plan = gp.BevPlan.from_bytes(words)
        except PlanError:
            continue
        if plan.shape.points < 10_000 and plan.shape.cells < 10_000:
            loaded += 1
            ones = [np.ones_like(x) for x in make_pool_inputs(rng, plan, 1)]
            assert gp.bev_pool(*ones, plan).sum() == words[9]
    assert loaded > 20


def test_a_tiny_plan_of_a_huge_grid_loads_in_little_memory():
    data = to_bytes([0x4C505642, 2, 1, 4000, 90, 90, 4096, 4096, 1, 0, 0, 1, 0, 8, 8, 0, 18, 0])
    gp.BevPlan.from_bytes(data)
    tracemalloc.start()
    plan = gp.BevPlan.from_bytes(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert plan.to_bytes() == data
