"""Sparing Triton's interpreter the work that changes no result, which is most of its time."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton.runtime import interpreter

from gpu_prep.triton_kernels.launch import Kernel

_numpy_type = interpreter._get_np_dtype
_scalar_type = functools.cache(_numpy_type)


def _patch_language_once() -> Any:
    """The interpreter patches `tl` again for every call of a helper."""
    patch, done = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if function.__module__ not in done:
            done.add(function.__module__)
            return patch(function)
        return None

    return mock.patch.object(interpreter, "_patch_lang", once)


@contextlib.contextmanager
def speed_up_interpreter() -> Iterator[None]:
    """Like the compiled kernels, those launched in this block do not test sums for overflow."""
    run, builder = Kernel.run, interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def quick_run(*launch: Any) -> None:
        with _patch_language_once():
            run(*launch)

    def numpy_type(element_type: Any) -> Any:
        return (
            _numpy_type(element_type)
            if element_type.scalar.is_ptr()
            else _scalar_type(element_type.scalar)
        )

    with (
        mock.patch.object(Kernel, "run", quick_run),
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_type),
    ):
        yield
