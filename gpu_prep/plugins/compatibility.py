"""Let code and checkpoints written for older NumPy and torch work on current versions."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

_REMOVED_ALIASES = {"bool": bool, "float": float, "int": int, "long": int, "object": object}


def restore_numpy_aliases() -> None:
    """Define `np.int` and the other aliases of builtins that NumPy 1.24 removed."""
    for name, builtin in _REMOVED_ALIASES.items():
        vars(np).setdefault(name, builtin)


def restore_local_rank_option() -> None:
    """Respell `--local-rank=N`, which torch 2's launcher passes, for a script that lacks it."""
    prefix = "--local-rank="
    if len(sys.argv) > 1 and sys.argv[1].startswith(prefix) and Path(sys.argv[0]).is_file():
        source = Path(sys.argv[0]).read_bytes()
        if b"--local_rank" in source and b"--local-rank" not in source:
            sys.argv[1] = sys.argv[1].replace(prefix, "--local_rank=")


def allow_checkpoint_types(extra_types: Iterable[Any] = ()) -> None:
    """Let `torch.load(weights_only=True)` read numeric NumPy arrays and scalars.

    Optimizer states hold them, as learning rates for example. Object arrays are still refused.
    `extra_types` are further entries for `torch.serialization.add_safe_globals`.
    """
    constructors: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    allowed: list[Any] = [np.ndarray, np.dtype, *extra_types]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    for package in ("numpy.core", "numpy._core"):  # as pickled by NumPy 1 and NumPy 2
        allowed += [(item, f"{package}.multiarray.{item.__name__}") for item in constructors]
    torch.serialization.add_safe_globals(allowed)
