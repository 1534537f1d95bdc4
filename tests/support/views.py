"""Small views and plans, and random inputs for them."""

import numpy as np

import gpu_prep as gp
from gpu_prep import simulate
from tests.support import bev_oracle
from tests.support.oracle import DTYPES


def make_small_view(**overrides):
    """Three z cells, and a grid that is neither square nor a multiple of a tile."""
    settings = {
        "image_size": (256, 704),
        "feature_size": (3, 5),
        "depth_range": (1, 15, 2),
        "x_range": (-9, 9, 2),
        "y_range": (-11, 11, 2),
        "z_range": (-3, 3, 2),
    }
    return gp.BevView.from_ranges(**settings | overrides)


def make_small_plan(seed=1, format=1, **overrides):
    view, calibration = make_small_view(**overrides), simulate.calibration(seed, cameras=3)
    plan = gp.bev_pool_plan(**calibration, view=view, format=format, context_channels=16)
    return plan, bev_oracle.plan(calibration, view, by_column=format == 2)


def make_plan_from_cells(cells, shape, order="xy"):
    return gp.BevPlan.from_bytes(bev_oracle.write_format1(cells, shape), order)


def make_random_values(rng, shape, dtype):
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    return (rng.normal(0, 1, shape) * 10.0 ** rng.integers(-3, 2, shape)).astype(DTYPES[dtype])


def make_pool_inputs(rng, plan, channels, dtype="float32", batch=()):
    """Depth and context in axes "hwc"."""
    pixels = *batch, plan.shape.cameras, plan.shape.height, plan.shape.width
    return [
        make_random_values(rng, (*pixels, size), dtype) for size in (plan.shape.depths, channels)
    ]
