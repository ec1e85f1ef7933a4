"""The busiest loop of a kernel's machine code, and what it multiplies and loads."""

import re
from collections.abc import Iterator

from fusedmlp.kernels.hazards import Code, Instruction


def uses_tensor_cores(instruction: Instruction) -> bool:
    return instruction.name in ("HMMA", "HGMMA", "UTCHMMA")


def tensor_clocks(instruction: Instruction) -> float:
    """How long it occupies one of an H100's tensor cores, at 1,024 fp16 FLOP a clock."""
    if shape := re.match(r"HGMMA\.64x(\d+)x", instruction.opcode):
        return int(shape[1]) / 2
    if instruction.name == "HMMA":
        return 4 if re.search(r"\.16816|\.1688\.F32\.TF32", instruction.opcode) else 2
    return 0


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
        products = sum(uses_tensor_cores(each) for each in own)
        clocks = sum(tensor_clocks(each) for each in own) or products
        plain_products = 0 if products else sum(each.name == "FFMA" for each in own)
        depth = sum(other[0] <= body[0] and body[-1] <= other[-1] for other in loops)
        return clocks, plain_products, depth, len(body)

    return max((body for body in loops if any(rank(body)[:2])), key=rank, default=[])


def loads(loop: Code) -> tuple[int, int]:
    """Bytes that a thread reads from memory in a turn: those loaded ahead, and the others.

    A load is ahead if a quarter of a turn's products are issued before anything waits for it.
    Loads of 4 and 8 bytes into registers are left out: biases and addresses come that way.
    """
    products = [uses_tensor_cores(each) for each in loop]
    if not any(products):
        products = [each.name == "FFMA" for each in loop]
    ahead = when_needed = 0
    for index, load in enumerate(loop):
        counts = load.name == "LDGSTS" or (load.name == "LDG" and _bytes_moved(load) not in (4, 8))
        if counts and load.predicate != "@!PT":
            overlapped = sum(products[later] for later in _until_awaited(loop, index))
            if 4 * overlapped >= sum(products):
                ahead += _bytes_moved(load)
            else:
                when_needed += _bytes_moved(load)
    return ahead, when_needed


def _until_awaited(loop: Code, index: int) -> Iterator[int]:
    """The places of the instructions after a load, into the next turn, up to its first use."""
    registers = loop[index].written
    commits = 0  # the first closes the group of this copy, and the rest are of later ones
    for step in range(1, len(loop)):
        place = (index + step) % len(loop)
        later = loop[place]
        if loop[index].name == "LDG":
            if _mentions(later, registers):
                return
        elif later.name == "LDGDEPBAR":
            commits += 1
        elif later.name == "DEPBAR" and commits > int(later.operands[1], 16):
            return
        yield place


def _bytes_moved(load: Instruction) -> int:
    """For each thread."""
    bits = re.search(r"\.[US]?(8|16|64|128)\b", load.opcode)
    return int(bits[1]) // 8 if bits else 4


def _mentions(instruction: Instruction, registers: frozenset[int]) -> bool:
    found = re.findall(r"\bR(\d+)", " ".join(instruction.operands))
    return not registers.isdisjoint(map(int, found))
