"""`verify` names each usual mistake of a voxelizer, and the arguments that reproduce it."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_prep as gp
from gpu_prep.config.encodings import ENCODINGS
from gpu_prep.core.checks import DTYPES
from gpu_prep.tools.verify import conversion
from gpu_prep.tools.verify.dump import wrap_arrays
from gpu_prep.tools.verify.settings import Setup
from gpu_prep.tools.verify.voxels import VoxelCheck
from tests.support import oracle
from tests.support.clouds import (
    draw_config,
    draw_quantization,
    make_edge_case_cloud,
    make_unit_grid,
    seeds,
)
from tests.tools.devices import f32, voxelize_with_atomics

GRID = {
    "point_cloud_range": (0, -0.8, -3, 1.28, 0.8, 1),
    "voxel_size": (0.16, 0.16, 4),
    "max_voxels": 90,
    "max_points_per_voxel": 6,
    "intensity_range": (0, 255),
}
HORIZON = gp.load_config("horizon-pointpillars", **GRID, layout="ctm", alignment=32)
SIMA = gp.load_config(
    "sima-pointpillars",
    **GRID,
    columns=HORIZON.columns,
    quantization={"multiplier": 30.1, "zero_point": 8},
)
PACKED = make_unit_grid(**GRID)
NVIDIA = gp.load_config("nvidia-pointpillars", **GRID)
AUTOWARE = gp.load_config("autoware-centerpoint", **GRID, columns=HORIZON.columns)


def make_cloud():
    """Random points, then some on the range's edges, and some where float32 is at its worst."""
    rng = np.random.default_rng(0)
    points = f32(rng.uniform((-0.1, -0.9, -3.2, 0), (1.3, 0.9, 1.2, 255), (350, 4)))
    points[0, 0], points[1, 0], points[2, 2] = 0, 0.79999995, -3
    points[3, 1] = np.nextafter(f32(0.8), f32(0))
    points[:4, 2:] = points[:4, 2:].clip((-3, 0), (0.9, 255))
    points[:3, 1], points[3, 0] = 0.3, 0.3
    points[4:40, 2] = f32((np.arange(36) + 0.5) / 32 - 3)  # ties of HORIZON's codes
    ties = f32((np.arange(-30, 10) + 0.5) / f32(30.1))
    points[40:120, 2] = np.concatenate([ties, np.nextafter(ties, f32(9))])
    return points


POINTS = make_cloud()


def device(config, points=POINTS, only=None, **changes):
    out = oracle.voxelize([points], config.replace(**changes))
    return {name: array for name, array in out.items() if name in (only or out)}


def override_quantization(config, **keys):
    return {
        "quantization": keys
        if keys.keys() & {"scale", "multiplier"}
        else config.quantization.to_dict() | keys
    }


