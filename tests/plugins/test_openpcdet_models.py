"""The OpenPCDet plugin's model fast paths give the toy framework's results."""

import copy
import os

import pytest
import torch

import gpu_prep as gp
from gpu_prep.plugins import decisions
from tests.plugins.toy_openpcdet.data import Config
from tests.plugins.toy_openpcdet.models import RANGE, VOXEL_SIZE

ENCODER = "models.backbones_3d.vfe.pillar_vfe:PillarVFE"
CENTER_HEAD = "models.dense_heads.center_head:CenterHead"
NMS_CONFIG = Config(NMS_TYPE="nms_gpu", NMS_THRESH=0.1, NMS_PRE_MAXSIZE=25, NMS_POST_MAXSIZE=12)
HEAD_CONFIG = Config(
    TARGET_ASSIGNER_CONFIG=Config(
        FEATURE_MAP_STRIDE=2, NUM_MAX_OBJS=8, MIN_RADIUS=2, GAUSSIAN_OVERLAP=0.1
    ),
    POST_PROCESSING=Config(
        MAX_OBJ_PER_SAMPLE=40,
        SCORE_THRESH=0.75,
        POST_CENTER_LIMIT_RANGE=[-6, -6, -6, 6, 6, 6],
        NMS_CONFIG=NMS_CONFIG,
    ),
)


def assert_same_results(step, run):
    results = []
    for setting in "01":
        os.environ["GPU_PREP_FAST_PATHS"] = setting
        torch.manual_seed(0)
        results.append((run(), torch.rand(1)))
        assert decisions.get_decisions()[step].replaced == (setting == "1")
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def draw_boxes(velocity_columns):
    """[3,6,C] with the class last, a padded sample and an empty one."""
    boxes = torch.rand(3, 6, 8 + velocity_columns) * 2 + 1
    boxes[..., :2], boxes[..., -1] = torch.randn(3, 6, 2) * 4, torch.randint(1, 4, (3, 6))
    boxes[1, 3:], boxes[2] = 0, 0
    return boxes


def build_encoder(load, **settings):
    config = Config(USE_NORM=True, WITH_DISTANCE=False, USE_ABSLOTE_XYZ=True, NUM_FILTERS=[8])
    return load(ENCODER)(Config(config | settings), 4, VOXEL_SIZE, RANGE, grid_size=None)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_encoder_and_scatter_train_the_frameworks_parameters(toy_openpcdet, is_reversed):
    grid = {"point_cloud_range": RANGE, "voxel_size": VOXEL_SIZE, "max_points_per_voxel": 3}
    config = gp.load_config("pointpillars-kitti", **grid)

    def run():
        encoder = copy.deepcopy(build_encoder(toy_openpcdet))
        scatter = toy_openpcdet("models.backbones_2d.map_to_bev.pointpillar_scatter")
        batch = gp.voxelize(list(torch.randn(2, 200, 4)), config).to_openpcdet()
        for key in batch.keys() - {"batch_size"}:
            batch[key] = batch[key].float().flip(0) if is_reversed else batch[key].float()
        canvas = scatter.PointPillarScatter()(encoder(batch))["spatial_features"]
        canvas.square().mean().backward()
        return canvas, encoder.state_dict(), [p.grad for p in encoder.parameters()]

    assert_same_results("pillar encoder", run)


def test_a_hooked_layer_runs_the_frameworks_code(toy_openpcdet):
    encoder, calls = build_encoder(toy_openpcdet), []
    batch = {"voxels": torch.rand(2, 3, 4), "voxel_coords": torch.zeros(2, 4)}
    batch["voxel_num_points"] = torch.ones(2)
    assert encoder(batch) is batch  # the toy's own code returns a copy
    encoder.pfn_layers[0].linear.register_forward_hook(lambda *_: calls.append(1))
    assert encoder(batch) is not batch and calls == [1]


def test_an_unsupported_setting_is_logged_as_the_reason(toy_openpcdet):
    build_encoder(toy_openpcdet, WITH_DISTANCE=True)
    decision = decisions.get_decisions()["pillar encoder"]
    assert not decision.replaced and "WITH_DISTANCE=True" in decision.reason


@pytest.mark.parametrize("use_multihead", [False, True])
def test_anchor_targets_follow_the_heads_order(toy_openpcdet, use_multihead):
    module = toy_openpcdet("models.dense_heads.target_assigner.axis_aligned_target_assigner")

    def run():
        anchors = torch.rand(2, 1, 8, 9, 1, 2, 7) * 2 + 1
        anchors[..., :2] = torch.randn(2, 1, 8, 9, 1, 2, 2) * 3
        assigner = module.AxisAlignedTargetAssigner(use_multihead)
        targets = assigner.assign_targets(list(anchors), draw_boxes(0))
        assert targets["box_cls_labels"].unique().tolist() == [-1, 0, 1, 3]
        return targets

    assert_same_results("anchor targets", run)


def test_center_targets_are_compacted_per_head_and_overwrite_the_classes(toy_openpcdet):
    def run():
        head, boxes = toy_openpcdet(CENTER_HEAD)(HEAD_CONFIG, [["a"], ["c", "b"]]), draw_boxes(2)
        return head.assign_targets(boxes, feature_map_size=(12, 16)), boxes

    assert_same_results("center targets", run)
    toy_openpcdet(CENTER_HEAD)(HEAD_CONFIG, [["c", "b"], ["a"]])
    assert "later head" in decisions.get_decisions()["center targets"].reason


def test_center_decoding_filters_and_suppresses_per_head(toy_openpcdet):
    def run():
        channels = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}
        predictions = [
            {name: torch.randn(2, count, 12, 16) for name, count in (channels | {"hm": n}).items()}
            for n in (1, 2)
        ]
        head = toy_openpcdet(CENTER_HEAD)(HEAD_CONFIG, [["a"], ["c", "b"]])
        return head.generate_predicted_boxes(2, predictions)

    assert_same_results("center decoding", run)


@pytest.mark.parametrize("score_threshold", [None, 0.8, 2.0])
def test_nms_returns_the_input_indices(toy_openpcdet, score_threshold):
    nms = toy_openpcdet("models.model_utils.model_nms_utils:class_agnostic_nms")
    assert_same_results(
        "NMS", lambda: nms(torch.rand(40), torch.rand(40, 7) * 4, NMS_CONFIG, score_threshold)
    )
