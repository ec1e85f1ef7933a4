"""From statements to the core's instructions. Whatever is not understood in full is an error."""

# ruff: noqa: SIM905

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.isa import (
    INSTRUCTION_FIELDS,
    SHARED_BASE,
    Flag,
    Mode,
    Op,
    Rounding,
    Space,
    Special,
    Type,
)
from tests.emulator.parsing import Entry, Statement, parse

_TYPES = {each.name.lower(): each for each in Type}
_USUAL_TYPES = tuple(name for name in _TYPES if name != "f32x2")
_SPECIALS = {"%" + each.name.lower().replace("_", "."): each for each in Special}
_SPECIALS["_"] = Special.SINK
_COMPARISONS = {name: Mode[name.upper()] for name in "eq ne lt le gt ge num".split()}
_COMPARISONS |= {name + "u": Mode[name.upper() + "U"] for name in "eq ne lt le gt ge".split()}
_COMPARISONS |= {"nan": Mode.UNORDERED, "lo": Mode.LT, "ls": Mode.LE, "hi": Mode.GT, "hs": Mode.GE}
_FLOAT_FLAGS = {
    "ftz": Flag.FTZ,
    "sat": Flag.SAT,
    "satfinite": Flag.FINITE,
    "relu": Flag.RELU,
    "NaN": Flag.KEEP_NAN,
    "approx": Flag.APPROX,
    "full": Flag.APPROX,
}
_BLANK = dict.fromkeys(INSTRUCTION_FIELDS, 0)
_BLANK |= {"guard": -1, "mode": Mode.NONE, "rounding": Rounding.RN}
# Each with its number of sources.
_INTEGER = dict.fromkeys("abs neg not popc clz brev".split(), 1)
_INTEGER |= dict.fromkeys("add sub mul div rem min max and or xor shl shr".split(), 2)
_INTEGER |= {"mad": 3, "bfe": 3, "prmt": 3, "shf": 3, "bfi": 4, "lop3": 4}
_FLOAT = dict.fromkeys("abs neg rcp sqrt rsqrt ex2 lg2 sin cos tanh".split(), 1)
_FLOAT |= dict.fromkeys("add sub mul div min max copysign".split(), 2) | {"fma": 3}
# Blocks run one after another on coherent memory, where these change nothing.
_HINTS = re.compile(
    r"nc|ca|cg|cs|cv|wb|wt|L1::\w+|L2::\d+B|volatile|weak|relaxed|acquire|release|acq_rel|sc"
    r"|cta|gpu|sys|gl|noftz"
)


@dataclass(frozen=True)
class Code:
    entry: Entry
    instructions: np.ndarray  # a row of INSTRUCTION_FIELDS for each statement
    operands: np.ndarray  # numbers of registers
    initial: np.ndarray  # of each register: constants are registers too


def decode(ptx: str) -> Code:
    entry = parse(ptx)
    registers, rows, operands = _Registers(entry), [], list[int]()
    for statement in entry.statements:
        try:
            decoder = _Decoder(statement, entry, registers)
        except (LookupError, ValueError) as error:
            raise Unsupported(f"{statement} ({error})") from None
        decoder.fields |= {"first": len(operands), "operands": len(decoder.operands)}
        rows.append(list(decoder.fields.values()))
        operands += decoder.operands
    initial = np.array(registers.initial, np.uint64)
    return Code(entry, np.array(rows, np.int64), np.array(operands, np.int32), initial)


class _Registers:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._numbers: dict[str | int, int] = dict(_SPECIALS.items())
        self.initial = [0] * len(Special)

    def __call__(self, text: str) -> int:
        if text in self._numbers:
            return self._numbers[text]
        # A register starts as NaN, in every format.
        value = -1 if text in self._entry.registers else self._constant(text)
        self._numbers[text] = len(self.initial)
        self.initial.append(value % 2**64)
        return self._numbers[text]

    def _constant(self, text: str) -> int:
        if text in self._entry.shared_symbols:
            return SHARED_BASE
        return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)


def _items(operand: str) -> list[str]:
    return operand.strip("{}").replace("|", ",").split(",")


