"""Build a launch for a GPU that need not be here, and read what its machine code uses.

These are counts, and none of them is a timing. The "loop" is the one that `sass.hot_loop` finds.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from bench import sass, trips, whole_step
from fusedmlp.kernels import hazards
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.launch import Launch
from fusedmlp.kernels.planning.devices import TENSOR_MEMORY_COLUMNS, absent
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.precompile import compile_for, launches_of

# The call for which weight traffic is stated: a large batch on an H100.
_ROWS, _MULTIPROCESSORS = 2**20, 132


@dataclass(frozen=True)
class MachineCode:
    kernel: str
    seconds: float  # to compile; next to none if Triton had it cached
    registers: int
    spilled_bytes: int  # per thread
    shared_bytes: int  # per program
    tensor_memory: int  # columns, on sm_100 and sm_103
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
    fault: str | None  # why it must not run
    # Only from `step_code_of`, and summed over the kernel's launches in a step.
    launches: int = 0
    whole_instructions_per_row_layer: float | None = None  # every loop by its trips
    dram_bytes_per_row: int | None = None
    programs: int | None = None  # of its largest launch


def machine_code_of(
    call: Call, configuration: Configuration, architecture: int
) -> list[MachineCode]:
    """Of each launch, the forward kernel's first. Submit it to `precompile.compilers`."""
    with launches_of(call, configuration, architecture) as launches:
        return [_build(launch, architecture) for launch in launches]


def step_code_of(
    call: Call, configurations: Sequence[Configuration], architecture: int
) -> list[MachineCode]:
    """Of each kernel that a step launches, with a configuration for each order from 0 on."""
    by_kernel: dict[str, list[whole_step.Launched]] = {}
    with launches_of(call, configurations[-1], architecture):  # for its plain errors
        for each in whole_step.launched(call, configurations, architecture):
            by_kernel.setdefault(each.launch.recipe, []).append(each)
        hidden = max(1, len(call.chain.layers) - 1)
        return [_whole(own, hidden, architecture) for own in by_kernel.values()]


def _whole(own: Sequence[whole_step.Launched], hidden: int, architecture: int) -> MachineCode:
    launch = own[0].launch
    built, compiled = _build(launch, architecture), compile_for(launch, architecture)
    code, total = hazards.parse(hazards.listing(compiled)), list[int | None]()
    known: dict[object, int | None] = {}
    for each in own:
        arguments = list(_flat(launch.signature, each.arguments))
        if (key := (*each.grid, *arguments)) not in known:
            bank = trips.constants(compiled.asm["ptx"], architecture, each.grid, arguments)
            known[key] = trips.issued(code, bank) if bank else None
        total.append((count := known[key]) and count * launch.warps * math.prod(each.grid))
    whole = round(sum(filter(None, total)) / (whole_step.ROWS * hidden), 3)
    return replace(
        built,
        launches=len(own),
        whole_instructions_per_row_layer=whole if all(total) else None,
        dram_bytes_per_row=sum(each.bytes_per_row for each in own),
        programs=max(math.prod(each.grid) for each in own),
    )


def _flat(signature: Any, values: Any) -> Iterator[int]:
    """No branch depends on a pointer, so equal layers need to be followed only once."""
    if isinstance(signature, tuple):
        for pair in zip(signature, values, strict=True):
            yield from _flat(*pair)
    else:
        yield values if isinstance(signature, int) else 0


def _build(launch: Launch, architecture: int) -> MachineCode:
    began = time.perf_counter()
    compiled = compile_for(launch, architecture)
    seconds = time.perf_counter() - began
    dump, work = hazards.listing(compiled), launch.work
    code = hazards.parse(dump)
    loop = sass.hot_loop(code)
    in_loop = Counter(each.name for each in loop)
    registers, warps = int(re.findall(r"REG:(\d+)", dump)[0]), compiled.metadata.num_warps
    tensor_memory = hazards.tensor_memory(compiled)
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
        tensor_core_instructions=sum(map(sass.uses_tensor_cores, code)),
        wgmma=any(each.name == "HGMMA" for each in code),
        serialised=_serialised(compiled, code),
        overwritten_operands=tuple(hazards.overwritten_operands(code)),
        drops_nan=hazards.drops_nan(compiled),
        source_barriers=len(re.findall(r"\b(?:gpu|ttg)\.barrier\b", compiled.asm["ttgir"])),
        loop_instructions=len(loop),
        loop_spills=in_loop["LDL"] + in_loop["STL"],
        loop_barriers=in_loop["BAR"],
        loop_shared_stores=in_loop["STS"] + in_loop["STSM"],
        loop_bytes_ahead=ahead,
        loop_bytes_when_needed=when_needed,
        instructions_per_row_layer=per_row_layer(len(loop)),
        tensor_clocks_per_row_layer=per_row_layer(sum(map(sass.tensor_clocks, loop))),
        barriers_per_row_layer=per_row_layer(in_loop["BAR"]),
        weight_bytes_per_row=None if weight_bytes is None else round(weight_bytes / _ROWS, 1),
        weights=weights,
        fault=hazards.fault_in(compiled, absent(architecture)),
    )


def resident_warps(
    architecture: int, warps: int, registers: int, shared_bytes: int, tensor_memory: int = 0
) -> int:
    """How many warps of a kernel one multiprocessor holds at a time, by CUDA's occupancy rules."""
    most_warps = 64 if architecture in (80, 90, 100, 103) else 48
    most_programs = {86: 16, 89: 24, 120: 24}.get(architecture, 32)
    # Each of four schedulers has 512 registers for each lane, and gives them out in eights.
    by_registers = 4 * (512 // (-(-registers // 8) * 8))
    # The driver keeps 1 KB for each program.
    by_shared = (absent(architecture).shared_memory + 1024) // (shared_bytes + 1024)
    by_tensor_memory = TENSOR_MEMORY_COLUMNS // max(1, tensor_memory)
    by_warps = min(most_warps, by_registers) // warps
    return warps * min(by_warps, most_programs, by_shared, by_tensor_memory)


def _serialised(compiled: Any, code: hazards.Code) -> bool:
    """ptxas says so itself (C7510 and its kin), but Triton keeps no copy of what it says."""
    import triton

    products = [each for each in code if each.name == "HGMMA"]
    if not products or not all("gsb0" in each.operands[-1] for each in products):
        return False
    command = [triton.knobs.nvidia.ptxas.path, "-lineinfo", "-v", "--gpu-name=sm_90a"]
    said = hazards.output_of(command, compiled.asm["ptx"].encode(), ".ptx", None)
    return "wgmma.mma_async instructions are serialized" in said
