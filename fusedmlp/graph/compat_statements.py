"""Holding Dynamo to the rules of plain.py, by its private names.

Each refusal is a graph break, so the one instruction runs as real Python and tracing goes on after
it. Inside a loop or a `try`, Dynamo cannot go on, and leaves the whole function to Python.
Importing this loads Dynamo.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import numpy as np
from torch import _tensor
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import Unsupported, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GetItemSource, LocalSource
from torch._dynamo.variables import base
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch.utils import _pytree

from fusedmlp.graph import plain

_Variable: Any = variables.VariableTracker
_Translator: Any = symbolic_convert.InstructionTranslatorBase
_EXISTING = (base.AttributeMutationExisting, base.ValueMutationExisting)
_ORIGINAL = "fusedmlp_numpy"  # on a number's variable: the NumPy scalar that it stands for
# These write for their caller: a module's `__setattr__`, and Dynamo's stand-ins for builtins.
WRITE_FOR_OTHERS = ("torch.nn.modules.module", "torch._dynamo")
# Instructions that can be refused and run alone, and whether each leaves a result.
_BREAKABLE = dict.fromkeys(
    ("BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "CONTAINS_OP", "LOAD_ATTR", "UNARY_NEGATIVE"), True
)
_BREAKABLE |= dict.fromkeys(("STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"), False)


def _refuse(what: str) -> NoReturn:
    unimplemented(gb_type=what, context="", explanation="fusedmlp leaves it to Python.", hints=[])


class _Opaque(_Variable):
    """A value that a trace may hand on, and do nothing else with."""

    _nonvar_fields = frozenset({"held", "what", *_Variable._nonvar_fields})

    def __init__(self, held: Any, what: str = "", **options: Any) -> None:
        super().__init__(**options)
        name = getattr(held, "__name__", None) if callable(held) else None
        self.held = held
        self.what = what or f"a use of {name or f'a {type(held).__name__}'}"

    def python_type(self) -> type:
        return type(self.held)

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.source)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(self.what)


for _name, _member in vars(_Variable).items():  # whatever needs the translator is an operation
    if inspect.isfunction(_member) and "tx" in inspect.signature(_member).parameters:
        setattr(_Opaque, _name, _Opaque.refuse)


class _NumpyConstant(variables.ConstantVariable):
    """A number in the graph, and NumPy's scalar again wherever Python gets it."""


def _hand_to_python(usual: Any, codegen: Any, value: Any, *given: Any, **more: Any) -> None:
    if type(value) is not _NumpyConstant:
        return usual(codegen, value, *given, **more)
    return codegen.append_output(codegen.create_load_const_unchecked(getattr(value, _ORIGINAL)))


def _wrap(growth: plain.Growth, usual: Any, builder: Any, value: Any) -> Any:
    source = builder.source
    if isinstance(value, np.floating | np.integer):
        variable = usual(builder, value.item()).realize()
        setattr(variable, _ORIGINAL, value)
        return variable
    is_argument = isinstance(source, LocalSource | GetItemSource) and not _is_cell(source)
    place = builder.tx.output.root_tx.f_code, source.name
    if plain.may_read(value) and not growth.keeps_changing(place, value, is_argument):
        with contextlib.suppress(Unsupported):  # which would cost the whole function
            return usual(builder, value)
    known = plain.is_numpy_arithmetic(value)
    install_guard(source.make_guard(GuardBuilder.ID_MATCH if known else GuardBuilder.TYPE_MATCH))
    return _Opaque(value, source=source)


def _is_cell(source: Any) -> bool:
    return getattr(source, "is_derefed_cell_contents", False)


def _is_own_local(tx: Any, variable: Any) -> bool:
    """A list that a function is still filling after a graph break."""
    resumed = tx.output.root_tx.f_code in ContinueExecutionCache.generated_code_metadata
    is_local = resumed and isinstance(variable.source, LocalSource)
    return is_local and isinstance(variable, variables.ListVariable | variables.ConstDictVariable)


def _may_write(tx: Any, item: Any) -> bool:
    if not isinstance(item.mutation_type, _EXISTING) or isinstance(item, variables.CellVariable):
        return True
    writer = tx
    while writer.parent and plain.defined_in(WRITE_FOR_OTHERS, writer.f_globals):
        writer = writer.parent
    return plain.defined_in(plain.MAY_WRITE, writer.f_globals) or _is_own_local(tx, item)


def _is_trusted(tx: Any) -> bool:
    return plain.defined_in(plain.TRUSTED, tx.f_globals)


def _check_write(usual: Any, effects: Any, item: Any) -> Any:
    if not _may_write(effects.output_graph_weakref().current_tx, item):
        _refuse("a change to a Python object")
    return usual(effects, item)


