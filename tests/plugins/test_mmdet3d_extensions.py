"""The stand-ins for `mmcv._ext`, called as mmcv's wrappers call them, and checkpoint loading."""

import io
import math
import pickle

import numpy as np
import pytest
import torch

from tests.plugins.toy_mmdet3d import install_toy_mmdet3d  # noqa: F401

GRID = torch.tensor([1.0, 1, 1]), torch.tensor([0.0, 0, 0, 4, 4, 2])
POINTS = torch.tensor([[1.5, 2.5, 1.5], [4, 0, 0], [0, 0, 0], [1.25, 2, 1], [3.5, 0, -0.1]])
# x, y, length, width, heading. The third contains the second only if headings are anticlockwise.
RECTANGLES = torch.tensor(
    [[0, 0, 4, 4, 0], [1, 1, 0.5, 0.5, 0], [0, 0, 4, 1, math.pi / 4], [math.nan] * 5]
)


@pytest.fixture
def extension(toy_mmdet3d):
    return toy_mmdet3d("mmcv._ext")


def test_voxelization_fills_its_outputs(extension):
    voxels, count = torch.zeros(3, 2, 3), torch.tensor(0)
    cells, sizes = torch.zeros(3, 3, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    options = {"max_points": 2, "max_voxels": 3, "NDim": 3, "deterministic": False}
    extension.hard_voxelize_forward(POINTS, *GRID, voxels, cells, sizes, count, **options)
    assert (count, sizes.tolist(), cells[0].tolist()) == (2, [2, 1, 0], [1, 2, 1])
    assert voxels[0].equal(POINTS[[0, 3]])
    cells = torch.zeros(5, 3, dtype=torch.int32)
    extension.dynamic_voxelize_forward(POINTS, *GRID, cells, NDim=3)
    assert cells.tolist() == [[1, 2, 1], [-1] * 3, [0] * 3, [1, 2, 1], [-1] * 3]
    with pytest.raises(ValueError, match="NDim must be 3, got 2"):
        extension.dynamic_voxelize_forward(POINTS, *GRID, cells, NDim=2)


@pytest.mark.parametrize("reduction", ["max", "mean", "sum"])
def test_dynamic_scatter_and_its_gradient(extension, reduction):
    generator = torch.manual_seed(0)
    coors = torch.randint(-1, 2, (60, 3), generator=generator, dtype=torch.int32)
    features = torch.randint(4, (60, 2), generator=generator).float().requires_grad_()  # with ties
    reduced, cells, *tables = extension.dynamic_point_to_voxel_forward(features, coors, reduction)
    assert cells.equal(coors[(coors >= 0).all(1)].unique(dim=0))
    groups = [getattr(features[(coors == cell).all(1)], reduction)(0) for cell in cells]
    expected = torch.stack([group[0] if reduction == "max" else group for group in groups])
    torch.testing.assert_close(reduced, expected)
    gradient, grad_output = torch.ones(60, 2), torch.rand(reduced.shape, generator=generator)
    arguments = gradient, grad_output, features.detach(), reduced, *tables, reduction
    extension.dynamic_point_to_voxel_backward(*arguments)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, features, grad_output)[0])
    assert len(extension.dynamic_point_to_voxel_forward(features[:0], coors[:0], reduction)[0]) == 0


@pytest.mark.parametrize(
    ("mode_flag", "expected"), [(0, [1 / 64, 1, 1 / 16, 0]), (1, [1, 1, 1, 0])]
)
def test_rotated_iou(extension, mode_flag, expected):
    for aligned, rows in ((False, [1]), (True, [1] * 4)):
        ious, options = torch.ones(4), {"mode_flag": mode_flag, "aligned": aligned}
        extension.box_iou_rotated(RECTANGLES[rows], RECTANGLES, ious, **options)
        assert ious.tolist() == pytest.approx(expected, abs=1e-4)


