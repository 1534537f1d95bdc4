"""A toy framework with mmdetection3d's interfaces, written as simple reference loops."""

import functools
import importlib
import itertools
import pkgutil
import sys
from pathlib import Path

import pytest
import torch

from gpu_prep.plugins import revisions

MMCV_SOURCES = {
    "mmcv/__init__.py": "",
    "mmcv/ops/__init__.py": "",
    "mmengine/__init__.py": "",
    "mmengine/structures.py": "from types import SimpleNamespace as InstanceData",
    "mmdet3d/__init__.py": "",
}


@pytest.fixture(name="toy_mmdet3d")
def install_toy_mmdet3d(write_modules, monkeypatch):
    """Install the toy as every module that the plugin verifies, and activate the plugin.

    Returns a function that imports a name, as in `load("mmcv._ext:nms")`.
    """
    safe_globals = torch.serialization.get_safe_globals()
    is_first_import = "gpu_prep.plugins.mmdet3d" not in sys.modules
    plugin = importlib.import_module("gpu_prep.plugins.mmdet3d")
    if not is_first_import:
        plugin._activate()
    digests, sources = plugin.verified_revision.DIGESTS, dict(MMCV_SOURCES)
    data, models = (Path(__file__).with_name(f"{n}.py").read_text() for n in ("data", "models"))
    for definition in itertools.chain(*digests.values()):
        path = definition.partition(":")[0].replace(".", "/")
        if "structures" not in path:
            sources[f"{path}.py"] = data if "datasets" in path else models
    for path in ("datasets/det3d_dataset", "structures/points", "structures/ops/box_np_ops"):
        sources[f"mmdet3d/{path}.py"] = data
    write_modules(sources)
    compute_digest = functools.cache(revisions.compute_digest)
    for step, definitions in digests.items():
        monkeypatch.setitem(digests, step, _LazyDigests(definitions, compute_digest))
    yield pkgutil.resolve_name
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(safe_globals)
    for name in [name for name in sys.modules if name.startswith(("nuscenes", "lyft_dataset"))]:
        del sys.modules[name]


class _LazyDigests(dict):
    """Takes the toy's code as the verified revision, parsing only the steps that a test uses."""

    def __init__(self, definitions, compute_digest):
        super().__init__(definitions)
        self.compute_digest = compute_digest

    def items(self):
        return [(definition, self.compute_digest(definition)) for definition in self]
