"""Every kernel compiles, for Ampere and Hopper, to code that keeps the contract."""

import os
import subprocess
import sys

import pytest
import torch

import gpu_prep as gp
from gpu_prep.ops import backend
from testkit.compiled import compile_launches, record_launches
from testkit.kernel_checks import list_checks
from tests.support.clouds import make_unit_grid

pytestmark = pytest.mark.triton


def all_kernels():
    import importlib
    import pkgutil

    from gpu_prep import triton_kernels

    names = [module.name for module in pkgutil.iter_modules(triton_kernels.__path__)]
    modules = [importlib.import_module(f"{triton_kernels.__name__}.{name}") for name in names]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def test_no_atomics_approximations_or_spills(triton_backend):
    architecture = int(os.environ.get("GPU_PREP_ARCHITECTURE", "90"))  # CI's second run sets 80
    launches = []
    for check in list_checks(full_size=True):
        launches += check.collect_launches(triton_backend.device)
    assert {launch.name for launch in launches} == all_kernels()
    compiled = compile_launches(launches, [architecture])
    assert [(code.launch.name, code.list_faults()) for code in compiled if code.list_faults()] == []
    # A poor layout would send every point through shared memory, with hundreds of barriers.
    pools = [code for code in compiled if code.launch.name.startswith("pool")]
    assert max(sum(name.startswith("BAR") for name in code.instructions) for code in pools) < 90


def planted_launches(device, *faults):
    from tests.triton_kernels import faulty

    buffers = dict(zip(("in_ptr", "out_ptr"), torch.ones(2, 128, device=device), strict=True))
    with record_launches(execute=False) as launches:
        for fault in faults:
            if hasattr(faulty, fault):
                getattr(faulty, fault)((1,), 1, **buffers)
            else:
                faulty.planted((4,), 1, FAULT=fault, **buffers)
    return launches


def test_planted_faults_are_found(triton_backend):
    faults = "none", "atomic", "division", "fma", "spill", "fusing"
    launches = planted_launches(triton_backend.device, *faults)
    assert [code.list_faults() for code in compile_launches(launches, [90])] == [
        [],
        ["an atomic"],
        ["approximate arithmetic"],
        ["a fused multiply-add"],
        ["spilled registers"],
        ["a fused multiply-add", "fusion left on"],
    ]


def test_a_kernel_that_only_interprets_fails_to_compile(triton_backend, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        compile_launches(planted_launches(triton_backend.device, "only_interprets"), [90])
    error = capfd.readouterr().err
    assert "CompilationError" in error or "UnsupportedLanguageConstruct" in error
    assert "while value < 1.0" in error


def test_no_architecture_contracts_a_multiply_and_an_add(triton_backend):
    launches = planted_launches(triton_backend.device, "packs")
    for code in compile_launches(launches, [75, 80, 86, 89, 90, 100, 120]):
        assert (code.architecture, code.list_faults()) == (code.architecture, [])
        assert not any(name.startswith("FFMA") for name in code.instructions)


def test_compilations_depend_on_neither_size_nor_geometry(triton_backend):
    def launches(config, *sizes):
        clouds = [torch.zeros(size, 5, device=triton_backend.device) for size in sizes]
        with record_launches(execute=False) as recorded:
            gp.voxelize(clouds, config, backend="triton")
        return recorded

    base = gp.load_config("voxelnet-nuscenes", layout="padded")
    moved = base.replace(point_cloud_range=(0, -20, -3, 48, 20, 1), voxel_size=(0.16, 0.16, 0.5))
    sizes = 0, 1, 16, 1000, 1001, 8192, 8193, 3_000_000
    singles = [launches(config, size) for size in sizes for config in (base, moved)]
    batches = [launches(base, *sizes) for sizes in ((1, 2), (16, 0, 5000), range(8))]
    for group, count in ((singles, 5), (batches, 6)):
        assert {len(recorded) for recorded in group} == {count}
        compiled = compile_launches([launch for recorded in group for launch in recorded], [90])
        assert len({code.key for code in compiled}) == count


def test_debugging_does_not_turn_intended_overflow_into_an_assertion(triton_backend, monkeypatch):
    monkeypatch.setenv("TRITON_DEBUG", "1")
    config = make_unit_grid(layout="padded", dtype="bfloat16")
    with record_launches(execute=False) as launches:
        gp.voxelize(torch.zeros(9, 4, device=triton_backend.device), config, backend="triton")
    assert not any("assert" in code.ptx for code in compile_launches(launches[::4], [90]))


@pytest.mark.parametrize(
    ("compiler", "has_headers", "message"),
    [("no-such-compiler", True, "a C compiler"), (sys.executable, False, "Python's headers")],
)
def test_a_missing_build_tool_is_named(monkeypatch, compiler, has_headers, message):
    from gpu_prep.triton_kernels import launch

    monkeypatch.setenv("CC", compiler)
    if not has_headers:
        monkeypatch.setattr(launch.sysconfig, "get_path", lambda *_: "/nowhere")
    with pytest.raises(ValueError, match=message), launch.translate_toolchain_errors():
        raise RuntimeError("from deep inside a build")


@pytest.mark.parametrize(
    ("capability", "hip", "message"),
    [
        ((7, 0), None, "7.5 or later, but cuda:0 has 7.0"),
        ((9, 4), "6.2", "ROCm 6.2"),
        ((7, 5), None, None),
    ],
)
def test_an_unsupported_gpu_is_named(monkeypatch, capability, hip, message):
    select_backend = backend._select_gpu_backend.__wrapped__
    monkeypatch.setattr(backend, "_select_gpu_backend", select_backend)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert backend.has_gpu() == (message is None)
    if message:
        with pytest.raises(ValueError, match=message):
            select_backend(None, "cuda:0")
