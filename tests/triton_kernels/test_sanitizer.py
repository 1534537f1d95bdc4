"""The sanitizer that every interpreted test runs under does catch faults."""

import pytest
import torch

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="checks the interpreter"),
]


def run(fault):
    from tests.triton_kernels.faulty import planted

    out = torch.empty(128)
    planted((4,), 1, in_ptr=torch.full((128,), 2.0), out_ptr=out, FAULT=fault)
    return out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("outside", "outside its buffer"),
        ("write race", "another program writes"),
        ("read race", "another program (reads|writes)"),
        ("lane race", "two lanes"),
        ("barrier", "missing barrier"),
    ],
)
def test_bad_accesses_fail(triton_backend, fault, message):
    with pytest.raises(Exception, match=message):
        run(fault)


def test_an_unwritten_output_holds_garbage(triton_backend):
    assert run("none").tolist() == [2.0] * 128
    assert run("unwritten")[77] not in (0.0, 2.0)
