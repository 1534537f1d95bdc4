"""Small configs and awkward clouds."""

import numpy as np
from hypothesis import strategies as st

import gpu_prep as gp

SPECIAL = np.array(
    [0x7FC00000, 0xFFC12345, 0x7F812345, 0x7F800000, 0xFF800000, 0x80000000, 1, 0x80000001],
    np.uint32,
).view(np.float32)
ROUNDINGS = ("nearest-even", "toward-zero", "toward-positive", "toward-negative")

seeds = st.integers(0, 2**32 - 1)


def make_unit_grid(**overrides):
    """1 m cells over x, y in 0..4 and z in 0..1."""
    settings = {
        "columns": ("x", "y", "z", "intensity"),
        "point_cloud_range": (0, 0, 0, 4, 4, 1),
        "voxel_size": (1, 1, 1),
        "max_voxels": 16,
        "max_points_per_voxel": 4,
        "intensity_range": (-1, 6),
    }
    return gp.VoxelConfig(**settings | overrides)


def make_points(*positions):
    """Points at x, (x, y) or (x, y, z), with their index as intensity."""
    rows = [(*np.atleast_1d(p), 0.5, 0.5)[:3] for p in positions]
    return np.column_stack([np.reshape(rows, (-1, 3)), np.arange(len(rows))]).astype(np.float32)


def make_edge_case_cloud(rng, config, size):
    """Random points, many on or one float beside a cell edge, some special in any column."""
    lo, cell = np.float32(config.point_cloud_range[:3]), np.float32(config.voxel_size)
    position = rng.uniform(-0.06, 1.06, (size, 3)) * config.grid
    edges = lo + np.rint(position).astype(np.float32) * cell
    edges = np.nextafter(edges, edges + rng.integers(-1, 2, edges.shape).astype(np.float32))
    points = rng.normal(0, 3, (size, len(config.columns))).astype(np.float32)
    points[:, :3] = np.where(rng.random((size, 3)) < 0.25, edges, lo + position * cell)
    special = rng.random(points.shape) < 0.02
    points[special] = rng.choice(SPECIAL, special.sum())
    return points


@st.composite
def draw_quantization(draw):
    factor = draw(st.sampled_from([1 / 128, 0.00771821, 0.5, 2.720007, 100.0]))
    return gp.Quantization(
        **{draw(st.sampled_from(["scale", "multiplier"])): factor},
        zero_point=draw(st.sampled_from([0, 1, 8, -128, 127])),
        rounding=draw(st.sampled_from(ROUNDINGS)),
    )


@st.composite
def draw_config(draw, encoding, dtype, columns):
    """Any valid config with these three, which each cost a compilation on the CPU."""
    mixes_cells = encoding in ("raw", "normalize")
    layouts = ["packed", "flat", "padded"] + ([] if encoding == "mean" else ["ctm", "cmt"])
    layout, bounds = draw(st.sampled_from(layouts)), draw(st.sampled_from(["cell", "open", "xy"]))
    z_cells = 1 if bounds != "cell" or layout in ("ctm", "cmt") else draw(st.integers(1, 3))
    lo = draw(st.sampled_from([(0, 0, 0), (-0.48, 39.04, -3), (-51.2, -0.3, 1)]))
    size = draw(st.sampled_from([(0.16, 0.16, 4), (0.2, 0.075, 0.1), (1, 0.32, 0.5)]))
    cells = draw(st.sampled_from([(1, 1), (4, 3), (5.5, 7.4)]))
    return make_unit_grid(
        columns=("x", "y", "z", "intensity", "time", "ring")[:columns],
        point_cloud_range=(*lo, *np.add(lo, np.multiply(size, (*cells, z_cells)))),
        voxel_size=size,
        max_voxels=draw(st.sampled_from([1, 2, 9, 37, 150])),
        max_points_per_voxel=draw(st.sampled_from([1, 3, 20])),
        max_points=draw(st.sampled_from([None, None, 50])),
        overflow=draw(st.sampled_from(["drop", "merge", "merge-dsp"][: 3 if mixes_cells else 1])),
        quantization=draw(draw_quantization()) if dtype == "int8" else None,
        alignment=draw(st.sampled_from([1, 16, (16, 1), (4, 8)])),
        encoding=encoding,
        dtype=dtype,
        layout=layout,
        bounds=bounds,
    )
