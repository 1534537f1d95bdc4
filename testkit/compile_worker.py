"""The process in which `compile_launches` compiles, with a stand-in for the CUDA driver."""

import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from testkit.compiled import Compiled, Launch, Pointer

_CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


class _Driver:
    """Answers what Triton asks before compiling. Each architecture counts as its own device."""

    architecture = 90

    def get_current_device(self) -> int:
        return self.architecture

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.architecture, 32)


class _Tensor:
    """Triton takes a tuple, and so a `Pointer`, for several arguments."""

    def __init__(self, pointer: Pointer) -> None:
        self.dtype, self.data_ptr = pointer.dtype, pointer.data_ptr


def _convert_argument(value: Any) -> Any:
    return _Tensor(value) if isinstance(value, Pointer) else value


def _compile(launch: Launch) -> Any:
    kernel = getattr(importlib.import_module(launch.module), launch.name)
    arguments = {name: _convert_argument(value) for name, value in launch.arguments.items()}
    return kernel.compile(launch.warps, launch.registers, arguments)


def _disassemble(binary: Any, cubin: Path) -> tuple[str, str, int, int, int]:
    cubin.write_bytes(binary.asm["cubin"])
    listing = subprocess.check_output(
        [_CUOBJDUMP, "-sass", "-res-usage", cubin],
        text=True,
        stderr=subprocess.DEVNULL,
        env={"PATH": str(_CUOBJDUMP.parent)},
    )
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    return binary.asm["ptx"], listing, int(registers), int(stack), 32 * binary.metadata.num_warps


def main(exchange: Path) -> None:
    launches, architectures = pickle.loads(exchange.read_bytes())
    stand_in = _Driver()
    driver.set_active(stand_in)
    results = []
    code: dict[str, tuple[str, str, int, int, int]] = {}
    for architecture in architectures:
        stand_in.architecture = architecture
        for launch in launches:
            binary = _compile(launch)
            if binary.hash not in code:
                code[binary.hash] = _disassemble(binary, exchange.with_suffix(".cubin"))
            results.append(
                Compiled(
                    launch,
                    architecture,
                    binary.hash,
                    *code[binary.hash],
                    binary.metadata.enable_fp_fusion,
                )
            )
    exchange.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
