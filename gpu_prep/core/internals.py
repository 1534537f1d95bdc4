"""Every private name of torch, Triton or Numba that the package uses.

A test looks up each one, so that a new version which moves it fails there, by name. Another test
fails on any private name in the source that is not listed here.
"""

import functools
import importlib
from typing import Any

# By alias: the module, the path within it, and why no public call serves.
PRIVATE_APIS = {
    "collate table": (
        "torch.utils.data._utils.collate",
        "default_collate_fn_map",
        "torch documents this as the way to register a type with default_collate",
    ),
    "real tensors": (
        "torch.utils._python_dispatch",
        "_disable_current_modes",
        "the ONNX pool reads its plan while the exporter's fake mode is on",
    ),
    "shared storage": (
        "torch",
        "UntypedStorage._new_shared",
        "share_memory_ would first copy the uninitialised bytes",
    ),
    "stream handle": (
        "torch",
        "_C._cuda_getCurrentRawStream",
        "it gives the current stream without making a torch object; CUDA builds only",
    ),
    "process group": (
        "torch.distributed.distributed_c10d",
        "_resolve_process_group",
        "a custom op can take a process group only by its name",
    ),
    "compiler lock": (
        "numba.core.compiler_lock",
        "global_compiler_lock",
        "a fork must not happen while another thread holds it",
    ),
    "llvm helpers": ("numba.core", "cgutils", "Numba's own guide writes intrinsics with them"),
    "processor": (
        "numba.core.codegen",
        "CPUCodegen.magic_tuple",
        "it tells which processor the code is for, also where the user has overridden that",
    ),
}
# These are used as attributes of an object, or overridden, so they are only looked up by the test.
PRIVATE_ATTRIBUTES = [
    ("numba.core.cgutils", "_StructProxy._getvalue"),
    ("torch.nn", "Module._load_from_state_dict"),
    ("torch.nn.modules.module", "_global_forward_hooks"),
    ("torch.nn.modules.module", "_global_forward_pre_hooks"),
    ("triton.compiler", "CompiledKernel.run"),
]
# Of every `torch.nn.Module`. The pillar encoder must call a layer that has any such hook.
MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


@functools.cache
def get_private_api(alias: str) -> Any:
    return import_attribute(*PRIVATE_APIS[alias][:2])


def import_attribute(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError) as error:
        raise ImportError(f"gpu-prep needs {module}.{path}, which this version lacks") from error
