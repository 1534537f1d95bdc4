import numpy as np
import pytest
import torch

import gpu_prep as gp
from tests.support.backends import assert_same
from tests.support.onnx import export
from tests.support.views import make_pool_inputs, make_small_plan


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_scatter_takes_its_count_at_run_time(tmp_path, dynamo, packed):
    features = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
    coordinates = np.int32([[0, 0, 2, 4], [0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 2, 4]])
    inputs = (
        (features, coordinates) if packed else (features[None], coordinates[None, :, 2:].copy())
    )
    module = gp.nn.PillarScatter(3, 5, layout="nchw" if packed else "nhwc")
    exported = export(module, (*inputs, np.int32([2])), tmp_path / "scatter.onnx", dynamo)
    for count in np.int32([[0], [2], [4]]):
        assert_same(exported(*inputs, count), module(*inputs, count))


@pytest.mark.parametrize(
    ("dtype", "axes", "order", "dynamo"),
    [("float32", "chw", "yx", True), ("float32", "hwc", "xy", False), ("int8", "hwc", "xy", True)],
)
def test_pool_with_a_fixed_plan(tmp_path, dtype, axes, order, dynamo):
    plan, _ = make_small_plan(order=order)
    integer = {"quantization": gp.Quantization(multiplier=0.003), "depth_zero_point": -128}
    module = gp.nn.BevPool(plan, axes=axes, **(integer if dtype == "int8" else {}))

    def inputs(seed):
        arrays = make_pool_inputs(np.random.default_rng(seed), plan, 5, dtype, batch=(2,))
        return [a if axes == "hwc" else np.moveaxis(a, -1, -3).copy() for a in arrays]

    exported = export(module, inputs(0), tmp_path / "pool.onnx", dynamo)
    assert_same(exported(*inputs(1)), module(*inputs(1)))


class MarkedPool(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, depth, context):
        bev = self.pool(gp.Quantized(depth, 1 / 255, -128), gp.Quantized(context, 0.1, 3))
        return gp.dequantize(bev)


@pytest.mark.parametrize(
    ("dtype", "dynamo"), [("float32", True), ("float32", False), ("int8", False)]
)
def test_a_quantized_pool(tmp_path, dtype, dynamo):
    plan, _ = make_small_plan(feature_size=(1, 2))
    module = gp.nn.BevPool(plan, quantization=gp.Quantization(scale=0.21, zero_point=-5))
    module = MarkedPool(module) if dtype == "int8" else module
    first, second = (
        make_pool_inputs(np.random.default_rng(seed), plan, 5, dtype) for seed in (0, 1)
    )
    expected = module(*second)
    found = export(module, first, tmp_path / "pool.onnx", dynamo)(*second)
    assert_same(found, getattr(expected, "codes", expected))
    assert len(np.unique(found)) > 5


@pytest.mark.parametrize(
    ("settings", "standard"),
    [
        ({"scale": 0.3, "zero_point": 8}, True),
        ({"scale": 1 / 128}, True),
        ({"multiplier": 2.720007, "zero_point": 8}, False),
        ({"scale": 0.3, "rounding": "toward-zero"}, False),
    ],
)
def test_fake_quantize_becomes_a_standard_pair_where_that_is_exact(tmp_path, settings, standard):
    module = gp.nn.FakeQuantize(gp.Quantization(**settings))
    values = np.arange(-300, 300, dtype=np.float32) * np.float32(module.quantization.step / 2)
    exported = export(module, [values], tmp_path / "fake.onnx", dynamo=False)
    assert_same(exported(values), module(values))
    assert (b"QuantizeLinear" in (tmp_path / "fake.onnx").read_bytes()) == standard
