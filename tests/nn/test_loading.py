"""Collate functions, the loader wrapper, and conversions to other libraries' batches."""

import dataclasses
import os
import pickle
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import gpu_prep as gp
from gpu_prep.nn import shared_memory
from tests.support.backends import assert_same
from tests.support.clouds import make_edge_case_cloud, make_points, make_unit_grid

CONFIG = make_unit_grid()
CUDA = torch.cuda.is_available()


def make_samples():
    rng = np.random.default_rng(0)
    return [
        {
            "points": make_edge_case_cloud(rng, CONFIG, size),
            "boxes": np.ones((index, 7), np.float32),
            "label": index,
            "meta": {"name": f"frame{index}", "pose": np.eye(4), "note": None},
        }
        for index, size in enumerate((90, 0, 30, 200, 5))
    ]


class NoCuda(gp.VoxelCollate):
    def __call__(self, batch):
        batch = super().__call__(batch)
        return batch | {"threads": gp.get_num_threads(), "cuda": torch.cuda.is_initialized()}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_bytes_of_no_workers(method):
    gp.voxelize([np.zeros((30_000, 4), np.float32)] * 2, CONFIG)  # starts the parent's threads
    expected = list(DataLoader(make_samples(), 2, collate_fn=gp.VoxelCollate(CONFIG)))
    options = {"multiprocessing_context": method, "persistent_workers": True, "timeout": 120}
    options |= {"num_workers": 2, "pin_memory": CUDA}
    on_cpu = DataLoader(make_samples(), 2, collate_fn=NoCuda(CONFIG), **options)
    packed = DataLoader(make_samples(), 2, collate_fn=gp.PointCollate(), **options)
    on_device = gp.VoxelLoader(packed, CONFIG, "cuda" if CUDA else "cpu")
    for loader in (on_cpu, on_cpu, on_device, on_device):
        assert len(loader) == len(expected)
        for batch, expected_batch in zip(loader, expected, strict=True):
            assert_same(batch["points"], expected_batch["points"])
            assert batch["label"].tolist() == expected_batch["label"].tolist()
            assert batch.get("threads", 1) == 1
            assert not batch.get("cuda")


class WritesEmptySlot(gp.VoxelCollate):
    def __call__(self, batch):
        out = super().__call__(batch)
        out.features[-1, -1] = 7
        return out, dataclasses.replace(out, features=out.features[:1])


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "ctm", "alignment": 10, "dtype": "int8", "quantization": {"zero_point": 8}},
        {"layout": "cmt", "alignment": (10, 3)},
        {"layout": "flat"},
        {"encoding": "decorate", "dtype": "int8", "quantization": {"zero_point": 8}},
        {"layout": "padded", "encoding": "mean"},
    ],
)
def test_every_layout_crosses_from_a_worker(settings):
    clouds, collate = (
        [sample["points"] for sample in make_samples()],
        gp.VoxelCollate(make_unit_grid(**settings)),
    )
    (batch,) = DataLoader(clouds, 5, num_workers=1, collate_fn=collate)
    assert_same(batch, collate(clouds))


def test_a_users_changes_to_empty_slots_cross_too():
    clouds, collate = [make_points(0.5, 1.5)], WritesEmptySlot(CONFIG)
    (batch,) = DataLoader(clouds, num_workers=1, collate_fn=collate)
    for received, expected in zip(batch, collate(clouds), strict=True):
        assert_same(received, expected)


def inspect_voxels(samples):
    """What a user's entry collate step may do with voxels in a worker."""
    collate = gp.VoxelCollate(CONFIG)
    copied, replaced, resized, joined = (collate(samples) for _ in range(4))
    resized.num_points[0] = 0
    return (
        pickle.loads(pickle.dumps(copied)),
        dataclasses.replace(replaced, count=replaced.count + 0),
        resized,
        torch.utils.data.default_collate([joined, joined]),
    )


def test_a_worker_sees_ordinary_voxels():
    clouds = [make_points(0.5, 0.5, 1.5)]
    (batch,) = DataLoader(clouds, num_workers=1, collate_fn=inspect_voxels)
    for received, expected in zip(batch, inspect_voxels(clouds), strict=True):
        assert type(received) is gp.Voxels
        assert_same(received, expected)


