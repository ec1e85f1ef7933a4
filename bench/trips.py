"""How many instructions a warp issues, with every loop taken as often as it really is.

The compilers peel, unroll and pipeline loops, so the source does not tell. This runs the integer
instructions that decide the machine code's branches, for the first thread of the first program.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fusedmlp.kernels.hazards import Code, Instruction

_WORD = 2**32 - 1
_MOST_BRANCHES = 10**6
_BRANCHES = ("BRA", "CALL", "RET", "EXIT")
_PREDICATE = re.compile(r"!?U?P[T\d]")
_COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ["lt", "le", "gt", "ge", "eq", "ne"]
}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}

Values = dict[str, int]  # of registers, constants and the stack. An unknown one is absent


class _Effect(NamedTuple):
    targets: Sequence[str]
    sources: Sequence[str]
    compute: Callable[..., Sequence[int]] | None  # None if the results are not followed


def constants(ptx: str, architecture: int, grid: Sequence[int], arguments: Sequence[int]) -> Values:
    """The constant bank of a launch, where the driver puts the grid and the flat arguments."""
    at = {8: 0x160, 9: 0x210}.get(architecture // 10)
    if at is None:
        return {}
    found = {f"c[0x0][{12 + 4 * axis:#x}]": size for axis, size in enumerate(grid)}
    widths = re.findall(r"\.param \.[usb](32|64)", ptx[ptx.index(".entry") :].partition(")")[0])
    for bits, value in zip(widths, arguments, strict=False):  # Triton adds some of its own
        at += -at % (int(bits) // 8)
        for shift in range(0, int(bits), 32):
            found[f"c[0x0][{at:#x}]"], at = value >> shift & _WORD, at + 4
    return found


def issued(code: Code, bank: Values) -> int | None:
    """None if a branch depends on data, or on an instruction that is not known here."""
    places = {f"{each.address:#x}": place for place, each in enumerate(code)}
    jumps = [places.get(x.operands[-1]) if x.name in ("BRA", "CALL") else None for x in code]
    effects = [_effect(each) for each in code]
    deciding = _deciding(code, effects, jumps)
    following = [len(code)] * (len(code) + 1)
    for place in reversed(range(len(code))):
        following[place] = place if place in deciding else following[place + 1]
    # Predicates are packed into registers that nothing has written.
    values = {f"R{number}": 0 for number in range(255)} | bank
    place = count = branches = 0
    while branches < _MOST_BRANCHES and following[place] < len(code):
        count, place = count + following[place] - place + 1, following[place]
        each, effect = code[place], effects[place]
        place, on = place + 1, _read(values, each.predicate[1:] or "PT")
        if on == 0:
            continue
        given = [on, *(_read(values, source) for source in effect.sources)]
        if each.name in _BRANCHES:
            if None in given or each.name == "RET":  # a CALL without one is a long branch
                return None
            if each.name == "EXIT":
                return count
            if all(given):
                place, branches = jumps[place - 1] or 0, branches + 1
        elif effect.compute is None or None in given:
            for target in effect.targets:
                values.pop(target, None)
        else:
            for target, value in zip(effect.targets, effect.compute(*given[1:]), strict=False):
                values[target] = value & _WORD
    return None


def _deciding(code: Code, effects: Sequence[_Effect], jumps: Sequence[int | None]) -> set[int]:
    """The places of the branches, and of all that they depend on."""
    found = {at for at, each in enumerate(code) if each.name in _BRANCHES}
    needed: list[frozenset[str]] = [frozenset()] * (len(code) + 1)
    changed = True
    while changed:
        changed = False
        for at in reversed(range(len(code))):
            each, (targets, sources, compute) = code[at], effects[at]
            after = needed[at + 1]
            if (jump := jumps[at]) is not None:
                after |= needed[jump]
            if at in found or not after.isdisjoint(targets):
                found.add(at)
                read = (each.predicate[1:], *(sources if compute or not targets else ()))
                after = after.difference(() if each.predicate else targets)
                after |= {name.lstrip("!-~") for name in read}
            changed |= after != needed[at]
            needed[at] = after
    return found


def _read(values: Values, name: str) -> int | None:
    """A negated value keeps its 33rd bit, which is a sum's carry."""
    if name[0] in "!-~":
        if (value := _read(values, name[1:])) is None:
            return None
        return {"!": int(not value), "~": value ^ _WORD, "-": (value ^ _WORD) + 1}[name[0]]
    if name.startswith("0x"):
        return int(name, 16)
    if name in ("RZ", "URZ", "SRZ", "SR_LANEID", "SR_CgaCtaId") or name.startswith(
        ("SR_TID", "SR_CTAID")
    ):
        return 0
    return 1 if name in ("PT", "UPT") else values.get(name)


