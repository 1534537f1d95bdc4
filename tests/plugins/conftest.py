import importlib
import itertools
import os
import pkgutil
import sys
import textwrap
from pathlib import Path

import pytest

from gpu_prep.plugins import decisions, import_hooks, revisions

EXTENSION_PACKAGES = "iou3d_nms", "roiaware_pool3d", "bev_pool", "ingroup_inds"


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    """Write {relative path: source} to an importable directory, and undo all imports and hooks."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_hooks, "_factories", {})
    monkeypatch.setattr(import_hooks, "_callbacks", {})
    environment = dict(os.environ)
    for name in ("GPU_PREP_FAST_PATHS", "GPU_PREP_LOGGED_DECISIONS", "GPU_PREP_PLUGINS", "RANK"):
        os.environ.pop(name, None)
    decisions.clear_decisions()
    packages = set()

    def write(sources):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(source))
            packages.add(name.partition("/")[0].removesuffix(".py"))
        importlib.invalidate_caches()
        return tmp_path

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def toy_openpcdet(write_modules, monkeypatch):
    """Install the toy framework as `pcdet`, with the plugin active and its code as the verified.

    Returns a function that imports a name, as in `load("datasets:build_dataloader")`.
    """
    is_first_import = "gpu_prep.plugins.openpcdet" not in sys.modules
    plugin = importlib.import_module("gpu_prep.plugins.openpcdet")
    if not is_first_import:
        plugin._activate()
    digests = plugin.verified_revision.DIGESTS
    toy = Path(__file__).with_name("toy_openpcdet")
    sources = {"pcdet/__init__.py": "from .version import __version__"}
    sources |= {f"pcdet/ops/{name}/__init__.py": "" for name in EXTENSION_PACKAGES}
    for name in ("ops/pointnet2/pointnet2_batch", "datasets/once/once_eval"):
        sources[f"pcdet/{name}/__init__.py"] = ""
    sources["pcdet/datasets/__init__.py"] = (toy / "data.py").read_text()
    for definition in itertools.chain(*digests.values()):
        package, *path = definition.partition(":")[0].split(".")
        if path and package in ("datasets", "models"):
            source = toy / ("data.py" if package == "datasets" else "models.py")
            sources[f"pcdet/{package}/{'/'.join(path)}.py"] = source.read_text()
    sources["pcdet/datasets/augmentor/data_augmentor.py"] += (
        "\nfrom .database_sampler import DataBaseSampler"
    )
    write_modules(sources)
    toy_digests = {
        step: {name: revisions.compute_digest(f"pcdet.{name}") for name in names}
        for step, names in digests.items()
    }
    monkeypatch.setattr(plugin.verified_revision, "DIGESTS", toy_digests)
    yield lambda name: pkgutil.resolve_name(f"pcdet.{name}")
    sys.modules.pop("torch_scatter", None)
