"""Imported only under `torch.compile`, since the decorator loads its whole compiler."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def evaluate_constant(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, called once while tracing and not traced into."""
    return function(*arguments)