def _words(name: str, count: int) -> Iterator[str]:
    """A register, a constant or a place on the stack, and those after it."""
    found = re.fullmatch(r"(U?R)(\d+)|(c\[0x0\]\[|\[R1\+)(0x\w+)\]", name.replace("R1]", "R1+0x0]"))
    for word in range(count):
        if not found:
            yield name if word == 0 or name.endswith("Z") else "unknown"
        elif found[1]:
            yield f"{found[1]}{int(found[2]) + word}"
        else:
            yield f"{found[3]}{int(found[4], 16) + 4 * word:#x}]"


def _signed(value: int) -> int:
    return (value & _WORD ^ 2**31) - 2**31


def _lookup(a: int, b: int, c: int, table: int) -> int:
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if table >> row & 1
    )
    return functools.reduce(operator.or_, terms, 0) & _WORD


def _as_float(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("I", bits))[0])


def _bits(value: float) -> int:
    return int(struct.unpack("I", struct.pack("f", value))[0])


def _effect(each: Instruction) -> _Effect:
    name, flags = each.name.removeprefix("U"), set(each.opcode.split(".")[1:])
    operands = [operand.removesuffix(".reuse") for operand in each.operands]
    if name in _BRANCHES:
        return _Effect((), list(filter(_PREDICATE.fullmatch, operands)), None)
    if name in ("P2R", "P2UR", "R2P") and not flags:
        return _packing(name, operands)
    if name == "HFMA2" and operands[1:3] == ["-RZ", "RZ"]:  # a move of two halves
        halves = struct.pack("2e", float(operands[4]), float(operands[3]))
        return _Effect(operands[:1], (), lambda: struct.unpack("I", halves))
    words = 4 if "128" in flags else 2 if flags & {"64", "WIDE"} or name == "CS2R" else 1
    if name in ("MOV", "S2R", "S2UR", "CS2R", "R2UR", "LDC", "LDCU", "LDL", "STL"):
        target, source = operands[-2:] if name == "R2UR" else operands[:2]
        return _Effect([*_words(target, words)], [*_words(source, words)], lambda *moved: moved)
    count = 2 if name in ("ISETP", "PLOP3", "SHFL") or _PREDICATE.fullmatch(operands[0]) else 1
    while name in ("IADD3", "LEA", "IMAD") and _PREDICATE.fullmatch(operands[count]):
        count += 1  # carries
    targets, sources = operands[:count], operands[count:]
    if name == "IMAD" and flags & {"WIDE", "HI"}:
        sources[2:3] = _words(sources[2], 2)
        targets[:1] = _words(targets[0], words)
    if compute := _arithmetic(name, flags, targets):
        return _Effect(targets, sources, compute)
    written = [f"R{number}" for number in each.written]
    written += [x for x in operands[:2] if _PREDICATE.fullmatch(x)]
    written += _words(operands[0], words) if operands[0].startswith("UR") else ()
    return _Effect(written + [f"P{n}" for n in range(7) if name == "R2P"], (), None)


