"""Importing this registers every declared operator under `torch.ops.gpu_prep`."""

from typing import Any

import torch
from torch import Tensor

from gpu_prep.ops.declaration import DECLARATIONS, Declaration, get_parameter_names
from gpu_prep.ops.torch_autograd import compute_gradients, save_context


def register_operator(operator: Declaration) -> None:
    """Define the custom op, its fake and its gradient. The op's last argument is the backend."""

    def run(*flat: Any) -> list[Tensor] | None:
        arguments = operator.rebuild_arguments(iter(flat))
        outputs = operator.unpack_result(operator.run(flat[-1], arguments))
        first = operator.collect_inputs(arguments)[0]
        return [first.new_empty(0) if output is None else output for output in outputs] or None

    def run_fake(*flat: Any) -> list[Tensor] | None:
        if operator.infer_outputs is None:
            return None
        arguments = operator.rebuild_arguments(iter(flat))
        names = set(get_parameter_names(operator.infer_outputs)) & set(arguments)
        specs = operator.infer_outputs(**{name: arguments[name] for name in names})
        first = operator.collect_inputs(arguments)[0]
        return [_allocate_fake(first, spec) for spec in operator.unpack_result(specs)]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        save_context(ctx, operator, inputs[-1], operator.rebuild_arguments(iter(inputs)), output)
        # torch expects a list of gradients for each list of tensors.
        ctx.no_gradients = [
            [None] * len(value)
            if isinstance(value, list) and all(isinstance(member, Tensor) for member in value)
            else None
            for value in inputs
        ]

    def backward(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
        assert operator.gradient is not None
        gradients, paths = list(ctx.no_gradients), [leaf.path for leaf in operator.leaves]
        computed = compute_gradients(ctx, output_gradients)
        for name, gradient in zip(operator.gradient.inputs, computed, strict=True):
            is_tuple = isinstance(gradient, tuple)
            gradients[paths.index((name,))] = list(gradient) if is_tuple else gradient
        return tuple(gradients)

    custom_op = torch.library.custom_op(
        f"gpu_prep::{operator.name}",
        run,
        mutates_args=[
            "_".join(leaf.path) for leaf in operator.leaves if _is_mutated(operator, leaf)
        ],
        schema=_format_schema(operator),
    )
    custom_op.register_fake(run_fake)
    if operator.gradient is not None:
        custom_op.register_autograd(backward, setup_context=setup_context)


def _is_mutated(operator: Declaration, leaf: Any) -> bool:
    return leaf.is_array and leaf.path[0] in operator.mutates


def _format_schema(operator: Declaration) -> str:
    parameters = []
    for index, leaf in enumerate(operator.leaves):
        alias = f"Tensor(a{index}!)" if _is_mutated(operator, leaf) else "Tensor"
        parameters.append(f"{leaf.schema_type.replace('Tensor', alias)} {'_'.join(leaf.path)}")
    result = "()" if operator.infer_outputs is None else "Tensor[]"
    return f"({', '.join(parameters)}, str? backend) -> {result}"


def _allocate_fake(like: Tensor, spec: Any) -> Tensor:
    if spec is None:
        return like.new_empty(0)
    tensor = like.new_empty(spec.shape, dtype=getattr(torch, spec.dtype))
    return tensor if spec.axes is None else tensor.permute(spec.axes)


for _operator in DECLARATIONS:
    register_operator(_operator)