def test_nms_entries(extension):
    order, labels = torch.tensor([2, 3, 1, 0]), torch.arange(4)
    labelled = torch.column_stack([RECTANGLES, labels])
    arguments = labelled, torch.zeros(4), order, labelled[order], labels, 0.05, True
    assert extension.nms_rotated(*arguments).tolist() == [2, 3]  # mmcv ignores the labels

    corners, scores = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]]), torch.tensor([0.1, math.nan])
    assert extension.nms(corners, scores, iou_threshold=0.3, offset=0).tolist() == [1, 0]
    assert extension.nms(corners, scores, iou_threshold=0.3, offset=1).tolist() == [1]

    boxes = torch.tensor([[0, 0, 0, 4, 1, 0, 0], [0, 0, 9, 4, 1, 0, math.pi / 2]])
    for name, expected in (("nms3d", [0, 1]), ("nms3d_normal", [0])):
        keep, count = torch.zeros(2, dtype=torch.int64), torch.tensor(0)
        getattr(extension, f"iou3d_{name}_forward")(boxes, keep, count, nms_overlap_thresh=0.5)
        assert keep[:count].tolist() == expected
    overlaps = torch.zeros(1, 2)
    extension.iou3d_boxes_overlap_bev_forward(boxes[:1], boxes, overlaps)
    assert overlaps[0].tolist() == pytest.approx([4, 1], abs=1e-4)


def test_points_in_boxes_take_z_as_the_bottom(extension):
    boxes = torch.tensor([[1.5, 2.5, 1.25, 2, 2, 1, 0], [1, 1, 0, 4, 4, 2, 0], [math.nan] * 7])
    expected = [[1, 0, 0, 0, 0], [1, 0, 1, 1, 0], [0] * 5]
    masks, indices = torch.ones(3, 5, dtype=torch.int32), torch.zeros(1, 5, dtype=torch.int32)
    extension.points_in_boxes_cpu_forward(boxes, POINTS, masks)
    assert masks.tolist() == expected
    masks = torch.ones(1, 5, 3, dtype=torch.int32)
    extension.points_in_boxes_all_forward(boxes[None], POINTS[None], masks)
    assert masks[0].T.tolist() == expected
    extension.points_in_boxes_part_forward(boxes[None], POINTS[None], indices)
    assert indices.tolist() == [[0, -1, 1, 1, -1]]


@pytest.mark.parametrize("weight", [torch.empty(0), torch.tensor([1.0, 2, 3])])
def test_focal_loss_and_its_gradient(extension, weight):
    logits = torch.randn(8, 3, generator=torch.manual_seed(0)).requires_grad_()
    target = torch.arange(8) % (3 if len(weight) else 4)
    one_hot = torch.eye(4)[target, :3]
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, one_hot, reduction="none"
    )
    expected = entropy * (logits.sigmoid() - one_hot).abs() ** 1.5 * (0.75 - one_hot / 2)
    expected = expected * weight[target, None] if len(weight) else expected
    loss, gradient = torch.empty(2, 8, 3)
    extension.sigmoid_focal_loss_forward(logits, target, weight, loss, gamma=1.5, alpha=0.25)
    extension.sigmoid_focal_loss_backward(logits, target, weight, gradient, gamma=1.5, alpha=0.25)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), logits)[0])


def test_a_missing_op_or_dataset_package_says_what_to_install(toy_mmdet3d, extension):
    with pytest.raises(NotImplementedError, match=r"ball_query_forward.*build of mmcv"):
        extension.ball_query_forward()
    with pytest.raises(NotImplementedError, match="pip install lyft_dataset_sdk"):
        toy_mmdet3d("lyft_dataset_sdk.utils.data_classes:Box")()


def test_the_kitti_evaluation_needs_no_gpu(toy_mmdet3d):
    module = toy_mmdet3d("mmdet3d.evaluation.functional.kitti_utils.rotate_iou")
    rectangles = RECTANGLES[:3].numpy() * (1, 1, 1, 1, -1)
    overlaps = module.rotate_iou_gpu_eval(rectangles[1:2], rectangles, 1)
    np.testing.assert_allclose(overlaps, 1, atol=1e-4)


class AttributeAccess:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments


def test_checkpoints_load_with_weights_only_and_a_restricted_getattr(toy_mmdet3d, write_modules):
    source = "class HistoryBuffer:\n    def mean(self): ...\n    def update(self): ..."
    write_modules({"mmengine/logging/history_buffer.py": source})
    buffer_type = toy_mmdet3d("mmengine.logging.history_buffer:HistoryBuffer")

    def save_and_load(value):
        file = io.BytesIO()
        torch.save(value, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    buffer = buffer_type()
    buffer.history, buffer.statistics = np.arange(3.0), {"mean": buffer_type.mean}
    loaded = save_and_load(buffer)
    assert loaded.history.tolist() == [0, 1, 2] and loaded.statistics == buffer.statistics
    for arguments in ((buffer_type, "update"), (torch.zeros(1), "mean")):
        with pytest.raises(pickle.UnpicklingError, match="may read only the methods"):
            save_and_load(AttributeAccess(*arguments))
