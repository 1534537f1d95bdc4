"""Training targets, against the frameworks' algorithms written in plain torch."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import gpu_prep as gp
from bench.implementations import ImplementationList, Target
from bench.peers import dense_targets
from gpu_prep.tools.timing.measure import Case, make_byte_verifier
from testkit import target_workloads


def create_anchor_case(target: Target, name: str) -> Case:
    anchors = target_workloads.generate_kitti_anchors(2 if target.full_size else 96)
    boxes, labels = target_workloads.create_kitti_batch()
    thresholds = target_workloads.KITTI_THRESHOLDS

    def op(backend: str, anchors: Any, anchor_labels: Any, *batch: Any) -> Any:
        return gp.match_anchors(
            anchors, anchor_labels, batch[:4], batch[4:], *thresholds, backend=backend
        )

    def run_peer(anchors: Any, anchor_labels: Any, *batch: Any) -> Any:
        return dense_targets.match_anchors(
            anchors, anchor_labels, batch[:4], batch[4:], *thresholds
        )

    implementations = ImplementationList(target, op, [*anchors, *boxes, *labels])
    implementations.add_peer(
        "a dense IoU matrix", lambda: run_peer, make_byte_verifier(implementations.expected)
    )
    return implementations.build_case(name)


def create_center_case(target: Target, name: str) -> Case:
    config, stride = gp.load_config("centerpoint-nuscenes"), 4 if target.full_size else 64
    boxes, labels = target_workloads.create_nuscenes_batch(4, 68 if target.full_size else 2)
    settings = config, target_workloads.NUSCENES_CLASS_COUNT, stride

    def op(backend: str, *batch: Any) -> Any:
        return gp.build_center_targets(batch[:4], batch[4:], *settings, "clamp", backend=backend)

    def run_peer(*batch: Any) -> Any:
        return dense_targets.build_center_targets(batch[:4], batch[4:], *settings)

    def verify(actual: Any) -> None:
        torch.testing.assert_close(
            [array.cpu() for array in actual], list(implementations.expected)
        )

    implementations = ImplementationList(target, op, [*boxes, *labels])
    implementations.add_peer("a loop over the boxes", lambda: run_peer, verify)
    return implementations.build_case(name)


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    name = "match anchors, 321,408 anchors, 15 to 60 boxes, batch 4"
    yield name, functools.partial(create_anchor_case, target, name)
    name = "centre targets, 68 boxes, batch 4"
    yield name, functools.partial(create_center_case, target, name)