def _load_attr(usual: Any, tx: Any, name: str) -> None:
    """A method may be looked up later, so the graph breaks at its call."""
    owner = tx.stack[-1].unwrap()
    if name in plain.WRITE_A_CONTAINER and _is_kept_container(tx, owner):
        what = "a change to a Python object"  # it is not read, so its length needs no guard
    elif isinstance(owner := owner.realize(), _Opaque):
        member = inspect.getattr_static(owner.held, name, None)
        if not (callable(member) or isinstance(member, classmethod)):
            owner.refuse()
        what = owner.what
    elif _has_its_own(owner, name):
        _refuse(f"{owner.python_type().__name__}.{name}")
    else:
        return usual(tx, name)
    tx.stack[-1] = _Opaque(_refuse, what, source=AttrSource(owner.source, name))


def _class_attribute(usual: Any, kind: Any, tx: Any, name: str) -> Any:
    """torch 2.11 takes a number on a class for a constant, and would not notice a change."""
    found = usual(kind, tx, name)
    held = inspect.getattr_static(kind.value, name, kind)
    if name.startswith("__") or not variables.ConstantVariable.is_literal(held):
        return found
    if kind.source is None:
        _refuse(f"{kind.value.__name__}.{name}")
    return _Variable.build(tx, held, AttrSource(kind.source, name))


def _has_its_own(variable: Any, name: str) -> bool:
    is_tensor = isinstance(variable, variables.TensorVariable)
    return is_tensor and plain.is_overridden(variable.python_type(), name)


def _subscript(usual: Any, tx: Any, instruction: Any) -> None:
    if _has_its_own(tx.stack[-2], "__getitem__"):
        _refuse("an index into a subclass of Tensor")
    return usual(tx, instruction)


def _is_kept_container(tx: Any, variable: Any) -> bool:
    if variable.is_realized() or isinstance(variable.source, LocalSource):
        return False
    return variable.peek_type() in (list, dict, set) and not _is_trusted(tx)


def _call_function(usual: Any, tx: Any, callee: Any, arguments: Any, options: Any) -> None:
    callee, given = callee.realize(), [*arguments, *options.values()]
    if isinstance(callee, _Opaque):
        if plain.is_numpy_arithmetic(callee.held) and not options:
            return tx.push(_computed(callee.held, arguments, callee.what))
        callee.refuse()
    function = callee.as_python_constant() if callee.is_python_constant() else None
    is_vmaps = tx.f_globals is vars(_pytree)  # it drains an iterator into a deque
    if isinstance(function, type) and not (is_vmaps or plain.may_construct(function)):
        _refuse(f"a call of {function.__name__}")
    if function is not None and not plain.takes_symbols(function) and any(map(_is_symbol, given)):
        _refuse(f"{function.__name__} of a number that changes")
    if function in (isinstance, type, abs, round, max, min) and any(map(_has_numpy, given)):
        _refuse(f"{function.__name__} of a NumPy number")
    changing = function in (max, min) and any(map(_is_symbol, given))
    if changing and len({each.python_type() for each in given}) > 1:
        _refuse("a choice between an int and a float")
    if any(function is each for each in plain.TAKE_NUMPYS_DTYPE) and any(map(_has_numpy, given)):
        _refuse("a tensor with NumPy's dtype")
    if isinstance(callee, WrapperUserFunctionVariable) and _is_a_cache(callee.wrapper_obj):
        _refuse("a call of a cached method")
    is_inlined = isinstance(callee, variables.UserFunctionVariable)
    if not is_inlined and not any(function is each for each in plain.IGNORE_ORDER):
        _keep_order(tx, given)
    return usual(tx, callee, arguments, options)


def _is_a_cache(function: Any) -> bool:
    return hasattr(function, "cache_info") and not plain.may_read(function)


def _has_numpy(variable: Any) -> bool:
    if isinstance(variable := variable.realize(), variables.BaseListVariable):
        return any(map(_has_numpy, variable.items))
    return hasattr(variable, _ORIGINAL)


def _keep_order(tx: Any, given: Sequence[Any]) -> None:
    """Dynamo's new sets keep the order of insertion, and Python's go by hash."""
    made = (each.unwrap() for each in given if each.is_realized() and each.source is None)
    if not _is_trusted(tx) and any(isinstance(each, variables.SetVariable) for each in made):
        _refuse("the order of a set")


def _iterate(usual: Any, tx: Any, instruction: Any) -> None:
    _keep_order(tx, tx.stack[-1:])
    return usual(tx, instruction)


def _negate(usual: Any, tx: Any, instruction: Any) -> None:
    if not hasattr(tx.stack[-1].realize(), _ORIGINAL):
        return usual(tx, instruction)
    return tx.push(_computed(np.negative, [tx.pop()], "NumPy's arithmetic"))


def _add_to_graph(usual: Any, output: Any, kind: str, *given: Any, **more: Any) -> Any:
    """An operation may fail on its values, and no handler sees an error from inside a graph."""
    tx = output.current_tx if kind.startswith("call_") else None
    while tx:
        if _is_in_try(tx) and not _is_trusted(tx):
            _refuse("an operation inside a try")
        tx = tx.parent
    return usual(output, kind, *given, **more)


