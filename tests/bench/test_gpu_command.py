"""GPU time is rare, so everything about the GPU command that can run without one does."""

import ctypes
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gpu_prep as gp
from bench import gpu
from bench.peers import libraries, raw_kernels
from gpu_prep.tools.timing import measure
from testkit import gpu_paths

ROOT = Path(__file__).parents[2]


def rehearse(module, tmp_path, *options):
    command = [sys.executable, "-m", module, "--rehearse", "--out", tmp_path / "gpu.json", *options]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads((tmp_path / "gpu.json").read_text())


@pytest.mark.triton
@pytest.mark.slow
def test_rehearsal(tmp_path):
    results = rehearse("bench.gpu", tmp_path)
    assert results["rehearsal"]
    assert {"torch", "triton"} <= results["machine"]["versions"].keys()
    assert all(row.get("passed") or "median_us" in row for row in results["rows"])
    assert {"torch sort", "embedding_bag", "torch"} <= {
        row.get("contender") for row in results["rows"]
    }


@pytest.mark.triton
@pytest.mark.slow
def test_rehearsal_of_the_sweep(tmp_path):
    rows = rehearse("bench.sweep", tmp_path, "--only", "pool_waves")["rows"]
    assert [row["case"] for row in rows] == [f"pool_waves = {n}" for n in (1, 2, 4)]


FAILING = """
import os, time
from bench import gpu

def items():
    yield "raises", lambda: 1 / 0
    yield "crashes", os.abort
    yield "passes", lambda: [{"case": "passes"}]

if __name__ == "__main__":
    print([(row["case"], "error" in row) for row in gpu.run_items(items, "", 200, 1)])
"""


def test_one_failure_does_not_stop_the_rest(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text(FAILING)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    printed = subprocess.check_output([sys.executable, "failing.py"], cwd=tmp_path, text=True)
    assert printed.strip() == "[('raises', True), ('crashes', True), ('passes', False)]"


def test_a_check_that_is_not_reached_fails():
    rows = gpu.run_items(lambda: [(name, None) for name in ("check a", "path b", "pool")], "", 0, 1)
    assert ["error" in row for row in rows] == [True, True, False]


def test_spconvs_cpu_build_is_left_out_on_a_gpu():
    if not pytest.importorskip("spconv.utils").CPU_ONLY_BUILD:
        pytest.skip("this is a CUDA build")
    with pytest.raises(ImportError):
        libraries.make_spconv_voxelizer(gp.load_config("second-kitti"), "cuda")


def test_a_wrong_result_is_not_timed():
    verify = measure.make_byte_verifier(np.zeros(3))
    racing = [
        measure.Implementation(str(n), lambda _, n=n: np.full(3, n), verify) for n in (-0.0, 0.0)
    ]
    wrong, right = measure.measure(measure.Case("case", racing, 0), 0, 1)
    assert ("error" in wrong, "median_us" in wrong, "median_us" in right) == (True, False, True)


def test_the_cuda_baselines_compile():
    found = importlib.util.find_spec("nvidia")
    folders = found.submodule_search_locations if found else []
    libraries = [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")]
    if not libraries:
        pytest.skip("needs NVRTC")
    for builtins in libraries[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    nvrtc, program, size = ctypes.CDLL(libraries[0]), ctypes.c_void_p(), ctypes.c_size_t()
    source = raw_kernels.format_source(gp.load_config("centerpoint-nuscenes"), 80).encode()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"baselines.cu", 0, None, None) == 0
    )
    assert nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_90")) == 0
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    assert size.value > 0


@pytest.mark.gpu
@pytest.mark.parametrize("path", gpu_paths.list_paths(), ids=lambda path: path.__name__)
def test_gpu_only_paths(path):
    try:
        path()
    except gpu_paths.Unavailable as reason:
        pytest.skip(str(reason))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
