"""Route an operator call when torch is loaded: to the backend, to autograd or to the custom op."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from gpu_prep.ops.declaration import Declaration
from gpu_prep.ops.torch_autograd import OperatorFunction, flatten_tensors

_PLAIN_TENSOR_TYPES = Tensor, torch.nn.Parameter


def call_operator(operator: Declaration, backend: str | None, arguments: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _call_custom_op(operator, backend, arguments)
    first = arguments[operator.inputs[0]]
    if operator.inputs[0] in operator.list_parameters:
        first = first[0]
    if not isinstance(first, Tensor):
        return operator.run(backend, arguments)
    if type(first) not in _PLAIN_TENSOR_TYPES:  # such as the fake tensors of a traced backward pass
        return _call_custom_op(operator, backend, arguments)
    if operator.gradient is not None:
        values = flatten_tensors([arguments[name] for name in operator.gradient.inputs])
        requires_grad = False
        for value in values:
            if isinstance(value, Tensor):
                requires_grad |= value.requires_grad
                if unpack_dual(value).tangent is not None:
                    raise ValueError(
                        f"{operator.name} does not support forward-mode autograd, but one of "
                        f"{', '.join(operator.gradient.inputs)} has a tangent"
                    )
        if requires_grad and torch.is_grad_enabled():
            outputs = OperatorFunction.apply((operator, backend, arguments), *values)
            return operator.pack_result(outputs)
    return operator.run(backend, arguments)


def to_tensor(value: Any) -> Tensor:
    """An array, a number or nested lists of these, in operations that torch can trace."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and len(value) and hasattr(value[0], "shape"):
        return torch.stack([to_tensor(row) for row in value])
    # `as_tensor` would make an integer a constant of the graph, and each value would recompile.
    return torch.tensor(value) if isinstance(value, int) else torch.as_tensor(value)


def _call_custom_op(operator: Declaration, backend: str | None, arguments: dict[str, Any]) -> Any:
    import gpu_prep.ops.torch_registry  # noqa: F401  (importing it registers the custom ops)

    differentiable = () if operator.gradient is None else operator.gradient.inputs
    flat = []
    for path, _, is_array, is_list in operator.leaves:
        value = arguments[path[0]]
        for field in path[1:]:
            value = getattr(value, field)
        if is_array and value is not None and path[0] not in operator.mutates:
            keep_graph = path[0] in differentiable
            if is_list:
                value = [_prepare_tensor(member, keep_graph) for member in value]
            else:
                value = _prepare_tensor(value, keep_graph)
        flat.append(value)
    return operator.pack_result(getattr(torch.ops.gpu_prep, operator.name)(*flat, backend))


def _prepare_tensor(value: Any, keep_graph: bool) -> Tensor | None:
    if value is None:
        return None
    tensor = to_tensor(value)
    return tensor.detach() if tensor.requires_grad and not keep_graph else tensor
