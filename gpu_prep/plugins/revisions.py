"""Detect framework code that differs from the revision that a fast path was verified against.

A definition is named "package.module:Class.method", "package.module:function" or "package.module".
Its digest covers the syntax tree, so comments, docstrings, formatting and the Python version do
not affect it. The source is read from the file, without importing the module.
"""

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path


def describe_mismatch(expected_digests: Mapping[str, str]) -> str | None:
    """A fallback reason naming the first definition whose digest differs, or None."""
    for definition, expected in expected_digests.items():
        if compute_digest(definition) != expected:
            return f"{definition} differs from the verified revision"
    return None


def compute_digest(definition: str) -> str | None:
    """The definition's digest, or None if its source is not found."""
    module_name, _, qualified_name = definition.partition(":")
    path = _find_source(module_name)
    return _compute_file_digest(path, path.stat().st_mtime_ns, qualified_name) if path else None


def _find_source(module_name: str) -> Path | None:
    package, *parts = module_name.split(".")
    spec = getattr(sys.modules.get(package), "__spec__", None) or importlib.util.find_spec(package)
    for directory in (spec and spec.submodule_search_locations) or ():
        base = Path(directory, *parts)
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return path
    return None


@functools.lru_cache(maxsize=512)
def _compute_file_digest(path: Path, modified_ns: int, qualified_name: str) -> str | None:
    node: ast.AST = _parse_file(path, modified_ns)
    for name in filter(None, qualified_name.split(".")):
        matches = [n for n in ast.iter_child_nodes(node) if getattr(n, "name", None) == name]
        if not matches:
            return None
        node = matches[-1]
    return hashlib.sha256(_serialize_node(node).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=4)
def _parse_file(path: Path, modified_ns: int) -> ast.Module:
    return ast.parse(path.read_bytes())


def _serialize_node(node: object) -> str:
    """Like `ast.dump`, without docstrings and the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return ",".join(_serialize_node(item) for item in node if not _is_docstring(item))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((key, value) for key, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({' '.join(f'{k}=[{_serialize_node(v)}]' for k, v in fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
