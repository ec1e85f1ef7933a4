"""Faults that show in a compiled kernel without running it.

One of them shows only in SASS, the machine code of NVIDIA's GPUs, which `cuobjdump` prints.
"""

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusedmlp.kernels import compat
from fusedmlp.kernels.planning.devices import TENSOR_MEMORY_COLUMNS, Device

# Some versions print scheduling notes after the operands, such as &req={0} and ?WAIT4_END_GROUP.
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([\w.]+)([^;&?]*)[^;]*;")
# These start with a register that they only read.
_WRITE_NO_REGISTER = ("ST", "RED", "BAR", "WARPSYNC", "LDGSTS", "R2UR", "R2P")
_MOST_PENDING_GROUPS = 8  # a wait can leave no more wgmma groups running than this


def fault_in(compiled: Any, device: Device) -> str | None:
    """Why this kernel must not run on the device, if there is a reason."""
    name = compiled.metadata.name
    # Triton itself finds out only when it loads the kernel.
    if (
        compiled.metadata.shared > device.shared_memory
        or tensor_memory(compiled) > TENSOR_MEMORY_COLUMNS
    ):
        return f"{name} does not fit on the chip"
    if drops_nan(compiled):
        return f"{name} has a maximum that drops NaN"
    if "wgmma" in compiled.asm["ptx"] and (found := overwritten_operands(parse(listing(compiled)))):
        return f"{name} overwrites a wgmma's operand: {found[0]}"
    return None


def tensor_memory(compiled: Any) -> int:
    """In columns."""
    return getattr(compiled.metadata, "tmem_size", None) or 0


def drops_nan(compiled: Any) -> bool:
    """It has a maximum that prefers a number to NaN."""
    return bool(re.search(r"\bmax\.(?!NaN)(ftz\.)?b?f\d", compiled.asm["ptx"]))


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str  # with its modifiers, as in LDG.E.128
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.address:04x} {self.opcode} {', '.join(self.operands)}"

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def target(self) -> int | None:
        """Of a branch."""
        found = re.search(r"0x[0-9a-f]+", self.operands[-1]) if self.name == "BRA" else None
        return int(found[0], 16) if found else None

    @property
    def written(self) -> frozenset[int]:
        """The numbers of the registers that it writes."""
        first = next((x for x in self.operands[:2] if not re.fullmatch(r"!?U?P\w+", x)), "")
        if self.opcode.startswith(_WRITE_NO_REGISTER) or self.name.endswith(("SETP", "SETP2")):
            return frozenset()
        if shape := re.match(r"HGMMA\.64x(\d+)x", self.opcode):
            return _registers(first, int(shape[1]) // 2)
        if re.search(r"\.128|^LDSM.*\.4$|^HMMA", self.opcode):
            return _registers(first, 4)
        pair = re.search(r"\.64|WIDE|^LDSM.*\.2$|^CS2R$|^D(ADD|MUL|FMA)|^[FI]2F\.F64", self.opcode)
        return _registers(first, 2 if pair else 1)


Code = Sequence[Instruction]


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), guard.strip(), opcode, tuple(map(str.strip, rest.split(","))))
        for address, guard, opcode, rest in _LINE.findall(listing)
    ]


def _registers(operand: str, count: int) -> frozenset[int]:
    found = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def overwritten_operands(code: Code) -> list[str]:
    """The instructions that write a register which a running wgmma may still be reading.

    A wgmma reads its operands until it is waited for. ptxas can reuse their registers sooner,
    though the PTX is right (Triton #11781). Every branch is followed, taken and not.
    """
    if not any(each.name == "HGMMA" for each in code):
        return []
    places = {each.address: place for place, each in enumerate(code)}
    written = [each.written for each in code]
    # A state is the next instruction, the operands of the open group and those of closed ones.
    State = tuple[int, frozenset[int], tuple[frozenset[int], ...]]
    todo: list[State] = [(0, frozenset(), ())]
    seen: set[State] = set()
    faults = set()
    while todo:
        state = place, group, groups = todo.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        each = code[place]
        if written[place] & group.union(*groups):
            faults.add(each)
        if each.name == "HGMMA":
            group |= _registers(each.operands[1], 4)
            if "gsb0" in each.operands[-1]:
                group, groups = frozenset(), (*groups, group)
                if len(groups) > _MOST_PENDING_GROUPS:
                    groups = (groups[0] | groups[1], *groups[2:])
        elif each.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(0, len(groups) - int(each.operands[-1], 16)) :]
        if each.target in places:
            todo.append((places[each.target], group, groups))
        always_leaves = each.opcode in ("BRA", "EXIT") and len(each.operands) == 1
        if each.predicate or not always_leaves:
            todo.append((place + 1, group, groups))
    return [str(each) for each in sorted(faults)]


def listing(compiled: Any) -> str:
    """The kernel's resources and its SASS."""
    tool, environment = compat.cuobjdump()
    return output_of([tool, "-res-usage", "-sass"], compiled.asm["cubin"], ".cubin", environment)


def output_of(
    command: list[str], content: bytes, suffix: str, environment: dict[str, str] | None
) -> str:
    """What a tool prints for a file. It takes as long as compiling, so Triton's cache keeps it."""
    import triton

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
