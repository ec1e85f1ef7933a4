"""A compiled function or method."""

import copy
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any, Literal

import torch

from fusedmlp.compat import TRACED, has_global_hooks, is_plain, observer
from fusedmlp.dispatch.backend import State, settings
from fusedmlp.dispatch.compat import unbatched
from fusedmlp.dispatch.ensembles import maps_over
from fusedmlp.dispatch.reports import listening, note, recorders
from fusedmlp.graph import backend, compat
from fusedmlp.graph.shortfall import Tally

_numbers = itertools.count(1)
Route = Literal["plain", "traced", "mapped"]


def route(arguments: tuple[Any, ...], module: Any = None) -> Route:
    """Plain under another compiler, a tracer, a mode or hook that watches, or the backend "torch".

    Mapped under vmap over the module's parameters.
    """
    if torch.compiler.is_compiling():
        return "plain"
    reason = (
        observer()
        or (has_global_hooks() and "global hooks are set")
        or (settings.now.name == "torch" and "the backend is 'torch'")
    )
    # Dynamo aborts the process on a nested tensor, and gives up for good on a sparse one.
    for each in arguments:
        if type(each) is torch.Tensor and (each.is_nested or each.layout is not torch.strided):
            reason = "the input is no ordinary tensor"
    if not reason:
        return "traced"
    tensors = (unbatched(each) for each in arguments if isinstance(each, torch.Tensor))
    mapped = module is not None and arguments and maps_over(module, arguments[0])
    if mapped and all(map(is_plain, tensors)):
        return "mapped"
    if listening():
        note([], "torch", reason, excused=reason is TRACED)
    return "plain"


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], inductor: bool, tally: Tally) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._inductor, self._tally = function, inductor, tally
        self._generates = inspect.isgeneratorfunction(inspect.unwrap(function))
        self._traced: dict[object, Callable[..., Any]] = {}
        compat.load_dynamo()  # `explain` looks for compiled code only then

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if route(arguments) == "plain":
            return self.__wrapped__(*arguments, **options)
        return self.run("traced", arguments, options)

    def run(self, way: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        # Inductor's code holds the choice of kernels, so it is good for one state of the settings.
        state = settings.now if self._inductor and way == "traced" and not recorders else way
        result = (self._traced.get(state) or self._trace(state))(*arguments, **options)
        if self._tally.has_news and way == "traced":
            self._tally.judge()
        return result

    def _trace(self, state: State | Route) -> Callable[..., Any]:
        from fusedmlp.graph.compat_frames import traced

        function, mapped = self.__wrapped__, state == "mapped"
        if self._generates:  # Dynamo would run it to its end before the first item is asked for
            return function
        usual = backend.fuse_mapped_graph if mapped else backend.fuse_plain_graph
        chosen = backend.with_inductor() if isinstance(state, State) else usual
        entry = with_own_code(lambda *given, **more: function(*given, **more), function)
        self._traced[state] = traced(entry, chosen, self._tally, under_vmap=mapped)
        return self._traced[state]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator on a method."""
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return types.MethodType(self, instance) if is_method else self

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledFunction":
        return CompiledFunction(copy.deepcopy(self.__wrapped__, memo), self._inductor, self._tally)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self.__wrapped__)


def with_own_code(wrapper: Callable[..., Any], wrapped: object) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object, and what it learnt of sizes by that object's name."""
    name = getattr(wrapped, "__name__", type(wrapped).__name__).strip("<>")
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"{name}_{next(_numbers)}")
    return wrapper


def pickled_as(original: object) -> tuple[Any, ...]:
    """So that the file loads without this package."""
    return operator.getitem, ([original], 0)
