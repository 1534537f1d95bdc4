"""`define_operator`: one declaration gives an op's eager call, autograd node and custom op."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from gpu_prep.core.arrays import is_torch_loaded
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.declaration import DECLARATIONS, Declaration, Gradient, get_parameter_names

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Operator(Declaration, Generic[Parameters, Result]):
    """Called as `operator(backend, name=value, ...)`.

    Only traced calls go through torch's dispatcher, which costs the host more than a launch.
    """

    def __call__(
        self, backend: str | None, /, *values: Parameters.args, **arguments: Parameters.kwargs
    ) -> Result:
        if values:
            arguments = dict(zip(self.parameters, values), **arguments)  # type: ignore[assignment]  # noqa: B905
        if not is_torch_loaded():
            return self.run(backend, arguments)
        import gpu_prep.ops.torch_dispatch as torch_dispatch

        return torch_dispatch.call_operator(self, backend, arguments)


def define_operator(
    infer_outputs: Callable[..., Any] | None,
    *,
    inputs: Sequence[str],
    mutates: Sequence[str] = (),
    differentiable: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
) -> Callable[
    [Callable[Concatenate[BackendContext, Parameters], Result]], Operator[Parameters, Result]
]:
    """Declare the decorated function as `torch.ops.gpu_prep.<its name>`.

    The function takes a `BackendContext` and then annotated parameters with no defaults: `Array`,
    int, float, bool, str, optional ones and lists of these, configs, and NamedTuples of all those.
    It returns an `Array`, a `list[Array]`, None, or a NamedTuple of arrays. A field that is None
    becomes a tensor of no elements in a traced call. No two outputs may share memory.

    Args:
        infer_outputs: returns an `ArraySpec` in the position of each output. The function
            allocates from it, and it is the custom op's fake, which passes it the operator's
            arguments that it names. A size that depends on the data is a further parameter with a
            default of None, for which it calls `create_dynamic_size`.
        inputs: the parameters whose arrays select the device, the backend and the result's kind.
            They arrive in the backend's form. Other arrays arrive as the caller passed them.
        mutates: the array parameters that are written. torch allows these no gradient.
        differentiable: the parameters, arrays or lists of them, that get a gradient.
        backward: returns those gradients, as a tuple in that order, by calling operators or torch
            functions. Its parameter names select what is saved: `backend`, an argument, an
            output, `<argument>_shape`, and `grad_<output>`, which is None for an unused output
            in eager mode. A result that is not a NamedTuple is named `output`.
    """

    def decorate(function: Callable[..., Result]) -> Operator[Parameters, Result]:
        gradient = None
        if backward is not None:
            gradient = Gradient(tuple(differentiable), backward, get_parameter_names(backward))
        operator: Operator[Parameters, Result] = Operator(
            function, infer_outputs, tuple(inputs), tuple(mutates), gradient
        )
        DECLARATIONS.append(operator)
        if registry := sys.modules.get("gpu_prep.ops.torch_registry"):
            registry.register_operator(operator)
        return operator

    return decorate


def is_tracing() -> bool:
    """Whether `torch.compile`, `torch.export` or `torch.jit.trace` is recording this call."""
    if not is_torch_loaded():
        return False
    import torch

    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_exporting_onnx() -> bool:
    """Whether the call must build plain torch operations, since a custom op has no ONNX form."""
    if not is_tracing():
        return False
    import torch

    return torch.onnx.is_in_onnx_export()


def create_dynamic_size() -> Any:
    """For `infer_outputs` as a fake: a length that depends on the data."""
    return sys.modules["torch"].library.get_ctx().new_dynamic_size()


def evaluate_constant(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`. `torch.compile` calls it once, and does not trace into it."""
    if not is_torch_loaded():
        return function(*arguments)
    import torch

    if not torch.compiler.is_dynamo_compiling():
        return function(*arguments)
    from gpu_prep.ops import torch_constants

    return torch_constants.evaluate_constant(function, *arguments)
