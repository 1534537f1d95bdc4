"""Plans and results as SiMa's cores, CUDA-BEVFusion and BEVPoolv2 take them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep import compat, simulate
from gpu_prep.core.arrays import BFLOAT16
from tests.support.backends import assert_same
from tests.support.clouds import seeds
from tests.support.views import (
    make_plan_from_cells,
    make_pool_inputs,
    make_small_plan,
    make_small_view,
)


def to_planar(array):
    return np.moveaxis(array, -1, -3).copy()


def test_the_worst_case_of_format_1():
    plan, _ = make_small_plan()
    assert plan.capacity == 64 + 4 * (9 * 11 * 3 + 1) + 4 * 3 * 7 * 3 * 5
    assert gp.a65.plan_capacity(make_small_view(), 3) == plan.capacity
    everything = make_small_plan(
        x_range=(-99, 99, 66), y_range=(-99, 99, 66), z_range=(-99, 99, 198)
    )[0]
    assert len(everything.to_bytes()) == everything.capacity


@given(seeds, st.sampled_from([1, 2]), st.sampled_from([(1, 1), (3, 8)]))
def test_a_buffer_of_the_worst_case_holds_any_plan(seed, format, tile):
    view, matrices = make_small_view(feature_size=(9, 2)), simulate.calibration(seed, cameras=3)
    plan = gp.bev_pool_plan(**matrices, view=view, format=format, context_channels=1024, tile=tile)
    buffer, data = plan.to_buffer(), plan.to_bytes()
    assert (buffer.dtype, buffer.tobytes()) == (np.uint8, data.ljust(plan.capacity, b"\0"))
    loaded = gp.BevPlan.from_bytes(buffer)
    assert (loaded.to_bytes(), loaded.capacity) == (data, plan.capacity)


@pytest.mark.parametrize("order", ["xy", "yx"])
@pytest.mark.parametrize("format", [1, 2])
def test_bev_pool_v2_pools_with_our_ranks(order, format):
    plan, _ = make_small_plan(format=format, order=order)
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 5)
    expected = gp.bev_pool(depth, context, plan)[0]
    ranks = plan.to_bev_pool_v2()
    assert {array.dtype.name for array in ranks.values()} == {"int32"}
    assert (np.diff(ranks["ranks_bev"]) >= 0).all()
    actual = compat.bev_pool_v2(
        torch.from_numpy(to_planar(depth))[None],
        torch.from_numpy(context)[None],
        bev_feat_shape=(1, 3, *expected.shape[1:], 5),
        **{name: torch.from_numpy(array) for name, array in ranks.items()},
    )
    assert_same(actual[0].transpose(0, 1).flatten(0, 1), expected)


def test_the_loop_of_cuda_bevfusion_pools_with_our_intervals():
    plan, _ = make_small_plan(z_range=(-3, 3, 6))
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 5, "float16")
    indices, intervals = plan.to_cuda_bevfusion().values()
    assert (indices.dtype, intervals.dtype) == (np.uint32, np.int32)
    assert sorted(indices) == list(range(plan.shape.points))
    weights, rows = to_planar(depth).ravel().astype("f4"), context.reshape(3, 15, 5).astype("f4")
    bev = np.zeros((5, 9 * 11), np.float32)
    for begin, end, offset in intervals:
        for index in indices[begin:end]:
            bev[:, offset] += rows[index // (7 * 15), index % 15] * weights[index]
    assert_same(bev.astype("f2").reshape(1, 5, 9, 11), gp.bev_pool(depth, context, plan))


def test_empty_and_unfit_plans():
    empty = make_plan_from_cells({}, (1, 2, 1, 1, 2, 2, 1))
    assert [array.shape for array in empty.to_cuda_bevfusion().values()] == [(2,), (0, 3)]
    assert {array.shape for array in empty.to_bev_pool_v2().values()} == {(0,)}
    with pytest.raises(ValueError, match="one z cell"):
        make_small_plan()[0].to_cuda_bevfusion()


@pytest.mark.parametrize("stored", [True, False])
def test_a_pools_bytes_in_the_devices_order(stored):
    plan, _ = make_small_plan()
    inputs = make_pool_inputs(np.random.default_rng(0), plan, 5)
    bev = gp.bev_pool(*inputs, plan, channels_last=stored)
    cells = b"".join(bev[0, :, x, y].tobytes() for x in range(9) for y in range(11))
    assert gp.device_bytes(bev) == gp.device_bytes(torch.from_numpy(bev)) == cells
    assert gp.device_bytes(gp.Quantized(bev, 1, 0), channels_last=False) == bev.tobytes() != cells
    with pytest.raises(ValueError, match=r"\[B, C, H, W\]"):
        gp.device_bytes(bev[0])


def test_a_tiled_canvas_is_described():
    assert gp.tiled_canvas_format(np.zeros((1, 3, 5, 64), np.uint8)) == {
        "format": "MLA_TILED_BF16_COMPACT",
        "slice_shape": [1, 1, 1, 32],
        "axes": [0, 1, 2, 3],
        "storage_bytes": 960,
    }
    with pytest.raises(ValueError, match="a tiled canvas is uint8"):
        gp.tiled_canvas_format(np.zeros((1, 3, 5, 32), BFLOAT16))


@pytest.mark.parametrize("core", [gp.a65, gp.ev74])
@pytest.mark.parametrize(
    ("shape", "dtype", "count", "reason"),
    [
        ((3, 64), "int8", None, None),
        ((1, 3, 1, 16), "bfloat16", [2], None),
        ((3, 10), "int8", None, "multiple of 16"),
        ((3, 64), "float32", None, "int8 or bfloat16, not float32"),
        ((3, 64), "float16", None, "not float16"),
        ((2, 3, 64), "int8", None, "one sample, not 2"),
        ((3, 64), "int8", [1, 2], "one sample, not 2"),
    ],
)
def test_what_the_cores_can_scatter(core, shape, dtype, count, reason):
    reasons = core.check_scatter(np.zeros(shape, dtype), count)
    assert [reason in actual for actual in reasons] == [True] * bool(reason)


def test_what_the_cores_can_pool():
    plan, rng = make_small_plan()[0], np.random.default_rng(0)
    depth, context = make_pool_inputs(rng, plan, 32, "int8")
    as_chw = np.moveaxis(context, -1, -3)
    cases = [  # the arguments, and a word of the A65's reason and of the EV74's further one
        ((depth, context, plan), None, None),
        ((*make_pool_inputs(rng, plan, 16, "bfloat16", (1,)), plan), None, None),
        ((np.moveaxis(depth, -1, -3), as_chw, plan, "chw"), None, None),
        ((*make_pool_inputs(rng, plan, 16, "float32"), plan), "not float32", None),
        ((*make_pool_inputs(rng, plan, 16, "float16"), plan), "not float16", None),
        ((*make_pool_inputs(rng, plan, 16, "int8", (2,)), plan), "one sample", None),
        ((depth, context, make_small_plan(order="yx")[0]), "order 'xy'", None),
        ((to_planar(depth), as_chw, plan, "chw"), "both be channels-last", None),
        ((to_planar(depth), to_planar(context), plan, "chw"), None, "context must be stored"),
        (
            (to_planar(depth), to_planar(context)[:, ::2], plan, "chw"),
            "both dense",
            "context must be",
        ),
        ((depth, context[..., :16], plan), "and dense", "context must be"),
        ((np.pad(depth, 1)[1:-1, 1:-1, 1:-1, 1:-1], context, plan), "and dense", None),
        ((depth[::-1], context, plan), "and dense", None),
        ((*make_pool_inputs(rng, plan, 9, "int8"), plan), None, "multiple of 16"),
    ]
    for arguments, general, further in cases:
        for core, words in ((gp.a65, [general]), (gp.ev74, [general, further])):
            pairs = zip(filter(None, words), core.check_pool(*arguments), strict=True)
            assert all(word in reason for word, reason in pairs)
    assert "the output" in gp.ev74.check_pool(depth, context, plan, channels_last=False)[0]


@pytest.mark.parametrize("core", [gp.a65, gp.ev74])
@pytest.mark.parametrize("reload", [False, True])
def test_a_format_2_plan_must_fit_the_cache_for_its_context(core, reload):
    def check(**options):
        view, matrices = make_small_view(feature_size=(32, 5)), simulate.calibration(1, cameras=3)
        plan = gp.bev_pool_plan(**matrices, view=view, format=2, **options)
        plan = gp.BevPlan.from_bytes(plan.to_bytes()) if reload else plan
        return core.check_pool(
            *make_pool_inputs(np.random.default_rng(0), plan, 256, "bfloat16"), plan
        )

    assert check(context_channels=256, dtype="bfloat16") == []
    [reason] = check(context_channels=16, dtype="int8")
    assert "only 2 fit; build it with context_channels=256 and dtype='bfloat16'" in reason
