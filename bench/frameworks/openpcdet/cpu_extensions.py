"""OpenPCDet's own two CPU extension functions, compiled by g++ without torch's headers."""

import ctypes
import subprocess
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

# Enough of torch's C++ interface to compile the CPU halves of its extensions as they are.
_HEADER = """#pragma once
#include <cassert>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#define __device__
#define PYBIND11_MODULE(name, m) template <class M> void unused(M m)
namespace at { struct Tensor {
  void* memory; long rows;
  long size(int) const { return rows; }
  template <class T> T* data() const { return (T*)memory; }
  bool is_contiguous() const { return true; }
}; }
"""
_HEADER_NAMES = "torch/extension.h", "torch/serialize/tensor.h", "cuda_runtime_api.h"
# Each function's module under `pcdet.ops`, and its source file.
FUNCTIONS = {
    "points_in_boxes_cpu": ("roiaware_pool3d.roiaware_pool3d_cuda", "roiaware_pool3d.cpp"),
    "boxes_iou_bev_cpu": ("iou3d_nms.iou3d_nms_cuda", "iou3d_cpu.cpp"),
}


class _TensorStruct(ctypes.Structure):
    _fields_ = ("memory", ctypes.c_void_p), ("rows", ctypes.c_long)


def compile_function(root: Path, name: str) -> Callable[[Tensor, Tensor, Tensor], object]:
    """Build one of FUNCTIONS from the copy of the checkout at `root`."""
    directory, (module, file_name) = root / "build", FUNCTIONS[name]
    (directory / "torch/serialize").mkdir(parents=True, exist_ok=True)
    (directory / "cuda.h").write_text(_HEADER)
    for header in _HEADER_NAMES:
        (directory / header).write_text("#include <cuda.h>\n")
    source = f"""#include "pcdet/ops/{module.partition(".")[0]}/src/{file_name}"
    extern "C" __attribute__((visibility("default")))
    void run(at::Tensor a, at::Tensor b, at::Tensor c) {{ {name}(a, b, c); }}"""
    options = "-O3 -w -shared -fPIC -fvisibility=hidden -ffunction-sections -Wl,--gc-sections"
    library = str(directory / f"{name}.so")
    command = ["g++", *options.split(), f"-I{root}", f"-I{directory}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    run = ctypes.CDLL(library).run
    return lambda *tensors: run(*(_TensorStruct(t.data_ptr(), len(t)) for t in tensors))
