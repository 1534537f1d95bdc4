"""Activate the plugins in GPU_PREP_PLUGINS when their framework is first imported.

Python imports this module at startup, so it imports nothing from gpu_prep until then.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_FRAMEWORK_PACKAGES = {"pcdet": "openpcdet", "mmcv": "mmdet3d", "mmdet3d": "mmdet3d"}
_DIRECTORY = os.path.dirname(os.path.abspath(__file__))


class _ActivatingFinder:
    def __init__(self, plugins: list[str]) -> None:
        self.pending = set(plugins)

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        plugin = _FRAMEWORK_PACKAGES.get(name)
        if plugin not in self.pending:
            return None
        self.pending.remove(plugin)
        if importlib.util.find_spec(name) is None:  # an optional import that is not installed
            self.pending.add(plugin)
            return None
        if importlib.util.find_spec("gpu_prep") is None:  # the parent ran from a source tree
            sys.path.append(os.path.normpath(os.path.join(_DIRECTORY, "..", "..", "..")))
        importlib.import_module(f"gpu_prep.plugins.{plugin}")
        return importlib.util.find_spec(name)


def _run_shadowed_module() -> None:
    """Run the `sitecustomize` that Python would have imported instead of this one."""
    paths = [os.path.abspath(path) for path in sys.path]
    later_paths = [path for path in paths[paths.index(_DIRECTORY) :] if path != _DIRECTORY]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later_paths)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ActivatingFinder(os.getenv("GPU_PREP_PLUGINS", "").split(os.pathsep)))
    _run_shadowed_module()
