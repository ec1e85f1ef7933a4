"""What Dynamo may trace.

Dynamo reimplements Python, and each difference would be a silent error. So only what is listed
here is traced. A statement that needs anything else runs as real Python, between two graphs.
"""

import builtins
import collections
import contextlib
import dis
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp import compat

# The parts of Python's own library that keep no state and draw nothing.
_PURE = {"builtins", "math", "operator", "_operator", "itertools", "functools", "_functools"}
_PURE |= {"abc", "argparse", "collections", "contextlib", "dataclasses", "enum", "inspect"}
_PURE |= {"numbers", "types", "typing"}
_CONTAINERS = (collections.OrderedDict, types.SimpleNamespace, functools.partial)
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_MOST_ITEMS = 1024  # each item of a container is checked on every call

# These methods of a tensor hand it, or its values, to Python.
LEAVE_THE_GRAPH = {"item", "tolist", "numpy", "as_subclass", "backward", "retain_grad"}
LEAVE_THE_GRAPH |= {"register_hook", "register_post_accumulate_grad_hook"}
WRITE_A_CONTAINER = {"append", "extend", "insert", "add", "update", "clear", "pop", "remove"}
TAKE_NUMPYS_DTYPE = (torch.tensor, torch.as_tensor, torch.asarray)
IGNORE_ORDER = (all, any, bool, frozenset, isinstance, len, max, min, set, sorted, type)

# Rules for PyTorch's own Python, by the module that defines a function. Each covers its submodules.
TRUSTED = ("torch",)  # with its own sets, containers and `try` blocks
# These keep a computed weight on its module, as `weight_norm` does.
MAY_WRITE = ("torch.nn.utils", "torch.nn.modules.rnn")
# Dynamo would swap an optimizer's step for another, and on a GPU change its settings.
NEVER_TRACED = ("torch.optim",)

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod, "**": operator.pow}
_SYMBOLS = {  # by the argument of Python's instruction for each
    each.arg: each.argrepr
    for symbol in (*_ARITHMETIC, *"|&^")
    for each in dis.get_instructions(compile(f"a {symbol} b; a {symbol}= b", "", "exec"))
    if each.opname == "BINARY_OP"
}
_EXACT_FUNCTIONS = (abs, bool, float, int, isinstance, max, min, range, setattr, slice, type)


def defined_in(modules: tuple[str, ...], scope: dict[str, Any]) -> bool:
    """Of a function with these globals."""
    return f"{scope.get('__name__')}.".startswith(tuple(f"{each}." for each in modules))


def _home(value: Any) -> str:
    name = getattr(value, "__module__", None)
    return (name if isinstance(name, str) else type(value).__module__).partition(".")[0]


def _is_foreign(home: str) -> bool:
    return home == "numpy" or (home in sys.stdlib_module_names and home not in _PURE)


def _is_plain_class(kind: type) -> bool:
    """Whether all that its objects do is Python that is traced in turn, or PyTorch's own."""
    if issubclass(kind, torch.optim.Optimizer | torch.autograd.Function):
        return False  # Dynamo has its own step, and gets a Function's second derivatives wrong
    if issubclass(kind, contextlib.suppress):
        return False  # it would not see a graph's errors
    for each in kind.__mro__:
        in_c = any(isinstance(member, _C_METHODS) for member in vars(each).values())
        known = _home(each) in ("builtins", "torch", "typing") or each in _CONTAINERS
        if _is_foreign(_home(each)) or (in_c and not known):
            return False
    return True


def may_read(value: Any) -> bool:
    """A tensor, a module, a number, a container of those, or a function without a life outside."""
    if isinstance(value, Tensor):
        return compat.only_labels(type(value))
    if isinstance(value, nn.modules.lazy.LazyModuleMixin):
        lazy: Any = value
        return not lazy.has_uninitialized_params()  # tracing would take its random draws back
    if isinstance(value, list | tuple | dict | set) and len(value) > _MOST_ITEMS:
        return False
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        if isinstance(value, types.BuiltinMethodType) and value.__module__:
            return _home(value) in (*_PURE, "torch")
        return may_read(value.__self__)
    if isinstance(value, type):
        return not issubclass(value, torch.autograd.Function) and _home(value) != "numpy"
    if isinstance(value, types.FunctionType):
        return not _is_foreign(_home(value))
    if isinstance(value, Iterator):
        return False
    return _is_plain_class(type(value)) or (callable(value) and _is_torchs(value))


def _is_torchs(function: Any) -> bool:
    """Such as one of PyTorch's functions behind a cache."""
    return hasattr(function, "__wrapped__") and _home(function) == "torch"


def is_overridden(kind: type, name: str) -> bool:
    """Whether a subclass of Tensor has its own of that name, such as its labels."""
    own = inspect.getattr_static(kind, name, kind)
    return kind is not nn.Parameter and own is not inspect.getattr_static(Tensor, name, Tensor)


def may_construct(kind: type) -> bool:
    if issubclass(kind, Tensor):
        return False  # Dynamo's would have no history
    return _is_plain_class(kind) or _home(kind) in ("itertools", "operator")


def operator_of(code: int) -> Callable[[Any, Any], Any]:
    return _ARITHMETIC.get(_SYMBOLS.get(code, "").removesuffix("="), lambda *_: None)


def writes(code: int, kind: type) -> bool:
    """Whether this operator changes a container on its left."""
    return _SYMBOLS.get(code, "").endswith("=") and issubclass(kind, list | dict | set)


def is_exact(code: int, integers: bool) -> bool:
    """A number that changes between calls is a symbol, and algebra on it is not always Python's.

    Dynamo takes `(-1) ** n` to be positive, for one.
    """
    symbol = _SYMBOLS.get(code, "").removesuffix("=")
    return symbol in ("+", "-", "*", "/") or (integers and symbol in ("//", "%"))


def takes_symbols(function: Any) -> bool:
    """Whether it may be traced for a number that changes between calls."""
    is_pythons = _home(function) in (builtins.__name__, math.__name__, "_operator")
    return not is_pythons or function in _EXACT_FUNCTIONS


def is_numpy_arithmetic(function: Any) -> bool:
    """With constant arguments, these are run while tracing, so that `np.sqrt(2)` is a number."""
    is_cast = isinstance(function, type) and issubclass(function, np.number)
    return is_cast or isinstance(function, np.ufunc) or function is np.prod


class Growth:
    """Tells a container that is a record of earlier calls from one that is part of the model."""

    def __init__(self) -> None:
        self._lengths = collections.defaultdict[object, set[int]](set)

    def keeps_changing(self, place: object, value: Any, is_argument: bool) -> bool:
        if type(value) not in (list, dict, set):
            return False
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if callable(first) or isinstance(first, nn.Parameter):
            return False
        self._lengths[place].add(len(value))
        if is_argument:  # callers may pass a few lengths
            return len(self._lengths[place]) > 3
        # A dictionary that the first call fills is a cache.
        return len(self._lengths[place]) > (1 if isinstance(value, list) else 2)
