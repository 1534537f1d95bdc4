"""One call of an op, which can be compared between the backends or have its launches recorded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep.bev_plan.plan import get_device_tables
from gpu_prep.core.arrays import get_device, to_torch
from gpu_prep.tools.timing.measure import list_arrays, make_byte_verifier
from testkit.compiled import Launch, record_launches

OpWithInputs = tuple[Callable[..., Any], list[np.ndarray]]  # op(backend, *inputs), and its inputs


@dataclass
class Check:
    name: str
    prepare: Callable[[int], OpWithInputs]  # takes the points of a cloud
    waits: bool = False  # the host reads a kernel's result, so the kernels must really run

    def run(self, device: str, points: int, repeats: int) -> None:
        """Raise unless Triton gives the CPU's bytes, and the same bytes each time."""
        op, inputs = self.prepare(points)
        verify = make_byte_verifier(op("cpu", *map(to_torch, inputs)))
        device_inputs = [to_torch(array).to(device) for array in inputs]
        first = op("triton", *device_inputs)
        verify(first)
        for _ in range(repeats - 1):
            pairs = zip(
                _view_bytes(first, device),
                _view_bytes(op("triton", *device_inputs), device),
                strict=True,
            )
            if not all(torch.equal(*pair) for pair in pairs):
                raise AssertionError("the result changed between runs")

    def collect_launches(self, device: str, points: int = 500) -> list[Launch]:
        op, inputs = self.prepare(points)
        with record_launches(execute=self.waits) as launches:
            op("triton", *(to_torch(array).to(device) for array in inputs))
        return launches


def _view_bytes(result: Any, device: str) -> list[torch.Tensor]:
    """The bytes, compared on the device so that a hundred repeats are quick."""
    if isinstance(result, gp.BevPlan):
        result = get_device_tables(result, get_device(torch.empty(0, device=device)))
    return [to_torch(array).contiguous().view(torch.uint8) for array in list_arrays(result)]
