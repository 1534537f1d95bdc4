"""The offline run: from input files to shards and a manifest, resumable at any point."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.threads import MAX_THREADS, get_num_threads
from gpu_prep.dataset import search, shards, sources, workers, writing
from gpu_prep.dataset.inventory import check_dataset_directory, take_inventory
from gpu_prep.dataset.manifest import Entry, Manifest, compute_digest, write_manifest
from gpu_prep.dataset.shard_builder import RunSettings, build_shard, group_frames
from gpu_prep.dataset.summary import Summary
from gpu_prep.io.request import ColumnRequest
from gpu_prep.ops.backend import BACKENDS, is_interpreter_requested, to_backend_device

MAX_DEFAULT_WORKERS = 8  # this many saturate a disk


def prepare(
    inputs: Iterable[str | os.PathLike[str]],
    config: VoxelConfig,
    out: str | os.PathLike[str],
    *,
    request: ColumnRequest | None = None,
    topic: str | None = None,
    prune: bool = False,
    backend: str = "cpu",
    worker_count: int | None = None,
    batch_size: int | None = None,
    ray: bool = False,
    ray_address: str | None = None,
    progress: Callable[[Summary], object] = lambda summary: None,
) -> Summary:
    """Create or update the dataset in `out` from these inputs. This is `gpu-prep run`.

    Args:
        inputs: files, directories and glob patterns.
        config: the voxel config. A dataset keeps the config that it was created with.
        out: the output directory.
        request: the reading options; by default, the config's columns and no other option.
        topic: the topic to read, in bags with several point cloud topics.
        prune: delete the stored frames that these inputs do not produce, instead of keeping them.
        backend: "cpu" or "triton".
        worker_count: the number of shards that are built concurrently.
        batch_size: the number of clouds in one `voxelize` call.
        ray, ray_address: run on Ray, on this machine unless a cluster is named.
        progress: called after each shard.

    Returns:
        The run's statistics. Unreadable inputs are listed in its `failures`, and do not raise.
    """
    backend = checks.validate_choice("backend", backend, BACKENDS)
    use_gpus = backend == "triton" and not is_interpreter_requested()
    if worker_count is not None:
        checks.validate_int("workers", worker_count, 1, checks.INT32_MAX if ray else MAX_THREADS)
    if not ray:
        to_backend_device(np.zeros(1, np.float32), backend)  # fail before anything is written
    batch_size = (8 if use_gpus else 1) if batch_size is None else batch_size
    checks.validate_int("batch size", batch_size, 1)
    directory, request = Path(search.make_absolute(out)), request or ColumnRequest(config.columns)
    settings = RunSettings(directory, config, request, topic, backend, batch_size)
    check_dataset_directory(directory)
    names = [str(inputs)] if isinstance(inputs, str | os.PathLike) else list(map(str, inputs))
    skipped = search.SkippedFiles()
    paths = search.find_files(names, skipped, directory)
    summary = Summary(len(paths), skipped)
    thread_count = worker_count or min(max(get_num_threads(), 2), MAX_DEFAULT_WORKERS)
    pool = (
        workers.start_ray_pool(ray_address, worker_count, use_gpus)
        if ray
        else workers.start_thread_pool(thread_count)
    )

    with writing.lock_directory(directory), _use_temporary_directory(directory) as scratch:
        inventory = take_inventory(directory, config, paths, prune)
        manifest = Manifest(config.to_dict(), settings.reading_options, False, [], [], [])
        if not inventory.complete:
            write_manifest(directory, manifest, scratch)
        frames = (
            frame._replace(stored=inventory.frames.pop(frame.key, ()))
            for frame in sources.list_frames(paths, topic, scratch)
        )
        entries, unused = list[Entry](), list[Entry]()
        with writing.commit_in_background(4 * thread_count) as commit, pool as executor:
            # With Ray, the machine that writes a file must also fsync it.
            task = functools.partial(
                build_shard, settings if ray else settings._replace(commit=commit)
            )
            for result in executor.map(task, group_frames(frames)):
                entries += result.frames
                unused += result.set_aside
                summary.add_shard(result, config)
                progress(summary)
        if not entries:  # most likely a wrong option, so the stored dataset is left as it is
            raise ValueError(f"no input could be read. The first: {summary.failures[0]['error']}")
        unmatched = [entry for stored in inventory.frames.values() for entry in stored]
        _report_vanished_inputs(unmatched, set(paths), names, settings, summary)
        progress(summary)
        set_aside = _select_set_aside(unused + unmatched, summary, prune)
        writing.sync_path(directory / shards.DIRECTORY)
        manifest = manifest._replace(
            complete=True, frames=entries, set_aside=set_aside, failures=summary.failures
        )
        write_manifest(directory, manifest, scratch)
        referenced = {entry.shard for entry in entries + set_aside}
        for shard in shards.list_shards(directory):
            if shard.name in referenced:
                continue
            if shard.name in inventory.shard_names:
                shard.unlink()
            else:
                summary.unknown_shard_count += 1
    return summary


@contextlib.contextmanager
def _use_temporary_directory(dataset_directory: Path) -> Iterator[Path]:
    """Create the dataset's temporary directory, and delete our files in it before and after."""
    path = dataset_directory / shards.TEMPORARY_DIRECTORY
    path.mkdir(parents=True, exist_ok=True)
    shards.delete_temporary_files(dataset_directory)
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # `rmdir` refuses a directory that is not empty
            shards.delete_temporary_files(dataset_directory)
            path.rmdir()
            path.parent.rmdir()


def _report_vanished_inputs(
    unmatched: list[Entry],
    paths: set[str],
    inputs: list[str],
    settings: RunSettings,
    summary: Summary,
) -> None:
    """Add a failure for each unmounted directory or truncated bag behind `unmatched` frames."""
    errors = search.find_unavailable_directories({e.source for e in unmatched} - paths, inputs)
    reading = compute_digest(settings.reading_options)
    for entry in unmatched:
        if entry.source in paths and entry.reading == reading:
            error = f"{entry.source}: its message {entry.message} is gone; it may be truncated"
            errors.setdefault(entry.source, error)
    reported = {failure["source"] for failure in summary.failures if "message" not in failure}
    summary.failures += ({"source": p, "error": e} for p, e in errors.items() if p not in reported)


def _select_set_aside(unused: list[Entry], summary: Summary, prune: bool) -> list[Entry]:
    """The unused frames that stay on disk. Even `prune` keeps those of an unreadable input."""
    failures = {(f["source"], f.get("message")): f for f in summary.failures}
    set_aside = []
    # An interrupted run can leave one frame in two shards.
    for entry in {(e.key, e.reading, e.stamp, e.checksum): e for e in unused}.values():
        # The failure may be that of the message, of its bag, or of a parent directory.
        ancestors = [entry.source, *map(str, Path(entry.source).parents)] if failures else []
        keys = [entry.key, *((path, None) for path in ancestors)]
        if failure := next((failures[key] for key in keys if key in failures), None):
            failure.setdefault("earlier", []).append([entry.message, entry.shard, entry.index])
        elif prune:
            summary.pruned_count += 1
            continue
        else:
            summary.set_aside_count += 1
        set_aside.append(entry)
    return set_aside
