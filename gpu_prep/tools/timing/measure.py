"""Verifying implementations, and timing them in alternation on inputs that are not in the cache."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_prep.core.arrays import Array, to_numpy
from gpu_prep.tools.timing import machine

Row = dict[str, Any]

MIN_GPU_SAMPLE_SECONDS = 0.02  # one synchronization can cost as much as a call


@dataclass
class Implementation:
    name: str
    run: Callable[[int], Any]  # takes the iteration, which selects a copy of the input
    verify: Callable[[Any], object]  # raises if the result of `run` is wrong
    device: str = "cpu"
    reset: Callable[[], object] = lambda: None  # untimed, before each sample


@dataclass
class Case:
    name: str
    contenders: list[Implementation]
    bytes_moved: int  # inputs read once and outputs written once, for the bandwidth floor


def list_arrays(result: Any) -> list[Array]:
    if hasattr(result, "arrays"):
        result = result.arrays()
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [array for part in result for array in list_arrays(part)]
    if hasattr(result, "to_bytes"):
        return [np.frombuffer(result.to_bytes(b), np.uint8) for b in range(result.samples)]
    return [getattr(result, "codes", result)]


def count_result_bytes(*results: Any) -> int:
    return sum(array.nbytes for array in list_arrays(results))


def make_byte_verifier(expected: Any) -> Callable[[Any], None]:
    expected_arrays = [to_numpy(array) for array in list_arrays(expected)]

    def verify(result: Any) -> None:
        actual_arrays = map(to_numpy, list_arrays(result))
        for index, (a, b) in enumerate(zip(actual_arrays, expected_arrays, strict=True)):
            if a.shape != b.shape or a.dtype != b.dtype or a.tobytes() != b.tobytes():
                raise AssertionError(f"output {index} differs from the CPU reference")

    return verify


def make_graph_replay(run: Callable[[int], Any], copies: int) -> Callable[[int], Any]:
    """`run` as CUDA graphs, one for each copy of the input, captured at the first call."""
    import torch

    graphs: list[tuple[Any, Any]] = []

    def replay(iteration: int) -> Any:
        for copy in range(len(graphs), copies):
            run(copy)  # compiles, and uploads constants, which capture forbids
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=graphs[0][0].pool() if graphs else None):
                result = run(copy)
            graphs.append((graph, result))
        graph, result = graphs[iteration % copies]
        graph.replay()
        return result

    return replay


def _time_calls(contender: Implementation, first_iteration: int, call_count: int) -> float:
    contender.reset()
    machine.synchronize(contender.device)
    start = time.perf_counter()
    for iteration in range(first_iteration, first_iteration + call_count):
        contender.run(iteration)
    machine.synchronize(contender.device)
    return (time.perf_counter() - start) / call_count


def measure(
    case: Case,
    seconds: float = 1.0,
    min_rounds: int = 7,
    shortest: float = MIN_GPU_SAMPLE_SECONDS,
) -> list[Row]:
    """A row for each contender, with times in microseconds. One that fails gets an `error`."""
    machine.keep_freed_memory()
    rows, verified = [], []
    for contender in case.contenders:
        row: Row = {"case": case.name, "contender": contender.name}
        rows.append(row)
        try:
            row["first_us"] = round(1e6 * _time_calls(contender, 0, 1), 1)
            contender.reset()
            contender.verify(contender.run(0))
            contender.reset()
            row["peak_mb"] = machine.measure_peak_megabytes(contender.device, contender.run)
            warm_seconds = min(_time_calls(contender, i, 1) for i in range(min(min_rounds, 4)))
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {error}"[:500]
            continue
        call_count = 1 if contender.device == "cpu" else max(int(shortest / warm_seconds), 1)
        verified.append((contender, row, call_count, list[float]()))

    # The iteration count is shared, so no implementation finds its input left in the cache.
    deadline, rounds, iteration = time.perf_counter() + seconds, 0, 0
    while verified and (rounds < min_rounds or time.perf_counter() < deadline):
        for contender, _, call_count, samples in verified:
            samples.append(1e6 * _time_calls(contender, iteration, call_count))
            iteration += call_count
        rounds += 1
    for contender, row, _, samples in verified:
        low, high = np.percentile(samples, [25, 75])
        row["median_us"] = round(statistics.median(samples), 1)
        row["spread_us"] = round(float(high - low), 1)  # the interquartile range
        row["floor_us"] = round(
            1e6 * case.bytes_moved / machine.measure_bandwidth(contender.device), 1
        )
        row["samples"] = rounds
    return rows
