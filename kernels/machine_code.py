"""Build a launch for a GPU that need not be here, and read what its machine code uses.

These are counts, and none of them is a timing. The "loop" is the one that `sass.hot_loop` finds.
"""

import hashlib
import re
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import triton

from fusedmlp.kernels import compat, sass
from fusedmlp.kernels.launch import Launch, Work
from fusedmlp.kernels.planning.devices import Device, absent

# The call for which weight traffic is stated: a large batch on an H100.
_ROWS, _MULTIPROCESSORS = 2**20, 132
_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class MachineCode:
    kernel: str
    seconds: float  # to compile; next to none if Triton had it cached
    registers: int
    spilled_bytes: int  # per thread
    shared_bytes: int  # per program
    tensor_memory: int  # columns, on sm_100
    resident_warps: int  # on one multiprocessor
    tensor_core_instructions: int
    wgmma: bool
    serialised: bool  # ptxas waits for each wgmma before it starts the next
    overwritten_operands: tuple[str, ...]  # each is a race with a wgmma
    drops_nan: bool  # has a maximum that prefers a number to NaN
    source_barriers: int  # those that the kernel asks for, apart from the compiler's own
    loop_instructions: int
    loop_spills: int  # loads and stores of spilled registers
    loop_barriers: int
    loop_shared_stores: int
    loop_bytes_ahead: int  # per thread; see `sass.loads`
    loop_bytes_when_needed: int
    # The rest are None for a launch that does not say what work it does.
    instructions_per_row_layer: float | None  # warp instructions, per row and hidden layer
    tensor_clocks_per_row_layer: float | None  # in the same unit: the larger one is the limit
    barriers_per_row_layer: float | None
    weight_bytes_per_row: float | None
    weights: Literal["resident", "ahead", "when needed"] | None

    def fits(self, device: Device) -> bool:
        """Triton itself finds out only when it loads the kernel."""
        return (
            self.shared_bytes <= device.shared_memory
            and self.tensor_memory <= _TENSOR_MEMORY_COLUMNS
        )

    def fault(self, device: Device) -> str | None:
        """Why this kernel must not run on the device, if there is a reason."""
        if not self.fits(device):
            return f"{self.kernel} does not fit on the chip"
        if self.drops_nan:
            return f"{self.kernel} has a maximum that drops NaN"
        if self.overwritten_operands:
            return f"{self.kernel} overwrites a wgmma's operand: {self.overwritten_operands[0]}"
        return None


def compile_for(launch: Launch, architecture: int) -> Any:
    """Needs a process that imported the kernels without TRITON_INTERPRET."""
    compat.use_writable_cache()
    with compat.compiling_for(architecture):
        return launch.compile()


def build(launch: Launch, architecture: int) -> MachineCode:
    began = time.perf_counter()
    compiled = compile_for(launch, architecture)
    seconds = time.perf_counter() - began
    return _read(compiled, listing(compiled), architecture, launch.work, seconds)


def fault_in(compiled: Any, device: Device) -> str | None:
    """Disassembling is slow, and the only fault that it can show is one of wgmma."""
    dump = listing(compiled, instructions="wgmma" in compiled.asm["ptx"])
    return _read(compiled, dump, device.architecture, None, 0.0).fault(device)


