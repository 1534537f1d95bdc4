"""Check and time everything on a GPU: python -m bench.gpu --out FILE. It needs no network.

It compares every kernel with the CPU and repeats it, and runs the paths that only a GPU has. One of
those that fails, or is not reached, fails the run. Then it times cases against their peers, the
most important first, until the timeout. The checks, and a first call of every case, run in
parallel processes, so that compiling uses all cores. Timing uses one process. A process that
fails, crashes or hangs is replaced.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from gpu_prep.ops.backend import has_gpu, is_interpreter_requested
from gpu_prep.tools.timing.measure import Row

Item = tuple[str, Callable[[], list[Row]]]
ItemSource = Callable[[], Iterator[Item]]

MIN_ITEM_TIMEOUT = 100  # seconds
REQUIRED_PREFIXES = "check ", "path "
COMPILE_PREFIX = "compile "


def list_items(rehearsal: bool, repeats: int) -> Iterator[Item]:
    from bench import suites
    from bench.implementations import Target
    from gpu_prep.tools.timing import measure
    from testkit import gpu_paths, kernel_checks

    target = Target("cpu" if rehearsal else "cuda", "triton", full_size=not rehearsal)

    def run_check(name: str, check: Callable[[], None]) -> list[Row]:
        try:
            check()
        except gpu_paths.Unavailable as reason:
            return [{"case": name, "skipped": str(reason)}]
        return [{"case": name, "passed": True}]

    def compile_case(build: Callable[[], measure.Case]) -> list[Row]:
        for contender in build().contenders:
            if "graph replay" not in contender.name:
                contender.reset()
                contender.run(0)
        return []

    def time_case(build: Callable[[], measure.Case]) -> list[Row]:
        return (
            measure.measure(build(), 0, 1, 0) if rehearsal else measure.measure(build(), 0, 5, 0.01)
        )

    for check in kernel_checks.list_checks(target.full_size):
        sizes = 300 if rehearsal else 300_000, repeats
        name, run = f"check {check.name}", functools.partial(check.run, target.device, *sizes)
        yield name, functools.partial(run_check, name, run)
    for path in [] if rehearsal else gpu_paths.list_paths():
        yield f"path {path.__name__}", functools.partial(run_check, f"path {path.__name__}", path)
    cases = list(suites.collect_cases(target).items())
    if rehearsal:  # the first case of each kind
        cases = list({build.func: (name, build) for name, build in reversed(cases)}.values())
    for name, build in cases:
        if not rehearsal:
            yield COMPILE_PREFIX + name, functools.partial(compile_case, build)
        yield name, functools.partial(time_case, build)


def _serve_items(source: ItemSource, thread_count: int | None, pipe: Connection) -> None:
    """Exit at a failure, since a CUDA error can affect every later call in the process."""
    import torch

    if thread_count:
        torch.set_num_threads(thread_count)
    items = dict(source())
    scope: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if is_interpreter_requested():
        from testkit.interpreter import speed_up_interpreter as scope
    while True:
        name = pipe.recv()
        try:
            with scope():
                rows = items[name]()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception:
            pipe.send(([{"case": name, "error": traceback.format_exc()[-2000:]}], False))
            return
        pipe.send((rows, True))


def _run_in_processes(
    source: ItemSource, names: list[str], process_count: int, deadline: float
) -> Iterator[Row]:
    context, pending = multiprocessing.get_context("spawn"), list(names)
    item_timeout = max(MIN_ITEM_TIMEOUT, (deadline - time.monotonic()) / 4)
    running: dict[Any, tuple[Any, str, float]] = {}  # by pipe: process, item and its deadline

    def submit(pipe: Any, process: Any) -> None:
        running[pipe] = process, pending[0], time.monotonic() + item_timeout
        pipe.send(pending.pop(0))

    while (pending or running) and time.monotonic() < deadline:
        while pending and len(running) < process_count:
            pipe, child_pipe = context.Pipe()
            arguments = source, 1 if process_count > 1 else None, child_pipe
            process = context.Process(target=_serve_items, args=arguments)
            process.start()
            child_pipe.close()
            submit(pipe, process)
        ready = wait(list(running), 1)
        for pipe, (process, name, item_deadline) in list(running.items()):
            if pipe not in ready and time.monotonic() < item_deadline:
                continue
            rows, is_alive = [{"case": name, "error": "the process crashed or hung"}], False
            with contextlib.suppress(EOFError, ConnectionError):
                rows, is_alive = pipe.recv() if pipe in ready else (rows, False)
            yield from rows
            del running[pipe]
            if is_alive and pending:
                submit(pipe, process)
            else:
                process.kill()
                process.join()
    for process, name, _ in running.values():
        process.kill()
        process.join()
        pending.append(name)
    for name in pending:
        yield {
            "case": name,
            "error" if name.startswith(REQUIRED_PREFIXES) else "skipped": "timeout",
        }


def run_items(source: ItemSource, only: str, seconds: float, process_count: int) -> Iterator[Row]:
    names = [name for name, _ in source() if re.search(only, name.removeprefix(COMPILE_PREFIX))]
    parallel = [name for name in names if name.startswith(REQUIRED_PREFIXES)]
    serial = [name for name in names if not name.startswith((*REQUIRED_PREFIXES, COMPILE_PREFIX))]
    if process_count > 1:
        parallel += [name for name in names if name.startswith(COMPILE_PREFIX)]
    deadline = time.monotonic() + seconds
    for row in _run_in_processes(source, parallel, process_count, deadline):
        if not row["case"].startswith(COMPILE_PREFIX):  # timing the case reports its failure
            yield row
    yield from _run_in_processes(source, serial, 1, deadline)


def main(
    source: Callable[[bool, int], Iterator[Item]] = list_items, description: str | None = __doc__
) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, required=True, help="write JSON here")
    parser.add_argument("--only", default="", help="run the items that match this expression")
    parser.add_argument("--seconds", type=float, default=440, help="the timeout of the whole run")
    parser.add_argument("--rehearse", action="store_true", help="small inputs, interpreted, no GPU")
    parser.add_argument("--repeats", type=int, help="runs of each check: 100, or 1 in a rehearsal")
    parser.add_argument(
        "--processes", type=int, help="that check and compile: one a core, up to 16"
    )
    options = parser.parse_args()
    for name in ("repeats", "processes"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    repeats = options.repeats or (1 if options.rehearse else 100)
    process_count = options.processes or (1 if options.rehearse else min(os.cpu_count() or 1, 16))
    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))

    from bench import results

    if not options.rehearse and not has_gpu():
        parser.error("there is no GPU; --rehearse runs without one")
    rows, items = [], functools.partial(source, options.rehearse, repeats)
    for row in run_items(items, options.only, options.seconds, process_count):
        rows.append(row)
        shown = [row[key] for key in ("contender", "median_us", "error", "skipped") if key in row]
        print(row["case"], *shown or ["passed"], sep=" | ", flush=True)
    if not rows:
        parser.error(f"no item's name matches {options.only!r}")
    results.write(options.out, rows, rehearsal=options.rehearse)
    failed = [row["case"] for row in rows if "error" in row]
    print(f"{len(rows)} rows in {options.out}; failed: {failed or 'none'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
