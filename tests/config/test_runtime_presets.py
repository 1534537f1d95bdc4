"""The presets of CUDA-PointPillars and Autoware, and the two keys that they need."""

import numpy as np
import pytest

import gpu_prep as gp
from tests.support import oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_unit_grid
from tests.support.runs import assert_holds, run, write_clouds

POINTS = np.float32([(1, 2, 0, 0.5), (9, -3, -1, 0), (1.01, 2.01, 0.5, 0.25)])


@pytest.mark.parametrize(
    ("preset", "grid", "features", "cells"),
    [
        ("nvidia-pointpillars", (432, 496, 1), "float16", [[0, 0, 260, 6], [0, 0, 229, 56]]),
        ("autoware-centerpoint", (480, 480, 1), "float32", [[0, 246, 243], [0, 230, 268]]),
    ],
)
def test_outputs_have_the_runtimes_layouts(backend, preset, grid, features, cells):
    config = gp.load_config(preset, max_voxels=3)
    assert (config.grid, config.dtype) == (grid, features)
    out = backend.voxelize([POINTS, POINTS], config)
    assert_same(out.features, oracle.voxelize([POINTS, POINTS], config)["features"])
    assert out.coordinates.tolist() == [[*cells, [0] * len(cells[0])]] * 2
    assert_same(out.packed(), gp.voxelize([POINTS, POINTS], config.replace(layout="packed")))
    pillars = np.arange(1, 7, dtype=np.int8).reshape(2, 3, 1)
    canvas = gp.pillar_scatter(pillars, out.coordinates, out.count, *config.canvas_size)
    assert [canvas[1, y, x, 0] for *_, y, x in cells] == [4, 5] and canvas.sum() == 12


def test_a_prepared_dataset_keeps_the_coordinate_width(tmp_path):
    input_directory = write_clouds(tmp_path / "in", 2)
    assert (
        run(input_directory, tmp_path / "out", "--set=max_voxels=9", config="nvidia-pointpillars")
        == 0
    )
    assert_holds(tmp_path / "out", sorted(input_directory.iterdir()))


def test_default_runtime_keys_are_omitted_from_the_config_text():
    assert not {"coordinate_width", "num_points_dtype"} & make_unit_grid().to_dict().keys()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"coordinate_width": 5}, "coordinate_width"),
        ({"coordinate_width": 2, "voxel_size": (1, 1, 0.5)}, "omits z"),
        ({"num_points_dtype": "int8"}, "num_points_dtype"),
    ],
)
def test_invalid_runtime_keys_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        make_unit_grid(**keys)
