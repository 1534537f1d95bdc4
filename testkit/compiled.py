"""What the kernels compile to, without a GPU.

`recording` notes the launches of ordinary calls. `compile_launches` replays them through Triton's
own launch path in another process, where kernels are compiled and not interpreted, so each is
built with the very arguments, specialisation and options that its launcher passes.
"""

import contextlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

# A cap on registers buys one more resident program, which is worth a few spilled words.
CAPPED_SPILL_BYTES = 32
_FORBIDDEN_PTX = {
    "an atomic": r"\b(atom|red)\.",
    "approximate arithmetic": r"\bdiv\.full|\.approx\b",
    "a fused multiply-add": r"\b(fma|mad)\.r[nzmp]",
    "a flush of subnormals": r"\.ftz\b",
}


class Pointer(NamedTuple):
    """All that the compiler learns of a tensor argument."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


class Launch(NamedTuple):
    module: str
    name: str
    grid: tuple[int, ...]
    warps: int
    registers: int | None
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Compiled:
    launch: Launch
    architecture: int
    key: str  # equal for launches that share one compilation
    ptx: str
    sass: str
    registers: int
    stack_bytes: int
    threads: int
    fuses: bool  # ptxas fuses a multiply and an add with no rounding suffix, unless told not to

    @property
    def instructions(self) -> list[str]:
        """The machine instructions of one thread, each loop counted once."""
        names = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?([\w.]+)", self.sass, re.M)
        return [name for name in names if name != "NOP"]

    def list_faults(self) -> list[str]:
        """Whatever would make the GPU's bytes differ from the CPU's, and spilled registers."""
        code = "\n".join(line.partition("//")[0] for line in self.ptx.splitlines())
        faults = [what for what, pattern in _FORBIDDEN_PTX.items() if re.search(pattern, code)]
        # Products of float16 are exact, and the encoder's training differs between devices anyway.
        arguments = self.launch.arguments
        may_fuse = arguments.get("INPUT") == "float16" or "PRECISION" in arguments
        if may_fuse:
            faults = [what for what in faults if what != "a fused multiply-add"]
        # IEEE division expands to scalar FFMA, so only the packed form shows a contraction.
        if "FFMA2" in self.sass and not may_fuse:
            faults.append("a packed fused multiply-add")
        if self.stack_bytes > (CAPPED_SPILL_BYTES if self.launch.registers else 0):
            faults.append("spilled registers")
        if self.fuses:
            faults.append("fusion left on")
        return faults


def disable_replay() -> contextlib.AbstractContextManager[Any]:
    """Inside the block, every launch goes through `Kernel.run`."""
    from gpu_prep.ops.backend import BackendContext

    def run(ctx: Any, function: Any, *arguments: Any, **_: Any) -> Any:
        return function(ctx, *arguments)

    return mock.patch.object(BackendContext, "run_cached", run)


@contextlib.contextmanager
def record_launches(execute: bool = True) -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. Without `execute`, outputs hold garbage."""
    from gpu_prep.triton_kernels.launch import Kernel

    launches: list[Launch] = []
    run = Kernel.run

    def describe(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return Pointer(value.dtype, value.data_ptr() % 16) if is_tensor else value

    def record(kernel: Kernel, *launch: Any) -> None:
        grid, warps, registers, arguments = launch
        described = {name: describe(value) for name, value in arguments.items()}
        names = kernel.function.__module__, kernel.function.__name__
        launches.append(Launch(*names, grid, warps, registers, described))
        if execute:
            run(kernel, *launch)

    with mock.patch.object(Kernel, "run", record), disable_replay():
        yield launches


def compile_launches(
    launches: Sequence[Launch], architectures: Sequence[int] = (80, 90)
) -> list[Compiled]:
    """Each launch compiled for each architecture."""
    with tempfile.TemporaryDirectory() as directory:
        exchange = Path(directory, "launches.pickle")
        exchange.write_bytes(pickle.dumps((launches, architectures)))
        subprocess.run(
            [sys.executable, "-m", "testkit.compile_worker", str(exchange)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            check=True,
        )
        return pickle.loads(exchange.read_bytes())
