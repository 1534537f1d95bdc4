import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch

import gpu_prep as gp
from bench.peers import plain_torch
from gpu_prep import simulate
from gpu_prep.core.threads import limit_threads
from tests.support import bev_oracle
from tests.support.backends import assert_same
from tests.support.oracle import DTYPES
from tests.support.views import (
    make_plan_from_cells,
    make_pool_inputs,
    make_small_plan,
    make_small_view,
)

TO_INT8 = gp.Quantization(scale=0.3, zero_point=5, rounding="toward-zero")
REQUANTIZE = gp.Quantization(multiplier=0.003, zero_point=-4)


def arrange(array, how):
    """The same values in axes "hwc" or "chw", with some layout in memory."""
    if how == "hwc slice":
        return np.concatenate([array, array], axis=-1)[..., : array.shape[-1]]
    if how == "hwc":
        return array
    if how == "hwc by column":
        return np.ascontiguousarray(array.swapaxes(-2, -3)).swapaxes(-2, -3)
    if how == "hwc odd start":
        return np.concatenate([array[..., :1], array, array[..., :3]], axis=-1)[..., 1:-3]
    channels_last = np.moveaxis(array, -1, -3)
    if how == "chw slice":
        padded = np.ascontiguousarray(np.concatenate([channels_last] * 2, axis=-3))
        return padded[..., array.shape[-1] :, :, :]
    return channels_last if how == "chw channels-last" else np.ascontiguousarray(channels_last)


@pytest.mark.parametrize(
    ("dtype", "channels", "layout", "format", "order", "channels_last", "quantization"),
    [
        ("float32", 80, "hwc", 1, "xy", True, None),
        ("float32", 5, "chw", 2, "yx", False, None),
        ("float32", 131, "chw channels-last", 1, "yx", True, TO_INT8),
        ("float16", 16, "hwc slice", 2, "xy", False, None),
        ("bfloat16", 80, "chw slice", 1, "xy", True, None),
        ("bfloat16", 1, "hwc", 2, "yx", True, None),
        ("bfloat16", 80, "hwc", 1, "xy", True, None),
        ("bfloat16", 38, "hwc by column", 2, "xy", False, None),
        ("int8", 80, "hwc", 2, "xy", True, REQUANTIZE),
        ("int8", 132, "chw channels-last", 1, "xy", True, REQUANTIZE),
        ("int8", 12, "hwc odd start", 1, "xy", True, REQUANTIZE),
        ("int8", 7, "chw", 1, "yx", False, REQUANTIZE),
    ],
)
def test_equal_to_the_oracle(
    backend, dtype, channels, layout, format, order, channels_last, quantization
):
    plan, cells = make_small_plan(format=format, order=order)
    depth, context = make_pool_inputs(
        np.random.default_rng(channels), plan, channels, dtype, batch=(2,)
    )
    zero_points = (-128, 9) if dtype == "int8" else (0, 0)
    if dtype != "int8":
        context[0, 0, 0, :3, 0] = np.nan, np.inf, -0.0
        depth[1, 1] *= DTYPES[dtype](1e-4 if dtype == "float16" else 1e-38)
    bev = backend.bev_pool(
        *(arrange(depth, layout), arrange(context, layout), plan, layout[:3]),
        *(*zero_points, quantization),
        channels_last=channels_last,
    )
    bev = getattr(bev, "codes", bev)
    expected = [
        bev_oracle.pool(*sample, cells, plan.shape[4:], order, zero_points, quantization)
        for sample in zip(depth, context, strict=True)
    ]
    assert_same(bev, np.stack(expected))
    assert (bev.transpose(0, 2, 3, 1) if channels_last else bev).flags.c_contiguous


def test_each_sample_has_its_own_plan_on_a_grid_of_several_patches(backend):
    view = make_small_view(x_range=(-9, 9, 0.5), y_range=(-9, 9, 0.5), z_range=(-9, 9, 18))
    samples = [simulate.calibration(seed, cameras=2) for seed in (1, 2)]
    batch = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    plan = backend.bev_pool_plan(**batch, view=view)
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 5, batch=(2,))
    bev = backend.bev_pool(depth, context, plan)
    for b, sample in enumerate(samples):
        cells = bev_oracle.plan(sample, view)
        assert_same(bev[b], bev_oracle.pool(depth[b], context[b], cells, view.nx))


