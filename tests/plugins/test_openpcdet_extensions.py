"""The stand-ins for OpenPCDet's extensions, called as its Python wrappers call them."""

import math
from importlib import import_module

import numpy as np
import pytest
import torch

from gpu_prep.plugins.evaluation_iou import rotate_iou_gpu_eval

BOXES = torch.tensor(
    [[0, 0, 0, 4, 2, 1, 0], [1, 0, 0, 4, 2, 1, 0], [0, 0, 0, 4, 2, 1, math.pi / 2], [math.nan] * 7]
)


def test_overlaps_are_written_to_the_output(toy_openpcdet):
    extension = toy_openpcdet("ops.iou3d_nms.iou3d_nms_cuda")
    for name, shape, expected in (
        ("boxes_overlap_bev_gpu", (1, 4), [8, 6, 4, 0]),
        ("boxes_iou_bev_gpu", (1, 4), [1, 0.6, 1 / 3, 0]),
        ("boxes_iou_bev_cpu", (1, 4), [1, 0.6, 1 / 3, 0]),
        ("boxes_aligned_overlap_bev_gpu", (4, 1), [8, 6, 4, 0]),
        ("paired_boxes_overlap_bev_gpu", (4, 1), [8, 6, 4, 0]),
        ("boxes_aligned_iou_bev_cpu", (4, 1), [1, 0.6, 1 / 3, 0]),
    ):
        output = torch.full(shape, -1.0)
        getattr(extension, name)(BOXES[[0] * shape[0]], BOXES, output)
        assert output.flatten().tolist() == pytest.approx(expected, abs=1e-4), name


@pytest.mark.parametrize(("name", "expected"), [("nms_gpu", [0, 2, 3]), ("nms_normal_gpu", [0, 3])])
def test_nms_keeps_the_input_order_and_accepts_non_finite_boxes(toy_openpcdet, name, expected):
    nms, keep = toy_openpcdet(f"ops.iou3d_nms.iou3d_nms_cuda:{name}"), torch.zeros(4).long()
    assert keep[: nms(BOXES, keep, 0.5)].tolist() == expected
    assert nms(BOXES[:0], keep[:0], 0.5) == 0


def test_the_two_point_tests_have_their_own_margins(toy_openpcdet):
    extension = toy_openpcdet("ops.roiaware_pool3d.roiaware_pool3d_cuda")
    points = torch.tensor([[0, 0, 0], [2.005, 0, 0], [0, 1.5, 0], [0, 0, 0.505]])
    masks, indices = torch.ones(4, 4).int(), torch.zeros(1, 4).int()
    extension.points_in_boxes_cpu(BOXES, points, masks)
    assert masks.tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    extension.points_in_boxes_gpu(BOXES[None], points[None], indices)
    assert indices.tolist() == [[0, 1, 2, -1]]


def test_pooling_and_group_ranks(toy_openpcdet):
    pool = toy_openpcdet("ops.bev_pool.bev_pool_ext")
    cells = torch.tensor([[1, 2, 0, 1], [1, 2, 0, 1], [3, 0, 1, 0]]).int()
    arguments = cells, torch.tensor([2, 1]).int(), torch.tensor([0, 2]).int(), 2, 2, 4, 3
    output = pool.bev_pool_forward(torch.tensor([[1.0], [2], [4]]), *arguments)
    assert (output[1, 0, 1, 2], output[0, 1, 3, 0], output.sum()) == (3, 4, 7)
    assert pool.bev_pool_backward(output, *arguments).tolist() == [[3], [3], [4]]
    ranks = torch.zeros(5).long()
    toy_openpcdet("ops.ingroup_inds.ingroup_inds_cuda:forward")(
        torch.tensor([7, 2, 7, 7, 2]), ranks
    )
    assert ranks.tolist() == [0, 0, 1, 2, 1]


def test_a_pointnet_op_says_what_to_build(toy_openpcdet):
    extension = toy_openpcdet("ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda")
    with pytest.raises(NotImplementedError, match=r"ball_query_wrapper.*setup\.py develop"):
        extension.ball_query_wrapper()


def test_scatter_reductions_and_their_gradient(toy_openpcdet):
    functions = import_module("gpu_prep.plugins.openpcdet.scatter_functions")
    source = torch.tensor([[-1.0, 5], [-3, 5], [2, 2]], requires_grad=True)
    index = torch.tensor([2, 2, 0])
    assert functions.scatter_mean(source, index, dim=0).tolist() == [[2, 2], [0, 0], [-2, 5]]
    maxima, argmax = functions.scatter_max(source, index, dim=0)
    assert maxima.tolist() == [[2, 2], [0, 0], [-1, 5]]
    assert argmax.tolist() == [[2, 2], [3, 3], [0, 0]]
    maxima.sum().backward()
    assert source.grad.tolist() == [[1, 0.5], [0, 0.5], [1, 1]]
    assert functions.scatter_max(source[:0], index[:0], dim=0)[0].shape == (0, 2)


@pytest.mark.parametrize(("criterion", "expected"), [(-1, 0.025), (0, 1), (1, 0.025), (2, 0.25)])
def test_the_evaluation_iou_has_clockwise_angles(criterion, expected):
    boxes = np.array([[0, 0, 10, 1, math.pi / 4]])
    queries = np.array([[2, -2, 0.5, 0.5, 0], [2, 2, 0.5, 0.5, 0]])
    actual = rotate_iou_gpu_eval(boxes, queries, criterion)
    assert actual.dtype == np.float32
    assert actual[0].tolist() == pytest.approx([expected, 0], abs=1e-4)
    assert rotate_iou_gpu_eval(boxes[:0], queries, criterion).shape == (0, 2)


def test_the_evaluation_module_is_replaced(toy_openpcdet):
    function = toy_openpcdet("datasets.once.once_eval.iou_utils:rotate_iou_gpu_eval")
    assert function is rotate_iou_gpu_eval
