"""Write docs/reference.md from the docstrings: python -m testkit.reference."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpu_prep as gp

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

This page is generated from the docstrings. `gp` is `import gpu_prep as gp`. In shapes, B counts
clouds or samples, N points or cameras, F a cloud's columns, P or M voxels, T a voxel's points, and
C channels. An `ArrayT` is a NumPy array, a torch tensor or a CuPy array, and results are of the
same kind and on the same device. [Formats](formats.md) defines every result to the byte.
"""


def list_public_members() -> Iterator[tuple[str, Any]]:
    """Each public function and class, by the name that users write."""
    packages = [("gp", gp)]
    for prefix, package in packages:
        for name in package.__all__:
            member = getattr(package, name)
            if not inspect.ismodule(member):
                yield f"{prefix}.{name}", member
            elif prefix == "gp":
                packages.append((f"gp.{name}", member))


def list_methods(owner: Any) -> Iterator[tuple[str, Any]]:
    """A class's documented methods and properties."""
    for name, member in vars(owner).items() if inspect.isclass(owner) else ():
        visible = name == "__call__" or not name.startswith("_")
        if visible and hasattr(member, "__get__") and member.__doc__:
            yield name, member


def _format_signature(name: str, member: Any) -> str:
    if isinstance(member, property) or not callable(member):
        return name
    parameters = inspect.signature(member).parameters.values()
    own = [
        p.replace(annotation=p.empty) for p in parameters if p.name[0] != "_" and p.name != "self"
    ]
    return name + str(inspect.Signature(own)).replace("'", '"')


def _format_docstring(member: Any) -> str:
    """A docstring as Markdown, with its Args and Attributes as tables."""
    parts = []
    for block in inspect.cleandoc(member.__doc__ or "").split("\n\n"):
        title, _, body = block.partition(":\n")
        if title in ("Args", "Attributes"):
            rows = (row.split(": ", 1) for row in re.split(r"\n(?! )", textwrap.dedent(body)))
            lines = (f"| `{name}` | {' '.join(text.split())} |" for name, text in rows)
            heading = "Argument" if title == "Args" else "Attribute"
            parts.append("\n".join([f"| {heading} | Meaning |", "| --- | --- |", *lines]))
        else:
            parts.append(f"**Result:** {textwrap.dedent(body)}" if title == "Returns" else block)
    return "\n\n".join(parts)


def format_page() -> str:
    parts = [INTRODUCTION]
    for name, member in list_public_members():
        signature = "\n    ".join(textwrap.wrap(_format_signature(name, member), 96))
        parts += [f"## {name}\n", f"```text\n{signature}\n```\n", _format_docstring(member) + "\n"]
        for own, method in list_methods(member):
            call = _format_signature(
                "call" if own == "__call__" else f".{own}", getattr(member, own)
            )
            parts.append(f"`{call}`: {_format_docstring(method)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(format_page())
