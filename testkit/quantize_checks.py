"""Calls that between them run the kernels of quantize, dequantize and `FakeQuantize`."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from testkit.check import Check, OpWithInputs


def _quantize(dtype: str, settings: dict[str, Any], points: int) -> OpWithInputs:
    quantization = gp.Quantization(**settings)
    values = np.random.default_rng(0).integers(-600, 600, (points, 11)) * (quantization.step / 2)
    values[::97, :3] = np.nan, -1e-40, np.inf

    def op(backend: str, array: torch.Tensor) -> Any:
        leaf = array.detach().requires_grad_()
        result = gp.nn.FakeQuantize(quantization, backend)(leaf)
        marked = gp.quantize(array, quantization, backend)
        by_channel = gp.Quantized(marked.codes, np.linspace(0.1, 2, 11), 3, 1)
        restored = [gp.dequantize(mark, None, dtype, backend) for mark in (marked, by_channel)]
        return marked, restored, result.detach(), torch.autograd.grad(result, leaf, array)

    return op, [values.astype(dtype)]


def list_checks(full_size: bool) -> Iterator[Check]:
    """As `kernel_checks.checks`. Their size follows from the number of points alone."""
    settings = {"scale": 0.00771821, "zero_point": 3, "rounding": "toward-zero"}
    yield Check("quantize float32", functools.partial(_quantize, "float32", settings))
