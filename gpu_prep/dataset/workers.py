"""Running tasks concurrently, on threads or on Ray, with results in submission order."""

import contextlib
import os
import site
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerPool(NamedTuple):
    submit: Callable[..., Any]
    get_result: Callable[[Any], Any]
    worker_count: int

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Prefetches a bounded number of items, so memory does not grow with their count."""
        pending: deque[tuple[Any, Item]] = deque()  # an item may own a temporary file
        for item in items:
            pending.append((self.submit(function, item), item))
            if len(pending) > 3 * self.worker_count:
                yield self.get_result(pending[0][0])
                pending.popleft()
        yield from (self.get_result(task) for task, _ in pending)


@contextlib.contextmanager
def start_thread_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Reading, the kernels and writing all release the GIL, so shards overlap in each stage."""
    pool = ThreadPoolExecutor(worker_count, thread_name_prefix="gpu-prep-shard")
    try:
        yield WorkerPool(pool.submit, lambda future: future.result(), worker_count)
    finally:
        pool.shutdown(cancel_futures=True)


def _run_task(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


@contextlib.contextmanager
def start_ray_pool(
    address: str | None, worker_count: int | None, use_gpus: bool
) -> Iterator[WorkerPool]:
    """Use the cluster at `address` or RAY_ADDRESS, or else start a private one on this machine.

    At most `worker_count` tasks run at once, if it is given. Ray retries a task whose worker dies.
    """
    address = address or os.environ.get("RAY_ADDRESS", "local")
    with contextlib.ExitStack() as stack:
        if address == "local":
            stack.enter_context(isolate_ray_environment())
        try:
            import ray
        except ImportError:
            raise ValueError(
                "--ray needs the ray extra: pip install 'gpu-prep[ray]', or '.[ray]' in a clone"
            ) from None
        if not ray.is_initialized():
            local = (
                {"num_cpus": worker_count, "include_dashboard": False} if address == "local" else {}
            )
            ray.init(address, logging_level="warning", log_to_driver=False, **local)
            stack.callback(ray.shutdown)
        resources = ray.cluster_resources()
        if use_gpus and not resources.get("GPU"):
            raise ValueError("backend 'triton' needs a GPU, and the Ray cluster has none")
        # Two shards a GPU, so that one reads or writes while the other computes.
        # Without max_calls=0, Ray ends a GPU worker after each task, losing its compiled kernels.
        options = {"num_gpus": 0.5 if use_gpus else 0, "max_retries": 3, "max_calls": 0}
        task = ray.remote(**options)(_run_task)
        unfinished: list[Any] = []

        def submit(*arguments: Any) -> Any:
            # A cluster would start every submitted task for which it has resources.
            if len(unfinished) == worker_count:
                unfinished[:] = ray.wait(unfinished, fetch_local=False)[1]
            reference = task.remote(*arguments)
            if worker_count:
                unfinished.append(reference)
            return reference

        def get_result(reference: Any) -> Any:
            try:
                return ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise OSError(f"Ray could not finish a shard: {error}") from None

        yield WorkerPool(submit, get_result, worker_count or int(resources.get("CPU", 1)))


@contextlib.contextmanager
def isolate_ray_environment() -> Iterator[None]:
    """Keep a new Ray cluster on loopback, and stop it from contacting anything else.

    Even with usage reporting off, Ray asks cloud metadata services where it runs, unless it finds
    a cluster file in the home directory. So it gets a temporary home with an empty one.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = {
            "PYTHONUSERBASE": site.getuserbase(),
            "TRITON_HOME": str(Path.home()),
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        }
        private = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback
        }
        original = dict(os.environ)
        os.environ.update(real_home | original | private)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)
