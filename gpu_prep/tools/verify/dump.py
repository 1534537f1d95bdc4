"""One frame's tensors as files: raw bytes, NumPy files, or Horizon's text of one integer a line."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import BFLOAT16
from gpu_prep.dataset import search, writing
from gpu_prep.io.reading import translate_read_errors
from gpu_prep.tools.verify.settings import Options, Setup

FORMATS = search.DUMP_SUFFIXES
VOXEL_TENSORS = ("features", "coordinates", "num_points", "count", "dropped", "pillars", "canvas")
VIEW_TENSORS = ("plan", "depth", "context", "bev")
DESCRIPTION, VERSION = search.DUMP_DESCRIPTION, 1


class DumpFormatError(ValueError):
    """A dumped tensor's size or type does not match the settings."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A file's contents. Raw bytes have no type until a config gives them one."""

    source: str
    array: np.ndarray  # uint8 for raw bytes
    format: str
    _cache: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Tensor":
        with translate_read_errors(path), open(path, "rb") as file:
            if file.peek(6).startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
                array = np.lib.format.read_array(file, allow_pickle=False)
                # NumPy saves bfloat16 as an untyped 2-byte void.
                return cls(str(path), array.view(BFLOAT16) if array.dtype == "V2" else array, "npy")
            if path.suffix.lower() != ".txt":
                return cls(str(path), np.fromfile(file, np.uint8), "raw")
        return cls(str(path), _read_text(path), "horizon")

    @property
    def dtype(self) -> str | None:
        """The type of features that the file itself states."""
        name = self.array.dtype.name
        return name if self.format == "npy" and name in checks.DTYPES else None

    def values(self, dtype: str) -> np.ndarray:
        """The elements in C order, converted to `dtype` if that is lossless."""
        if dtype not in self._cache:
            self._cache[dtype] = self._convert(np.dtype(dtype))
        return self._cache[dtype]

    def to_shape(self, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        values = self.values(dtype)
        if len(values) != np.prod(shape):
            raise DumpFormatError(
                f"{self.source} holds {len(values):,} {dtype} values, but these settings give "
                f"{list(shape)}, which is {np.prod(shape):,}"
            )
        return values.reshape(shape)

    def _convert(self, dtype: np.dtype) -> np.ndarray:
        array = self.array.ravel()
        if self.format == "raw" and len(array) % dtype.itemsize:
            raise DumpFormatError(
                f"{self.source} has {len(array):,} bytes, not a whole number of {dtype} values"
            )
        holds_bits = dtype == BFLOAT16 and array.dtype in (np.int16, np.uint16)
        if self.format == "raw" or holds_bits or array.dtype == dtype:
            return array.view(dtype)
        if array.dtype.kind in "iuf" and (dtype.kind in "iu" or self.format == "npy"):
            with np.errstate(all="ignore"):
                converted = array.astype(dtype)
            if array.dtype.name == dtype.name or np.array_equal(converted, array):
                return converted
        stored_type = "integers" if self.format == "horizon" else array.dtype.name
        raise DumpFormatError(f"{self.source} holds {stored_type} that are not all {dtype} values")


Dump = Mapping[str, Tensor]


def wrap_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: Tensor(name, array, "npy") for name, array in arrays.items()}


def _read_text(path: Path) -> np.ndarray:
    if not path.stat().st_size:
        return np.empty(0, np.int32)
    try:
        return np.loadtxt(path, np.int32, encoding="utf-8-sig").ravel()
    except ValueError as error:
        raise ValueError(f"{path} must hold one integer a line: {error}") from None


def read_dump(directory: Path | None, paths: Mapping[str, Path | None]) -> dict[str, Tensor]:
    """Load each tensor of `paths`: from its path, or if that is None from `directory`."""
    files = sorted(directory.iterdir()) if directory else []
    tensors = {}
    for name, path in paths.items():
        names = [name + suffix for suffix in FORMATS.values()]
        matches = [path] if path else [file for file in files if file.name.lower() in names]
        if len(matches) > 1:
            raise ValueError(
                f"{directory} holds both {matches[0].name} and {matches[1].name}; "
                f"choose with --{name.replace('_', '-')}"
            )
        if matches:
            tensors[name] = Tensor.load(matches[0])
    return tensors


def read_description(directory: Path | None) -> dict[str, Any]:
    """The contents of `dump.json` in `directory`, or an empty dict."""
    if directory is None or not (directory / DESCRIPTION).is_file():
        return {}
    with translate_read_errors(directory / DESCRIPTION):
        description = json.loads((directory / DESCRIPTION).read_text("utf-8-sig"))
        if description["version"] != VERSION:
            raise ValueError(f"it has version {description['version']!r}; this reads {VERSION}")
        tables = {key: dict(description.get(key, {})) for key in ("tensors", "config", "options")}
        Options(**tables["options"])
        if "columns" in tables["config"]:
            tables["config"] = VoxelConfig.from_dict(tables["config"]).to_dict()
        return tables


def write_dump(
    arrays: Mapping[str, np.ndarray], setup: Setup, directory: Path, format: str
) -> list[Path]:
    """Write each array in C order, and `dump.json` with their shapes and the settings."""
    if format == "horizon":
        is_flat = getattr(setup.config, "layout", None) == "flat"  # needs num_points
        omitted = {"count", "dropped"} | (set() if is_flat else {"num_points"})
        arrays = {name: array for name, array in arrays.items() if name not in omitted}
        for name, array in arrays.items():
            if array.dtype.kind != "i":
                raise ValueError(f"text dumps hold INT8 and indices, but {name} is {array.dtype}")
    tensors = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in arrays.items()}
    description = {"version": VERSION, "tensors": tensors, "config": setup.settings()}
    if not arrays.keys().isdisjoint(("canvas", "plan")):
        description["options"] = dataclasses.asdict(setup.options)
    # Another format's file for the same tensor would make the dump ambiguous.
    reserved_names = [name + suffix for name in arrays for suffix in FORMATS.values()]
    with writing.stage_directory(directory, [*reserved_names, DESCRIPTION]) as staging:
        for name, array in arrays.items():
            writing.write_file(staging / (name + FORMATS[format]), _encode_tensor(array, format))
        writing.write_file(staging / DESCRIPTION, [f"{json.dumps(description)}\n".encode()])
    return [directory / (name + FORMATS[format]) for name in arrays]


def _encode_tensor(array: np.ndarray, format: str) -> list[writing.Chunk]:
    if format != "horizon":
        return writing.encode_npy(array) if format == "npy" else [array]
    distinct, inverse = np.unique(array.ravel(), return_inverse=True)
    lines = np.array([b"%d\n" % value for value in distinct.tolist()], "S")[inverse]
    return [lines.tobytes().replace(b"\0", b"")]
