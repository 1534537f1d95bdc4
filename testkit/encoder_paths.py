"""The pillar encoder's behaviour that only a GPU can show. Each function raises if it is wrong."""

import copy
from collections.abc import Callable
from typing import Any

import torch

import gpu_prep as gp
from testkit import workloads

CONFIG = gp.load_config("centerpoint-nuscenes", encoding="decorate", voxel_size=(3.2, 3.2, 8))


def _make_cloud(size: int, offset: int = 0) -> torch.Tensor:
    return torch.from_numpy(workloads.simulate_cloud(size + offset, CONFIG.columns)[offset:]).cuda()


def _train(module: torch.nn.Module, forward: Callable[..., Any], *inputs: Any) -> list[Any]:
    output = forward(*inputs)
    gradients = torch.autograd.grad(output, list(module.parameters()), output.detach())
    return [output.detach(), *gradients, *module.buffers()]


def _check_equal(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        if not torch.equal(*pair):
            raise AssertionError(f"tensor {index} of the training step differs")


def _check_graph(module: torch.nn.Module, batches: list[list[torch.Tensor]]) -> None:
    """Capture fails on any synchronization. Each replay must equal an eager step."""
    reference, graph = copy.deepcopy(module), torch.cuda.CUDAGraph()
    inputs, stream = [tensor.clone() for tensor in batches[0]], torch.cuda.Stream()
    _train(reference, reference, *inputs)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _train(module, module, *inputs)
    with torch.cuda.graph(graph, stream=stream):
        results = _train(module, module, *inputs)
    for batch in batches:
        for target, source in zip(inputs, batch, strict=True):
            target.copy_(source)
        graph.replay()
        _check_equal(results, _train(reference, reference, *batch))


def check_encoder_training_graph() -> None:
    module = gp.nn.PillarEncoder(CONFIG, (64, 64), canvas="nchw").cuda()
    _check_graph(module, [[_make_cloud(1000, offset)] for offset in (0, 500)])


def check_dynamic_encoder_training_graph() -> None:
    module = gp.nn.PillarEncoder(CONFIG, dynamic=True, canvas="nhwc").cuda()
    _check_graph(module, [[_make_cloud(1000, offset)] for offset in (0, 500)])


def check_drop_in_training_graph() -> None:
    grid: Any = {key: getattr(CONFIG, key) for key in ("voxel_size", "point_cloud_range")}
    config = CONFIG.replace(encoding="raw", max_voxels=20)
    batches = [gp.voxelize(_make_cloud(1000, offset), config) for offset in (0, 500)]
    module = gp.compat.PillarFeatureNet(5, **grid).cuda()
    _check_graph(module, [[v.features, v.num_points, v.coordinates] for v in batches])


def check_replayed_encoder_follows_its_inputs() -> None:
    """From the third call on, recorded launches are replayed for clouds of other sizes."""
    from testkit.compiled import disable_replay

    module = gp.nn.PillarEncoder(CONFIG, (64, 64), canvas="nchw").cuda()
    reference = copy.deepcopy(module)
    for size in (1000, 900, 700, 1024):
        cloud = _make_cloud(size, size)
        actual = _train(module, module, cloud)
        with disable_replay():
            _check_equal(actual, _train(reference, reference, cloud))


def check_encoder_with_reduced_overhead() -> None:
    module = gp.nn.PillarEncoder(CONFIG, canvas="nchw").cuda()
    reference = copy.deepcopy(module)
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for offset in range(0, 400, 100):
        cloud = _make_cloud(1000, offset)
        torch.compiler.cudagraph_mark_step_begin()
        _check_equal(_train(module, compiled, cloud), _train(reference, reference, cloud))
