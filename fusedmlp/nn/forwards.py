"""What can be proved about the `forward` of a subclass of Sequential."""

import dis
import inspect
from typing import Any

from torch import nn

from fusedmlp import compat

# With no other name and no branch, a forward can depend on nothing but its list of children.
_LOOP_NAMES = {"_modules", "values", "items", "children", "named_children"}
_LOOP_NAMES |= {"enumerate", "range", "len", "list", "tuple"}
# The loop is tried on a plain Sequential, so the class must not have changed these.
_WAYS_TO_A_CHILD = ("__getitem__", "__len__", "children", "named_children")


def calls_sequentials_forward(kind: type) -> bool:
    """Whether each `forward` on the way up to nn.Sequential calls `super().forward`."""
    above = kind.__mro__[: kind.__mro__.index(nn.Sequential)]
    own = [vars(each)["forward"] for each in above if "forward" in vars(each)]
    codes = [getattr(inspect.unwrap(forward), "__code__", None) for forward in own]
    names = [set(code.co_names) if code else set() for code in codes]
    # `super(type(self), self)` would call itself for ever in a subclass.
    return bool(names) and all(
        each >= {"super", "forward"} and each.isdisjoint({"type", "__class__"}) for each in names
    )


def is_plain_loop(module: nn.Module) -> bool:
    """Whether its forward hands one value through the children in turn, and does nothing else."""
    kind = type(module)
    if any(getattr(kind, name) is not getattr(nn.Sequential, name) for name in _WAYS_TO_A_CHILD):
        return False
    forward = kind.forward
    code = getattr(forward, "__code__", None)
    if code is None or code.co_freevars or code.co_exceptiontable:
        return False
    branches = any("JUMP" in each.opname and "IF" in each.opname for each in dis.Bytecode(code))
    if branches or not _LOOP_NAMES.issuperset(code.co_names):
        return False
    # A child may be there twice, and more may be appended later.
    children = [id(child) for child in compat.children(module)]
    return all(_loops_over(forward, each) for each in (children, [*children, 0]))


class _Token:
    """Stands for a tensor. Whatever is done to it raises, apart from passing it on."""

    def __init__(self, path: tuple[int, ...]) -> None:
        self.path = path


class _Child(nn.Module):
    def __init__(self, number: int, calls: list[int]) -> None:
        super().__init__()
        self.number, self.calls = number, calls

    def __call__(self, token: _Token) -> _Token:
        self.calls.append(self.number)
        return _Token((*token.path, self.number))


def _loops_over(forward: Any, children: list[int]) -> bool:
    calls: list[int] = []
    stand_ins = {number: _Child(number, calls) for number in children}
    try:
        result = forward(nn.Sequential(*map(stand_ins.__getitem__, children)), _Token(()))
    except Exception:  # it did something to the token
        return False
    return isinstance(result, _Token) and list(result.path) == calls == children
