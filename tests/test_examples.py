import copy
import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import gpu_prep as gp

EXAMPLES = Path(__file__).parents[1] / "examples"
# The camera looks along the LiDAR's x axis, from 0.3 m ahead of it and 0.1 m below it.
KITTI_CALIBRATION = """P2: 700 0 620 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.1 1 0 0 -0.3

"""
KITTI_LABELS = """Car 0.00 0 0.1 1 2 3 4 1.50 1.60 4.00 2.00 1.60 9.70 0.25
Pedestrian 0.00 0 0.1 1 2 3 4 1.80 0.60 0.80 -5.00 1.60 30.00 0.00
DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10
"""


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("train_centerpoint")


@pytest.fixture
def run_example(example, monkeypatch, capsys, tmp_path):
    def run(*arguments):
        options = "--device", "cpu", "--picture", tmp_path / "boxes.png"
        monkeypatch.setattr(sys, "argv", ["train_centerpoint.py", *map(str, options + arguments)])
        example.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def kitti_directory(tmp_path):
    """Three frames. The car has points, the pedestrian has none, and the last has no labels."""
    rng = np.random.default_rng(0)
    car = rng.uniform((9.7, -2.3, -1.5, 0), (10.3, -1.7, -0.5, 1), (50, 4))
    points = np.vstack([car, car * (-1, 1, 1, 1), car * (1, 9, 1, 1)]).astype(np.float32)
    directory = tmp_path / "kitti" / "training"
    for name in ("velodyne", "label_2", "calib"):
        (directory / name).mkdir(parents=True)
    for index, labels in enumerate([KITTI_LABELS, KITTI_LABELS, ""]):
        points.tofile(directory / f"velodyne/00000{index}.bin")
        (directory / f"label_2/00000{index}.txt").write_text(labels)
        (directory / f"calib/00000{index}.txt").write_text(KITTI_CALIBRATION)
    return directory.parent


def assert_loss_falls(output):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.6 * losses[0]


def create_batch(example, sample_count=2):
    splits = example.detection_data.list_simulated_frames(5)
    samples = example.detection_data.TrainingSamples(splits.training, sample_count, 0)
    collate = gp.PointCollate(ragged=["boxes", "labels"])
    return splits.config, collate([samples[index] for index in range(sample_count)])


def test_camera_to_bev_learns():
    output = subprocess.check_output([sys.executable, EXAMPLES / "camera_to_bev.py"], text=True)
    assert_loss_falls(output)
    assert "step 200" in output


def test_centerpoint_learns_the_same_twice(run_example, tmp_path):
    arguments = "--steps", 20, "--batch-size", 1, "--streets", 5
    output = run_example(*arguments)
    assert_loss_falls(output)
    assert re.findall(r"^(\w+) +AP \d", output, re.M) == ["Car", "Pedestrian", "Cyclist"]
    with Image.open(tmp_path / "boxes.png") as picture:
        assert (np.asarray(picture) == 255).all(2).sum() > 1000  # the outlines of the true boxes
    assert run_example(*arguments) == output


def test_pasted_objects_do_not_collide_and_keep_their_points(example):
    _, batch = create_batch(example, 4)
    street_counts = [len(example.detection_data.simulate_street(seed).boxes) for seed in range(5)]
    assert sum(map(len, batch["boxes"])) > 4 * max(street_counts)
    for points, boxes in zip(batch["points"].clouds(), batch["boxes"], strict=True):
        assert torch.equal(gp.compute_box_iou(boxes, boxes), torch.eye(len(boxes)))
        box_indices = gp.points_in_boxes(points, boxes, margin=0.06)
        assert box_indices[box_indices >= 0].unique().tolist() == list(range(len(boxes)))


def test_average_precision(example):
    cars = np.float32([[x, 0, 0, 4, 2, 2, 0] for x in (0, 10, 20, 30, 99)])
    # By descending score: a match, its duplicate, a box far from any, and two more matches.
    detections = [
        gp.Detections(cars[[0, 0, 1]], np.array([0.9, 0.8, 0.5]), np.zeros(3, int)),
        gp.Detections(cars[[4, 2, 3]], np.array([0.7, 0.2, 0.1]), np.array([0, 0, 1])),
    ]
    truths = [(cars[:2], np.zeros(2, int)), (cars[2:4], np.zeros(2, int))]
    result = example.detection_report.evaluate_class(0, detections, truths)
    assert result == pytest.approx(((1 + 3 / 5 + 3 / 5) / 4, 4, 2, 2))


def test_kitti_labels_move_to_the_lidar_frame(example, kitti_directory):
    splits = example.detection_data.list_kitti_frames(kitti_directory)
    assert (len(splits.training), len(splits.validation)) == (2, 1)
    points, boxes, labels = splits.training[0]()
    assert (len(points), labels.tolist()) == (50, [0])
    assert boxes[0] == pytest.approx([10, -2, -0.95, 4, 1.6, 1.5, -0.25 - np.pi / 2])


def test_centerpoint_runs_on_kitti(run_example, kitti_directory):
    (kitti_directory / "ImageSets").mkdir()
    (kitti_directory / "ImageSets/train.txt").write_text("000002\n")  # it has no objects
    (kitti_directory / "ImageSets/val.txt").write_text("000000\r\n000001\r\n")
    output = run_example("--kitti", kitti_directory / "training", "--steps", 1, "--batch-size", 1)
    assert "2 validation frames" in output
    assert re.search(r"^Car .* found \d of 2", output, re.M)


def test_a_directory_without_kitti_labels_is_refused(run_example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_example("--kitti", tmp_path)
    assert "label_2 must give training and validation frames" in capsys.readouterr().err


@pytest.mark.gpu
def test_nothing_synchronizes_between_the_upload_and_the_loss(example):
    config, batch = create_batch(example)
    model = example.CenterPoint(config)
    expected = example.compute_loss(copy.deepcopy(model), batch).item()
    model, batch = model.cuda(), example.upload_batch(batch, torch.device("cuda"))
    example.compute_loss(model, batch)  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = example.compute_loss(model, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.item() == pytest.approx(expected, rel=1e-2)


def test_the_encoders_loss_follows_the_padded_networks(example):
    config, batch = create_batch(example, 1)
    torch.manual_seed(0)
    model = example.CenterPoint(config, width=8)
    padded_model = copy.deepcopy(model)
    voxels = batch["points"].voxelize(config)

    def encode_padded(_points):
        features = padded_model.encoder.padded(voxels.features)
        return gp.pillar_scatter(features, voxels.coordinates, voxels.count, *config.canvas_size)

    def compute_losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
        for _ in range(8):
            loss = example.compute_loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    padded_model.encoder.forward = encode_padded
    losses = list(compute_losses(model))
    assert losses == pytest.approx(list(compute_losses(padded_model)), rel=1e-3)
    assert losses[-1] < 0.9 * losses[0]
