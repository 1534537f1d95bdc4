"""Plain torch stand-ins for the compiled extensions of BEVFusion and BEVDet."""

import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import Tensor

from bench.peers import plain_torch
from gpu_prep.compat.grids import make_raw_config


class _StandInFinder(MetaPathFinder, Loader):
    def __init__(self, pattern: str, members: Mapping[str, Any]) -> None:
        self.pattern, self.members = pattern, members

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        return ModuleSpec(name, self, is_package=True) if re.fullmatch(self.pattern, name) else None

    def exec_module(self, module: ModuleType) -> None:
        def get_member(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)

            def raise_unavailable(*_: Any, **__: Any) -> None:
                raise NotImplementedError(f"nothing stands in for {module.__name__}.{name}")

            return raise_unavailable

        vars(module).update(self.members, __getattr__=get_member)


def install_modules(pattern: str, **members: Any) -> None:
    """Modules whose names match have `members`. Anything else in them raises when it is called."""
    sys.meta_path.insert(0, _StandInFinder(pattern, members))


def install_empty_packages(*names: str) -> None:
    """Skip these packages' `__init__.py`, which import every other model and its dependencies."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise ImportError(f"this checkout has no {name}")
        sys.modules[name] = importlib.util.module_from_spec(spec)


def fill_voxels(points: Tensor, outputs: Sequence[Tensor], size: Any, extent: Any) -> int:
    """Fill the features, (x, y, z) cells and sizes of BEVFusion's `hard_voxelize`."""
    config = make_raw_config(size, extent, points.shape[1], *outputs[0].shape[:2])
    features, cells, sizes = plain_torch.make_sort_voxelizer(config, "cpu")(points)
    for output, result in zip(outputs, (features, cells.flip(1), sizes), strict=True):
        output[: len(result)] = result
    return len(sizes)