class _Decoder:
    """One statement. Each modifier must be taken by someone."""

    def __init__(self, statement: Statement, entry: Entry, registers: _Registers) -> None:
        self._entry, self._register, self._given = entry, registers, statement.operands
        self._name, *self._left = statement.opcode.replace("shared::cta", "shared").split(".")
        self.operands: list[int] = []
        self.fields: dict[str, int] = _BLANK.copy()
        if statement.guard:
            self.fields["guard"] = registers(statement.guard.lstrip("!"))
            self.fields["flags"] |= Flag.NEGATED_GUARD * statement.guard.startswith("!")
        special: Callable[[], None] | None = getattr(self, f"_on_{self._name}", None)
        (special or self._arithmetic)()
        if self._left:
            raise ValueError(f"unknown modifier .{self._left[0]}")

    def _take(self, *words: str) -> str | None:
        for word in self._left:
            if word in words:
                self._left.remove(word)
                return word
        return None

    def _need(self, *words: str) -> str:
        if not (found := self._take(*words)):
            raise ValueError(f"none of {', '.join(words[:6])}")
        return found

    def _need_all(self, *words: str) -> None:
        for word in words:
            self._need(word)

    def _type(self, field: str = "type", only: Sequence[str] = _USUAL_TYPES) -> Type:
        self.fields[field] = found = _TYPES[self._need(*only)]
        return found

    def _mode(self, *words: str) -> None:
        self.fields["mode"] = Mode[self._need(*words).upper()]

    def _flags(self, *words: str) -> None:
        while word := self._take(*words):
            self.fields["flags"] |= _FLOAT_FLAGS[word]

    def _drop_hints(self) -> None:
        self._left = [word for word in self._left if not _HINTS.fullmatch(word)]

    def _emit(self, op: Op, outputs: Sequence[str] = (), inputs: Sequence[str] = ()) -> None:
        self.fields |= {"op": op, "outputs": len(outputs)}
        self.operands = [self._register(text) for text in (*outputs, *inputs)]

    def _simple(self, op: Op, sources: int) -> None:
        output, *inputs = self._given
        if len(inputs) != sources:
            raise ValueError(f"{len(inputs)} sources")
        floats = (self.fields["source"] or self.fields["type"]) >= Type.F16
        if floats and any(re.fullmatch(r"-?[1-9]\d*", text) for text in inputs):
            raise ValueError("an integer where a float belongs")
        self._emit(op, _items(output), inputs)

    def _address(self, operand: str, field: str = "offset") -> str:
        base, _, offset = operand.removeprefix("[").removesuffix("]").partition("+")
        self.fields[field] = int(offset or "0", 0)
        if base in self._entry.parameters:  # each has eight bytes
            return str(8 * list(self._entry.parameters).index(base))
        return base

    def _arithmetic(self) -> None:
        if self._name not in _INTEGER and self._name not in _FLOAT:
            raise ValueError("unknown instruction")
        basic = self._name in ("add", "sub", "mul", "fma")
        kind = self._type(only=tuple(_TYPES) if basic else _USUAL_TYPES)
        sources = (_FLOAT if kind >= Type.F16 else _INTEGER)[self._name]
        if kind == Type.F32 and self._name in ("min", "max") and len(self._given) == 4:
            sources = 3
        if kind == Type.F32 and basic and self._name != "mul" and {"f16", "bf16"} & {*self._left}:
            self._type("source", only=("f16", "bf16"))
        if kind >= Type.F16:
            self._flags(*_FLOAT_FLAGS)
            directed = basic and kind != Type.F64
            rounding = self._take("rn", *("rz", "rm", "rp") * directed) or "rn"
            self.fields["rounding"] = Rounding[rounding.upper()]
        elif self._name in ("mul", "mad"):
            self._mode("lo", "hi", "wide")
        elif self._name == "shf":
            self.fields["mode"] = Mode.LEFT if self._need("l", "r") == "l" else Mode.RIGHT
            self.fields["flags"] |= Flag.CLAMP * (self._need("wrap", "clamp") == "clamp")
        self._simple(Op[self._name.upper()], sources)

    def _on_mov(self) -> None:
        self._type()
        outputs, inputs = map(_items, self._given)
        op = Op.UNPACK if len(outputs) > 1 else Op.PACK if len(inputs) > 1 else Op.MOV
        self._emit(op, outputs, inputs)

    def _on_selp(self) -> None:
        self._type()
        self._simple(Op.SELP, 3)

    def _on_setp(self) -> None:
        self.fields["mode"] = _COMPARISONS[self._need(*_COMPARISONS)]
        self._type()
        self._flags("ftz")
        self._simple(Op.SETP, 2)

    def _on_set(self) -> None:
        self.fields["mode"] = _COMPARISONS[self._need(*_COMPARISONS)]
        self._type()
        self._type("source")
        self._flags("ftz")
        self._simple(Op.SET, 2)

    def _on_cvt(self) -> None:
        target, source = self._type(), self._type("source")
        word = self._take("rn", "rz", "rm", "rp", "rna", "rni", "rzi", "rmi", "rpi") or "rn"
        self.fields["rounding"] = Rounding[word.removesuffix("i").upper()]
        self.fields["flags"] |= Flag.INTEGRAL * word.endswith("i")
        if max(target, source) >= Type.F16:
            self._flags("ftz", "sat", "satfinite", "relu")
        self._simple(Op.CVT, 1 + (target >= Type.F16X2))

    def _access(self, *spaces: str) -> None:
        self._drop_hints()
        self._type()
        self.fields["space"] = Space[self._need(*spaces).upper()]
        self.fields["n"] = int((self._take("v2", "v4", "v8") or "v1")[1:])

    def _on_ld(self) -> None:
        self._access("param", "global", "shared")
        values, address = self._given
        self._emit(Op.LD, _items(values), [self._address(address)])

    def _on_st(self) -> None:
        self._access("global", "shared")
        address, values = self._given
        self._emit(Op.ST, [], [self._address(address), *_items(values)])

    def _on_atom(self) -> None:
        self._access("global")
        self._mode("add", "min", "max", "and", "or", "xor", "exch", "cas")
        unwanted = [",".join("_" * self.fields["n"])] * (self._name == "red")
        old, address, *values = *unwanted, *self._given
        inputs = [self._address(address), *(item for each in values for item in _items(each))]
        self._emit(Op.ATOM, _items(old), inputs)

    _on_red = _on_atom

    def _on_cp(self) -> None:
        self._need("async")
        if self._take("commit_group"):
            self._emit(Op.COPY_COMMIT)
        elif self._take("wait_group"):
            self.fields["n"] = int(*self._given)
            self._emit(Op.COPY_WAIT)
        else:
            self._need_all("shared", "global")
            self._drop_hints()
            target, source, size, read = (*self._given, self._given[2])[:4]
            if len(self._given) > 4 or read.startswith("%p"):
                raise ValueError("a cache policy or ignore-src")
            self.fields["n"] = int(size, 0)
            self._emit(Op.COPY, [], [self._address(target), self._address(source, "offset2"), read])

    def _matrices(self) -> None:
        self._need_all("sync", "aligned", "m8n8", "shared", "b16")
        self.fields["n"] = int(self._need("x1", "x2", "x4")[1:])
        self.fields["flags"] |= Flag.TRANS * bool(self._take("trans"))

    def _on_ldmatrix(self) -> None:
        self._matrices()
        values, address = self._given
        self._emit(Op.LDMATRIX, _items(values), [self._address(address)])

    def _on_stmatrix(self) -> None:
        self._matrices()
        address, values = self._given
        self._emit(Op.STMATRIX, [], [self._address(address), *_items(values)])

    def _product(self) -> None:
        shape = self._need(*(word for word in self._left if re.fullmatch(r"m\d+n\d+k\d+", word)))
        _, self.fields["n"], self.fields["k"] = map(int, re.findall(r"\d+", shape))
        self._need_all("sync", "aligned", "f32")
        self._need(self._type(only=("f16", "bf16", "tf32")).name.lower())

    def _on_mma(self) -> None:
        self._product()
        self._need_all("row", "col", "f32")
        d, a, b, c = map(_items, self._given)
        self._emit(Op.MMA, d, [*a, *b, *c])

    def _on_wgmma(self) -> None:
        action = self._need("mma_async", "fence", "commit_group", "wait_group")
        if action != "mma_async":
            self._need_all("sync", "aligned")
            self.fields["n"] = int(*self._given) if action == "wait_group" else 0
            ops = {"fence": Op.FENCE, "commit_group": Op.WGMMA_COMMIT, "wait_group": Op.WGMMA_WAIT}
            return self._emit(ops[action])
        self._product()
        d, a, b, accumulate, scale_a, scale_b, *transposes = self._given
        if (scale_a, scale_b) != ("1", "1"):
            raise ValueError("a negated operand")
        for flag, given in zip((Flag.TRANS, Flag.TRANS_A), reversed(transposes), strict=False):
            self.fields["flags"] |= flag * int(given)
        self._emit(Op.WGMMA, _items(d), [b, accumulate, *_items(a)])

    def _whole_warp(self) -> None:
        self._need("sync")
        if self._given[-1].lower() not in ("-1", "0xffffffff"):
            raise ValueError("part of a warp")

    def _on_shfl(self) -> None:
        self._whole_warp()
        self._need("b32")
        self._mode("up", "down", "bfly", "idx")
        self._emit(Op.SHFL, _items(self._given[0]), self._given[1:4])

    def _on_redux(self) -> None:
        self._whole_warp()
        self._type(only=("u32", "s32", "b32"))
        self._mode("add", "min", "max", "and", "or", "xor")
        self._emit(Op.REDUX, self._given[:1], self._given[1:2])

    def _on_bar(self) -> None:
        if self._take("warp"):
            self._whole_warp()
            return self._emit(Op.WARP_SYNC)
        self._need("sync")
        self._take("aligned")
        if self._given != ("0",):
            raise ValueError("a named barrier")
        self._emit(Op.BAR)

    _on_barrier = _on_bar

    def _on_fence(self) -> None:
        if self._take("proxy"):
            self._need("async")
            self._take("shared")
            return self._emit(Op.PROXY_FENCE)
        self._drop_hints()
        self._emit(Op.FENCE)

    _on_membar = _on_fence

    def _on_bra(self) -> None:
        self._take("uni")
        self.fields["n"] = self._entry.labels[self._given[0]]
        self._emit(Op.BRA)

    def _on_ret(self) -> None:
        self._emit(Op.RET)

    _on_exit = _on_ret

    def _on_trap(self) -> None:
        self._emit(Op.TRAP)
