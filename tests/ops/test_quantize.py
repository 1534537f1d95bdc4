"""quantize, dequantize and FakeQuantize, against the oracle."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep.core.arrays import to_torch
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import SPECIAL, make_points, make_unit_grid, seeds

f32 = np.float32
# Each row costs a compilation, so between them they take each type, rounding and factor once.
VARIANTS = [
    ("float32", {"scale": 0.3}),
    ("float16", {"multiplier": 2.720007, "rounding": "toward-zero"}),
    ("bfloat16", {"scale": 0.00771821, "rounding": "toward-positive"}),
    ("float32", {"scale": 1 / 128, "rounding": "toward-negative"}),
]


@np.errstate(all="ignore")
def awkward(quantization, dtype="float32"):
    """Every half step to well past both ends, each with its neighbours, and special values."""
    halves = np.arange(-530, 530, dtype=f32) * f32(quantization.step / 2)
    values = [halves, np.nextafter(halves, f32(np.inf)), np.nextafter(halves, f32(-np.inf))]
    return np.concatenate([*values, SPECIAL]).astype(oracle.DTYPES[dtype])


@pytest.mark.parametrize(("dtype", "settings"), VARIANTS)
@pytest.mark.parametrize("zero_point", [0, 7, -128])
@np.errstate(all="ignore")
def test_the_codes_the_round_trip_and_its_gradient(backend, dtype, settings, zero_point):
    q = gp.Quantization(**settings, zero_point=zero_point)
    values = awkward(q, dtype)
    codes = oracle.convert(f32(values), "int8", q)
    restored = oracle.convert((f32(codes) - f32(zero_point)) * f32(q.step), dtype)

    marked = backend.quantize(values, q)
    assert_same(marked.codes, codes)
    assert (marked.scale, marked.zero_point) == (q.step, zero_point)
    assert_same(backend.dequantize(marked, dtype=dtype), restored)

    module, leaf = gp.nn.FakeQuantize(q, backend.name), backend.tensor(values).requires_grad_()
    assert_same(module(leaf.detach()), restored)
    result = module(leaf)
    assert_same(result, restored)
    result.backward(leaf.detach())
    scaled = f32(values) / f32(q.scale) if q.scale else f32(values) * f32(q.multiplier)
    unsaturated = oracle.ROUND[q.rounding](scaled) + zero_point
    passes = (unsaturated >= -128) & (unsaturated <= 127)
    assert_same(leaf.grad, np.where(passes, values, np.zeros_like(values)))


def test_training_sees_the_bytes_that_voxelize_gives_the_chip():
    config = make_unit_grid(dtype="int8", quantization={"scale": 0.3, "zero_point": 8})
    points = make_points(*np.random.default_rng(0).uniform(0, 4, (50, 2)))
    chip = gp.voxelize(points, config)
    exact = gp.voxelize(points, config.replace(dtype="float32", quantization=None)).features
    assert_same(gp.quantize(exact, config.quantization).codes, chip.features)
    seen = gp.nn.FakeQuantize(config.quantization)(exact)
    assert_same(seen, gp.dequantize(chip.features, chip.quantization))


@given(seed=seeds, shape=st.sampled_from([(3, 2, 5), (2, 3, 2100), (700, 1, 7), (4, 0, 3)]))
def test_a_scale_for_each_index_of_any_axis_in_any_order_of_storage(backend, seed, shape):
    rng = np.random.default_rng(seed)
    codes = rng.integers(-128, 128, shape, np.int8).transpose(rng.permutation(3))
    axis = int(rng.integers(-3, 3))
    scales = f32(rng.uniform(0.01, 2, codes.shape[axis]))
    zero_points = rng.integers(-128, 128, len(scales))
    expected = (f32(np.moveaxis(codes, axis, -1)) - f32(zero_points)) * scales
    found = backend.dequantize(gp.Quantized(codes, scales, zero_points, axis))
    assert_same(found, np.moveaxis(expected, -1, axis))


def test_a_result_is_stored_as_its_input_is(backend):
    q = gp.Quantization(scale=0.3)
    values = backend.tensor(awkward(q)[1500:1620]).view(2, 3, 4, 5).permute(0, 3, 1, 2)
    module, leaf = gp.nn.FakeQuantize(q, backend.name), values.detach().requires_grad_()
    results = gp.quantize(values, q, backend.name).codes, module(leaf)
    assert [result.stride() for result in results] == [values.stride()] * 2
    assert_same(results[1], module(values.contiguous()))
    upstream = values.contiguous()
    assert_same(torch.autograd.grad(results[1], leaf, upstream)[0], upstream)


@pytest.mark.parametrize(
    "values",
    [np.array(1.7, f32), np.zeros((0, 4), f32), np.arange(9.0)[::-2], np.broadcast_to(f32(2), 3)],
)
def test_odd_arrays(backend, values):
    q = gp.Quantization(scale=0.3)
    marked = backend.quantize(values, q)
    assert_same(marked.codes, oracle.convert(np.array(values, f32), "int8", q))
    assert backend.dequantize(marked).shape == values.shape


def test_threads_and_float64_change_nothing():
    q = gp.Quantization(scale=0.3)
    values = np.resize(awkward(q), 2**20 + 77)
    assert_same(gp.quantize(values, q).codes, oracle.convert(values, "int8", q))
    leaf = to_torch(values[1500:1600]).double().requires_grad_()
    gp.nn.FakeQuantize(q)(leaf).sum().backward()
    assert_same(leaf.grad, np.ones(100))


CODES, HALF = np.zeros((2, 3), np.int8), gp.Quantization(scale=0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gp.quantize(CODES, HALF), "values must be float32"),
        (lambda: gp.quantize([1.0], HALF), "got list"),
        (lambda: gp.quantize(f32(CODES), 0.5), "must be a Quantization"),
        (lambda: gp.quantize(np.broadcast_to(f32(0), 2**35), HALF), "the limit is"),
        (lambda: gp.nn.FakeQuantize(None), "a float config has none"),
        (lambda: gp.dequantize(CODES), "need a quantization"),
        (lambda: gp.dequantize(f32(CODES), HALF), "int8 codes"),
        (lambda: gp.dequantize(CODES, HALF, "int8"), "dtype must be one of"),
        (lambda: gp.dequantize(gp.Quantized(CODES, 0.5, 1), HALF), "contradicts the codes"),
        (lambda: gp.dequantize(gp.Quantized(CODES, 0, 0)), "must be positive"),
        (lambda: gp.dequantize(gp.Quantized(CODES, [1, 1], 0, 1)), "must have 3 entries"),
        (lambda: gp.dequantize(gp.Quantized(CODES, [1, 1], 0, 2)), "the axis of codes"),
        (lambda: gp.dequantize(gp.Quantized(CODES, [1, 1], [0] * 3, 0)), "one zero point"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_per_channel_tables_do_not_accumulate():
    codes = np.ones((1, 512), np.int8)

    def dequantize(first, count):
        for index in range(first, first + count):
            values = gp.dequantize(gp.Quantized(codes, np.full(512, index, f32), 0, 1))
            assert values[0, 0] == index
        return tracemalloc.get_traced_memory()[0]

    dequantize(1, 1)
    tracemalloc.start()
    try:
        assert dequantize(2, 80) + 100_000 > dequantize(82, 80)  # 80 tables take 1 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fake_quantize_checks_the_limit_before_it_allocates(dtype):
    with pytest.raises(ValueError, match="the limit is"):
        gp.nn.FakeQuantize(HALF)(torch.zeros(1, dtype=dtype).expand(2**35))