@pytest.mark.parametrize(
    ("config", "changes", "flags", "cause"),
    [
        *(
            (
                SIMA,
                override_quantization(SIMA, rounding=mode),
                f"quantization.rounding={mode}",
                "rounds",
            )
            for mode in ("toward-zero", "toward-positive", "toward-negative")
        ),
        (
            SIMA,
            override_quantization(SIMA, scale=1 / 30.1, zero_point=8),
            "quantization.scale=0.03322259",
            "divides by the multiplier's reciprocal",
        ),
        (
            HORIZON,
            override_quantization(HORIZON, multiplier=1 / 128),
            "quantization.multiplier=0.0078125",
            "takes the scale for a multiplier",
        ),
        (
            HORIZON,
            override_quantization(HORIZON, scale=0.0091),
            "quantization.scale=0.0091",
            "another scale",
        ),
        (
            SIMA,
            override_quantization(SIMA, multiplier=12.5, zero_point=8),
            "quantization.multiplier=12.5",
            "another",
        ),
        (
            SIMA,
            override_quantization(SIMA, zero_point=-31),
            "quantization.zero_point=-31",
            "zero point",
        ),
        (
            SIMA,
            override_quantization(SIMA, multiplier=17.3, zero_point=-3, rounding="toward-zero"),
            "quantization.multiplier=17.3 quantization.zero_point=-3 "
            "quantization.rounding=toward-zero",
            "another multiplier, and uses another zero point",
        ),
        (HORIZON, {"bounds": "cell"}, "bounds=cell", "what is in range"),
        (PACKED, {"bounds": "open"}, "bounds=open", "what is in range"),
        (PACKED, {"bounds": "xy"}, "bounds=xy", "what is in range"),
        *(
            (
                HORIZON.replace(max_voxels=20, overflow=expected_side),
                {"overflow": device_side},
                f"overflow={device_side}",
                "past",
            )
            for expected_side, device_side in (
                ("merge", "drop"),
                ("drop", "merge"),
                ("merge", "merge-dsp"),
            )
        ),
        (PACKED.replace(max_points=300), {"max_points": None}, "max_points=none", "reads past"),
        (HORIZON.replace(alignment=1), {"layout": "cmt"}, "layout=cmt", "another layout"),
        (HORIZON, {"layout": "padded"}, "layout=padded", "another layout"),
        (PACKED, {"layout": "flat"}, "layout=flat", "another layout"),
        (HORIZON, {"alignment": 1}, "alignment=1", "another alignment"),
        (HORIZON, {"alignment": 128}, "alignment=64", "another alignment"),
        (HORIZON, {"layout": "cmt", "alignment": (4, 8)}, "layout=cmt alignment=[4,4]", "layout"),
        (SIMA, {"max_voxels": 100}, "max_voxels=100", "another max_voxels"),
        (SIMA, {"max_points_per_voxel": 4}, "max_points_per_voxel=4", "another max_points"),
        *(
            (config, {"max_points_per_voxel": 4}, "max_points_per_voxel=4", "another max_points")
            for config in (PACKED.replace(layout="flat"), HORIZON.replace(alignment=(32, 8)))
        ),
        (SIMA, {"encoding": "decorate-legacy"}, "encoding=decorate-legacy", "another encoding"),
        (PACKED, {"dtype": "bfloat16"}, "dtype=bfloat16", "another type"),
        (HORIZON, {"intensity_range": (0, 1)}, "intensity_range=[0,1]", "intensity range"),
        (
            HORIZON,
            {"intensity_range": (20, 200)},
            "intensity_range=[20.0,200.0]",
            "intensity range",
        ),
        (
            HORIZON,
            {"bounds": "cell", "alignment": 1, "intensity_range": (0, 100)}
            | override_quantization(HORIZON, zero_point=-9),
            "alignment=1 bounds=cell quantization.zero_point=-9 intensity_range=[0,100]",
            "zero point",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" in value else "",
)
def test_a_mistake_that_a_config_can_state(harness, config, changes, flags, cause):
    harness.set_input(POINTS, config)
    harness.write(**device(config, **changes))
    # Confirming runs the backend, and each new rounding, type or encoding would compile.
    actual = harness.diagnose(
        confirm=changes.keys().isdisjoint({"quantization", "dtype", "encoding"})
    )
    assert set(actual.replace("--set ", "").split()) == set(flags.split())
    assert cause in harness.output


def test_features_and_coordinates_alone_suffice_and_alternatives_are_named(harness):
    harness.set_input(POINTS, HORIZON)
    only = "features", "coordinates"
    harness.write(
        **device(
            HORIZON,
            only=only,
            bounds="cell",
            **override_quantization(HORIZON, rounding="toward-zero"),
        )
    )
    assert "bounds=cell" in harness.diagnose(confirm=False)
    harness.write(
        **device(HORIZON, only=only, **override_quantization(HORIZON, rounding="toward-zero"))
    )
    assert harness.diagnose(confirm=False) == "--set quantization.rounding=toward-zero"
    assert (
        "OR: the device rounds in another mode (--set quantization.rounding=toward-neg"
        in harness.output
    )


def with_cell_rule(rule):
    """A device whose cells come from `rule(xyz, lo, hi, size, grid)`."""

    def compute_faulty_cell(point, config):
        lo, hi, size, grid = oracle.get_geometry(config)
        cell = rule(point[:3], lo, hi, size, np.array(grid))
        return tuple(map(int, cell)) if all(cell >= 0) and all(cell < grid) else None

    def make(config):
        with mock.patch.object(oracle, "compute_cell", compute_faulty_cell):
            return device(config)

    return make


def with_rounding(function):
    def make(config):
        with mock.patch.dict(oracle.ROUND, {"nearest-even": function}):
            return device(config)

    return make


def with_edits(**edits):
    def make(config):
        out = device(config)
        return out | {name: edit(out[name], out) for name, edit in edits.items()}

    return make


def normalized_by_reciprocal(config):
    raw = device(config, encoding="raw")
    scaled = (raw["features"] - f32([0, -0.8, -3, 0])) * (1 / f32([1.28, 1.6, 4, 255]))
    used = np.arange(6)[:, None] < raw["num_points"][:, None, None]
    return raw | {"features": np.where(used, scaled, f32(0))}


def stale(array, out):
    array = array.copy()
    array[0, out["count"][0] :] = 7
    return array


def clamped(xyz, lo, hi, size, grid):
    inside = all(lo <= xyz) and all(xyz < hi)
    return np.floor((xyz - lo) / size).clip(0, grid - 1) if inside else -grid


@pytest.mark.parametrize(
    ("config", "make", "fault"),
    [
        (HORIZON, with_rounding(lambda v: np.trunc(v + np.copysign(0.5, v))), "ties-away"),
        (SIMA, with_rounding(lambda v: np.floor(v + f32(0.5))), "ties-up"),
        (SIMA, with_rounding(lambda v: (np.rint(v) + 136) % 256 - 136), "wrapped-codes"),
        (
            PACKED,
            with_cell_rule(lambda p, lo, hi, s, g: np.floor((p - lo) * (1 / s))),
            "reciprocal-cells",
        ),
        (PACKED, with_cell_rule(lambda p, lo, hi, s, g: np.trunc((p - lo) / s)), "truncated-cells"),
        (PACKED, with_cell_rule(clamped), "clamped-cells"),
        (PACKED.replace(encoding="normalize"), normalized_by_reciprocal, "reciprocal-features"),
        (SIMA, with_edits(coordinates=lambda c, _: c[..., ::-1]), "swapped-coordinates"),
        (SIMA, lambda c: device(c, POINTS[:, [1, 0, 2, 3]]), "columns=y,x,z,intensity"),
        (PACKED, lambda c: device(c, POINTS[:, [0, 1, 3, 2]]), "columns=x,y,intensity,z"),
        (
            SIMA,
            with_edits(features=lambda f, _: f[..., [0, 1, 2, 3, 7, 8, 9, 4, 5, 6]]),
            "channels=x,y,z,intensity,x-centre,y-centre,z-centre,x-mean,y-mean,z-mean",
        ),
        (SIMA, with_edits(features=lambda f, _: f.swapaxes(2, 3)), "axes=mct"),
        (PACKED, lambda c: device(c, POINTS / f32([1, 1, 1, 255])), "intensity-divisor=255"),
        (PACKED, lambda c: device(c, POINTS * f32([1, 1, 1, 3.7])), "intensity-factor=3.7"),
        (SIMA, with_edits(features=stale, coordinates=stale, num_points=stale), "stale-rows"),
        (
            PACKED,
            with_edits(features=lambda f, _: np.where(f.any(2)[..., None], f, 5)),
            "stale-slots",
        ),
        (
            PACKED,
            with_edits(num_points=lambda *_: device(PACKED, max_points_per_voxel=99)["num_points"]),
            "uncapped-counts",
        ),
        (
            PACKED.replace(dtype="bfloat16"),
            with_edits(
                features=lambda *_: (device(PACKED)["features"].view("u4") >> 16).astype("u2")
            ),
            "cut-bfloat16",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_that_no_config_can_state(harness, config, make, fault):
    harness.set_input(POINTS, config)
    harness.write(**make(config))
    assert harness.diagnose() == f"--assume {fault}"


def test_the_closest_try_is_told_but_is_no_cause(harness):
    harness.set_input(POINTS, HORIZON)
    for changes in ({"alignment": 1}, override_quantization(HORIZON, zero_point=-9)):
        out = device(HORIZON, **changes)
        out["features"][0, 2, 0, 5] += 3
        harness.write(**out)
        assert harness.verify() == 1
        assert "CAUSE: unknown" in harness.output and "REPRODUCED" not in harness.output
        assert f"CLOSEST: with --set {next(iter(changes))}" in harness.output


def test_an_empty_dump_gets_no_hint(harness):
    harness.set_input(POINTS, SIMA)
    harness.write(**device(SIMA, POINTS[:0]))
    assert harness.verify() == 1 and harness.output.endswith("reproduces the dump.\n")


def test_swapped_axes_in_another_numbering(harness):
    harness.set_input(POINTS, PACKED)
    out = device(PACKED, only=("features", "coordinates"))
    harness.write(
        features=out["features"][::-1], coordinates=out["coordinates"][::-1, [0, 1, 3, 2]]
    )
    assert harness.diagnose() == "--assume swapped-coordinates --match coordinate"


@pytest.mark.parametrize(
    "config",
    [
        NVIDIA,
        AUTOWARE,
        SIMA,
        SIMA.replace(max_voxels=20),
        HORIZON.replace(layout="padded", max_voxels=20),
        PACKED.replace(layout="padded", encoding="mean"),
    ],
    ids=["nvidia", "autoware", "int8", "dropping", "merging", "mean"],
)
def test_a_runtime_with_atomics(harness, config):
    harness.set_input(POINTS, config)
    out = voxelize_with_atomics(POINTS, config)
    harness.write(**out)
    assert harness.verify("--match=unordered") == 0, harness.output
    if config.spec.encoding.averaged:
        out["features"][0, 0] += 0.2
    else:
        assert harness.diagnose() == "--match unordered"
        voxel = out["num_points"].argmax()
        out["features"][voxel, 1] = out["features"][voxel, 0]
    harness.write(**out)
    assert harness.verify("--match=unordered") == 1
    assert "none of that cell's" in harness.output and "CAUSE: unknown" in harness.output


@pytest.mark.parametrize("config", [AUTOWARE, SIMA, PACKED.replace(layout="padded")])
def test_unordered_matching_does_not_depend_on_the_block_size(monkeypatch, config):
    out = voxelize_with_atomics(POINTS, config)
    corrupted = np.flatnonzero(out["num_points"][0] > 1)[::7]
    out["features"][corrupted, 1] = out["features"][corrupted, 0]
    check = VoxelCheck(POINTS, wrap_arrays(out), None, "cpu")
    for block_points in (1, 20, 10_000):
        monkeypatch.setattr("gpu_prep.tools.verify.unordered.BLOCK_POINTS", block_points)
        result = check.compare(Setup(config, match="unordered"))
        assert result.mismatched_rows.tolist() == corrupted.tolist()


@pytest.mark.parametrize("voxel", [np.argmax, lambda sizes: np.argmax(sizes == 3)])
def test_unordered_still_checks_the_means(harness, voxel):
    harness.set_input(POINTS, AUTOWARE)
    out = voxelize_with_atomics(POINTS, AUTOWARE)
    out["features"][voxel(out["num_points"]), :3, 4] += 1e-4
    harness.write(**out)
    assert harness.verify("--match=unordered") == 1
    assert harness.verify("--match=unordered", "--atol=2e-4") == 0


def test_atomics_with_their_own_arithmetic_or_scale(harness):
    harness.set_input(POINTS, AUTOWARE)
    harness.write(
        **voxelize_with_atomics(
            POINTS, AUTOWARE, centre=lambda i, size, lo: size / 2 + i * size + lo
        )
    )
    assert harness.diagnose() == "--match unordered --rtol 1e-06 --atol 1e-06"
    harness.set_input(POINTS, SIMA)
    harness.write(
        **voxelize_with_atomics(
            POINTS, SIMA.replace(**override_quantization(SIMA, multiplier=21, zero_point=8))
        )
    )
    assert harness.diagnose() == "--match unordered --set quantization.multiplier=21.0"


def test_a_tolerance_is_for_floats_and_is_no_excuse(harness):
    harness.set_input(POINTS, PACKED)
    out = device(PACKED)
    out["features"][0, 0, 0] += 0.01
    harness.write(**out)
    assert [harness.verify(f"--atol={atol}") for atol in (0.011, 0.009)] == [0, 1]
    assert "CAUSE: unknown" in harness.output
    harness.set_input(POINTS, SIMA)
    out = device(SIMA)
    out["features"][0, 0, 0, 0] += 1
    harness.write(**out)
    assert harness.verify("--atol=9") == 1


def test_the_counts_of_another_runtime(harness):
    harness.set_input(POINTS, AUTOWARE.replace(coordinate_width=None, num_points_dtype="int32"))
    out = device(AUTOWARE)
    out["coordinates"] = np.pad(out["coordinates"], [(0, 0), (0, 0), (1, 0)])
    harness.write(**out | {"num_points": f32(out["num_points"])})
    assert harness.diagnose() == "--set coordinate_width=3 --set num_points_dtype=float32"


@given(st.data(), st.sampled_from(list(ENCODINGS)), st.sampled_from(DTYPES), seeds)
def test_the_model_of_a_faultless_device_keeps_the_contract(data, encoding, dtype, seed):
    config = data.draw(draw_config(encoding, dtype, 5))
    points = make_edge_case_cloud(np.random.default_rng(seed), config, seed % 120)
    check = VoxelCheck(points, wrap_arrays(oracle.voxelize([points], config)), None, "cpu")
    for match in ("order", "coordinate", "unordered"):
        outcome = check.compare(Setup(config, match=match))
        assert outcome.same, outcome.describe()


@given(draw_quantization(), seeds)
def test_any_quantization_is_fitted(hidden, seed):
    values = f32(np.random.default_rng(seed).uniform(-300, 300, 3000) * hidden.step)
    codes, start = oracle.convert(values, "int8", hidden), Setup(SIMA)
    fit = next(conversion.fit_parameters(values, codes, start.quantization))
    assert (
        oracle.convert(values, "int8", start.apply_changes(fit.changes).quantization) == codes
    ).all()
