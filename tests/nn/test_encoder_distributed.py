"""Two gloo processes, each with one cloud, against one process with both."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import gpu_prep as gp
from tests.support.padded import CONFIG, assert_close, make_clouds, randomize_parameters

BATCHES = make_clouds(50, 9), make_clouds(30, 0)


def create_encoder():
    return randomize_parameters(gp.nn.PillarEncoder(CONFIG, (16, 8)))


def train(model, points):
    model.zero_grad()
    features = model(points).features
    features.square().sum().backward()
    return copy.deepcopy(
        [features.detach(), [p.grad for p in model.parameters()], [*model.buffers()]]
    )


def run_worker(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(create_encoder())
    parallel = torch.nn.parallel.DistributedDataParallel(create_encoder())
    results = {
        name: [train(model, batch[rank]) for batch in BATCHES]
        for name, model in (("synced", synced), ("parallel", parallel))
    }
    norm = {"type": "naiveSyncBN1d", "momentum": 1.0}
    naive = randomize_parameters(gp.compat.HardVFE(4, [8], norm_cfg=norm))
    voxels = gp.voxelize(BATCHES[0][rank], CONFIG.replace(encoding="raw"))
    naive(voxels.features, voxels.num_points, voxels.coordinates)
    layer = naive.vfe_layers[0]
    results["naive"] = layer.linear(voxels.features).detach().flatten(0, 1), [*layer.buffers()]
    torch.save(results, f"{directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, request):
    directory, root = tmp_path_factory.mktemp("ranks"), request.config.rootpath
    command = [sys.executable, "-m", "tests.nn.test_encoder_distributed"]
    processes = [subprocess.Popen([*command, str(rank), directory], cwd=root) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


def test_a_synced_norm_spans_the_processes(ranks):
    whole = create_encoder()
    for batch, first, second in zip(BATCHES, *(rank["synced"] for rank in ranks), strict=True):
        features, gradients, buffers = train(whole, batch)
        assert_close([torch.cat([first[0], second[0]])], [features])
        assert_close(list(map(torch.add, first[1], second[1])), gradients)
        assert_close(first[2] + second[2], buffers * 2)


def test_data_parallel_averages_the_gradients(ranks):
    for batch, actual in zip(BATCHES, ranks[1]["parallel"], strict=True):
        first, second = (train(create_encoder(), cloud)[1] for cloud in batch)
        assert_close(actual[1], [(a + b) / 2 for a, b in zip(first, second, strict=True)])


def test_the_naive_norm_counts_each_process_alike(ranks):
    mean, square = (sum(r["naive"][0].pow(n).mean(0) for r in ranks) / 2 for n in (1, 2))
    assert_close(ranks[0]["naive"][1], [mean, square - mean * mean, torch.tensor(0)])


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), sys.argv[2])
