"""The OpenPCDet plugin's data pipeline gives the toy framework's results for one seed."""

import functools
import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep.plugins import decisions, numpy_shuffle

AUGMENTOR = "datasets.augmentor.data_augmentor:DataAugmentor"
PASTE, ROTATE, TRANSLATE = "gt_sampling", "random_world_rotation", "random_world_translation"
CROP, VOXELIZE = "mask_points_and_boxes_outside_range", "transform_points_to_voxels"
PROCESSING = CROP, "shuffle_points", VOXELIZE
GPU_STEP = "voxelization on the GPU"


def build_dataset(load, augmentation=(PASTE, ROTATE), processing=PROCESSING, fast_paths=True):
    os.environ["GPU_PREP_FAST_PATHS"] = str(int(fast_paths))
    processor = load("datasets.processor.data_processor:DataProcessor")(processing)
    dataset_class = load("datasets.custom.custom_dataset:CustomDataset")
    return dataset_class(load(AUGMENTOR)(augmentation), processor)


def load_batches(load, dataset, **options):
    np.random.seed(0)
    batches = load("datasets:build_dataloader")(dataset, **options)
    return [
        {key: torch.as_tensor(value).float().cpu() for key, value in b.items()} for b in batches
    ]


def list_fallbacks():
    return {step: d.reason for step, d in decisions.get_decisions().items() if not d.replaced}


@pytest.mark.parametrize("row_count", [0, 1, 2, 3, 64, 65, 623, 5000])
def test_the_shuffle_continues_numpys_stream(row_count):
    rows, results = np.arange(3 * row_count, dtype=np.float32).reshape(-1, 3), []
    for shuffle in (numpy_shuffle.shuffle_rows, np.random.permutation):
        np.random.seed(row_count)
        np.random.normal()  # leaves a cached second value
        results.append([shuffle(rows).tolist(), shuffle(rows).tolist(), *np.random.normal(size=2)])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("augmentation", "processing", "fallbacks"),
    [
        ((PASTE, ROTATE, TRANSLATE), PROCESSING, set()),
        ((TRANSLATE, PASTE, ROTATE), (VOXELIZE,), set()),
        ((PASTE, TRANSLATE, "drop_near_points", ROTATE), PROCESSING, {"drop_near_points"}),
        ((ROTATE,), (CROP, VOXELIZE, "shuffle_points"), {GPU_STEP}),
    ],
)
def test_one_seed_gives_the_same_batches(toy_openpcdet, augmentation, processing, fallbacks):
    dataset = build_dataset(toy_openpcdet, augmentation, processing, fast_paths=False)
    expected = load_batches(toy_openpcdet, dataset)
    decisions.clear_decisions()
    dataset = pickle.loads(pickle.dumps(build_dataset(toy_openpcdet, augmentation, processing)))
    torch.testing.assert_close(load_batches(toy_openpcdet, dataset), expected)
    assert list_fallbacks().keys() == fallbacks
    assert isinstance(dataset[0]["voxels"], np.ndarray)


def test_workers_send_only_points_and_the_iterator_exposes_the_dataset(toy_openpcdet):
    dataset = build_dataset(toy_openpcdet, (), (CROP, VOXELIZE))
    expected = load_batches(toy_openpcdet, dataset)
    actual = load_batches(toy_openpcdet, dataset, num_workers=1, multiprocessing_context="fork")
    torch.testing.assert_close(actual, expected)
    iterator = iter(toy_openpcdet("datasets:build_dataloader")(dataset))
    assert iterator._dataset.data_augmentor is dataset.data_augmentor
    assert isinstance(next(iterator)["voxels"], torch.Tensor)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_little_shared_memory_keeps_the_ordinary_loader(toy_openpcdet, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    toy_openpcdet("datasets:build_dataloader")(build_dataset(toy_openpcdet), num_workers=4)
    assert "/dev/shm has less than" in list_fallbacks()[GPU_STEP]


def test_ragged_image_settings_are_collated(toy_openpcdet):
    collate = toy_openpcdet("datasets.dataset:DatasetTemplate")().collate_batch
    batch = collate([{"img_process_infos": [[0.5, (0, 0, 8, 8), False, 0]]}] * 2)
    assert batch["img_process_infos"][1, 1] == (0, 0, 8, 8)


def test_subclasses_and_modified_code_fall_back(toy_openpcdet, tmp_path):
    build_dataset(toy_openpcdet)
    augmentor = toy_openpcdet(AUGMENTOR)
    type("Mine", (augmentor,), {})([])
    assert list_fallbacks() == {"augmentation": "Mine is an unknown subclass of DataAugmentor"}
    path = tmp_path / "pcdet/datasets/augmentor/data_augmentor.py"
    path.write_text(path.read_text().replace("uniform(-1, 1)", "uniform(-2, 2)"))
    translate = augmentor.random_world_translation
    augmentor.random_world_translation = functools.wraps(translate)(lambda self, data_dict: {})
    augmentor([PASTE, ROTATE, TRANSLATE])
    assert list_fallbacks().keys() == {ROTATE, TRANSLATE}
    assert "differs from the verified revision" in list_fallbacks()[ROTATE]
    assert "was reassigned" in list_fallbacks()[TRANSLATE]


def test_the_camera_view_filter_keeps_the_same_points(toy_openpcdet):
    dataset_class = toy_openpcdet("datasets.kitti.kitti_dataset:KittiDataset")
    dataset = dataset_class()
    os.environ["GPU_PREP_FAST_PATHS"] = "0"
    np.testing.assert_array_equal(dataset[0], dataset_class()[0])
    assert 0 < dataset.tested_count < 100


@pytest.mark.parametrize("lag", [0.05, -0.05])
def test_sweeps_are_drawn_and_merged_alike(toy_openpcdet, tmp_path, lag):
    sweeps = []
    for index in range(5):
        np.random.default_rng(index).normal(0, 2, (50, 5)).astype("f4").tofile(
            tmp_path / f"{index}"
        )
        pose = gp.pose_matrix((np.cos(index), 0, 0, np.sin(index)), (index, 1, 0))
        sweep = {"lidar_path": f"{index}", "transform_matrix": pose if index > 1 else None}
        sweeps.append(sweep | {"time_lag": lag * index})
    results = []
    for setting in "10":
        os.environ["GPU_PREP_FAST_PATHS"] = setting
        dataset_class = toy_openpcdet("datasets.nuscenes.nuscenes_dataset:NuScenesDataset")
        np.random.seed(0)
        dataset = dataset_class(tmp_path, [{"lidar_path": "0", "sweeps": sweeps[1:]}])
        results.append((dataset.get_lidar_with_sweeps(0, max_sweeps=4), np.random.rand()))
    torch.testing.assert_close(*results)


def test_a_spawned_process_inherits_the_plugin(toy_openpcdet, tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing

def report():
    import pcdet
    from pcdet.ops.iou3d_nms import iou3d_nms_cuda
    print(pcdet.__version__, iou3d_nms_cuda.nms_gpu.func.__name__)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=report).start()
""")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert result.stdout == "0.6.0 suppress_sorted_boxes\n", result.stderr
