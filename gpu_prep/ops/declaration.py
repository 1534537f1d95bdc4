"""An operator's declaration, and its flat form for torch's dispatcher. This imports no torch.

The annotations of the decorated function are the schema. A `NamedTuple` argument is flattened
field by field, and a config travels as its JSON text.
"""

import collections.abc
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpu_prep.core.arrays import Array, disable_inference_mode
from gpu_prep.ops.backend import BackendContext

_SCALAR_TYPES = {Array: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}


class Leaf(NamedTuple):
    """One argument of the custom op."""

    path: tuple[str, ...]  # the parameter's name, and then the names of nested fields
    schema_type: str
    is_array: bool = False
    is_list: bool = False


class Gradient(NamedTuple):
    """An operator's backward pass."""

    inputs: tuple[str, ...]  # the differentiable parameters
    function: Callable[..., Any]
    parameters: tuple[str, ...]  # of `function`


class Declaration:
    """The parts of an operator that eager and traced calls share."""

    def __init__(
        self,
        function: Callable[..., Any],
        infer_outputs: Callable[..., Any] | None,
        inputs: tuple[str, ...],
        mutates: tuple[str, ...],
        gradient: Gradient | None,
    ) -> None:
        self.function, self.name = function, function.__name__.lstrip("_")
        self.infer_outputs, self.inputs, self.mutates = infer_outputs, inputs, mutates
        self.gradient = gradient
        self.annotations = typing.get_type_hints(function)
        self.result_type = self.annotations.pop("return")
        del self.annotations[get_parameter_names(function)[0]]  # the BackendContext
        self.parameters = tuple(self.annotations)
        self.leaves = tuple(
            leaf for name, hint in self.annotations.items() for leaf in _find_leaves((name,), hint)
        )
        self.array_parameters = {leaf.path[0] for leaf in self.leaves if leaf.is_array}
        self.list_parameters = {leaf.path[0] for leaf in self.leaves if leaf.is_list}
        self.returns_array = self.result_type is Array
        self.returns_record = hasattr(self.result_type, "_fields")
        self.output_names = self.result_type._fields if self.returns_record else ("output",)

    def collect_inputs(self, arguments: dict[str, Any]) -> list[Array]:
        """The arrays that select the device, the backend and the kind of the result."""
        arrays = []
        for name in self.inputs:
            value = arguments[name]
            if name in self.list_parameters:
                arrays += value
            elif value is not None:
                arrays.append(value)
        return arrays

    def run(self, backend: str | None, arguments: dict[str, Any]) -> Any:
        """Call the backend directly, with the inputs and the result converted around the call."""
        with BackendContext(backend, self.collect_inputs(arguments)) as ctx:
            if ctx.kind == "numpy" and ctx.backend == "cpu":
                return self.function(ctx, **arguments)
            arguments, convert = arguments.copy(), ctx.to_backend_array
            for name in self.inputs:
                value = arguments[name]
                if name in self.list_parameters:
                    arguments[name] = list(map(convert, value))
                elif value is not None:
                    arguments[name] = convert(value)
            result = self.function(ctx, **arguments)
            if ctx.shares_arrays_with_caller:
                return result
            outputs, convert = self.unpack_result(result), ctx.to_caller_array
            with disable_inference_mode():  # a plan's tables may be saved for backward later
                return self.pack_result([a if a is None else convert(a) for a in outputs])

    def unpack_result(self, result: Any) -> list[Any]:
        return [result] if self.returns_array else list(result or ())

    def pack_result(self, outputs: Any) -> Any:
        if self.returns_array:
            return outputs[0]
        return self.result_type(*outputs) if self.returns_record else outputs and list(outputs)

    def rebuild_arguments(self, flat: Iterator[Any]) -> dict[str, Any]:
        """The named arguments, from one value for each of `leaves`."""
        return {name: _rebuild(hint, flat) for name, hint in self.annotations.items()}


def get_parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _find_leaves(path: tuple[str, ...], hint: Any) -> Iterator[Leaf]:
    if hasattr(hint, "_fields"):
        for field, field_hint in _get_field_hints(hint).items():
            yield from _find_leaves((*path, field), field_hint)
    elif hasattr(hint, "from_dict"):
        yield Leaf((*path, "json"), "str")
    else:
        schema_type = _format_schema_type(hint)
        yield Leaf(path, schema_type, schema_type.startswith("Tensor"), "[]" in schema_type)


def _format_schema_type(hint: Any) -> str:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType) and members[1:] == (type(None),):
        return _format_schema_type(members[0]) + "?"
    if origin in (list, tuple, collections.abc.Sequence):
        return _format_schema_type(members[0]) + "[]"
    if hint not in _SCALAR_TYPES:
        raise TypeError(f"an operator's parameter cannot have the annotation {hint}")
    return _SCALAR_TYPES[hint]


def _rebuild(hint: Any, flat: Iterator[Any]) -> Any:
    if hasattr(hint, "_fields"):
        return hint(*[_rebuild(field, flat) for field in _get_field_hints(hint).values()])
    value = next(flat)
    if hasattr(hint, "from_dict"):
        return _parse_config(hint, value)
    return tuple(value) if typing.get_origin(hint) is tuple else value


_get_field_hints = functools.cache(typing.get_type_hints)


@functools.lru_cache(maxsize=256)
def _parse_config(config_type: Any, text: str) -> Any:
    return config_type.from_dict(json.loads(text))


DECLARATIONS: list[Declaration] = []