def collate_both(samples):
    return gp.VoxelCollate(CONFIG)(samples), gp.PointCollate()(samples)


@pytest.mark.parametrize("prefetch_factor", [1, 9])
def test_batches_outlive_the_shared_memory_that_carried_them(prefetch_factor):
    rng = np.random.default_rng(prefetch_factor)
    clouds = [make_edge_case_cloud(rng, CONFIG, size) for size in rng.integers(0, 400, 24)]
    options = {"prefetch_factor": prefetch_factor, "persistent_workers": True, "timeout": 120}
    loader = DataLoader(clouds, num_workers=1, collate_fn=collate_both, **options)
    before = set(shared_memory._mapped_blocks)
    next(iter(loader))  # an epoch left early
    for (voxels, packed), cloud in zip(list(loader), clouds, strict=True):
        assert_same(voxels, gp.voxelize(torch.from_numpy(cloud), CONFIG))
        assert_same(packed.points, cloud)
    assert 0 < len(shared_memory._mapped_blocks.keys() - before) <= shared_memory.MAX_BLOCKS
    del loader
    assert shared_memory._mapped_blocks.keys() <= before


def test_labels_are_collated_as_torch_would():
    batch = pickle.loads(pickle.dumps(gp.VoxelCollate(CONFIG)))(make_samples()[:3])
    assert isinstance(batch["points"].features, torch.Tensor)
    assert [len(boxes) for boxes in batch["boxes"]] == [0, 1, 2]
    assert batch["label"].tolist() == [0, 1, 2]
    assert batch["meta"]["name"] == ["frame0", "frame1", "frame2"]
    assert (batch["meta"]["pose"].shape, batch["meta"]["note"]) == ((3, 4, 4), [None] * 3)
    voxels, labels = gp.VoxelCollate(CONFIG)([(make_points(0.5), 3), (make_points(), 4)])
    assert (voxels.count.tolist(), labels.tolist()) == ([1, 0], [3, 4])