def _is_in_try(tx: Any) -> bool:
    handler = tx.current_instruction
    while handler.exn_tab_entry:
        handler = handler.exn_tab_entry.target
        start = [each.opname for each in tx.instructions[tx.indexof[handler] :][:2]]
        if start[0] == "PUSH_EXC_INFO" and start[1] != "WITH_EXCEPT_START":
            return True
    return False


def _call_method(usual: Any, tensor: Any, tx: Any, name: str, *given: Any, **more: Any) -> Any:
    if name in plain.LEAVE_THE_GRAPH and tx.f_globals is not vars(_tensor):
        _refuse(f"Tensor.{name}")
    return usual(tensor, tx, name, *given, **more)


def _is_symbol(variable: Any) -> bool:
    return isinstance(variable, variables.SymNodeVariable)


def _computed(function: Callable[..., Any], operands: Sequence[Any], what: str) -> Any:
    """NumPy's own result for constants."""
    if not all(each.is_python_constant() for each in operands):
        _refuse(what)
    values = [getattr(each.realize(), _ORIGINAL, each.as_python_constant()) for each in operands]
    try:
        with np.errstate(all="raise"):
            result = function(*values)
    except (ArithmeticError, TypeError, ValueError):
        _refuse(what)
    if not isinstance(result, np.floating | np.integer):
        _refuse(what)
    variable = _NumpyConstant(result.item())
    setattr(variable, _ORIGINAL, result)
    return variable


def _binary_op(usual: Any, tx: Any, instruction: Any) -> None:
    operands = [each.realize() for each in tx.stack[-2:]]
    is_kept = isinstance(operands[0].mutation_type, _EXISTING)
    if is_kept and plain.writes(instruction.arg, operands[0].python_type()):
        _refuse("a change to a Python object")  # Dynamo's `+=` would change the real list as well
    numbers = [each for each in operands if _is_symbol(each) or each.is_python_constant()]
    if len(numbers) == 2 and any(hasattr(each, _ORIGINAL) for each in numbers):
        result = _computed(plain.operator_of(instruction.arg), operands, "NumPy's arithmetic")
        tx.stack[-2:] = [result]
        return None
    if len(numbers) == 2 and any(map(_is_symbol, numbers)):
        integers = all(issubclass(each.python_type(), int) for each in numbers)
        if not plain.is_exact(instruction.arg, integers):
            _refuse("arithmetic on a number that changes")
    return usual(tx, instruction)


@functools.cache
def _instructions(translator: Any) -> list[Any]:
    table = list(translator.dispatch_table)
    checks = {"BINARY_OP": _binary_op, "BINARY_SUBSCR": _subscript, "UNARY_NEGATIVE": _negate}
    checks |= dict.fromkeys(("GET_ITER", "LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX"), _iterate)
    for name, check in checks.items():
        if name in dis.opmap:
            table[dis.opmap[name]] = _around(check, table[dis.opmap[name]])
    for name in _BREAKABLE.keys() & dis.opmap.keys():
        breakable = symbolic_convert.break_graph_if_unsupported(
            push=_BREAKABLE[name], msg_prefix=name
        )
        usual = table[dis.opmap[name]]
        table[dis.opmap[name]] = breakable(usual)
        if name == "LOAD_ATTR" and sys.version_info >= (3, 12):
            table[dis.opmap[name]] = _unless_a_method(usual, breakable(usual))
    return table


def _unless_a_method(usual: Any, breakable: Any) -> Any:
    """With an odd argument, LOAD_ATTR leaves two results."""
    return lambda tx, instruction: (usual if instruction.arg % 2 else breakable)(tx, instruction)


def _around(check: Callable[..., Any], usual: Any) -> Callable[..., Any]:
    return lambda *arguments, **options: check(usual, *arguments, **options)


@contextlib.contextmanager
def only_plain(growth: plain.Growth) -> Iterator[None]:
    """For the tracing of one frame, under Dynamo's lock."""
    checks: list[tuple[Any, str, Callable[..., Any]]] = [
        (VariableBuilder, "_wrap", functools.partial(_wrap, growth)),
        (SideEffects, "check_allowed_side_effect", _check_write),
        (PyCodegen, "__call__", _hand_to_python),
        (OutputGraph, "create_proxy", _add_to_graph),
        (_Translator, "_load_attr", _load_attr),
        (_Translator, "call_function", _call_function),
        (variables.TensorVariable, "call_method", _call_method),
    ]
    if "var_getattr" in vars(variables.UserDefinedClassVariable):
        checks.append((variables.UserDefinedClassVariable, "var_getattr", _class_attribute))
    translators = (
        symbolic_convert.InstructionTranslator,
        symbolic_convert.InliningInstructionTranslator,
        symbolic_convert.InliningGeneratorInstructionTranslator,
    )
    with contextlib.ExitStack() as stack:
        for owner, name, check in checks:
            stack.enter_context(
                mock.patch.object(owner, name, _around(check, getattr(owner, name)))
            )
        for each in translators:
            stack.enter_context(mock.patch.object(each, "dispatch_table", _instructions(each)))
        yield
