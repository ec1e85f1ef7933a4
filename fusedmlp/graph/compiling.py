"""`compile`: a model or a function whose chains run fused, however it is written."""

import copy
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from fusedmlp.compat import TRACED, has_global_hooks, observer
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.reports import note, recorders
from fusedmlp.graph import backend, compat

Target = TypeVar("Target", bound=Callable[..., Any])
ORIGINAL = "_fusedmlp_compiled_from"  # on the class of a compiled module: the module itself

_numbers = itertools.count(1)


def compile(model_or_function: Target, *, inductor: bool = False) -> Target:
    """Run the Linear layers of any module, method or function as fused chains.

    The original is left as it is, and a module shares its parameters and state with the result.
    With `inductor`, all that is not a chain goes to Inductor, as under plain torch.compile.
    """
    target: Any = model_or_function
    if not callable(target) or isinstance(target, type):
        given = f"the class {target.__name__}" if callable(target) else type(target).__name__
        raise TypeError(f"compile takes a module, a method or a function, not {given}")
    if isinstance(target, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("compile cannot look inside TorchScript: pass the original model")
    if isinstance(target, nn.Module):
        return _compiled_module(vars(type(target)).get(ORIGINAL, [target])[0], inductor)
    function = target.__wrapped__ if isinstance(target, CompiledFunction) else target
    return cast(Target, CompiledFunction(function, inductor))


def _must_run_plain(arguments: tuple[Any, ...]) -> bool:
    """Under another compiler, a tracer, a mode or hook that watches, or the backend "torch"."""
    if torch.compiler.is_compiling():
        return True
    reason = (
        observer()
        or (has_global_hooks() and "global hooks are set")
        or (settings.now.name == "torch" and "the backend is 'torch'")
    )
    # Dynamo aborts the process on a nested tensor, and gives up for good on a sparse one.
    for each in arguments:
        if type(each) is torch.Tensor and (each.is_nested or each.layout is not torch.strided):
            reason = "the input is no ordinary tensor"
    if reason:
        note([], "torch", reason, excused=reason is TRACED)
    return bool(reason)


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], inductor: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._inductor = function, inductor
        self._generates = inspect.isgeneratorfunction(inspect.unwrap(function))
        self._traced: dict[object, Callable[..., Any]] = {}
        compat.load_dynamo()  # `explain` looks for compiled code only then

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if _must_run_plain(arguments):
            return self.__wrapped__(*arguments, **options)
        return self.traced()(*arguments, **options)

    def traced(self) -> Callable[..., Any]:
        if self._generates:  # Dynamo would run it to its end before the first item is asked for
            return self.__wrapped__
        # Inductor's code holds the choice of kernels, so it is good for one state of the settings.
        state = self._inductor and not recorders and settings.now
        if state not in self._traced:
            chosen = backend.with_inductor() if state else backend.fuse_graph
            self._traced[state] = compat.traced(_own_frame(self.__wrapped__), chosen)
        return self._traced[state]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator on a method."""
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return types.MethodType(self, instance) if is_method else self

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledFunction":
        return CompiledFunction(copy.deepcopy(self.__wrapped__, memo), self._inductor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickled_as(self.__wrapped__)


def _own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object, and what it learnt of sizes by that object's name."""

    def call(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options)

    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    call.__code__ = call.__code__.replace(co_name=f"{name}_{next(_numbers)}")
    return call


def _pickled_as(original: object) -> tuple[Any, ...]:
    """So that the file loads without this package."""
    return operator.getitem, ([original], 0)


def _compiled_module(model: nn.Module, inductor: bool) -> Any:
    """A second object with the model's own attributes, of a subclass that compiles its methods."""
    kind: Any = type(model)

    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        self.__class__ = kind  # a Sequential makes its slices so
        kind.__init__(self, *arguments, **options)

    def deep_copy(_: Any, memo: dict[int, Any]) -> Any:
        return _compiled_module(copy.deepcopy(model, memo), inductor)

    members = {
        ORIGINAL: [model],
        "__module__": __name__,
        "__init__": construct,
        "__copy__": lambda _: _compiled_module(copy.copy(model), inductor),
        "__deepcopy__": deep_copy,
        "__reduce_ex__": lambda *_: _pickled_as(model),
        "__prepare_scriptable__": lambda _: model,
        "__call__": _method(model, "__call__", CompiledFunction(model, inductor)),
    }
    if inspect.isfunction(inspect.getattr_static(kind, "forward")):
        members["forward"] = _method(model, "forward", CompiledFunction(model.forward, inductor))
    for name in _added_methods(kind):
        members[name] = _added_method(getattr(kind, name), inductor)
    twin = object.__new__(type(kind)(kind.__name__, (kind,), members))
    object.__setattr__(twin, "__dict__", model.__dict__)
    return twin


def _added_methods(kind: type) -> list[str]:
    """The public methods that the model's authors added, such as `act`."""
    found = {name: inspect.getattr_static(kind, name) for name in dir(kind) if name[0] != "_"}
    return [
        name
        for name, member in found.items()
        if inspect.isfunction(member)
        and not (hasattr(nn.Module, name) or (member.__module__ or "").startswith("torch."))
    ]


def _added_method(function: Callable[..., Any], inductor: bool) -> Callable[..., Any]:
    """Its `self` is the compiled module, so that what it returns or hands to L-BFGS is as well."""
    compiled = CompiledFunction(function, inductor)

    @functools.wraps(function, updated=())
    def method(*arguments: Any, **options: Any) -> Any:
        return compiled(*arguments, **options)

    return method


def _method(model: nn.Module, name: str, compiled: CompiledFunction) -> Callable[..., Any]:
    kind, shared = type(model), model.__dict__

    @functools.wraps(getattr(kind, name), updated=())
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        # A replica, as DataParallel makes, has parameters of its own.
        if _must_run_plain(arguments) or self.__dict__ is not shared:
            return getattr(kind, name)(self, *arguments, **options)
        return compiled.traced()(*arguments, **options)

    return method
