"""The forward pass of a fused Sequential."""

import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch import ensembles, tracing
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.plans import programs_for
from fusedmlp.dispatch.reports import is_traced, listening, note, strict_error
from fusedmlp.dispatch.site import ORDINARY, Site
from fusedmlp.kernels.chain import Chain
from fusedmlp.nn import chains
from fusedmlp.nn.chains import Run, role
from fusedmlp.subclasses import FUSED, SCHEDULE

_OTHER_AXIS = "a module works on axis 1, and in this input the features are on another"


class _LiveRun:
    """Looks at its modules and their weights on every call: neither announces a change."""

    def __init__(self, run: Run, schedule: "Schedule") -> None:
        self._modules = run.modules
        self._site: Callable[[Tensor, Sequence[Tensor]], Tensor] = Site(run.chain())
        self._outdated, self._watch = schedule.outdated, compat.Watch(run.modules)
        places = [place for kind in set(map(type, run.modules)) for place in chains.code_of(kind)]
        places += [place for module in run.modules for place in chains.settings_of(module)]
        self._attributes = [(owner, name, getattr(owner, name)) for owner, name in places]

    def __call__(self, x: Any) -> Any:
        if type(x) not in ORDINARY:
            return _unusual(self, self._modules, x)
        parameters = self._watch.parameters()
        for owner, name, value in self._attributes:
            if getattr(owner, name, None) is not value:
                parameters = None
        if parameters:
            return self._site(x, parameters)
        self._outdated.append(True)
        return Schedule(nn.Sequential(*self._modules)).run(x)


class _PreparedRun(_LiveRun):
    """Its chain takes more than the weights as they are: masks, statistics or another layout."""

    def __init__(self, run: Run, schedule: "Schedule") -> None:
        super().__init__(run, schedule)
        self._run, self._dims = run, run.dims
        self._chain, self._site = self._site, self._prepared

    def _prepared(self, x: Tensor, _: Sequence[Tensor]) -> Tensor:
        if not (compat.is_plain(x) and x.dim()):
            return call_each(self._modules, x, "the input is no ordinary tensor")
        if self._dims and x.dim() != self._dims:
            return call_each(self._modules, x, _OTHER_AXIS)
        only_adds_work = self._run.masked or self._dims > 2
        if only_adds_work and not (x.is_cuda or settings.now.cpu):
            return call_each(self._modules, x, str(programs_for(x.device, settings.now)))
        return self._run.through(self._chain, x)


class _PackedRun:
    def __init__(self, run: Run) -> None:
        # Aliases, so that the memory stays valid whatever becomes of the parameters.
        self._parameters = [each.detach() for each in run.parameters()]
        self._modules, self._site = run.modules, Site(run.chain(), frozen=True)

    def __call__(self, x: Any) -> Any:
        if type(x) not in ORDINARY:
            return _unusual(self, self._modules, x)
        return self._site(x, self._parameters)


def _unusual(run: Callable[[Any], Any], modules: list[Any], x: Any) -> Any:
    if compat.only_labels(type(x)):
        return compat.under_labels(run, x)
    return call_each(modules, x, "the input is no ordinary tensor")


class Schedule:
    """A Sequential's steps, and what they were found from."""

    def __init__(self, sequential: nn.Module, *, frozen: bool = False) -> None:
        self.outdated: list[bool] = []
        self._frozen, self._children = frozen, compat.children(sequential)
        self._nested = [(each, compat.children(each)) for each in _nested(self._children)]
        self._roles = [(each, role(each)) for each, _ in self._nested]
        self.steps: list[Callable[[Any], Any]] = []
        for step in chains.find_steps(self._children):
            if isinstance(step, Run) and (step.masked or step.dims):
                self.steps.append(_PreparedRun(step, self))
                continue
            if isinstance(step, Run):
                self.steps.append(_PackedRun(step) if frozen else _LiveRun(step, self))
                continue
            self.steps.append(_noted(step) if isinstance(step, nn.Linear) else step)
            self._roles.append((step, role(step)))

    def holds_for(self, sequential: nn.Module) -> bool:
        if self.outdated or self._children != compat.children(sequential):
            return False
        if self._frozen:
            return True
        for module, was in self._roles:
            if role(module) != was:
                return False
        return not self._nested or all(compat.children(each) == was for each, was in self._nested)

    def run(self, x: Any) -> Any:
        for step in self.steps:
            x = step(x)
        return x

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy finds its own steps. This is an empty value that `weights_only` loads."""
        return OrderedDict, ()


def _nested(modules: list[Any]) -> list[Any]:
    found = [each for each in modules if role(each) == "nested"]
    return found + [inner for each in found for inner in _nested(compat.children(each))]


def _noted(linear: nn.Module) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        if listening():
            note([linear], "torch", chains.why_called(linear))
        return linear(x)

    return call


def call_each(modules: list[Any], x: Any, reason: str) -> Any:
    """nn.Sequential's own loop."""
    if listening():
        for step in chains.find_steps(modules):
            if isinstance(step, Run | nn.Linear):
                linears = step.linears if isinstance(step, Run) else [step]
                note(linears, "torch", reason, excused=is_traced(x))
    for module in modules:
        x = module(x)
    return x


