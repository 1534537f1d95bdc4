"""BEVDet's drop-ins, against the plan and the pool that they are built on."""

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep import compat, simulate
from gpu_prep.compat.bevdet import tabulate_ranks
from gpu_prep.core.specs import PlanShape
from testkit import scenes, workloads
from tests.support.backends import assert_same

VIEW = gp.load_config(
    "bevdet-nuscenes", **workloads.SMALL_VIEW, y_range=(-24, 24, 8), z_range=(-5, 3, 4)
)
NX, NY, NZ = VIEW.nx


def pooled(samples):
    generator = torch.manual_seed(samples)
    return [torch.rand(samples, 6, n, 2, 4, generator=generator) for n in (len(VIEW.ds), 5)]


def transformer_values():
    axes = torch.meshgrid(*map(torch.tensor, (VIEW.ds, VIEW.ys, VIEW.xs)), indexing="ij")
    grid = torch.tensor([[-32, -24, -5], [8, 8, 4], VIEW.nx]).float()
    return torch.stack(axes[::-1], -1), *grid


def calibration(samples, first_seed=0):
    """As the plan takes it, and as BEVDet's `input[1:7]`."""
    three = list(simulate.calibration().values())[:3]
    pose, intrinsics, warp = (torch.from_numpy(np.stack([own] * samples)) for own in three)
    bda = torch.from_numpy(np.stack([gp.random_matrix(first_seed + b) for b in range(samples)]))
    rest = intrinsics[..., :3, :3], warp[..., :3, :3], warp[..., :3, 3], bda[:, :3, :3]
    return (pose, intrinsics, warp, bda), [pose, torch.zeros_like(pose), *rest]


@pytest.mark.parametrize("older", [False, True])
def test_the_pool_takes_the_transformers_values(older):
    (depth, feat), (matrices, given) = pooled(2), calibration(2)
    if older:
        given[:2] = given[0][..., :3, :3], given[0][..., :3, 3]
    expected = gp.bev_pool(depth, feat, gp.bev_pool_plan(*matrices, VIEW), "chw")
    assert expected.shape == (2, NZ * 5, NY, NX) and expected.any()
    pool = compat.BevDetPool(*transformer_values())
    assert_same(pool(depth.flatten(0, 1), feat.flatten(0, 1), *given), expected)
    layers = compat.BevDetPool(*transformer_values(), collapse_z=False)(depth, feat, *given)
    assert_same(torch.cat(layers.unbind(2), 1), expected)
    assert not pool.state_dict()


@pytest.mark.parametrize("accelerate", [False, True])
def test_only_accelerate_keeps_the_first_plan(accelerate):
    pool = compat.BevDetPool(*transformer_values(), accelerate=accelerate)
    first, second = (pool(*pooled(1), *calibration(1, seed)[1]) for seed in (0, 1))
    assert torch.equal(first, second) == accelerate


def test_wrong_calibration_is_named():
    pool, given = compat.BevDetPool(*transformer_values()), calibration(1)[1]
    with pytest.raises(TypeError, match="6 tensors"):
        pool(*pooled(1), *given[:5])
    with pytest.raises(ValueError, match="translation"):
        pool(*pooled(1), *given[:4], given[4][..., :2], given[5])


def test_ranks_of_a_large_batch():
    plan, (depth, feat) = scenes.make_batch_plan(VIEW, 27), pooled(27)
    ranks = list(map(torch.from_numpy, scenes.compute_bevdet_ranks(plan)))
    bev = compat.bev_pool_v2(depth, feat.movedim(2, 4), *ranks[:3], (27, NZ, NY, NX, 5), *ranks[3:])
    assert_same(torch.cat(bev.unbind(2), 1), gp.bev_pool(depth, feat, plan, "chw"))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("which", "place", "source", "message"),
    [
        (0, 0, 1, "distinct"),
        (0, 0, -1, "one sample after another"),
        (1, 0, -1, "ranks_feat"),
        (2, 0, -1, "own cell"),
        (3, 0, 1, "own cell"),
        (4, -1, None, "within the ranks"),
    ],
)
def test_both_backends_tabulate_and_refuse_alike(triton_backend, which, place, source, message):
    plan = scenes.make_batch_plan(VIEW, 2)
    ranks = list(map(torch.from_numpy, scenes.compute_bevdet_ranks(plan)))
    shape = list(plan.shape._replace(nx=NZ * NY, ny=NX, nz=1))

    def tables(backend):
        device = triton_backend.device if backend == "triton" else "cpu"
        return tabulate_ranks(backend, [rank.to(device) for rank in ranks], 2, PlanShape(*shape))

    for found, expected in zip(tables("triton"), tables("cpu"), strict=True):
        assert_same(found, expected)
    ranks[which][place] = 10_000 if source is None else ranks[which][source]
    # Repeats are found by two lanes writing one address, which the interpreter's sanitizer forbids.
    for backend in ["cpu"] + ["triton"] * (source != 1 or triton_backend.device != "cpu"):
        with pytest.raises(ValueError, match=message):
            tables(backend)
