"""Shapes, counts and budgets as people type them."""

import re
import unicodedata
from fractions import Fraction

from fusedmlp.errors import InputError, framed
from fusedmlp.shapes.shape import MAX_COUNT, MAX_DEPTH, Shape

_SHAPE_FORM = "; write inputs-hidden-outputs, such as 40-1024-1024-250 or 32-64x16-4"
_COUNT_FORM = "; write a whole number such as 20000, 20k or 1.35M"
_LIST_FORM = "; write a list such as 1,2,16,4k"
_TARGET_FORM = "; write a share such as 50% or a count such as 700k"
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+(?:_\d+)+"
_NUMBER = re.compile(
    rf"\+?(?P<digits>(?:{_GROUPED})(?:\.\d+)?|\d+\.?\d*|\.\d+)"
    r"(?:e(?P<exponent>[+-]?\d+))? ?(?P<suffix>[kmbgt]?)",
    re.ASCII,
)
_POWER = re.compile(r"(?P<digits>\d+) ?(?:\^|\*\*) ?(?P<exponent>\d+)", re.ASCII)
_LONGEST_NUMBER = 40
_LARGEST_EXPONENT = 64


def parse_shape(text: str) -> Shape:
    """Read `40-1024-250`, `[40, 1024, 250]`, `40 -> 1024 -> 250`, `32-64x16-4` and the like."""
    with framed(f"cannot read the shape {_quoted(text)}: ", _SHAPE_FORM):
        return Shape(_sizes(_unbracketed(_plain(text))))


def parse_count(text: str, what: str = "parameter budget") -> int:
    """Read a positive whole number: `20000`, `20,000`, `20k`, `1.35M`, `2e4` or `2^18`."""
    with framed(f"the {what} {_quoted(text)} ", _COUNT_FORM):
        return _count(_plain(text))


def parse_counts(text: str, what: str) -> list[int]:
    """Read counts with commas or spaces between them, in the order given."""
    plain = re.sub(r" ?(\^|\*\*) ?", "^", _unbracketed(_plain(text)))
    items = [item for item in re.split(r"[ ,;]+", plain) if item]
    with framed(f"cannot read the {what} {_quoted(text)}: ", _LIST_FORM):
        if not items:
            raise InputError("it is empty")
        if re.search(r"\d[ ,]0\d\d\b", plain):
            raise InputError("commas and spaces separate its items, so leave them out of numbers")
        return [_item(item) for item in items]


def parse_target(text: str, current: int) -> int:
    """Read a budget as a count, or relative to `current` as `50%` or `0.5x`, rounded down."""
    plain = _plain(text)
    with framed(f"the target {_quoted(text)} ", _TARGET_FORM):
        if not plain.endswith(("%", "x")):
            return _count(plain)
        share = _number(plain[:-1].strip()) / (100 if plain.endswith("%") else 1)
        if share * current < 1:
            raise InputError("is less than one parameter")
        return _in_range(int(share * current))


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")


def _plain(text: str) -> str:
    """Undo what word processors and web pages do to pasted text."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^\g<0>", text)  # or 2¹⁸ would become 218
    text = unicodedata.normalize("NFKC", text).lower().replace("×", "x")
    text = re.sub("[‐‑‒–—−]", "-", text)
    return " ".join(text.split())


def _unbracketed(text: str) -> str:
    return text[1:-1].strip() if text[:1] + text[-1:] in ("[]", "()") else text


def _sizes(text: str) -> list[int]:
    text = re.sub(r" ?(?:-{1,2}>|=>|[>→⟶⇒]) ?", ">", text)
    if negative := re.search(r"(?:^|[ ,;>x*-])(-\d+)", text):
        raise InputError(f"{negative[1]} is negative")
    text = re.sub(r" ?[x*] ?", "x", text)
    if re.search("[->]", text):
        items = re.split(r" ?[->] ?", text)  # a comma here can only group thousands
    elif re.search(r"\d[ ,]0\d\d\b", text):
        raise InputError("its separators are ambiguous, as in 1,024")
    else:
        items = re.split(r" ?[,;] ?| ", text.removesuffix(","))
    if len(items) == 1 and "x" in text:
        raise InputError("it is ambiguous, since x repeats a hidden layer and dashes part sizes")
    if "" in items:
        raise InputError("a size is missing")
    runs = [_run(item) for item in items]
    if len(runs) == 1:
        raise InputError("it needs at least the inputs and the outputs")
    if "x" in items[0] + items[-1]:
        raise InputError("only hidden layers can repeat")
    if sum(repeats for _, repeats in runs) - 2 > MAX_DEPTH:
        raise InputError(f"it is past the limit of {MAX_DEPTH:,} hidden layers")
    return [width for width, repeats in runs for _ in range(repeats)]


def _run(item: str) -> tuple[int, int]:
    """A width and how often it repeats."""
    width, times, repeats = item.partition("x")
    if re.search(r"\d[a-df-z]| ", width):  # as a width, 4k means 4096 to some and 4000 to others
        raise InputError(f"{_quoted(width)} is not a size in plain digits")
    return _item(width), _item(repeats) if times else 1


def _item(text: str) -> int:
    with framed(f"{_quoted(text)} "):
        return _count(text)


def _count(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise InputError("is ambiguous: the point may group thousands")
    value = _number(text)
    if value.denominator != 1:
        raise InputError("is not a whole number")
    return _in_range(int(value))


def _in_range(count: int) -> int:
    if count == 0:
        raise InputError("is zero")
    if count > MAX_COUNT:
        raise InputError(f"is past the limit of {MAX_COUNT:.0e}")
    return count


def _number(text: str) -> Fraction:
    """The exact value, so that 1.35M is 1,350,000 and not a float near it."""
    if re.match(r"-\.?\d", text):
        raise InputError("is negative")
    if not (found := _POWER.fullmatch(text) or _NUMBER.fullmatch(text)):
        raise InputError("is not a number")
    # Checked before any arithmetic: 1e999999999 would take minutes to expand.
    if len(text) > _LONGEST_NUMBER or abs(int(found["exponent"] or 0)) > _LARGEST_EXPONENT:
        raise InputError(f"is outside the limits, 1 to {MAX_COUNT:.0e}")
    digits, exponent = Fraction(re.sub("[, _]", "", found["digits"])), int(found["exponent"] or 0)
    if found.re is _POWER:
        return digits**exponent
    return digits * Fraction(10) ** exponent * _SUFFIXES[found["suffix"]]