def run(sequential: Any, x: Any) -> Any:
    if torch.compiler.is_compiling():
        return _run_traced(sequential, x)
    own = sequential.__dict__
    if FUSED in own:
        return nn.Sequential.forward(sequential, x)
    if settings.now.name == "torch":
        return call_each(compat.children(sequential), x, "the backend is 'torch'")
    if reason := compat.observer() or (compat.has_global_hooks() and "global hooks are set"):
        through = _run_mapped if ensembles.maps_over(sequential, x) else call_each
        return through(compat.children(sequential), x, reason)
    schedule = own.get(SCHEDULE)
    if not (schedule and schedule.holds_for(sequential)):
        schedule = own[SCHEDULE] = Schedule(sequential)
    for step in schedule.steps:
        x = step(x)
    return x


def _run_mapped(modules: list[Any], x: Any, reason: str) -> Any:
    """An ensemble under vmap, whose parameters are new on every call."""
    for step in chains.find_steps(modules):
        if not isinstance(step, Run):
            x = _noted(step)(x) if isinstance(step, nn.Linear) else step(x)
        elif not step.dims and ensembles.is_mapped(x, step.linears[0].weight):
            x = step.through(_site_of(step.chain()).run, ensembles.batched(x))
        else:
            x = call_each(step.modules, x, reason)
    return x


@lru_cache(maxsize=64)
def _site_of(chain: Chain) -> Site:
    return Site(chain)


def _run_traced(sequential: Any, x: Any) -> Any:
    if tracing.wants_plain_chain() or FUSED in sequential.__dict__:
        return nn.Sequential.forward(sequential, x)
    steps = compat.children(sequential)
    if not compat.has_global_hooks():
        steps = chains.find_steps(steps)
    if settings.now.strict and any(isinstance(step, nn.Linear) for step in steps):
        raise strict_error("a Linear has hooks or a parametrization, or is a subclass")
    for step in steps:
        if not isinstance(step, Run):
            x = step(x)
        elif (step.dims and x.dim() != step.dims) or (step.masked and x.is_nested):
            if settings.now.strict:
                raise strict_error("the input is nested" if x.is_nested else _OTHER_AXIS)
            for module in step.modules:
                x = module(x)
        else:
            x = step.through(partial(tracing.run_chain, step.chain()), x)
    return x


def _marked(forward: compat.Function) -> compat.Function:
    setattr(forward, FUSED, True)
    return forward


# TorchScript compiles only its loop, and reads no annotation but a tensor's.
@_marked
def forward(self, input):  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():
        return run(self, input)
    for module in self:
        input = module(input)
    return input


def forward_like(original: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, with the arguments that a trusted subclass gave its own."""
    names = list(forward.__code__.co_varnames)
    given = list(inspect.signature(original).parameters)[1:]
    if len(given) > 1:

        def forward_with_more(self: Any, *arguments: Any, **options: Any) -> Any:
            if len(arguments) == 1 and not options:
                return run(self, *arguments)
            return original(self, *arguments, **options)

        return _marked(forward_with_more)
    if not given or given[0] in names:
        return forward
    code = forward.__code__.replace(co_varnames=(names[0], *given, *names[2:]))
    return _marked(types.FunctionType(code, globals()))
