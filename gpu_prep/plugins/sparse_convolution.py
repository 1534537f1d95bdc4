"""Select the sparse convolution library: spconv if it is installed, otherwise spconv-triton."""

import importlib
import importlib.util
from importlib.machinery import ModuleSpec
from types import ModuleType

from gpu_prep.plugins import decisions, import_hooks, stand_ins

INSTALL_HINT = "Sparse convolution needs spconv, or `pip install 'gpu-prep[sparse]'`."
API_VERSION = "2.3.8"  # the spconv release that spconv-triton implements; frameworks branch on it


def install_spconv() -> bool:
    """Alias spconv-triton as `spconv` if needed. Return whether either library is installed."""
    if importlib.util.find_spec("spconv") is not None:
        return True
    if importlib.util.find_spec("spconv_triton") is None:
        return False
    import_hooks.substitute_module("spconv", _create_package)
    import_hooks.substitute_module("spconv.*", _import_submodule)
    return True


def _create_package(name: str, spec: ModuleSpec | None) -> ModuleType:
    decisions.record("spconv", True, "it is not installed, so spconv-triton is used")
    members = {"__version__": API_VERSION, "__path__": []}
    library = importlib.import_module("spconv_triton")
    return stand_ins.create_stand_in(name, members, INSTALL_HINT, library)


def _import_submodule(name: str, spec: ModuleSpec | None) -> ModuleType:
    return importlib.import_module(name.replace("spconv", "spconv_triton", 1))
