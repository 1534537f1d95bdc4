"""A `sys.meta_path` finder that substitutes modules and patches others after their import."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Takes the module's name and the spec that the other finders return, if any.
ModuleFactory = Callable[[str, ModuleSpec | None], ModuleType]
ImportCallback = Callable[[ModuleType], None]

_factories: dict[str, ModuleFactory] = {}
_callbacks: dict[str, list[ImportCallback]] = {}


def substitute_module(name: str, factory: ModuleFactory) -> None:
    """Make `import name` return the factory's module. "package.*" matches every submodule."""
    _factories[name] = factory
    _install_finder()


def call_after_import(name: str, callback: ImportCallback) -> None:
    """Call `callback(module)` once `name` has executed, before its importer sees it.

    If the module is already imported, the callback is called immediately.
    """
    _callbacks.setdefault(name, []).append(callback)
    _install_finder()
    if module := sys.modules.get(name):
        callback(module)


def execute_spec(spec: ModuleSpec) -> ModuleType:
    """Import the module that a factory was given the spec of."""
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        if spec.loader is not None:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(spec.name, None)
        raise
    return sys.modules[spec.name]


def require_not_imported(plugin: str, *module_names: str) -> None:
    """Raise ImportError if a module that the plugin must intercept is already imported."""
    for name in module_names:
        if name in sys.modules:
            raise ImportError(
                f"{plugin} must be imported before {name!r}, which is already imported; "
                "move the import up, or run the script with `gpu-prep launch`"
            )


def _install_finder() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        wildcard = f"{name.partition('.')[0]}.*" if "." in name else name
        factory = _factories.get(name) or _factories.get(wildcard)
        if factory is None and name not in _callbacks:
            return None
        # Finders before this one have already declined, or are delegating to it.
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders)
        original = next((spec for spec in specs if spec is not None), None)
        if factory is None and original is None:
            return None
        spec = ModuleSpec(name, _Loader(factory, original))
        if original is not None:
            spec.origin, spec.has_location = original.origin, original.has_location
            spec.submodule_search_locations = original.submodule_search_locations
        return spec


class _Loader(Loader):
    """Replaces its placeholder in `sys.modules`, which is where the import system reads from."""

    def __init__(self, factory: ModuleFactory | None, original: ModuleSpec | None) -> None:
        self.factory, self.original = factory, original

    def __getattr__(self, name: str) -> Any:
        """Delegate `get_code` and the like, which `python -m` calls, to the original loader."""
        return getattr(getattr(vars(self).get("original"), "loader", None), name)

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        if self.factory is not None:
            module = self.factory(name, self.original)
            module.__spec__ = module.__spec__ or placeholder.__spec__
        else:
            assert self.original is not None
            module = execute_spec(self.original)
        sys.modules[name] = module
        for callback in _callbacks.get(name, ()):
            callback(module)


_FINDER = _Finder()
