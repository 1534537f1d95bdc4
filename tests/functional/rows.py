"""A row for each public op. `test_routes` takes every row through every route and kind of array."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep import compat, simulate
from tests.support.clouds import make_unit_grid
from tests.support.views import make_pool_inputs, make_small_plan, make_small_view


@dataclass
class Row:
    name: str  # the public name that it covers, and a word for the variant
    call: Callable  # takes the inputs, and `backend=` unless it is torch_only
    inputs: list
    differentiable: tuple = ()  # the inputs that have gradients
    onnx: bool = False
    torch_only: bool = False
    corrupt_inputs: Callable = lambda first, *rest: (
        first[..., :2],
        *rest,
    )  # to inputs that are refused


RNG = np.random.default_rng(0)
CLOUD, OTHER = (
    RNG.uniform(0, 4.2, (n, 4)).astype("f4") * np.float32([1, 1, 0.2, 1]) for n in (60, 9)
)
PACKED, PLANES = make_unit_grid(encoding="decorate"), make_unit_grid(layout="ctm", overflow="merge")
FLAT, HORIZON = PACKED.replace(layout="flat", bounds="xy"), gp.voxelize(OTHER, PLANES)
PADDED = PACKED.replace(layout="padded")
PILLARS = gp.voxelize([CLOUD, OTHER], PACKED)
PLAN, VIEW = make_small_plan()[0], make_small_view(order="yx")
DEPTH, CONTEXT = make_pool_inputs(RNG, PLAN, 5)
PLANAR = [np.moveaxis(x, -1, -3)[None].copy() for x in (DEPTH, CONTEXT)]
POSES = [gp.pose_matrix((0.6, 0, 0, 0.8), (5000.1 + i, 0, 0)).tolist() for i in range(2)]
STAMPS = [1_532_402_927.647951, 1_532_402_927.597951]
REQUANTIZE = gp.Quantization(multiplier=0.003)
GRID = [1, 1, 1], [0, 0, 0, 4, 4, 2]
HARD, DYNAMIC = compat.Voxelization(*GRID, 3), compat.Voxelization(*GRID, -1)
SPCONV, SCATTER = compat.PointToVoxel(*GRID, 4, 9, 3), compat.DynamicScatter(*GRID, True)
RANKS = [np.int32(r) for r in ([0, 7, 3], [0, 1, 3], [2, 2, 5], [0, 2], [2, 1])]
LAYER = [RNG.normal(size=shape).astype("f4") for shape in ((8, 10), 8)]
VFE = SimpleNamespace(USE_NORM=False, WITH_DISTANCE=False, USE_ABSLOTE_XYZ=True, NUM_FILTERS=[8])
RAW = gp.voxelize([CLOUD, OTHER], make_unit_grid())
RAW_VOXELS = {
    "voxels": RAW.features,
    "voxel_num_points": RAW.num_points,
    "voxel_coords": RAW.coordinates,
}


def make_pillar_net_row(module, **inputs):
    """OpenPCDet's take a dict."""
    module.eval().requires_grad_(False)
    modules = {"cpu": module, "cuda": torch.cuda.is_available() and copy.deepcopy(module).cuda()}

    def call(*tensors):
        net = modules[tensors[0].device.type]
        return net(dict(zip(inputs, tensors)))["pillar_features"] if inputs else net(*tensors)  # noqa: B905

    return Row(type(module).__name__, call, [*(inputs or RAW_VOXELS).values()], torch_only=True)


BOXES = np.float32([[1, 1, 0.5, 2, 1, 1, 0.5, 3.5, 4], [3, 2, 0.5, 1, 3, 1, -2, 0, 1.5]])
MATRIX, CAMERAS = gp.random_matrix(0, turn=0.2, shift=0.1), simulate.calibration(cameras=2)


BEVDET = [matrix[None] for matrix in simulate.calibration(cameras=len(DEPTH)).values()]
AXES = torch.meshgrid(*map(torch.tensor, (VIEW.ds, VIEW.ys, VIEW.xs)), indexing="ij")
BEVDET_GRID = torch.tensor([[-32.0, -24, -5], [8, 8, 4], [8, 6, 2]])
BEVDET_POOL = compat.BevDetPool(torch.stack(AXES[::-1], -1), *BEVDET_GRID, collapse_z=False)


def bevdet_pool(depth, feat, pose, intrinsics, warp, bda):
    rest = intrinsics[..., :3, :3], warp[..., :3, :3], warp[..., :3, 3], bda[:, :3, :3]
    return BEVDET_POOL(depth, feat, pose, pose, *rest)


def augment(first, second, matrix, boxes, backend):
    """Host lists beside arrays, and steps that only one sample takes."""
    steps = (
        [matrix, None],
        [boxes, [[2, 2, 0, 2, 2, 9, 0.5]]],
        [None, first],
        0.1,
        (0, 0, 0, 4, 3, np.inf),
    )
    return gp.augment([first, second], *steps, [(7, 1), None], backend=backend, return_index=True)


def overwrite(points, backend):
    out = gp.voxelize(points[:1], PLANES, backend=backend)
    return gp.voxelize(points, PLANES, [50], backend, out=out)


def reduce(points, values, backend):
    return gp.reduce_voxels(values, gp.dynamic_voxelize(points, PACKED, backend), "max", backend)


def plan_and_pool(depth, context, *matrices, backend):
    plan = gp.bev_pool_plan(*matrices, VIEW, 2, 5, backend)
    return gp.bev_pool(depth, context, plan, backend=backend)


def drop_first_row(first, *rest):
    return first[1:], *rest


