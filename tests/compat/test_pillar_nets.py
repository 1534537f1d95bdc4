"""The drop-ins against our padded network. `bench.frameworks.encoders` runs the real classes."""

from types import SimpleNamespace

import pytest
import torch

import gpu_prep as gp
from gpu_prep import compat
from tests.support.padded import (
    CONFIG,
    Padded,
    assert_close,
    make_clouds,
    randomize_parameters,
    run_step,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRID = {"voxel_size": (1, 1, 1), "point_cloud_range": (0, 0, 0, 4, 4, 1)}
CENTRES = {"with_cluster_center": True, "with_voxel_center": True}


def make_model_cfg(**changes):
    defaults = {"USE_NORM": True, "WITH_DISTANCE": False, "USE_ABSLOTE_XYZ": True}
    return SimpleNamespace(**defaults | {"NUM_FILTERS": [16, 8]} | changes)


def make_raw_voxels(points):
    voxels = gp.voxelize(points, CONFIG.replace(encoding="raw")).to(DEVICE)
    return voxels.features, voxels.num_points, voxels.coordinates


@pytest.mark.parametrize(
    ("module", "encoding"),
    [
        (compat.PillarVFE(make_model_cfg(), 4, **GRID, grid_size=None), "decorate"),
        (compat.PillarVFE(make_model_cfg(USE_NORM=False), 4, **GRID), "decorate"),
        (compat.PillarFeatureNet(4, [8], **GRID), "decorate-legacy"),
        (compat.PillarFeatureNet(4, [8], **GRID, legacy=False), "decorate"),
        (compat.HardVFE(4, [8, 8], **GRID, **CENTRES), "decorate"),
        (compat.HardVFE(4, [8], norm_cfg={"type": "naiveSyncBN1d", "eps": 0.1}), "raw"),
        (compat.CenterPointPillarFeatureNet(4, [16, 8], False, *GRID.values()), "decorate-xy"),
    ],
)
def test_each_follows_the_padded_network(module, encoding):
    (layers,), points = randomize_parameters(module).to(DEVICE).children(), make_clouds(50, 9)
    reference, voxels = Padded(layers, CONFIG.replace(encoding=encoding)), make_raw_voxels(points)
    if isinstance(module, compat.PillarVFE):
        keys = "voxels", "voxel_num_points", "voxel_coords"
        batch = dict(zip(keys, map(torch.Tensor.float, voxels), strict=True))
        features = module(batch)["pillar_features"]
    else:
        features = module(*voxels)
    assert_close(run_step(module, features), run_step(reference, reference(points)))
    assert all(map(torch.equal, voxels, make_raw_voxels(points)))


def test_cells_come_from_the_coordinates_and_may_lie_past_the_range():
    module = randomize_parameters(compat.PillarFeatureNet(4, [8], **GRID)).eval().to(DEVICE)
    features, sizes, cells = make_raw_voxels(make_clouds(50))
    moved = module(
        features + features.new_tensor([9, 0, 0, 0]), sizes, cells + cells.new_tensor([0, 0, 0, 9])
    )
    assert_close([moved.cpu()], [module(features, sizes, cells).cpu()])


def test_virtual_points_are_marked():
    nets = [
        randomize_parameters(compat.CenterPointPillarFeatureNet(5, [8], virtual=v))
        for v in (True, False)
    ]
    features, rest = torch.ones(1, 3, 5), (torch.tensor([3]), torch.zeros(1, 4))
    marked = features.clone()
    features[0, :, 3], marked[0, :, 3] = torch.tensor([-1, 1, 0]), torch.tensor([1, 0, 0])
    assert torch.equal(nets[0](features, *rest), nets[1](marked, *rest))


def test_dynamic_pillars_keep_any_height_and_come_sorted():
    module = randomize_parameters(
        compat.DynamicPillarVFE(make_model_cfg(), 4, grid_size=[4, 4, 1], **GRID)
    )
    points = [cloud * torch.tensor([1, 1, 5, 1]) for cloud in make_clouds(50, 0, 9)]
    reference = Padded(module.pfn_layers, CONFIG.replace(bounds="xy"), dynamic=True)
    joined = torch.cat([torch.nn.functional.pad(points[b], (1, 0), value=b) for b in (2, 0)])
    batch = module.to(DEVICE)({"points": joined.to(DEVICE)})
    cells = gp.voxelize(points, reference.config).coordinates
    order = sorted(range(len(cells)), key=lambda row: cells[row, [0, 3, 2]].tolist())
    assert torch.equal(batch["voxel_coords"].cpu(), cells[order])
    assert_close(
        run_step(module, batch["voxel_features"]), run_step(reference, reference(points)[order])
    )
    assert module({"points": joined[:0].to(DEVICE)})["pillar_features"].shape == (0, 8)
    assert module.get_output_feature_dim() == 8


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: compat.PillarVFE(make_model_cfg(WITH_DISTANCE=True), 4, **GRID), "WITH_DISTANCE"),
        (
            lambda: compat.PillarVFE(make_model_cfg(USE_ABSLOTE_XYZ=False), 4, **GRID),
            "USE_ABSLOTE_XYZ",
        ),
        (
            lambda: compat.DynamicPillarVFE(make_model_cfg(), 4, grid_size=[4, 5, 1], **GRID),
            "grid_size",
        ),
        (lambda: compat.PillarFeatureNet(mode="avg"), "mode"),
        (lambda: compat.PillarFeatureNet(with_voxel_center=False), "with_voxel_center"),
        (lambda: compat.PillarFeatureNet(norm_cfg={"type": "GN"}), "norm_cfg"),
        (lambda: compat.HardVFE(4, [8], fusion_layer={"type": "PointFusion"}), "fusion_layer"),
        (lambda: compat.CenterPointPillarFeatureNet(with_distance=True), "with_distance"),
    ],
)
def test_other_options_are_refused_by_name(make, name):
    with pytest.raises(ValueError, match=name):
        make()


@pytest.mark.gpu
def test_an_invalid_voxel_on_a_gpu_gives_nan_and_leaves_the_others():
    module = randomize_parameters(compat.PillarFeatureNet(4, [16, 8], **GRID)).eval().cuda()
    features, sizes, cells = make_raw_voxels(make_clouds(50))
    expected = module(features, sizes, cells)
    sizes[0], sizes[1], cells[2, 3] = 2**30, -1, -1
    actual = module(features, sizes, cells)
    assert actual[:3].isnan().all() and torch.equal(actual[3:], expected[3:])


def test_bad_voxels_are_refused():
    module = compat.PillarFeatureNet()
    features, sizes, cells = (tensor.cpu() for tensor in make_raw_voxels(make_clouds(50)))
    for voxels, message in (
        ((features, sizes + 4, cells), "num_points must be 0 to 4"),
        ((features, -sizes, cells), "num_points must be 0 to 4"),
        ((features, sizes, cells - 1), "coordinates must be 0 to"),
        ((features, sizes[1:], cells), "for each"),
        ((features, sizes, cells[:, 1:]), r"\[P,4\]"),
        ((features.clone().requires_grad_(), sizes, cells), "require grad"),
    ):
        with pytest.raises(ValueError, match=message):
            module(*voxels)
