"""Overlap and NMS on a GPU: no synchronization, replayed launches, graph capture and memory."""

from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep.tools.timing.measure import make_byte_verifier
from testkit.detections import simulate_candidates, simulate_objects
from testkit.gpu_paths import forbid_synchronization


def _upload(arrays: Any) -> list[torch.Tensor]:
    return [torch.from_numpy(array).cuda() for array in arrays]


def _postprocess(boxes: Any, scores: Any, labels: Any) -> Any:
    converted = gp.convert_boxes(boxes, "bevfusion", "openpcdet")
    batch: Any = [[array[:200], array[200:]] for array in (converted, scores, labels)]
    return (
        gp.compute_box_iou(converted[:70], converted[70:170], "3d", check=False),
        gp.apply_nms(converted, scores, 0.2, max_output=300, padded=True),
        gp.apply_nms(batch[0], batch[1], 0.2, batch[2], max_output=300, padded=True),
    )


def check_padded_nms_follows_its_inputs() -> None:
    """From the third call the launches are replayed. A graph then reads changed candidates."""
    scenes = [simulate_candidates(simulate_objects(90, seed), 800, seed) for seed in range(5)]
    inputs, graph = list(map(_upload, scenes)), torch.cuda.CUDAGraph()
    results = [_postprocess(*inputs[0])]  # compiles the kernels
    with forbid_synchronization():
        results += [_postprocess(*arrays) for arrays in inputs[1:-1]]
    with torch.cuda.graph(graph):
        results.append(_postprocess(*inputs[0]))
    for captured, source in zip(inputs[0], inputs[-1], strict=True):
        captured.copy_(source)
    graph.replay()
    for scene, actual in zip(scenes, results, strict=True):
        make_byte_verifier(_postprocess(*scene))(actual)

    inputs[0][1][500] = torch.nan  # in the second sample of the batch
    graph.replay()
    indices, counts = _postprocess(*scenes[-1])[2]
    indices[1], counts[1] = -1, -1
    make_byte_verifier((indices, counts))(results[-1][2])


def check_nms_memory_is_linear() -> None:
    """The conflict matrix of 100,000 candidates would take 1.25 GB."""
    boxes, scores, _ = simulate_candidates(simulate_objects(500, extent=150), 100_000)
    device_boxes, device_scores = _upload([boxes, scores])
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    kept = gp.apply_nms(device_boxes, device_scores, 0.1)
    np.testing.assert_array_less(torch.cuda.max_memory_allocated() - allocated, 200 * len(boxes))
    make_byte_verifier(gp.apply_nms(boxes, scores, 0.1))(kept)
