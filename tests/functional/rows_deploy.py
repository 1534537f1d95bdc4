"""The rows of `test_routes` for quantizing."""

import numpy as np

import gpu_prep as gp
from gpu_prep.ops.quantize import fake_quantize
from tests.functional.rows import Row

RNG = np.random.default_rng(1)
VALUES, CODES = RNG.normal(0, 30, (5, 3)).astype("f4"), RNG.integers(-128, 128, (5, 3), np.int8)
QUANTIZATION = gp.Quantization(scale=0.3, zero_point=8)


def as_complex(array):
    return (array.astype(np.complex64),)


ROWS = [
    Row(
        "quantize",
        lambda values, backend: gp.quantize(values, QUANTIZATION, backend).codes,
        [VALUES],
        onnx=True,
        corrupt_inputs=as_complex,
    ),
    Row(
        "dequantize",
        lambda codes, backend: gp.dequantize(
            gp.Quantized(codes, [0.1, 0.2, 0.7], [3, -128, 0], 1), backend=backend
        ),
        [CODES],
        onnx=True,
        corrupt_inputs=as_complex,
    ),
    Row(
        "FakeQuantize",
        lambda values, backend: fake_quantize(values, QUANTIZATION, backend),
        [VALUES],
        differentiable=(0,),
        onnx=True,
        corrupt_inputs=as_complex,
    ),
]

NOT_OPS = {"device_bytes", "tiled_canvas_format"}
