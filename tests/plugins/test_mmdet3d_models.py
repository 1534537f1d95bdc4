"""The mmdetection3d plugin's model steps give the toy framework's results."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gpu_prep import compat
from gpu_prep.nn.norms import NaiveSyncBatchNorm1d
from gpu_prep.plugins import decisions
from tests.plugins.toy_mmdet3d import install_toy_mmdet3d  # noqa: F401


@pytest.fixture
def load(toy_mmdet3d):
    torch.manual_seed(0)
    return lambda name: toy_mmdet3d(f"mmdet3d.models.{name}")


def call_both(instance, method_name, step, *arguments, **options):
    """The results of the fast path and of the original."""
    method = getattr(type(instance), method_name)
    assert decisions.get_decisions()[step].replaced
    return [function(instance, *arguments, **options) for function in (method, method.__wrapped__)]


def create_boxes(count, column_count):
    boxes = torch.rand(count, 9) * torch.tensor([10, 6, 1, 2, 1, 1, 14, 1, 1])
    return (boxes + torch.tensor([-1.5, 0, -1, 1.5, 0.8, 1, -7, 0, 0]))[:, :column_count]


class LiDARInstance3DBoxes(SimpleNamespace):
    def __len__(self):
        return len(self.tensor)


def create_instances(counts, column_count, class_count):
    return [
        SimpleNamespace(
            bboxes_3d=LiDARInstance3DBoxes(tensor=create_boxes(count, column_count)),
            labels_3d=torch.randint(-1, class_count, (count,)),
        )
        for count in counts
    ]


@pytest.mark.parametrize("training", [True, False])
def test_batched_voxelization(load, training):
    layer = compat.Voxelization([0.3, 0.3, 2], [-1, 0, 0, 2, 3, 2], 2, (5, 9)).train(training)
    preprocessor = load("data_preprocessors.data_preprocessor:Det3DDataPreprocessor")(layer)
    clouds = [torch.rand(count, 4) * 2 for count in (60, 0, 30)]
    results = call_both(preprocessor, "voxelize", "batched voxelization", clouds, None)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, "naive", nn.InstanceNorm1d])
def test_the_encoder_trains_the_frameworks_own_layers(load, norm):
    norm = load("layers.norm:NaiveSyncBatchNorm1d") if norm == "naive" else norm
    module_type = load("voxel_encoders.pillar_encoder:PillarFeatureNet")
    module = module_type(4, [8], False, norm, False)
    is_replaced = decisions.get_decisions()["PillarFeatureNet"].replaced
    assert is_replaced == (norm is not nn.InstanceNorm1d)
    counts = torch.randint(1, 4, (20,), dtype=torch.int32)
    voxels = torch.rand(20, 3, 4) * (torch.arange(3) < counts[:, None])[..., None]
    results = []
    for function in (module_type.forward, module_type.forward.__wrapped__):
        clone = copy.deepcopy(module)
        output = function(clone, voxels, counts, torch.zeros(20, 4, dtype=torch.int32))
        gradients = torch.autograd.grad(output.square().sum(), list(clone.parameters()))
        results.append((output, gradients, clone.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["pfn_layers.0", "pfn_layers.0.norm"])
def test_a_hooked_layer_is_called(load, name):
    module = load("voxel_encoders.pillar_encoder:PillarFeatureNet")(
        4, [8], False, nn.BatchNorm1d, False
    )
    module.get_submodule(name).register_forward_hook(lambda _, inputs, output: output * 0 + 7)
    counts, coors = torch.ones(2, dtype=torch.int32), torch.zeros(2, 4, dtype=torch.int32)
    assert module(torch.rand(2, 1, 4), counts, coors).eq(7).all()


def test_a_patch_of_the_base_class_takes_effect(load, monkeypatch):
    head_type = load("dense_heads.anchor3d_head:Anchor3DHead")
    for mixin in (head_type.__base__, load("dense_heads.train_mixins:AnchorTrainMixin")):
        monkeypatch.setattr(mixin, "anchor_target_3d", lambda head: "patched")
    assert head_type(1).anchor_target_3d() == "patched"


def test_the_naive_sync_norm_keeps_its_distributed_statistics(load):
    from gpu_prep.plugins.mmdet3d import pillars

    norm = load("layers.norm:NaiveSyncBatchNorm1d")(4)
    adapter = pillars._adapt_norm(norm)
    norm.double().eval()
    assert isinstance(adapter, NaiveSyncBatchNorm1d) and not adapter.training
    assert adapter.weight is norm.weight and adapter.running_var is norm.running_var


@pytest.mark.parametrize("batch_size", [None, 3, torch.tensor(3)])
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_scatter(load, batch_size, order):
    module = load("middle_encoders.pillar_scatter:PointPillarsScatter")()
    coors = torch.tensor([[0, 0, 2, 3], [0, 0, 1, 0], [1, 0, 0, 1]], dtype=torch.int32)[order]
    arguments = torch.rand(3, 5), coors, batch_size
    torch.testing.assert_close(*call_both(module, "forward", "PointPillarsScatter", *arguments))


@pytest.mark.parametrize("counts", [(9, 0, 4), (0,)])
@pytest.mark.parametrize("settings", [(1,), (2, False, 2.0), (2, True)])
def test_anchor_targets(load, settings, counts):
    head = load("dense_heads.anchor3d_head:Anchor3DHead")(*settings)
    for sizes in ([(6, 8), (3, 4)], [(5, 7)]):
        instances = create_instances(counts, 7, 2)
        anchors, expected_anchors = call_both(
            head, "get_anchors", "anchor generation", sizes, counts
        )
        torch.testing.assert_close(anchors, expected_anchors)
        assert head.get_anchors(sizes, counts)[0][0] is anchors[0][0]
        arguments = anchors, instances, counts
        actual, expected = call_both(
            head, "anchor_target_3d", "anchor targets", *arguments, num_classes=2
        )
        torch.testing.assert_close(actual[:6], expected[:6])
        assert tuple(map(int, actual[6:])) == expected[6:]
        assert (expected[6] > len(counts)) == any(counts)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_pos_iou": 0},
        {"neg_iou_thr": (0, 0.3)},
        {"ignore_iof_thr": 0.5},
        {"match_low_quality": 0},
    ],
)
def test_other_assigner_settings_fall_back(load, settings):
    load("dense_heads.anchor3d_head:Anchor3DHead")(1, **settings)
    decision = decisions.get_decisions()["anchor targets"]
    assert not decision.replaced and next(iter(settings)) in decision.reason


@pytest.mark.parametrize(("counts", "max_objs"), [((12, 0, 7), 12), ((0,), 12), ((12,), 2)])
def test_center_targets(load, counts, max_objs):
    head = load("dense_heads.centerpoint_head:CenterHead")(max_objs=max_objs)
    results = call_both(head, "get_targets", "center targets", create_instances(counts, 9, 3))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("nms_type", ["rotate", "circle"])
def test_center_decoding(load, nms_type):
    head = load("dense_heads.centerpoint_head:CenterHead")(nms_type)
    widths = {"reg": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2}
    tasks = [{name: torch.rand(3, width, 6, 8) for name, width in widths.items()} for _ in "ab"]
    for class_count, task in enumerate(tasks, 1):
        task["heatmap"] = torch.randn(3, class_count, 6, 8)
        task["heatmap"][1] -= 9  # this sample has no detections
    arguments = [[task] for task in tasks], [{"box_type_3d": lambda boxes, _: boxes}] * 3
    results = call_both(head, "predict_by_feat", "center decoding and NMS", *arguments)
    torch.testing.assert_close(*([vars(sample) for sample in result] for result in results))
    assert [len(sample.scores_3d) > 2 for sample in results[0]] == [True, False, True]


@pytest.mark.parametrize("rotated", [True, False])
@pytest.mark.parametrize(("score_thr", "max_num"), [(0.5, 100), (0.5, 7), (1, 7)])
def test_multiclass_nms(load, rotated, score_thr, max_num):
    function, boxes = load("layers.box3d_nms:box3d_multiclass_nms"), create_boxes(40, 7)
    centers, halves = boxes[:, :2], boxes[:, 3:5] / 2
    corners = torch.cat([centers - halves, centers + halves, boxes[:, 6:]], 1)
    settings = SimpleNamespace(use_rotate_nms=rotated, nms_thr=0.1)
    arguments = boxes, corners, torch.rand(40, 4), score_thr, max_num, settings, torch.arange(40)
    torch.testing.assert_close(function(*arguments), function.__wrapped__(*arguments))
    assert decisions.get_decisions()["multiclass NMS"].replaced