@pytest.mark.parametrize("pasting", [True, False])
def test_a_samples_augmentation_is_applied(pasting):
    matrix, box = gp.random_matrix(0, flip_y=0, turn=0.1), [[2, 2, 0, 1, 2, 0.7, 1]]
    augmentations = [
        gp.Augmentation(
            matrix, box, make_points(3.5) if pasting else None, 0.1, (0, 1, 0, 3, 4, 1), 7, "bottom"
        ),
        gp.Augmentation(paste=make_points(0.5, 1.5) if pasting else None),
        None,
        gp.Augmentation(remove=box, seed=8),
        gp.Augmentation(matrix[:3, :3]),
    ]
    dataset = [
        sample | {"augmentation": entry}
        for sample, entry in zip(make_samples(), augmentations, strict=True)
    ]
    clouds = [
        gp.augment(entry["points"], **vars(entry["augmentation"] or gp.Augmentation()))
        for entry in dataset
    ]
    packed = DataLoader(dataset, 5, collate_fn=gp.PointCollate(), num_workers=1, pin_memory=CUDA)
    (loaded,) = gp.VoxelLoader(packed, CONFIG, "cuda" if CUDA else "cpu")
    collate, pairs = (
        gp.VoxelCollate(CONFIG),
        [(entry["points"], entry["augmentation"]) for entry in dataset],
    )
    for voxels, matrices in (
        *((batch["points"], batch["augmentation"]) for batch in (loaded, collate(dataset))),
        collate(pairs),
    ):
        assert_same(voxels, gp.voxelize(clouds, CONFIG))
        assert_same(matrices, np.float32([matrix, *[np.eye(4)] * 3, matrix]))
    for actual, expected in zip(gp.PointCollate()(pairs)[0].clouds(), clouds, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("collate", [gp.VoxelCollate(CONFIG), gp.PointCollate()])
def test_a_misplaced_or_bad_augmentation_is_refused(collate):
    augmentation = gp.Augmentation(seed=1)
    for batch, message in (
        ([(make_points(), augmentation, augmentation)], "may carry one"),
        ([(make_points(), {"inner": augmentation})], "top level"),
        ([(make_points(), augmentation), (make_points(), 3)], "need one too"),
        (
            [
                (make_points(), augmentation),
                (make_points(), gp.Augmentation(np.full((4, 4), np.nan))),
            ],
            r"finite \(sample 1",
        ),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            collate(batch)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no 'points'"):
        gp.VoxelCollate(CONFIG)([{"lidar": make_points()}])
    with pytest.raises(ValueError, match="PointCollate"):
        next(iter(gp.VoxelLoader(DataLoader([make_points(0.5)]), CONFIG, "cpu")))


@pytest.mark.parametrize("target", [torch.float16, torch.zeros(1)])
def test_moving_voxels_never_casts_their_indices(target):
    with pytest.raises(TypeError, match="only a device"):
        gp.voxelize(make_points(0.5), CONFIG).to(target)


@pytest.mark.parametrize("layout", ["packed", "flat", "padded", "ctm", "cmt"])
def test_conversions(layout):
    clouds = [make_points((0.5, 2.5), (3.5, 1.5)), make_points(), make_points((1.5, 0.5))]
    out = gp.voxelize(clouds, make_unit_grid(layout=layout, alignment=(5, 3)))
    packed = gp.voxelize(clouds, CONFIG)
    assert_same(out.to("cpu").packed(), packed)
    pcdet, mmdet = out.to_openpcdet(), out.to_mmdet3d()
    assert list(pcdet) == ["voxels", "voxel_coords", "voxel_num_points", "batch_size"]
    assert (list(mmdet), pcdet["batch_size"]) == (
        ["voxels", "coors", "num_points", "voxel_centers"],
        3,
    )
    assert mmdet["voxel_centers"].tolist() == [[0.5, 2.5, 0.5], [3.5, 1.5, 0.5], [1.5, 0.5, 0.5]]
    for batch in (pcdet, mmdet):
        for actual, expected in zip(
            list(batch.values())[:3], packed.arrays().values(), strict=False
        ):
            assert_same(actual, expected)
    assert out.to_bevfusion()[1].tolist() == [[0, 0, 2, 0], [0, 3, 1, 0], [2, 1, 0, 0]]


def test_a_sending_thread_frees_no_block_as_it_ends():
    """A queue's thread ends while its worker exits, when freeing a tensor would abort it."""
    with ThreadPoolExecutor(1) as thread:
        block = thread.submit(
            lambda: weakref.ref(shared_memory.copy_arrays([np.ones(3)]).block)
        ).result()
    assert block() is not None


def make_labelled_sample(count):
    return {
        "points": make_points(0.5),
        "gt_boxes": np.ones((count, 7)),
        "gt_labels": torch.arange(count),
        "meta": {"names": ["car"] * count, "objects": np.ones((count, 9))},
        "mask": np.ones((count, 2)),
    }


@pytest.mark.parametrize("counts", [(2, 2), (2, 3), (0, 0), (4,)])
def test_an_entrys_type_does_not_depend_on_the_shapes(counts):
    samples = list(map(make_labelled_sample, counts))
    batch = gp.PointCollate(ragged=["mask"])(samples)
    for entry in (batch["gt_boxes"], batch["gt_labels"], batch["mask"], *batch["meta"].values()):
        assert (type(entry), tuple(map(len, entry))) == (list, counts)
    assert type(gp.PointCollate()([(s["points"], s["gt_boxes"]) for s in samples])[1]) is list
    collate = gp.PointCollate(stacked=["gt_boxes"], ragged="meta")
    if len(set(counts)) > 1:
        with pytest.raises(ValueError, match=r"different shapes.*ragged=\['mask'\]"):
            gp.PointCollate()(samples)
    else:
        assert collate(samples)["gt_boxes"].shape == (len(counts), counts[0], 7)
        assert collate(samples)["mask"].shape == (len(counts), counts[0], 2)


def test_prepared_frames_with_ragged_boxes():
    samples = make_samples()
    frames = [sample | {"points": gp.voxelize(sample["points"], CONFIG)} for sample in samples]
    (batch,) = DataLoader(frames, 5, num_workers=1, collate_fn=gp.VoxelCollate(CONFIG))
    assert_same(batch["points"], gp.VoxelCollate(CONFIG)(samples)["points"])
    assert list(map(len, batch["boxes"])) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="PreparedDataset's config"):
        gp.VoxelCollate(make_unit_grid(max_voxels=1))(frames)
    with pytest.raises(TypeError, match="use VoxelCollate"):
        gp.PointCollate()(frames)


@pytest.mark.parametrize("collate", [gp.VoxelCollate(CONFIG), gp.PointCollate()])
@pytest.mark.parametrize(
    "step", [{"seed": 1}, {"keep_range": (0, 0, 0, 1, 9, 9)}, {"paste": make_points(1)}]
)
def test_point_labels_that_would_not_follow_are_refused(collate, step):
    sample = {"points": make_points(0.5, 1.5, 2.5), "masks": {"semantic": np.arange(3)}}
    with pytest.raises(ValueError, match=r"'masks' has a row for each point.*return_index=True"):
        collate([sample | {"augmentation": gp.Augmentation(**step)}])
    batch = collate([sample | {"augmentation": gp.Augmentation(np.eye(4))}])
    assert batch["masks"]["semantic"].tolist() == [[0, 1, 2]]


def test_an_augmentations_vectors_are_rotated():
    cloud = np.float32([[1, 2, 3, 4, 5]])
    augmentation = gp.Augmentation(np.diag([1, -1, 1]), seed=(3, 117), vectors=[(3, 4)])
    packed, _ = gp.PointCollate()([(cloud, augmentation), (cloud, None)])
    assert torch.cat(packed.clouds()).tolist() == [[1, -2, 3, 4, -5], [1, 2, 3, 4, 5]]


def exhaust_shared_memory(worker_id):
    """Shared memory is a file, so a limit on the size of files acts like a full /dev/shm."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


@pytest.mark.parametrize("collate", [gp.VoxelCollate(CONFIG), gp.PointCollate()])
@pytest.mark.parametrize("large_entry", ["points", "boxes"])
def test_full_shared_memory_raises(collate, large_entry):
    cloud = np.float32(np.random.default_rng(0).uniform(0, 1, (99, 4)) * (4, 4, 1, 1))
    sample = {"points": cloud, "boxes": np.ones((999 * (large_entry == "boxes"), 7))}
    collate([sample])  # compiles in the parent, which may write its cache
    options = {"worker_init_fn": exhaust_shared_memory, "timeout": 120}
    loader = DataLoader([sample] * 64, 64, num_workers=1, collate_fn=collate, **options)
    with pytest.raises(RuntimeError, match=r"shared memory|resize file"):
        next(iter(loader))


def collate_with_process_id(samples):
    return os.getpid(), collate_both(samples)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="lists shared memory as Linux does")
def test_the_file_system_strategy_leaves_no_file():
    strategy = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        loader = DataLoader(
            [make_points(0.5)] * 6, num_workers=1, collate_fn=collate_with_process_id
        )
        (worker_id,) = {process_id for process_id, _ in loader}
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)
    assert not list(Path("/dev/shm").glob(f"torch_{worker_id}_*"))


@pytest.mark.gpu
@pytest.mark.parametrize("packed_on_gpu", [True, False])
def test_the_loader_is_ordered_after_the_callers_stream(packed_on_gpu):
    cloud = torch.from_numpy(make_samples()[3]["points"])
    expected = gp.voxelize(cloud, CONFIG.replace(layout="padded"))
    with torch.cuda.stream(torch.cuda.Stream()):
        source = cloud.cuda()
        buffer, busy = torch.zeros_like(source), torch.ones(2**20, device="cuda")

        def generate_batches():
            for _ in range(3):
                buffer.zero_()
                for _ in range(20):
                    busy.sin_()
                buffer.copy_(source)
                packed = gp.nn.PackedPoints(buffer, (len(buffer),))
                yield packed if packed_on_gpu else gp.PointCollate()([buffer])

        for voxels in gp.VoxelLoader(generate_batches(), expected.config):
            assert_same(voxels, expected)
