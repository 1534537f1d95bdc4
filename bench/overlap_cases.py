"""Box conversion, IoU and NMS, against plain torch."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

import gpu_prep as gp
from bench.implementations import ImplementationList, Target
from bench.peers import clipped_boxes
from gpu_prep.tools.timing.measure import Case, make_byte_verifier
from testkit.detections import load_objects, simulate_candidates

NMS_THRESHOLD, MAX_OUTPUT = 0.2, 500
REHEARSAL_BOXES = 12


def _simulate(target: Target, count: int, seed: int = 0) -> tuple[Any, ...]:
    return simulate_candidates(load_objects(), count if target.full_size else REHEARSAL_BOXES, seed)


def create_iou_case(target: Target, name: str, count: int) -> Case:
    def op(backend: str, a: Any, b: Any) -> Any:
        return gp.compute_box_iou(a, b, backend=backend)

    def verify(actual: Any) -> None:
        torch.testing.assert_close(actual.cpu(), implementations.expected, atol=1e-3, rtol=0)

    implementations = ImplementationList(
        target, op, [_simulate(target, count, seed)[0] for seed in (0, 1)]
    )
    implementations.add_peer("plain torch", lambda: clipped_boxes.compute_box_iou, verify)
    return implementations.build_case(name)


def create_nms_case(target: Target, name: str, count: int) -> Case:
    def op(backend: str, boxes: Any, scores: Any) -> Any:
        return gp.apply_nms(
            boxes, scores, NMS_THRESHOLD, max_output=MAX_OUTPUT, backend=backend, padded=True
        )

    def run_peer(boxes: Any, scores: Any) -> Any:
        return clipped_boxes.apply_nms(boxes, scores, NMS_THRESHOLD)[:MAX_OUTPUT]

    implementations = ImplementationList(target, op, _simulate(target, count)[:2])
    indices, kept_count = implementations.expected
    implementations.add_peer(
        "plain torch", lambda: run_peer, make_byte_verifier(indices[:kept_count])
    )
    return implementations.build_case(name)


def create_conversion_case(target: Target, name: str, count: int) -> Case:
    def op(backend: str, boxes: Any) -> Any:
        return gp.convert_boxes(boxes, "openpcdet", "bevfusion", backend)

    def run_peer(boxes: Any) -> Any:
        x, y, z, length, width, height, heading = boxes.unbind(1)
        return torch.stack([x, y, z - height / 2, width, length, height, -heading - math.pi / 2], 1)

    implementations = ImplementationList(target, op, _simulate(target, count)[:1])
    implementations.add_peer(
        "plain torch", lambda: run_peer, make_byte_verifier(implementations.expected)
    )
    return implementations.build_case(name)


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    for name, create_case, count in (
        ("rotated NMS, 4,096 candidates", create_nms_case, 4096),
        ("box IoU, 1,000 x 1,000", create_iou_case, 1000),
        ("rotated NMS, 500 candidates", create_nms_case, 500),
        ("convert boxes, 4,096", create_conversion_case, 4096),
    ):
        yield name, functools.partial(create_case, target, name, count)
