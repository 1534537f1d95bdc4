"""Import hooks, stand-in modules and the spconv alias."""

import importlib.util
import os
import sys
from importlib import import_module

import pytest

from gpu_prep.plugins import decisions, import_hooks, sparse_convolution, stand_ins

BUILT = {"toy/__init__.py": "", "toy/ext.py": "nms = lambda: 'built'\nball_query = lambda: 'built'"}


def install_toy_extension():
    stand_ins.install_extension("toy.ext", lambda: {"nms": lambda: "stand-in"}, "Run setup.py.")
    return import_module("toy.ext")


def test_a_callback_runs_before_the_importer_binds_names(write_modules):
    write_modules({"toy/__init__.py": "from .ops import value", "toy/ops.py": "value = 1"})
    import_hooks.call_after_import("toy.ops", lambda module: setattr(module, "value", 2))
    assert import_module("toy").value == 2
    assert sys.modules["toy.ops"].__file__.endswith("ops.py")
    seen = []
    import_hooks.call_after_import("toy", seen.append)
    assert seen == [sys.modules["toy"]]


def test_a_hook_does_not_hide_import_errors(write_modules):
    write_modules({"toy/__init__.py": "", "toy/broken.py": "1 / 0"})
    for name, error in (("toy.missing", ModuleNotFoundError), ("toy.broken", ZeroDivisionError)):
        import_hooks.call_after_import(name, pytest.fail)
        with pytest.raises(error):
            import_module(name)
        assert name not in sys.modules


def test_importing_a_plugin_too_late_is_an_error():
    with pytest.raises(ImportError, match="plugin must be imported before 'os'"):
        import_hooks.require_not_imported("plugin", "not_imported", "os")


@pytest.mark.parametrize(
    ("source", "cause"), [(None, "not built"), ("raise ImportError('bad symbol')", "bad symbol")]
)
def test_a_missing_op_raises_only_when_called(write_modules, source, cause):
    write_modules({"toy/__init__.py": ""} | ({"toy/ext.py": source} if source else {}))
    extension = install_toy_extension()
    assert extension.nms() == "stand-in"

    class Layer(extension.Base):
        pass

    assert not isinstance(1, extension.Base)
    with pytest.raises(NotImplementedError, match=rf"toy\.ext\.ball_query.*{cause}.*setup\.py"):
        extension.ball_query(1, radius=2)
    with pytest.raises(NotImplementedError, match="Base"):
        Layer()


@pytest.mark.parametrize(("setting", "expected"), [("1", "stand-in"), ("0", "built")])
def test_a_built_extension_serves_the_other_ops(write_modules, setting, expected):
    write_modules(BUILT)
    os.environ["GPU_PREP_FAST_PATHS"] = setting
    extension = install_toy_extension()
    assert (extension.nms(), extension.ball_query()) == (expected, "built")
    assert not hasattr(extension, "typo")
    assert decisions.get_decisions()["toy.ext"].replaced == (setting == "1")


def test_a_fallback_yields_to_an_installed_module(write_modules):
    write_modules(BUILT)
    for name in ("toy.ext", "toy.absent"):
        stand_ins.install_fallback(name, {"nms": lambda: "stand-in"}, "Install it.")
    assert import_module("toy.ext").nms() == "built"
    assert import_module("toy.absent").nms() == "stand-in"
    assert importlib.util.find_spec("toy.absent").name == "toy.absent"


def test_spconv_triton_is_aliased_only_without_spconv(write_modules, monkeypatch):
    sources = {"spconv_triton/__init__.py": "", "spconv_triton/pytorch/__init__.py": ""}
    root = write_modules(sources | {"spconv_triton/pytorch/conv.py": "", "spconv.py": ""})
    for name in [name for name in sys.modules if name.startswith("spconv")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(root)])
    assert sparse_convolution.install_spconv()
    assert import_module("spconv").__file__ == str(root / "spconv.py")
    del sys.modules["spconv"]
    (root / "spconv.py").unlink()
    importlib.invalidate_caches()
    assert sparse_convolution.install_spconv()
    assert import_module("spconv.pytorch.conv") is import_module("spconv_triton.pytorch.conv")
    assert import_module("spconv").__version__ == "2.3.8"