ROWS = [
    Row("voxelize", lambda *c, backend: gp.voxelize(c, PACKED, backend=backend), [CLOUD, OTHER]),
    Row("voxelize flat", lambda c, backend: gp.voxelize(c, FLAT, backend=backend), [CLOUD]),
    Row("voxelize out", overwrite, [CLOUD]),
    Row("dynamic_voxelize", lambda c, backend: gp.dynamic_voxelize(c, PACKED, backend), [CLOUD]),
    Row("reduce_voxels", reduce, [CLOUD, CLOUD * 2], differentiable=(1,)),
    Row(
        "encode_pillars",
        lambda c, *layer, backend: gp.encode_pillars(c, FLAT, [layer], True, backend=backend),
        [CLOUD, *LAYER],
        differentiable=(1, 2),
    ),
    Row(
        "encode_canvas",
        lambda c, *layer, backend: gp.encode_canvas(c, PADDED, [layer], backend=backend),
        [CLOUD, *LAYER],
        differentiable=(1, 2),
    ),
    make_pillar_net_row(compat.PillarVFE(VFE, 4, *GRID), **RAW_VOXELS),
    make_pillar_net_row(compat.DynamicPillarVFE(VFE, 3, GRID[0], [4, 4, 2], GRID[1]), points=CLOUD),
    make_pillar_net_row(compat.PillarFeatureNet(4, [8])),
    make_pillar_net_row(compat.HardVFE(4, [8])),
    make_pillar_net_row(compat.CenterPointPillarFeatureNet(4, [8])),
    Row(
        "pillar_scatter",
        lambda *given, backend: gp.pillar_scatter(*given, 4, 4, None, "nchw", backend),
        [PILLARS.features[:, 0].copy(), PILLARS.coordinates, PILLARS.count],
        differentiable=(0,),
        onnx=True,
        corrupt_inputs=drop_first_row,
    ),
    Row(
        "pillar_scatter uncounted",
        lambda *given, backend: gp.pillar_scatter(*given, None, 4, 4, backend=backend),
        [HORIZON.features[:, :, 0].swapaxes(1, 2).copy(), HORIZON.coordinates],
        differentiable=(0,),
        onnx=True,
        corrupt_inputs=lambda features, cells: (features, cells[..., 2:]),
    ),
    Row(
        "untile_canvas",
        lambda tiled, backend: gp.untile_canvas(tiled),
        [RNG.integers(0, 100, (1, 2, 3, 32), np.uint8)],
    ),
    Row(
        "bev_pool_plan",
        plan_and_pool,
        [DEPTH, CONTEXT, *simulate.calibration(1, cameras=3).values()],
        differentiable=(0, 1),
    ),
    Row(
        "bev_pool",
        lambda d, c, backend: gp.bev_pool(d, c, PLAN, "chw", backend=backend, channels_last=False),
        PLANAR,
        differentiable=(0, 1),
        onnx=True,
    ),
    Row(
        "bev_pool int8",
        lambda d, c, backend: gp.bev_pool(d, c, PLAN, "hwc", -128, 3, REQUANTIZE, backend),
        make_pool_inputs(RNG, PLAN, 5, "int8"),
        onnx=True,
    ),
    Row(
        "merge_sweeps",
        lambda *c, backend: gp.merge_sweeps(c, POSES, STAMPS, backend=backend),
        [CLOUD, OTHER],
    ),
    Row(
        "merge_sweeps padded",
        lambda *c, backend: gp.merge_sweeps(c, POSES, [3, 1], padded=True, backend=backend),
        [CLOUD, OTHER],
    ),
    Row(
        "points_in_boxes",
        lambda *x, backend: gp.points_in_boxes(*x, backend=backend),
        [CLOUD, BOXES],
    ),
    Row(
        "points_in_boxes all",
        lambda *x, backend: gp.points_in_boxes(*x, backend=backend, all_boxes=True),
        [CLOUD, BOXES],
    ),
    Row("augment", augment, [CLOUD, OTHER, MATRIX, BOXES]),
    Row(
        "augment_boxes", lambda *x, backend: gp.augment_boxes(*x, backend=backend), [BOXES, MATRIX]
    ),
    Row(
        "depth_maps",
        lambda *x, backend: gp.depth_maps(*x, stride=32, depth_range=(1, 9), backend=backend),
        [CLOUD, *CAMERAS.values()],
    ),
    Row("Voxelization", lambda c: (HARD(c), DYNAMIC(c)), [CLOUD], torch_only=True),
    Row(
        "PointToVoxel",
        lambda c: SPCONV.generate_voxel_with_id(c, empty_mean=True),
        [CLOUD],
        torch_only=True,
    ),
    Row(
        "DynamicScatter",
        SCATTER,
        [CLOUD, RNG.integers(-1, 3, (60, 4), np.int32)],
        differentiable=(0,),
        torch_only=True,
        corrupt_inputs=drop_first_row,
    ),
    Row(
        "bev_pool_v2",
        lambda d, c, *r: compat.bev_pool_v2(d, c, *r[:3], (1, 1, 2, 3, 4), *r[3:]),
        [RNG.random((1, 1, 2, 2, 3), "f4"), RNG.random((1, 1, 2, 3, 4), "f4"), *RANKS],
        differentiable=(0, 1),
        torch_only=True,
    ),
    Row("BevDetPool", bevdet_pool, [*PLANAR, *BEVDET], differentiable=(0, 1), torch_only=True),
]

# Public functions that take no arrays to compute on.
NOT_OPS = {
    "get_num_threads",
    "load_config",
    "pose_matrix",
    "presets",
    "random_matrix",
    "read_frames",
    "read_points",
    "release_memory",
    "set_num_threads",
}
