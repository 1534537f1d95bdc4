"""Save what an operator's backward function names, and call it, in eager and traced calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_prep.ops.declaration import Declaration

_SAVED = object()  # stands for the next of `ctx.saved_tensors`


class OperatorFunction(torch.autograd.Function):
    """The autograd node of an eager call. Its tensor arguments are the differentiable ones."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Declaration, str | None, dict[str, Any]], *_: Any) -> Any:
        operator, backend, arguments = call
        outputs = operator.unpack_result(operator.run(backend, arguments))
        # Detached, a view of the operator's own buffer can be modified in place like any result.
        outputs = [None if output is None else output.detach() for output in outputs]
        ctx.set_materialize_grads(False)
        save_context(ctx, operator, backend, arguments, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Any:
        if all(gradient is None for gradient in output_gradients):
            return (None,) * len(ctx.needs_input_grad)
        return None, *flatten_tensors(compute_gradients(ctx, output_gradients))


def flatten_tensors(values: Sequence[Any]) -> list[Any]:
    """`values` with each list replaced by its members."""
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, (list, tuple)) else (value,)
    return flat


def save_context(
    ctx: Any,
    operator: Declaration,
    backend: str | None,
    arguments: dict[str, Any],
    outputs: Sequence[Any],
) -> None:
    assert operator.gradient is not None
    named_outputs = _name_outputs(operator, outputs)
    tensors: list[Tensor] = []
    ctx.operator, ctx.constants, ctx.templates = operator, {}, {}
    for name in operator.gradient.parameters:
        if name in named_outputs:
            ctx.templates[name] = _extract_tensors(named_outputs[name], tensors)
        elif name in operator.array_parameters:
            ctx.templates[name] = _extract_tensors(arguments[name], tensors)
        elif name in arguments:
            ctx.constants[name] = arguments[name]
        elif name == "backend":
            ctx.constants[name] = backend
        elif name.endswith("_shape"):
            ctx.constants[name] = arguments[name.removesuffix("_shape")].shape
    ctx.save_for_backward(*tensors)


def compute_gradients(ctx: Any, output_gradients: Sequence[Tensor | None]) -> Sequence[Any]:
    """The gradient of each differentiable parameter."""
    operator = ctx.operator
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{operator.name} has no second-order gradient, so its backward pass cannot run "
            "with create_graph=True"
        )
    tensors, values = iter(ctx.saved_tensors), ctx.constants.copy()
    for name, template in ctx.templates.items():
        values[name] = _insert_tensors(template, tensors)
    for name, gradient in _name_outputs(operator, output_gradients).items():
        if f"grad_{name}" in operator.gradient.parameters:
            values[f"grad_{name}"] = gradient
    return operator.gradient.function(**values)


def _name_outputs(operator: Declaration, outputs: Sequence[Any]) -> dict[str, Any]:
    if operator.returns_array or operator.returns_record:
        return dict(zip(operator.output_names, outputs, strict=True))
    return {"output": list(outputs)}


def _extract_tensors(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return _SAVED
    if isinstance(value, (list, tuple)):
        return _copy_container(value, [_extract_tensors(member, tensors) for member in value])
    return value


def _insert_tensors(template: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(template, (list, tuple)):
        return _copy_container(template, [_insert_tensors(member, tensors) for member in template])
    return next(tensors) if template is _SAVED else template


def _copy_container(container: Any, members: list[Any]) -> Any:
    return container._make(members) if hasattr(container, "_make") else type(container)(members)