def _read(
    compiled: Any, dump: str, architecture: int, work: Work | None, seconds: float
) -> MachineCode:
    code = sass.parse(dump)
    loop = sass.hot_loop(code)
    in_loop = Counter(each.name for each in loop)
    registers, warps = int(re.findall(r"REG:(\d+)", dump)[0]), compiled.metadata.num_warps
    tensor_memory = getattr(compiled.metadata, "tmem_size", None) or 0
    ahead, when_needed = sass.loads(loop)

    def per_row_layer(count: float) -> float | None:
        if not (work and work.layers and loop):
            return None
        return round(count * warps / (work.rows * work.layers), 3)

    weight_bytes = work.weight_bytes(_ROWS, _MULTIPROCESSORS) if work else None
    weights: Literal["resident", "ahead", "when needed"] | None = None
    if work and weight_bytes == work.weight_bytes(2 * _ROWS, _MULTIPROCESSORS):
        weights = "resident" if weight_bytes else None
    elif work:
        # Eight bytes are only the address of the next weights.
        weights = "ahead" if ahead > max(when_needed, 8) else "when needed"
    return MachineCode(
        kernel=compiled.metadata.name,
        seconds=round(seconds, 2),
        registers=registers,
        spilled_bytes=int(re.findall(r"STACK:(\d+)", dump)[0]),
        shared_bytes=compiled.metadata.shared,
        tensor_memory=tensor_memory,
        resident_warps=resident_warps(
            architecture, warps, registers, compiled.metadata.shared, tensor_memory
        ),
        tensor_core_instructions=sum(each.uses_tensor_cores for each in code),
        wgmma=any(each.name == "HGMMA" for each in code),
        serialised=_serialised(compiled, code),
        overwritten_operands=tuple(sass.overwritten_operands(code)),
        drops_nan=bool(re.search(r"\bmax\.(?!NaN)(ftz\.)?b?f\d", compiled.asm["ptx"])),
        source_barriers=len(re.findall(r"\b(?:gpu|ttg)\.barrier\b", compiled.asm["ttgir"])),
        loop_instructions=len(loop),
        loop_spills=in_loop["LDL"] + in_loop["STL"],
        loop_barriers=in_loop["BAR"],
        loop_shared_stores=in_loop["STS"] + in_loop["STSM"],
        loop_bytes_ahead=ahead,
        loop_bytes_when_needed=when_needed,
        instructions_per_row_layer=per_row_layer(len(loop)),
        tensor_clocks_per_row_layer=per_row_layer(sum(each.tensor_clocks for each in loop)),
        barriers_per_row_layer=per_row_layer(in_loop["BAR"]),
        weight_bytes_per_row=None if weight_bytes is None else round(weight_bytes / _ROWS, 1),
        weights=weights,
    )


def resident_warps(
    architecture: int, warps: int, registers: int, shared_bytes: int, tensor_memory: int = 0
) -> int:
    """How many warps of a kernel one multiprocessor holds at a time, by CUDA's occupancy rules."""
    most_warps = 64 if architecture in (80, 90, 100) else 48
    most_programs = {86: 16, 89: 24, 120: 24}.get(architecture, 32)
    # Each of four schedulers has 512 registers for each lane, and gives them out in eights.
    by_registers = 4 * (512 // (-(-registers // 8) * 8))
    # The driver keeps 1 KB for each program.
    by_shared = (absent(architecture).shared_memory + 1024) // (shared_bytes + 1024)
    by_tensor_memory = _TENSOR_MEMORY_COLUMNS // max(1, tensor_memory)
    by_warps = min(most_warps, by_registers) // warps
    return warps * min(by_warps, most_programs, by_shared, by_tensor_memory)


def listing(compiled: Any, *, instructions: bool = True) -> str:
    """The kernel's resources and its SASS."""
    tool, environment = compat.cuobjdump()
    command = [tool, "-res-usage", *["-sass"] * instructions]
    return _output_of(command, compiled.asm["cubin"], ".cubin", environment)


def _serialised(compiled: Any, code: sass.Code) -> bool:
    """ptxas says so itself (C7510 and its kin), but Triton keeps no copy of what it says."""
    products = [each for each in code if each.name == "HGMMA"]
    if not products or not all("gsb0" in each.operands[-1] for each in products):
        return False
    command = [triton.knobs.nvidia.ptxas.path, "-lineinfo", "-v", "--gpu-name=sm_90a"]
    said = _output_of(command, compiled.asm["ptx"].encode(), ".ptx", None)
    return "wgmma.mma_async instructions are serialized" in said


def _output_of(
    command: list[str], content: bytes, suffix: str, environment: dict[str, str] | None
) -> str:
    """What a tool prints for a file. It takes as long as compiling, so Triton's cache keeps it."""
    key = hashlib.sha256(repr((triton.__version__, command[1:])).encode() + content)
    cache = compat.cache_folder(key.hexdigest())
    if kept := cache.get_file("output.txt"):
        return Path(kept).read_text()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"kernel{suffix}").write_bytes(content)
        done = subprocess.run(
            [*command, f"kernel{suffix}"],
            capture_output=True,
            check=True,
            text=True,
            cwd=folder,
            env=environment,
        )
    # The instructions' encodings are two thirds of a listing, and nothing reads them.
    output = re.sub(r"\s*/\* 0x[0-9a-f]{16} \*/", "", done.stdout + done.stderr)
    cache.put(output, "output.txt", binary=False)
    return output
