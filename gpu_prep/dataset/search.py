"""Expanding the inputs into file paths, and recording the files that are skipped."""

import contextlib
import functools
import glob
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from gpu_prep.dataset import manifest, shards, writing
from gpu_prep.io import ros
from gpu_prep.io.reading import SUFFIXES, ReadError, translate_read_errors

DUMP_DESCRIPTION, EXPORT_DESCRIPTION, EXPORT_SOURCES = "dump.json", "export.json", "frames.csv"
DUMP_SUFFIXES = {"raw": ".bin", "npy": ".npy", "horizon": ".txt"}

# A .txt file in a directory is more often labels or a list than a cloud.
_SEARCHED_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix != ".txt")
_DATASET_NAMES = frozenset({shards.DIRECTORY, manifest.NAME, writing.LOCK_NAME})
_OWN_OUTPUT = "outputs of gpu-prep"
_MAX_EXAMPLES = 3


class SkippedFiles:
    """The files that a search skipped: a count for each reason, and a few example paths."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, dict[str, str]] = {}  # by reason, then by suffix

    def add(self, path: str, reason: str) -> None:
        self.counts[reason] += 1
        examples = self._examples.setdefault(reason, {})
        if len(examples) < _MAX_EXAMPLES:
            examples.setdefault(os.path.splitext(path)[1], path)

    def format_lines(self) -> list[str]:
        """One line for each reason."""
        return [
            f"{count:,} skipped: {reason}, such as {', '.join(self._examples[reason].values())}"
            for reason, count in self.counts.most_common()
        ]


def make_absolute(path: str | os.PathLike[str]) -> str:
    """Like `os.path.abspath`, but `..` after a symbolic link means what it does to `open`."""
    if os.pardir not in os.fspath(path):
        return os.path.abspath(path)
    result = Path()
    for part in Path(path).absolute().parts:
        if part == os.pardir and result.is_dir():
            result = (result.resolve() if result.is_symlink() else result).parent
        else:
            result /= part
    return str(result)


def find_files(
    inputs: Iterable[str | os.PathLike[str]],
    skipped: SkippedFiles | None = None,
    output_directory: Path | None = None,
) -> list[str]:
    """The point cloud files and bags among files, directories and glob patterns.

    Args:
        inputs: each directory and pattern must yield at least one path. A missing file is
            included, and fails when it is read.
        skipped: records all other files that were found.
        output_directory: the dataset being written, whose files are skipped without a record.

    Returns:
        Absolute paths, sorted and without duplicates.
    """
    search, paths = _Search(skipped or SkippedFiles(), output_directory), set[str]()

    def make_error(location: str) -> ValueError:
        suffixes, lines = ", ".join(_SEARCHED_SUFFIXES), search.skipped.format_lines()
        return ValueError(
            "; ".join([f"found no point cloud files in {location} ({suffixes})", *lines])
        )

    for name in map(str, inputs):
        matches = list(search.expand_input(name))
        # A shell's `data/*` also names the output directories in `data`.
        if not matches and not (os.path.exists(name) and search.is_output(make_absolute(name))):
            raise make_error(name)
        paths.update(matches)
    if not paths:
        raise make_error("the inputs")
    for directory in paths & set(map(os.path.dirname, paths)):  # a bag, and files in it
        paths.difference_update(_list_storage_files(directory))
    return sorted(paths, key=lambda path: path.replace(os.sep, "\0"))


def read_list(path: Path) -> list[str]:
    """The inputs in a text file, one on each line, relative to that file."""
    try:
        lines = [line.strip().strip('"') for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return [str(path.parent / line) for line in lines if line and not line.startswith("#")]


def find_unavailable_directories(sources: Iterable[str], inputs: Iterable[str]) -> dict[str, str]:
    """Find where `sources` of stored frames have vanished as those on an unmounted drive do.

    Returns:
        An error message for each dangling link, empty directory or unreadable directory that is
        the deepest existing ancestor of a source, and lies under one of `inputs`.
    """
    errors: dict[str, str] = {}
    ancestors = set()
    for path in sources:
        while not os.path.lexists(path) and path != os.path.dirname(path):
            path = os.path.dirname(path)
        ancestors.add(path)
    roots = {_get_search_root(name) for name in inputs} if ancestors else set()
    for path in sorted(ancestors):
        if os.path.isfile(path) or roots.isdisjoint(map(str, Path(path).parents)):
            continue
        try:
            reason = None if os.listdir(path) else "the directory is empty"
        except OSError as error:
            reason = error.strerror
        if reason:
            errors[path] = (
                f"{path}: {reason}, but it held earlier inputs. If it is on a drive, mount that; "
                "if it is no longer needed, delete it"
            )
    return errors


def _get_search_root(name: str) -> str:
    """The input itself, or the directory before the first wildcard of a pattern."""
    while glob.has_magic(name) and not os.path.lexists(name):
        name = os.path.dirname(name)
    return make_absolute(name)


class _Search:
    def __init__(self, skipped: SkippedFiles, output_directory: Path | None) -> None:
        self.skipped = skipped
        self._output_directory = output_directory and os.path.realpath(output_directory)
        self._list_outputs = functools.cache(_list_outputs)
        self._resolve_directory = functools.cache(os.path.realpath)

    def expand_input(self, name: str) -> Iterator[str]:
        if os.path.isdir(name):
            os.listdir(name)  # raises if it is unreadable
        if os.path.exists(name):
            matches, is_explicit = [name], True
        elif matches := [] if os.path.lexists(name) else glob.glob(name, recursive=True):
            is_explicit = name.lower().endswith(".txt")
        elif name.lower().endswith(SUFFIXES) and not {"*", "?"} & set(name):
            matches, is_explicit = [name], True
        else:
            raise ValueError(
                f"{name}: No such file or directory. If it is on a drive, is that mounted?"
            )
        searched: set[str] = set()  # `**` matches a directory and also its contents
        for path in sorted(map(make_absolute, matches)):
            if searched and not searched.isdisjoint(map(str, Path(path).parents)):
                continue
            if is_directory := os.path.isdir(path):
                searched.add(path)
            if self._is_output_entry(path):
                self.skipped.add(path, _OWN_OUTPUT)
            elif is_directory:
                yield from self._walk(path)
            elif is_explicit or self._filter_by_suffix(path):
                yield path

    def is_output(self, path: str) -> bool:
        """Whether `path` is an output directory of one of our commands, or part of an output."""
        return bool(self._list_outputs(path)) or self._is_output_entry(path)

    def _is_output_entry(self, path: str) -> bool:
        directory, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        path = os.path.join(self._resolve_directory(directory), name)
        for _ in range(3):  # the deepest output is shards/unfinished/NAME
            path, name = os.path.split(path)
            if name in self._list_outputs(path):
                return True
        return False

    def _filter_by_suffix(self, path: str) -> bool:
        if path.lower().endswith(_SEARCHED_SUFFIXES):
            return True
        if path.lower().endswith(".txt"):
            reason = ".txt files, which are read only when named or matched by '*.txt'"
        elif os.path.exists(path):
            reason = "files without a point cloud suffix"
        else:
            reason = "dangling symbolic links"
        self.skipped.add(path, reason)
        return False

    def _walk(self, root: str) -> Iterator[str]:
        """Follow symbolic links. An unreadable directory is yielded, and fails when it is read."""
        visited: set[str] = set()
        errors: list[OSError] = []
        for directory, children, files in os.walk(root, onerror=errors.append, followlinks=True):
            real_path = os.path.realpath(directory)
            if real_path in visited or self._is_output_entry(real_path):
                is_duplicate = real_path in visited
                reason = "links to an already searched directory" if is_duplicate else _OWN_OUTPUT
                self.skipped.add(directory, reason)
                children.clear()
                continue
            visited.add(real_path)
            ignored = set(_DATASET_NAMES if real_path == self._output_directory else ())
            outputs = self._list_outputs(real_path)
            for name in sorted(set(children + files) - ignored):
                if name in outputs or name.startswith("."):
                    reason = _OWN_OUTPUT if name in outputs else "hidden files and directories"
                    self.skipped.add(os.path.join(directory, name), reason)
                    ignored.add(name)
            children[:] = sorted(set(children) - ignored)
            paths = [os.path.join(directory, name) for name in sorted(set(files) - ignored)]
            if ros.METADATA in files and ros.is_bag(Path(directory)):
                yield directory
                paths = self._exclude_bag_files(directory, paths)
            yield from filter(self._filter_by_suffix, paths)
        yield from (error.filename for error in errors)

    def _exclude_bag_files(self, directory: str, paths: list[str]) -> list[str]:
        bag_files = {os.path.join(directory, ros.METADATA), *_list_storage_files(directory)}
        remaining = []
        for path in (path for path in paths if path not in bag_files):
            if path.lower().endswith(ros.BAG_SUFFIXES):
                reason = f"storage files that their bag's {ros.METADATA} does not list"
                self.skipped.add(path, reason)
            else:
                remaining.append(path)
        return remaining


def _list_outputs(directory: str) -> Collection[str]:
    """The names in `directory` that `run`, `export` or `dump` wrote, by their descriptions."""
    names: set[str] = set()
    with contextlib.suppress(OSError), open(os.path.join(directory, manifest.NAME), "rb") as file:
        if manifest.FORMAT.encode() in file.read(64):
            names |= _DATASET_NAMES
    for description in (DUMP_DESCRIPTION, EXPORT_DESCRIPTION):
        with contextlib.suppress(*shards.READ_ERRORS):
            with open(os.path.join(directory, description), "rb") as file:
                tensors = dict(json.load(file)["tensors"])
            if description == EXPORT_DESCRIPTION:
                names |= {description, EXPORT_SOURCES, *tensors}
            else:
                names |= {description, *(t + s for t in tensors for s in DUMP_SUFFIXES.values())}
    return names


def _list_storage_files(directory: str) -> list[str]:
    """Empty for a corrupt bag, which is reported when it is read."""
    with contextlib.suppress(ReadError), translate_read_errors(directory):
        return list(map(str, ros.read_bag_metadata(Path(directory))[0]))
    return []
