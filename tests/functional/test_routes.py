"""Every public op gives the same bytes, and refuses the same input, by every route."""

import inspect
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import gpu_prep as gp
from gpu_prep.core.arrays import get_array_kind, to_torch
from gpu_prep.ops.declaration import DECLARATIONS
from gpu_prep.tools.timing.measure import list_arrays, make_byte_verifier
from testkit.discovery import import_matching
from tests.support.onnx import export

ROW_MODULES = import_matching("tests/functional/rows*.py")
ROWS = [row for module in ROW_MODULES for row in module.ROWS]
NOT_OPS = {name for module in ROW_MODULES for name in module.NOT_OPS}
PLAIN_TORCH = {name for module in ROW_MODULES for name in getattr(module, "PLAIN_TORCH", ())}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rows(wanted=lambda row: True):
    return pytest.mark.parametrize("row", list(filter(wanted, ROWS)), ids=lambda row: row.name)


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __getitem__(self, index):
        return Foreign(self.array[index])


class Module(torch.nn.Module):
    def __init__(self, row, backend=None):
        super().__init__()
        self.call, self.options = row.call, {} if row.torch_only else {"backend": backend}

    def forward(self, *inputs):
        return self.call(*inputs, **self.options)


def results(function, row, inputs, device):
    """The outputs, and then the gradients of the first."""
    tensors = [to_torch(array).to(device).clone() for array in inputs]
    leaves = [tensors[i].requires_grad_() for i in row.differentiable]
    outputs = list_arrays(function(*tensors))
    if leaves:
        outputs[0].mul_(1)  # a result may be changed in place
        outputs += torch.autograd.grad(outputs[0], leaves, outputs[0].detach().contiguous())
    return outputs


def reference(row):
    return make_byte_verifier(results(Module(row), row, row.inputs, "cpu"))


def test_every_public_op_has_a_row():
    functions = {name for name in gp.__all__ if inspect.isfunction(getattr(gp, name))}
    assert functions - NOT_OPS | set(gp.compat.__all__) <= {row.name.split()[0] for row in ROWS}


@rows(lambda row: not row.torch_only)
@pytest.mark.parametrize("kind", ["numpy", "dlpack", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_kinds_of_array(row, kind):
    convert = {"numpy": np.copy, "dlpack": Foreign}.get(kind) or pytest.importorskip(kind).asarray
    found = list_arrays(Module(row)(*map(convert, row.inputs)))
    assert {get_array_kind(array) for array in found} == {"torch" if kind == "dlpack" else kind}
    make_byte_verifier(Module(row)(*map(to_torch, row.inputs)))(found)


@pytest.mark.triton
@rows(lambda row: DEVICE == "cuda" or not row.torch_only)
def test_triton(row, triton_backend):
    reference(row)(results(Module(row, "triton"), row, row.inputs, triton_backend.device))


@rows()
def test_compiled(row):
    torch.compiler.reset()
    compiled = torch.compile(Module(row), fullgraph=True, backend="aot_eager")
    reference(row)(results(compiled, row, row.inputs, DEVICE))


@rows()
def test_fakes_and_schemas(row):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "gpu_prep":
                calls.setdefault(op, arguments)
            return op(*arguments, **options or {})

    with mock.patch("torch.jit.is_tracing", lambda: True), Recorder():
        results(Module(row), row, row.inputs, DEVICE)
    for op, arguments in calls.items():
        if op.name().removeprefix("gpu_prep::") not in get_differentiable_operators():
            arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        # The default's last check compares results by value, which fails on NaN.
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        # The encoder's intermediate arrays have uninitialised capacity; `test_compiled` compares
        # its results.
        has_capacity = op.name().endswith(("_rows", "_pillar_layer", "group_samples"))
        options = {"test_utils": checks} if has_capacity or "padded" in row.name else {}
        outcomes = torch.library.opcheck(op, arguments, **options)
        assert set(outcomes.values()) == {"SUCCESS"}
    assert calls or row.name in PLAIN_TORCH


def get_differentiable_operators():
    return {operator.name for operator in DECLARATIONS if operator.gradient}


@rows(lambda row: row.differentiable)
@pytest.mark.parametrize("mode", ["second-order", "forward-mode"])
def test_an_unsupported_autograd_mode_is_refused(row, mode):
    if row.name in PLAIN_TORCH:
        pytest.skip("torch differentiates it")
    tensors = [to_torch(array).to(DEVICE).clone() for array in row.inputs]
    index = row.differentiable[0]
    with pytest.raises((RuntimeError, ValueError), match=mode), forward_ad.dual_level():
        if mode == "forward-mode":
            tensors[index] = forward_ad.make_dual(tensors[index], torch.ones_like(tensors[index]))
        else:
            tensors[index].requires_grad_()
        output = list_arrays(Module(row)(*tensors))[0]
        torch.autograd.grad(output.sum(), tensors[index], create_graph=True)


@rows(lambda row: row.onnx)
def test_onnx(row, tmp_path):
    exported = export(Module(row), row.inputs, tmp_path / "op.onnx", dynamo=False)
    make_byte_verifier(list_arrays(Module(row)(*row.inputs))[0])(exported(*row.inputs))


@rows()
def test_bad_input_is_refused_alike(row, tmp_path):
    bad = [np.ascontiguousarray(array) for array in row.corrupt_inputs(*row.inputs)]
    with pytest.raises((ValueError, TypeError)) as refusal:
        Module(row)(*map(to_torch, bad))
    torch.compiler.reset()
    routes = [
        lambda: results(Module(row), row, bad, DEVICE),
        lambda: results(torch.compile(Module(row), backend="eager"), row, bad, DEVICE),
    ]
    if row.onnx:
        routes.append(lambda: export(Module(row), bad, tmp_path / "op.onnx", dynamo=False))
    for route in routes:
        with pytest.raises(Exception) as again:
            route()
        # Tracing replaces sizes by symbols, so the words are compared and not the shapes.
        assert remove_shapes(refusal.value) in remove_shapes(again.value)


def remove_shapes(error):
    return re.sub(r"\[.*?\]|tensor\(\d+\)|\d+|\\", "", str(error))
