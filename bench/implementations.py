"""Entering gpu-prep and its peers in a case, on whatever the benchmark runs on."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpu_prep.core.arrays import to_torch
from gpu_prep.core.threads import limit_threads
from gpu_prep.tools.timing import contenders
from gpu_prep.tools.timing.measure import (
    Case,
    Implementation,
    count_result_bytes,
    make_byte_verifier,
    make_graph_replay,
)


@dataclass(frozen=True)
class Target:
    """The CPU, a GPU, or a rehearsal of the GPU with small inputs and interpreted kernels."""

    device: str
    backend: str
    full_size: bool = True


class ImplementationList:
    """Builds one case. `op(backend, *inputs)` is our call, and the CPU's result is the truth."""

    def __init__(
        self,
        target: Target,
        op: Callable[..., Any],
        inputs: Sequence[np.ndarray],
        capturable: bool = True,
    ) -> None:
        self.target, self.op, self.inputs = target, functools.partial(op, target.backend), inputs
        self.expected = op("cpu", *map(to_torch, inputs))
        self.verify = make_byte_verifier(self.expected)
        self.copies = contenders.make_rotating_copies(
            inputs, lambda array: to_torch(array).to(target.device)
        )
        if target.device == "cpu":
            self.list = [
                contenders.make_cpu_implementation("gpu-prep", self.op, self.copies, self.verify)
            ]
        else:
            self.list = contenders.make_gpu_implementations(
                self.op, inputs, self.verify, capturable
            )

    def add_two_cores(self) -> None:
        if self.target.backend == "cpu":
            self.list.append(
                contenders.make_cpu_implementation(
                    "two cores", self.op, self.copies, self.verify, 2
                )
            )

    def add_two_processes(self) -> None:
        """Half of the inputs in a forked process. Sharing nothing, it shows the machine's limit."""
        if self.target.backend != "cpu":
            return
        half = len(self.inputs) // 2
        parent_pipe, child_pipe = multiprocessing.Pipe()

        first, second = (
            limit_threads(1)(
                contenders.bind_copies([arrays[part] for arrays in self.copies], self.op)
            )
            for part in (slice(half), slice(half, None))
        )

        def serve() -> None:
            parent_pipe.close()
            with contextlib.suppress(EOFError):
                while True:
                    second(child_pipe.recv())
                    child_pipe.send(None)

        def run(iteration: int) -> Any:
            parent_pipe.send(iteration)
            result = first(iteration)
            parent_pipe.recv()
            return result

        multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
        self.list.append(Implementation("two processes", run, make_byte_verifier(first(0))))

    def add_peer(
        self,
        name: str,
        build: Callable[[], Callable[..., Any]],
        verify: Callable[[Any], object],
        graph: bool = False,
    ) -> None:
        """A peer that is not installed is left out; one that fails is reported in its row."""
        try:
            run = contenders.bind_copies(self.copies, build())
        except ImportError:
            return
        run = make_graph_replay(run, len(self.copies)) if graph else run
        self.list.append(Implementation(name, run, verify, self.target.device))

    def build_case(self, name: str) -> Case:
        return Case(name, self.list, count_result_bytes(self.inputs, self.expected))


def make_tolerant_verifier(expected: torch.Tensor) -> Callable[[Any], None]:
    """For a peer's pool, which sums in its own order and precision."""
    scale = 1 if expected.dtype == torch.int8 else 0.02 * float(expected.abs().max())
    return lambda actual: torch.testing.assert_close(
        actual.cpu().float(), expected.float(), atol=scale, rtol=0
    )
