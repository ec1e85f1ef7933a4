"""Reading SASS, the machine code of NVIDIA's GPUs, as `cuobjdump -sass` prints it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Some versions print scheduling notes after the operands, such as &req={0} and ?WAIT4_END_GROUP.
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([\w.]+)([^;&?]*)[^;]*;")
_PRODUCTS = ("HMMA", "HGMMA", "UTCHMMA")
# These start with a register that they only read.
_WRITE_NO_REGISTER = ("ST", "RED", "BAR", "WARPSYNC", "LDGSTS", "R2UR", "R2P")
_MOST_PENDING_GROUPS = 8  # a wait can leave no more wgmma groups running than this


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
    def uses_tensor_cores(self) -> bool:
        return self.name in _PRODUCTS

    @property
    def tensor_clocks(self) -> float:
        """How long it occupies one of an H100's tensor cores, at 1,024 fp16 FLOP a clock."""
        if shape := re.match(r"HGMMA\.64x(\d+)x", self.opcode):
            return int(shape[1]) / 2
        if self.name == "HMMA":
            return 4 if re.search(r"\.16816|\.1688\.F32\.TF32", self.opcode) else 2
        return 0

    @property
    def target(self) -> int | None:
        """Of a branch."""
        found = re.search(r"0x[0-9a-f]+", self.operands[-1]) if self.name == "BRA" else None
        return int(found[0], 16) if found else None

    @property
    def bytes_moved(self) -> int:
        """By a load or store, for each thread."""
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4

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

    def mentions(self, registers: frozenset[int]) -> bool:
        found = re.findall(r"\bR(\d+)", " ".join(self.operands))
        return not registers.isdisjoint(map(int, found))


Code = Sequence[Instruction]


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), guard.strip(), opcode, tuple(map(str.strip, rest.split(","))))
        for address, guard, opcode, rest in _LINE.findall(listing)
    ]


def _registers(operand: str, count: int) -> frozenset[int]:
    found = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def hot_loop(code: Code) -> Code:
    """The loop that multiplies most in one turn, not counting the products of loops within it.

    Among equals it is the most deeply nested, then the longest. A loop within it is included as
    if it ran once.
    """
    loops = []
    for last in code:
        if last.target is not None and last.target < last.address:
            body = [each for each in code if last.target <= each.address <= last.address]
            # A branch back from code that ptxas has put after the kernel's end is no loop.
            if not any(each.name == "EXIT" and not each.predicate for each in body):
                loops.append(body)

    def rank(body: Code) -> tuple[float, int, int, int]:
        own = set(body)
        for other in loops:
            if body[0] <= other[0] and other[-1] <= body[-1] and other is not body:
                own -= set(other)
        products = sum(each.uses_tensor_cores for each in own)
        clocks = sum(each.tensor_clocks for each in own) or products
        plain_products = 0 if products else sum(each.name == "FFMA" for each in own)
        depth = sum(other[0] <= body[0] and body[-1] <= other[-1] for other in loops)
        return clocks, plain_products, depth, len(body)

    return max((body for body in loops if any(rank(body)[:2])), key=rank, default=[])


def loads(loop: Code) -> tuple[int, int]:
    """Bytes that a thread reads from memory in a turn: those loaded ahead, and the others.

    A load is ahead if a quarter of a turn's products are issued before anything waits for it.
    Loads of 4 and 8 bytes into registers are left out: biases and addresses come that way.
    """
    products = [each.uses_tensor_cores for each in loop]
    if not any(products):
        products = [each.name == "FFMA" for each in loop]
    ahead = when_needed = 0
    for index, load in enumerate(loop):
        counts = load.name == "LDGSTS" or (load.name == "LDG" and load.bytes_moved not in (4, 8))
        if counts and load.predicate != "@!PT":
            overlapped = sum(products[later] for later in _until_awaited(loop, index))
            if 4 * overlapped >= sum(products):
                ahead += load.bytes_moved
            else:
                when_needed += load.bytes_moved
    return ahead, when_needed


def _until_awaited(loop: Code, index: int) -> Iterator[int]:
    """The places of the instructions after a load, into the next turn, up to its first use."""
    registers = loop[index].written
    commits = 0  # the first closes the group of this copy, and the rest are of later ones
    for step in range(1, len(loop)):
        place = (index + step) % len(loop)
        later = loop[place]
        if loop[index].name == "LDG":
            if later.mentions(registers):
                return
        elif later.name == "LDGDEPBAR":
            commits += 1
        elif later.name == "DEPBAR" and commits > int(later.operands[1], 16):
            return
        yield place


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
