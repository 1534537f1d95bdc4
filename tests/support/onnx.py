"""Exporting a module, and running it in ONNX Runtime."""

import pytest
import torch


def export(module, inputs, path, dynamo, opset=18):
    """A function that runs the exported module in ONNX Runtime."""
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    names = [f"input{i}" for i in range(len(inputs))]
    arguments = tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(
        module.eval(), arguments, path, input_names=names, opset_version=opset, dynamo=dynamo
    )
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]
