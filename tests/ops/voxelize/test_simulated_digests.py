"""Digests of the vendors' formats on a simulated cloud and rig, which need no outside data.

These digests do not come from the vendors' code. They were recorded from the CPU backend of
release 0.1, which reproduces the vendors' own digests on real scans (`test_real_data.py`), and the
literal oracle gave the same voxels. So they detect a change that the backends and the oracle share.
"""

import functools
import hashlib

import numpy as np
import pytest

import gpu_prep as gp

SIMA_QUANTIZATION = {"multiplier": 2.720007, "zero_point": 8, "rounding": "toward-zero"}
# A preset, its overrides, and the start of the SHA-256 of its features and coordinates.
VOXEL_CASES = [
    ("horizon-centerpoint", {}, "6cd7675d694b8f2f"),
    ("horizon-centerpoint", {"max_voxels": 1000}, "8d32a8f43876af12"),
    ("horizon-centerpoint", {"max_voxels": 1000, "overflow": "merge-dsp"}, "db3d85326abc5eb8"),
    (
        "horizon-centerpoint",
        {"max_voxels": 1000, "quantization": {"scale": 0.00771821}},
        "d3283f51bcb960d6",
    ),
    ("horizon-pointpillars", {"max_voxels": 500}, "8e025bfc3ca862e0"),
    ("sima-pointpillars", {}, "52e85ce2e4cd8e66"),
    ("sima-pointpillars", {"max_voxels": 1000, "max_points_per_voxel": 8}, "acd1295bd64b8159"),
    (
        "sima-pointpillars",
        {"max_voxels": 1000, "quantization": SIMA_QUANTIZATION},
        "635e544c70e94402",
    ),
    (
        "sima-pointpillars",
        {"max_voxels": 1000, "dtype": "bfloat16", "quantization": None},
        "7641d2a2bd04c654",
    ),
]
PLAN_DIGEST = "2cd94a99e6127e63"


@functools.cache
def make_cloud(columns):
    """Dense near the sensor, with many points on cell edges, and the same bytes everywhere.

    NumPy does not promise to keep its random streams, nor the last bit of its trigonometry.
    """
    integers = np.frombuffer(hashlib.shake_128(b"cloud").digest(8000 * 5 * 2), "<i2")
    x, y, z, radius, intensity = integers.reshape(5, -1) / 2**15
    radius = radius * radius * radius * radius * 60
    values = {
        "x": np.rint(x * radius * 40) / 40,
        "y": np.rint(y * radius * 40) / 40,
        "z": z * 4.5 - 1,
        "intensity": np.floor(np.abs(intensity) * 255) / (255 if len(columns) == 4 else 1),
        "time": np.arange(len(x)) // 800 * 0.05,
    }
    points = np.column_stack([values[name] for name in columns]).astype(np.float32)
    return np.vstack([points, points[5000:5100]])  # so that `merge` and `merge-dsp` differ


def make_rig():
    """Two cameras whose headings have rational sines and cosines."""
    poses, intrinsics, image_aug = np.tile(np.eye(4), (3, 2, 1, 1))
    for pose, (cos, sin) in zip(poses, [(0.8, 0.6), (-0.96, 0.28)], strict=True):
        pose[:3] = [[sin, 0, cos, 0.6 * cos], [-cos, 0, sin, 0.6 * sin], [0, -1, 0, -0.3]]
    intrinsics[:, :2, :3] = [[1260, 0, 810], [0, 1260, 480]]
    image_aug[:, :2] = [[0.48, 0, 0, -32], [0, 0.48, 0, -176]]
    return poses, intrinsics, image_aug, np.eye(4)


def compute_digest(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


# The interpreter would take minutes for these. Other tests compare its bytes with the CPU's.
compiled_backends = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@compiled_backends
@pytest.mark.parametrize(("preset", "overrides", "expected"), VOXEL_CASES)
def test_voxel_digests(backend, preset, overrides, expected):
    config = gp.load_config(preset, **overrides)
    out = backend.voxelize(make_cloud(config.columns), config)
    assert compute_digest(out.features, out.coordinates) == expected


@compiled_backends
def test_plan_digest(backend):
    plan = backend.bev_pool_plan(*make_rig(), view=gp.load_config("sima-bevfusion"))
    assert compute_digest(np.frombuffer(plan.to_bytes(), np.uint8)) == PLAN_DIGEST