def _packing(name: str, operands: Sequence[str]) -> _Effect:
    """Predicates to or from the bits of a register."""
    mask = int(operands[-1], 16)
    bits = [bit for bit in range(7) if mask >> bit & 1]
    predicates = [f"UP{bit}" if name == "P2UR" else f"P{bit}" for bit in bits]
    if name == "R2P":
        return _Effect(predicates, operands[1:2], lambda a: [a >> bit & 1 for bit in bits])
    return _Effect(
        operands[:1],
        [operands[2], *predicates],
        lambda a, *given: [a & ~mask | sum(map(operator.lshift, given, bits))],
    )


def _arithmetic(name: str, flags: set[str], targets: Sequence[str]) -> Callable[..., Any] | None:
    number = _signed if not flags & {"U32", "U64"} else lambda value: value & _WORD

    def total(*terms: int) -> tuple[int, int, int]:
        whole = sum(terms)
        return whole, int(whole >> 32 > 0), int(whole >> 32 > 1)

    def product(a: int, b: int, low: int, *rest: int) -> tuple[int, ...]:
        if not flags & {"WIDE", "HI"}:
            return (a * b + low + sum(rest),)
        whole = number(a) * number(b) % 2**64 + low + (rest[0] << 32) + sum(rest[1:])
        return (whole, whole >> 32, whole >> 64)["HI" in flags :]

    def shifted_sum(a: int, b: int, *rest: int) -> tuple[int, ...]:
        if "HI" not in flags:
            return total(a << rest[0] & _WORD, b)
        high, shift, *carry = (_signed(a) >> 32, *rest) if "SX32" in flags else rest
        return total(((high << 32 | a & _WORD) << shift) >> 32 & _WORD, b, *carry)

    def shift(low: int, by: int, high: int) -> tuple[int]:
        by = by % 32 if "W" in flags else min(by, 64 if flags & {"U64", "S64"} else 32)
        whole = number(high) << 32 | low
        return ((whole << by if "L" in flags else whole >> by) >> 32 * ("HI" in flags),)

    def compared(a: int, b: int, other: int, of_low_words: int = 0) -> tuple[int, int]:
        (test,), (join,) = flags & _COMPARISONS.keys(), flags & _JOINS.keys()
        holds = _COMPARISONS[test](number(a), number(b))
        holds = of_low_words if "EX" in flags and number(a) == number(b) else holds
        return _JOINS[join](holds, other), _JOINS[join](not holds, other)

    def logic(a: int, b: int, c: int, table: int, _: int = 0) -> tuple[int, ...]:
        result = _lookup(a, b, c, table)
        return (int(result != 0), result) if len(targets) > 1 else (result,)

    def extreme(a: int, b: int, least: int) -> tuple[int]:
        return ((min if least else max)(number(a), number(b)),)

    known: dict[str, Callable[..., Any] | None] = {
        "IADD3": total,
        "VIADD": total,
        "IMAD": product,
        "LEA": shifted_sum,
        "SHF": shift,
        "ISETP": compared,
        "LOP3": logic,
        "PLOP3": lambda a, b, c, *tables: [_lookup(a, b, c, table) & 1 for table in tables],
        "SEL": lambda a, b, first: (a if first else b,),
        "IMNMX": extreme,
        "VIMNMX": extreme,
        "VIADDMNMX": lambda a, b, c, least: extreme(a + b, c, least),
        "SGXT": lambda a, bits: (number(a << 32 - bits) >> 32 - bits,),
        "IABS": lambda a: (abs(_signed(a)),),
        # Integer division starts from an estimate in floating point.
        "I2F": None if flags & {"U64", "S64"} else lambda a: (_bits(number(a)),),
        "MUFU": (lambda a: (_bits(1 / (_as_float(a) or 1)),)) if "RCP" in flags else None,
        "F2I": None if flags & {"U64", "S64"} else lambda a: (int(_as_float(a)),),
    }
    return known.get(name)
