"""Import sibling modules by file name, so that a new op needs no entry in a central list."""

import importlib
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[1]


def import_matching(pattern: str) -> list[ModuleType]:
    """The modules whose paths below the repository root match `pattern`, in path order."""
    paths = (path.relative_to(ROOT).with_suffix("") for path in sorted(ROOT.glob(pattern)))
    return [importlib.import_module(".".join(path.parts)) for path in paths]
