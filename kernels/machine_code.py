"""Build a launch for a GPU that need not be here, and read what its machine code uses."""

import re
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fusedmlp.kernels import compat
from fusedmlp.kernels.devices import Device
from fusedmlp.kernels.launch import Launch

_TENSOR_CORE = ("HMMA", "HGMMA", "UTCHMMA")


@dataclass(frozen=True)
class MachineCode:
    kernel: str
    seconds: float  # next to none if Triton had it cached
    registers: int
    spilled: int  # bytes per thread
    shared: int  # bytes per program
    tensor_memory: int  # columns, on sm_100
    tensor_core_instructions: int
    wgmma: bool
    drops_nan: bool  # has a maximum that prefers a number to NaN
    loop_instructions: int  # in the longest innermost loop that multiplies
    loop_shared_stores: int

    def fits(self, device: Device) -> bool:
        """Triton itself finds out only when it loads the kernel."""
        return self.shared <= device.shared_memory and self.tensor_memory <= 512


def build(launch: Launch, architecture: int) -> MachineCode:
    """Needs a process that imported the kernels without TRITON_INTERPRET."""
    compat.use_writable_cache()
    began = time.perf_counter()
    with compat.compiling_for(architecture):
        compiled = launch.compile()
    seconds = time.perf_counter() - began
    dump = _dump(compiled.asm["cubin"])
    code = [
        (int(address, 16), opcode, operands)
        for address, opcode, operands in re.findall(
            r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);", dump
        )
    ]
    everything, loop = Counter(opcode for _, opcode, _ in code), _hot_loop(code)
    return MachineCode(
        compiled.metadata.name,
        seconds,
        int(re.findall(r"REG:(\d+)", dump)[0]),
        int(re.findall(r"STACK:(\d+)", dump)[0]),
        compiled.metadata.shared,
        getattr(compiled.metadata, "tmem_size", None) or 0,
        sum(everything[opcode] for opcode in _TENSOR_CORE),
        everything["HGMMA"] > 0,
        bool(re.search(r"\bmax\.(?!NaN)(ftz\.)?b?f\d", compiled.asm["ptx"])),
        loop.total(),
        loop["STS"] + loop["STSM"],
    )


def _dump(cubin: bytes) -> str:
    tool, environment = compat.cuobjdump()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [tool, "-res-usage", "-sass", str(path)]
        return subprocess.run(
            command, capture_output=True, check=True, text=True, env=environment
        ).stdout


def _hot_loop(code: list[tuple[int, str, str]]) -> Counter[str]:
    loops = {}
    for end, opcode, operands in code:
        if opcode == "BRA" and (target := re.search(r"0x([0-9a-f]+)", operands)):
            start = int(target[1], 16)
            body = Counter(name for address, name, _ in code if start <= address <= end)
            if any(body[name] for name in (*_TENSOR_CORE, "FFMA")) and not body["EXIT"]:
                loops[start, end] = body
    innermost = [
        body
        for (start, end), body in loops.items()
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]
    return max(innermost, key=Counter.total, default=Counter())
