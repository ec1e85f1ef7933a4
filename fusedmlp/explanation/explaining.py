"""`explain`: which dense layers of a call are fused, which are not, and why."""

import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fusedmlp import compat
from fusedmlp.dispatch.backend import standing_in
from fusedmlp.dispatch.reports import graph_watchers, recording
from fusedmlp.errors import InputError
from fusedmlp.explanation import ChainReport, Explanation
from fusedmlp.explanation.accounts import explanation_of
from fusedmlp.explanation.restoring import left_as_found, shared
from fusedmlp.explanation.survey import Survey, identity
from fusedmlp.graph.compat import compiling_only_for
from fusedmlp.kernels.planning import devices

_NOTHING: Any = object()


def explain(
    model: Callable[..., Any], x: Any = _NOTHING, *more: Any, gpu: str | None = None, **options: Any
) -> Explanation:
    """Call `model(x, *more)` in the present grad mode, autocast state and backend, and report.

    With `gpu`, such as "sm_90", CPU tensors are planned for as if they were on that card.
    Buffers, inputs and the random state are left as they were, but lazy layers draw their weights.
    """
    if not callable(model):
        raise TypeError(f"explain takes a module or another callable, not {type(model).__name__}")
    call = _Call(model, () if x is _NOTHING else (x, *more), options)
    with _planning_for(gpu, call.inputs), recording() as notes:
        eager, graphs = Survey(notes, call.keep), Survey(notes, call.keep)
        with _compiling(None) as met:
            call.run(eager)
        if met:
            with _compiling(graphs):
                call.run(nullcontext())
    encodings = [ChainReport((), *each) for each in dict.fromkeys(notes.encodings)]
    return explanation_of(eager, graphs if met else None, call.names(), encodings)


class _Call:
    """Runs without a trace. A function does not say which modules it uses, so they turn up."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._function, self._arguments, self._options = function, arguments, options
        self.inputs: list[Any] = []
        torch.fx.node.map_aggregate((arguments, options), self.inputs.append)
        inner = getattr(function, "__wrapped__", function)
        owners = [getattr(each, "__self__", each) for each in (function, inner, *self.inputs)]
        self._models = {id(each): each for each in owners if isinstance(each, nn.Module)}
        self._kept, self._lazy = ExitStack(), list[Any]()

    def run(self, watcher: AbstractContextManager[Any]) -> None:
        with ExitStack() as afterwards, self._kept:
            for model in (nn.Module(), *self._models.values()):
                self._leave_as_found(model, self.inputs)
            with watcher:
                self._function(*self._arguments, **self._options)
            # Or the next lazy layer would draw the very weights that these have drawn.
            if not all(map(is_lazy, self._lazy)):
                afterwards.callback(torch.set_rng_state, torch.get_rng_state())
                if torch.cuda.is_initialized():
                    states = torch.cuda.get_rng_state_all()
                    afterwards.callback(torch.cuda.set_rng_state_all, states)
            self._lazy.clear()

    def keep(self, model: nn.Module) -> None:
        if id(model) not in self._models:
            self._models[id(model)] = model
            self._leave_as_found(model, [])

    def _leave_as_found(self, model: nn.Module, inputs: list[Any]) -> None:
        self._lazy += filter(is_lazy, model.parameters())
        self._kept.enter_context(left_as_found(model, inputs))

    def names(self) -> dict[Hashable, str]:
        """Of layers, by their parameters."""
        names: dict[Hashable, str] = {}
        for model in self._models.values():
            for name, parameter in itertools.chain(model.named_parameters(), model.named_buffers()):
                if not is_lazy(parameter):
                    names.setdefault(identity(parameter), _layer_name(name))
        return names


def _layer_name(parameter: str) -> str:
    """Without what torch.compile, weight_norm, pruning and parametrizations add to a name."""
    weight = r"(^|\.)(parametrizations\.weight\.original\d*|weight(_[gv]|_orig)?)$"
    return re.sub(weight, "", parameter.replace("_orig_mod.", ""))


def _planning_for(gpu: str | None, inputs: list[Any]) -> AbstractContextManager[None]:
    if gpu is None:
        return nullcontext()
    known = {f"sm_{architecture}": architecture for architecture in devices.SHARED_KB}
    if not isinstance(gpu, str) or gpu not in known:
        raise InputError(f"gpu must be one of {', '.join(known)}, not {gpu!r}")
    if any(isinstance(each, torch.Tensor) and not each.is_cpu for each in inputs):
        raise InputError("gpu= plans for a card that is absent: give it a model on the CPU")
    return standing_in(devices.absent(known[gpu]))


# By thread: the backends of ours that its `explain` has met.
_met: dict[int, list[object]] = {}


@contextmanager
def _compiling(graphs: Survey | None) -> Iterator[list[object]]:
    """This thread runs compiled code in eager. With `graphs`, ours runs compiled, and watched."""
    thread = threading.get_ident()
    _met[thread] = []
    if graphs:
        graph_watchers[thread] = graphs
    stance = shared("stance", lambda: compiling_only_for(_may_compile))
    try:
        with stance if compat.dynamo_is_loaded() else nullcontext():
            yield _met[thread]
    finally:
        _met.pop(thread, None)
        graph_watchers.pop(thread, None)


def _may_compile(backend: object) -> bool:
    thread = threading.get_ident()
    if thread not in _met:
        return True
    if not hasattr(backend, "finds_chains"):
        return False
    _met[thread].append(backend)
    return thread in graph_watchers