def test_sums_are_float32_and_in_plan_order(backend):
    plan = make_plan_from_cells({0: list(range(12))}, (1, 12, 1, 1, 1, 1, 1))
    depth = np.array([1, 2**-8, *[2**-26] * 10], DTYPES["bfloat16"]).reshape(1, 1, 1, 12)
    bev = backend.bev_pool(depth, np.ones_like(depth[..., :1]), plan)
    assert bev.view(np.uint16).item() == 0x3F80


def test_products_are_rounded_before_they_are_added(backend):
    plan = make_plan_from_cells({0: [0, 1]}, (1, 1, 1, 2, 1, 1, 1))
    depth, context = np.float32([[-1 - 2**-11, 1 + 2**-12], [1, 1 + 2**-12]]).reshape(2, 1, 1, 2, 1)
    assert backend.bev_pool(depth, context, plan).item() == 0  # a fused multiply-add gives 2**-24


@pytest.mark.parametrize("channels", [1, 4])  # a GPU loads four as one word
def test_an_int8_sum_past_int32_does_not_wrap(backend, channels):
    if (backend.name, backend.device) == ("triton", "cpu"):
        pytest.skip("a cell this long takes a minute to interpret")
    points = 33_100
    plan = make_plan_from_cells({0: list(range(points))}, (1, 100, 1, points // 100, 1, 1, 1))
    depth, context = (np.full((1, 1, points // 100, n), 127, np.int8) for n in (100, channels))
    quantization = gp.Quantization(scale=2.0**25)
    bev = backend.bev_pool(depth, context, plan, "hwc", -128, -128, quantization)
    assert bev.ravel().tolist() == [round(points * 255 * 255 / 2**25)] * channels == [64] * channels


def test_both_formats_give_the_same_int8_bytes(backend):
    plans = [make_small_plan(format=format)[0] for format in (1, 2)]
    inputs = make_pool_inputs(np.random.default_rng(0), plans[0], 80, "int8")
    assert_same(*(backend.bev_pool(*inputs, plan, quantization=REQUANTIZE) for plan in plans))


def test_one_pixel_by_hand(backend):
    plan = make_plan_from_cells({0: [0], 1: [1]}, (1, 2, 1, 1, 2, 1, 1))
    depth, context = (
        torch.tensor([[[values]]], device=backend.device, requires_grad=True)
        for values in ([0.25, 0.75], [2.0])
    )
    bev = gp.bev_pool(depth, context, plan, backend=backend.name).flatten()
    bev.backward(bev.new_tensor([3, 5]))
    assert bev.tolist() == [0.5, 1.5]
    assert (depth.grad.flatten().tolist(), context.grad.item()) == ([6, 10], 4.5)


def gradients(inputs, plan, upstream, device="cpu", **options):
    inputs = [x.to(device).detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(gp.bev_pool(*inputs, plan, **options), inputs, upstream.to(device))


@pytest.mark.parametrize(
    ("dtype", "channels", "axes", "order", "batch"),
    [
        ("float32", 80, "hwc", "xy", (2,)),
        ("float32", 5, "chw", "yx", ()),
        ("bfloat16", 80, "chw", "xy", (2,)),
        ("float16", 16, "hwc", "yx", ()),
        ("float32", 300, "hwc", "xy", ()),
    ],
)
def test_gradients_match_dense_torch_and_the_cpu_bytes(
    backend, dtype, channels, axes, order, batch
):
    plan, cells = make_small_plan(order=order)
    arrays = make_pool_inputs(np.random.default_rng(1), plan, channels, dtype, batch)
    inputs = [backend.tensor(arrange(array, axes)).cpu() for array in arrays]
    depth, context = exact = [x.double().requires_grad_() for x in inputs]
    if axes == "hwc":
        depth, context = depth.movedim(-1, -3), context.movedim(-1, -3)
    members = torch.zeros(plan.shape.cells, plan.shape.points, dtype=torch.float64)
    for cell, points in cells.items():
        members[cell, points] = 1
    lifted = torch.einsum("...ndhw,...nchw->...ndhwc", depth, context)
    dense = (members @ lifted.reshape(-1, plan.shape.points, channels)).reshape(
        -1, 9, 11, 3 * channels
    )
    dense = dense.permute((0, 3, 1, 2) if order == "xy" else (0, 3, 2, 1))
    upstream = torch.randn(dense.shape, generator=torch.manual_seed(0)).to(inputs[0].dtype)

    found = gradients(inputs, plan, upstream, backend.device, axes=axes, backend=backend.name)
    reference = gradients(inputs, plan, upstream, axes=axes, backend="cpu")
    expected = torch.autograd.grad(dense, exact, upstream.double())
    for ours, on_cpu, wanted in zip(found, reference, expected, strict=True):
        assert_same(ours, on_cpu)
        tolerance = 2 * torch.finfo(ours.dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "channels"), [("float32", 80), ("bfloat16", 80), ("float32", 17)]
)
def test_every_layout_at_full_size_on_the_cpu(dtype, channels):
    """Small whole numbers sum exactly in any order, so torch gives the very bytes."""
    plan = gp.bev_pool_plan(**simulate.calibration(1), view=gp.load_config("bevfusion-nuscenes"))
    inputs = [x.round() for x in make_pool_inputs(np.random.default_rng(0), plan, channels)]
    expected = plain_torch.make_bag_pool(plan, "cpu", 1)(*map(torch.from_numpy, inputs))
    expected = expected.numpy().astype(DTYPES[dtype])
    for axes, channels_last in itertools.product(("hwc", "chw"), (True, False)):
        arrays = [arrange(array.astype(DTYPES[dtype]), axes) for array in inputs]
        assert_same(gp.bev_pool(*arrays, plan, axes, channels_last=channels_last), expected)


def test_pooling_does_not_keep_a_plan_alive():
    plan = make_plan_from_cells({0: [0]}, (1, 3, 2, 4, 2, 2, 1))
    gp.bev_pool(DEPTH, CONTEXT, plan)
    reference = weakref.ref(plan)
    del plan
    assert reference() is None


def test_threads_do_not_change_the_bytes():
    plan = gp.bev_pool_plan(**simulate.calibration(1), view=gp.load_config("bevdet-nuscenes"))
    inputs = make_pool_inputs(np.random.default_rng(0), plan, 80, "bfloat16")
    planar = [arrange(array, "chw") for array in inputs]
    with limit_threads(1):
        expected = gp.bev_pool(*planar, plan, "chw")
    with limit_threads(3):
        assert_same(gp.bev_pool(*planar, plan, "chw"), expected)
        assert_same(gp.bev_pool(*inputs, plan), expected)
        assert_same(gp.bev_pool(*inputs, plan, channels_last=False), expected)


def test_marks():
    plan, _ = make_small_plan()
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 80, "int8")
    marked = gp.Quantized(depth, 0.5, -128), gp.Quantized(context, 0.25, 9)
    plain = gp.bev_pool(depth, context, plan, "hwc", -128, 9, REQUANTIZE)
    bev = gp.bev_pool(*marked, plan, quantization=REQUANTIZE)
    assert_same(bev.codes, plain)
    assert (bev.scale, bev.zero_point) == (np.float32(0.125) / np.float32(0.003), -4)
    assert_same(gp.bev_pool(marked[0], context, plan, "hwc", None, 9, REQUANTIZE), plain)
    floats = make_pool_inputs(np.random.default_rng(0), plan, 131)
    assert gp.bev_pool(*floats, plan, quantization=TO_INT8).scale == np.float32(0.3)


def test_a_scale_with_marked_inputs_is_the_real_one(backend):
    plan, _ = make_small_plan()
    depth, context = make_pool_inputs(np.random.default_rng(0), plan, 8, "int8")
    marked = gp.Quantized(depth, 1 / 255, -128), gp.Quantized(context, 0.1, 0)
    bev = backend.bev_pool(*marked, plan, quantization=gp.Quantization(scale=0.4, zero_point=3))
    real = gp.bev_pool((depth + np.float32(128)) / 255, context * np.float32(0.1), plan)
    assert (bev.scale, bev.zero_point) == (np.float32(0.4), 3)
    assert abs((bev.codes - 3.0) * bev.scale - real).max() <= 0.2001
    multiplier = float(np.float32(1 / 255)) * float(np.float32(0.1)) / float(np.float32(0.4))
    same = gp.Quantization(multiplier=multiplier, zero_point=3)
    assert_same(bev.codes, gp.bev_pool(*marked, plan, quantization=same).codes)
    with pytest.raises(ValueError, match="both depth and context to be Quantized"):
        gp.bev_pool(marked[0], context, plan, quantization=gp.Quantization(scale=0.4))


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 40), ("bfloat16", 80), ("int8", 9)])
def test_cells_of_every_length_across_patches(backend, dtype, channels):
    rng, shape = np.random.default_rng(0), (2, 8, 9, 10, 34, 2, 1)
    lengths = [0, 1, 7, 8, 9, 31, 64, 128, 129, 161, 300, 3, 0, 17] + [2] * 30
    points = np.split(rng.permutation(1440), np.cumsum(lengths))
    plan = make_plan_from_cells(
        dict(zip(rng.permutation(68).tolist(), points[:-1], strict=False)), shape
    )
    inputs, quantization = make_pool_inputs(rng, plan, channels, dtype), None
    if dtype == "int8":
        inputs, quantization = [gp.Quantized(x, 0.5, 7) for x in inputs], REQUANTIZE
    found, wanted = (on.bev_pool(*inputs, plan, quantization=quantization) for on in (backend, gp))
    assert_same(getattr(found, "codes", found), getattr(wanted, "codes", wanted))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", ["built", "cached", "moved", "loaded", "traced"])
def test_a_plan_from_inference_mode_trains(backend, way, compiled):
    view, stored = make_small_view(), pickle.dumps(make_small_plan()[0].to(backend.device))
    matrices = [backend.tensor(m) for m in simulate.calibration(1, cameras=3).values()]
    make = {
        "built": lambda: gp.bev_pool_plan(*matrices, view, backend=backend.name),
        "cached": lambda: gp.PlanCache()(*matrices, view, backend=backend.name),
        "moved": lambda: make_small_plan()[0].to(backend.device),
        "loaded": lambda: pickle.loads(stored),
    }
    make["traced"] = torch.compile(make["built"], backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    with torch.inference_mode():
        plan = make[way]()
    arrays = make_pool_inputs(np.random.default_rng(0), plan, 2)
    inputs = [backend.tensor(array).requires_grad_() for array in arrays]
    pool = gp.nn.BevPool(plan, backend=None if backend.device == "cpu" else backend.name)
    bev = (torch.compile(pool, backend="aot_eager", fullgraph=True) if compiled else pool)(*inputs)
    wanted = gradients([x.cpu() for x in inputs], make_small_plan()[0], torch.ones(bev.shape))
    assert_same(torch.autograd.grad(bev.sum(), inputs)[1], wanted[1])


PLAN = make_plan_from_cells({0: [0]}, (1, 3, 2, 4, 2, 2, 1))
DEPTH, CONTEXT = make_pool_inputs(np.random.default_rng(0), PLAN, 16)
CODES = {"depth": DEPTH.astype("i1"), "context": CONTEXT.astype("i1"), "quantization": REQUANTIZE}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": "chw"}, r"depth must have shape \[1, 3, 2, 4\]"),
        ({"context": CONTEXT[:, :1]}, "context must have shape"),
        ({"depth": DEPTH[None]}, "context must have shape"),
        ({"context": CONTEXT.astype("f2")}, "one dtype"),
        ({"depth": DEPTH[:, ::-1]}, "strides"),
        ({"depth_zero_point": 1}, "must be 0"),
        ({"plan": PLAN.to_bytes()}, "BevPlan"),
        (CODES | {"quantization": None}, "need a quantization"),
        (CODES | {"depth": gp.Quantized(CODES["depth"], [1] * 3, 0, 3)}, "per-channel"),
        (
            CODES | {"depth": gp.Quantized(CODES["depth"], 1, 2), "depth_zero_point": 3},
            "has zero point 2",
        ),
        ({"depth": gp.Quantized(DEPTH, 1, 0)}, "int8 codes"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.bev_pool(**{"depth": DEPTH, "context": CONTEXT, "plan": PLAN} | changes)
