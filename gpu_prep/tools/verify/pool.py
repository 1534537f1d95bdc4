"""The check of a pooled grid, and the common faults of a device's pool."""

import dataclasses
import math
from typing import Any

import numpy as np

from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.tools.verify import check, conversion, reference
from gpu_prep.tools.verify.check import Hypotheses, Hypothesis, RowSubset
from gpu_prep.tools.verify.dump import Dump
from gpu_prep.tools.verify.frustum import Frustum
from gpu_prep.tools.verify.grids import compare_grids, read_grid, select_cells
from gpu_prep.tools.verify.settings import Setup

EXACT_BITS = 24  # of an integer in float32


class PoolCheck(check.Check):
    """Uses the dump's `plan` if there is one, and otherwise builds it."""

    def __init__(
        self, frustum: Frustum, plan: BevPlan | None, dump: Dump, initial_setup: Setup, backend: str
    ) -> None:
        if not {"depth", "context"} <= dump.keys():
            raise ValueError("checking a pooled grid needs its inputs: give --depth and --context")
        self.frustum, self.dump, self.backend = frustum, dump, backend
        self.initial_setup = initial_setup
        self.plan = plan and dataclasses.replace(plan, order="xy")
        self._sums: dict[Any, np.ndarray] = {}
        self._lengths: dict[BevPlan, np.ndarray] = {}
        depth, context = self._read_inputs(initial_setup)
        self.dtype = depth.dtype.name
        self.channels = frustum.shape.nz * context.size // frustum.shape.pixels

    def _read_actual(self, setup: Setup) -> np.ndarray:
        shape, dtype = self.frustum.shape, "int8" if setup.quantization else self.dtype
        plane = (shape.ny, shape.nx) if setup.config.order == "yx" else (shape.nx, shape.ny)
        layout = reference.get_pool_layout(setup)
        grid = read_grid(self.dump["bev"], dtype, (*plane, self.channels), layout)
        return grid if setup.config.order == "yx" else grid.swapaxes(0, 1)

    def compare(self, setup: Setup, subset: RowSubset = None) -> check.Comparison:
        grid, counts, q = self._read_actual(setup), self._count_points(setup), setup.quantization
        if setup is self.initial_setup and not setup.assumed:
            depth, context = self._read_inputs(setup)
            bev = reference.pool(depth, context, self._get_plan(setup), setup, self.backend)
            expected = select_cells(bev[0].T, subset)
        else:
            sums = select_cells(self._compute_sums(setup), subset)
            expected = conversion.convert(sums, grid.dtype.name, q, setup.assumed)

        def describe_source(y: int, x: int) -> str:
            return f"Source: the sum of {counts[y, x]:,} frustum points."

        return compare_grids(expected, grid, counts > 0, describe_source, setup, subset)

    def list_faults(self, setup: Setup) -> Hypotheses:
        options = setup.options
        yield from conversion.list_faults(setup, self.dtype)
        yield Hypothesis(
            check.OTHER_LAYOUT, {"layout": "nchw" if options.layout == "nhwc" else "nhwc"}
        )
        yield check.override("x and y are swapped in the grid", order=setup.config.order[::-1])
        axes = "chw" if options.axes == "hwc" else "hwc"
        yield Hypothesis("the inputs have their axes in the other order", {"axes": axes})
        for key, common in (("depth_zero_point", (0, -128)), ("context_zero_point", (0,))):
            for zero_point in common if self.dtype == "int8" else ():
                cause = f"the device has another zero point for {key.partition('_')[0]}"
                yield Hypothesis(cause, {key: zero_point})
        if self.plan is None:
            format = 3 - (options.plan_format or 1)
            yield Hypothesis("the device sums in the other format's order", {"plan_format": format})
            yield check.assume("floored-cells")

    def fit_parameters(self, setup: Setup) -> Hypotheses:
        if setup.quantization:
            used = self._count_points(setup) > 0
            pairs = self._compute_sums(setup)[used].ravel(), self._read_actual(setup)[used].ravel()
            yield from conversion.fit_parameters(*pairs, setup.quantization)

    def list_relaxations(self, setup: Setup) -> Hypotheses:
        yield check.assume("stale-cells")
        if not setup.quantization:
            sums = self._compute_sums(setup)
            largest = np.abs(sums).max(initial=1e-30, where=np.isfinite(sums))
            power = math.ceil(math.log10(largest))
            atols = tuple(float(f"1e{power - digits}") for digits in (7, 6, 5))
            yield from check.list_tolerances(self.dtype, atols)

    def _get_plan(self, setup: Setup) -> BevPlan:
        return self.plan or self.frustum.get_plan(setup)

    def _count_points(self, setup: Setup) -> np.ndarray:
        plan = self._get_plan(setup)
        if plan not in self._lengths:
            self._lengths[plan] = plan.cell_lengths()[0].sum(axis=2).T
        return self._lengths[plan]

    def _read_inputs(self, setup: Setup) -> list[np.ndarray]:
        return reference.read_pool_inputs(self.dump, self.frustum.shape, setup)

    def _compute_sums(self, setup: Setup) -> np.ndarray:
        """Return the float32 [y, x, C] sums before their conversion."""
        plan, options = self._get_plan(setup), setup.options
        key = plan, options.axes, options.depth_zero_point, options.context_zero_point
        if key not in self._sums:
            depth, context = (array.astype(np.float32) for array in self._read_inputs(setup))
            if self.dtype != "int8":
                sums = bev_pool(depth, context, plan, options.axes)
            else:
                # Taken a few bits of depth at a time, float32 sums these integers exactly.
                bits = max(EXACT_BITS - 8 - int(self._count_points(setup).max()).bit_length(), 1)
                rest, total = depth - options.depth_zero_point, np.zeros(1)
                for shift in range(0, 8, bits):
                    digit, rest = np.fmod(rest, 2**bits), np.trunc(rest / 2**bits)
                    part = bev_pool(digit, context - options.context_zero_point, plan, options.axes)
                    total = total + part * 2**shift
                sums = np.asarray(total, np.float32)
            self._sums[key] = sums[0].T
        return self._sums[key]
