"""Calling an op on either backend, with NumPy arrays in and out."""

import dataclasses

import numpy as np

import gpu_prep as gp
from gpu_prep.core.arrays import to_numpy, to_torch


@dataclasses.dataclass
class Backend:
    name: str
    device: str

    def tensor(self, array):
        return to_torch(array).to(self.device)

    def put(self, value):
        if isinstance(value, list):
            return [self.put(item) for item in value]
        if isinstance(value, gp.Quantized):
            return dataclasses.replace(value, codes=self.put(value.codes))
        on_gpu = isinstance(value, np.ndarray) and self.device != "cpu"
        return self.tensor(value) if on_gpu else value

    def __getattr__(self, op):
        def call(*arguments, **options):
            options = {name: self.put(value) for name, value in options.items()}
            return to_host(getattr(gp, op)(*map(self.put, arguments), backend=self.name, **options))

        if op.startswith("_"):
            raise AttributeError(op)
        return call


def to_host(value):
    if isinstance(value, gp.Voxels | gp.Quantized):
        fields = {name: to_host(field) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    if isinstance(value, tuple):
        return tuple(map(to_host, value))
    return to_numpy(value) if hasattr(value, "__dlpack__") else value


def assert_same(actual, expected):
    """Equal shapes, types and bytes, of two arrays or two sets of named arrays."""
    if hasattr(actual, "arrays"):
        expected = expected if isinstance(expected, dict) else expected.arrays()
        assert actual.arrays().keys() == expected.keys()
        for name, array in actual.arrays().items():
            _assert_same_array(array, expected[name], name)
    else:
        _assert_same_array(actual, expected, "array")


def _assert_same_array(actual, expected, name):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (name, actual.shape, actual.dtype) == (name, expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), err_msg=name)
