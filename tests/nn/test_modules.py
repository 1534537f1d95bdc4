"""torch.compile, autocast and the modules."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import gpu_prep as gp
from gpu_prep import simulate
from tests.support.backends import assert_same
from tests.support.clouds import make_points, make_unit_grid
from tests.support.views import make_pool_inputs, make_small_plan, make_small_view

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def cloud(size):
    return (torch.rand(size, 4, generator=torch.manual_seed(size)) * 4.2).to(DEVICE)


def tensors(arrays, requires_grad=False):
    return [torch.from_numpy(a).to(DEVICE).requires_grad_(requires_grad) for a in arrays]


class Pillars(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.voxelize = gp.nn.Voxelize(make_unit_grid(layout=layout, encoding="decorate"))
        self.scale = torch.nn.Parameter(torch.arange(10.0))
        self.scatter = gp.nn.PillarScatter(4, 4, layout="nchw")

    def forward(self, points):
        out = self.voxelize(points)
        return self.scatter(out.features[..., 0, :] * self.scale, out.coordinates, out.count)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_compile_does_not_recompile_for_each_size(layout, monkeypatch):
    if torch.__version__ < "2.11":
        monkeypatch.setattr(torch._dynamo.config, "capture_dynamic_output_shape_ops", True)
    model, counter = Pillars(layout).to(DEVICE), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for size in (0, 1, 1000, 1001):
        assert_same(compiled(cloud(size)), model(cloud(size)))
    compilations = counter.frame_count
    for size in (1002, 37, 5000):
        canvases = compiled(cloud(size)), model(cloud(size))
        assert_same(*canvases)
        assert_same(*(torch.autograd.grad(c.sum(), model.scale)[0] for c in canvases))
    assert counter.frame_count == compilations


def test_compile_plan_and_pool_with_the_default_compiler():
    planner, pool = (
        gp.nn.BevPoolPlan(make_small_view(order="yx"), format=2, context_channels=5),
        gp.nn.BevPool(),
    )

    def lift(depth, context, *matrices):
        return pool(depth, context, planner(*matrices)) * 2

    compiled = torch.compile(lift, fullgraph=True)
    inputs = tensors(
        make_pool_inputs(np.random.default_rng(0), make_small_plan()[0], 5), requires_grad=True
    )
    for seed in (1, 2):
        matrices = tensors(simulate.calibration(seed, cameras=3).values())
        results = compiled(*inputs, *matrices), lift(*inputs, *matrices)
        assert_same(*results)
        for pair in zip(*(torch.autograd.grad(r.sum(), inputs) for r in results), strict=True):
            assert_same(*pair)


def test_compile_a_fixed_plan_with_marks():
    plan = gp.BevPlan.from_bytes(make_small_plan()[0].to_bytes())
    pool = gp.nn.BevPool(plan, quantization=gp.Quantization(scale=300.0, zero_point=2))

    def lift(depth, context):
        bev = pool(gp.Quantized(depth, 0.5, -128), gp.Quantized(context, 0.3, 0))
        return bev.codes, bev.scale

    inputs = tensors(make_pool_inputs(np.random.default_rng(0), plan, 80, "int8"))
    codes, scale = torch.compile(lift, fullgraph=True, backend="aot_eager")(*inputs)
    assert_same(codes, lift(*inputs)[0])
    assert scale == lift(*inputs)[1]


def test_autocast_leaves_geometry_in_float32(backend):
    config = make_unit_grid(point_cloud_range=(0, 0, 0, 60, 4, 1), voxel_size=(0.25, 1, 1))
    points, calibration = make_points(50.24), simulate.calibration(1, cameras=3)
    points[0, 3] = 70_000
    with torch.autocast(backend.device, dtype=torch.float16):
        out = gp.voxelize(backend.tensor(points), config, backend=backend.name)
        matrices = map(backend.tensor, calibration.values())
        plan = gp.bev_pool_plan(*matrices, make_small_view(), backend=backend.name)
    assert out.coordinates.tolist() == [[0, 0, 0, 200]]
    assert_same(out.features[0, 0], points[0])
    assert plan.to_bytes() == make_small_plan()[0].to_bytes()


def test_autocast_pools_mixed_types_in_the_wider():
    plan, _ = make_small_plan()
    depth, context = tensors(make_pool_inputs(np.random.default_rng(0), plan, 5))
    context = context.bfloat16().requires_grad_()
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        bev = gp.bev_pool(depth, context, plan)
    bev.sum().backward()
    assert_same(bev, gp.bev_pool(depth, context.float(), plan))
    assert context.grad.dtype == torch.bfloat16


def test_modules_add_nothing_to_a_checkpoint():
    assert list(Pillars("packed").state_dict()) == ["scale"]
    assert not gp.nn.BevPool(make_small_plan()[0]).state_dict()


def test_the_runner_overwrites_the_memory_it_was_given(backend):
    config = make_unit_grid(layout="ctm", overflow="merge", max_voxels=9)
    out = gp.voxelize([backend.tensor(make_points())] * 2, config, backend=backend.name)
    runner = gp.nn.VoxelizeRunner(out, capacity=100, backend=backend.name)
    for sizes in ((100, 3), (0, 60)):
        clouds = [cloud(size).to(backend.device) for size in sizes]
        assert runner(clouds) is out
        assert_same(out, gp.voxelize([c.cpu() for c in clouds], config))
    with pytest.raises(ValueError, match="capacity"):
        runner([cloud(101), cloud(1)])
    with pytest.raises(ValueError, match=r"out\.features must be"):
        gp.voxelize(backend.tensor(make_points(1)), config, backend=backend.name, out=out)


@pytest.mark.parametrize("through_runner", [False, True])
def test_overwriting_a_saved_result_is_noticed(backend, through_runner):
    config, points = make_unit_grid(layout="padded"), backend.tensor(make_points(0.5))
    out = gp.voxelize(points, config, backend=backend.name)
    with torch.inference_mode():
        runner = gp.nn.VoxelizeRunner(out, 9, backend.name)
    loss = (out.features * torch.ones(4, device=backend.device, requires_grad=True)).sum()
    runner(points) if through_runner else gp.voxelize(points, config, None, backend.name, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_points_inside_out_are_refused(backend):
    config = make_unit_grid(layout="padded")
    out = gp.voxelize(backend.tensor(make_points(0.5)), config, backend=backend.name)
    with pytest.raises(ValueError, match="share no memory"):
        gp.voxelize(out.features[0, 0], config, backend=backend.name, out=out)
    assert out.num_points[0, 0] == 1
