"""`compile`: a model or a function whose chains run fused."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn

from fusedmlp.graph.compat import FOUND_BY_CLASS
from fusedmlp.graph.functions import CompiledFunction, pickled_as, route, with_own_code
from fusedmlp.graph.shortfall import Tally
from fusedmlp.subclasses import COMPILED, FUSED, ORIGINAL, bare_subclass, subclass

Target = TypeVar("Target", bound=Callable[..., Any])
_TWIN_OF = "_fusedmlp_compiled_from"  # on the class of a second object: the module itself
_set_class = vars(object)["__class__"].__set__


def compile(model_or_function: Target, *, inductor: bool = False, inplace: bool = False) -> Target:
    """Run the Linear layers of a module, method or function as fused chains.

    The original is left as it is, and a module shares its parameters and state with the result.
    With `inplace`, the module itself and its submodules are fused, until `unfuse`.
    With `inductor`, all that is not a chain goes to Inductor, as under plain torch.compile.
    """
    target: Any = model_or_function
    if not callable(target) or isinstance(target, type):
        given = f"the class {target.__name__}" if callable(target) else type(target).__name__
        raise TypeError(f"compile takes a module, a method or a function, not {given}")
    if isinstance(target, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("compile cannot look inside TorchScript: pass the original model")
    if isinstance(target, nn.Module):
        model = vars(type(target)).get(_TWIN_OF, [target])[0]
        if not inplace:
            return _twin(model, inductor)
        _in_place(model, inductor)
        return model_or_function
    if inplace:
        raise TypeError(f"inplace=True takes an nn.Module, not {type(target).__name__}")
    function = target.__wrapped__ if isinstance(target, CompiledFunction) else target
    tally = Tally(getattr(function, "__self__", None))
    return cast(Target, CompiledFunction(function, inductor, tally))


def _in_place(model: nn.Module, inductor: bool) -> None:
    tally = Tally(model)
    for module in filter(_may_hold_a_chain, model.modules()):
        module.__dict__.pop(FUSED, None)
        # PyTorch gives a parametrized module a class of its own, and later takes that away.
        top = type(module) if nn.utils.parametrize.is_parametrized(module) else None
        kind = top.__bases__[0] if top else type(module)
        kind = vars(kind)[ORIGINAL] if COMPILED in vars(kind) else kind
        members: dict[str, Any] = {COMPILED: True, "__prepare_scriptable__": _uncompiled}
        for name in ("forward", "__call__", *_added_methods(kind)):
            function = inspect.getattr_static(kind, name)
            if inspect.isfunction(function) and function is not getattr(nn.Module, name, None):
                members[name] = _method(kind, name, inductor, tally)
        if len(members) == 2:
            continue
        if top:
            top.__bases__ = (subclass(kind, members),)
        else:
            module.__class__ = subclass(kind, members)


def _may_hold_a_chain(module: nn.Module) -> bool:
    """Single layers keep their class, as much code asks `type(layer) is nn.Linear`."""
    kind = nn.utils.parametrize.type_before_parametrizations(module)
    home = vars(kind).get(ORIGINAL, kind).__module__
    if home.startswith(FOUND_BY_CLASS) or isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return False
    holders = [module]
    if home.startswith("torch."):
        holders = [each for name, each in module.named_children() if name != "parametrizations"]
    has_weights = any(next(each.parameters(), None) is not None for each in holders)
    return has_weights and _TWIN_OF not in vars(type(module))


def _uncompiled(module: nn.Module) -> nn.Module:
    plain = object.__new__(getattr(module, ORIGINAL))
    object.__setattr__(plain, "__dict__", module.__dict__)
    return plain


def _twin(model: nn.Module, inductor: bool) -> Any:
    """A second object with the model's own attributes, of a subclass that compiles its methods."""
    twin: Any = object.__new__(_twin_class(model, inductor))
    object.__setattr__(twin, "__dict__", model.__dict__)
    return twin


def _twin_class(model: nn.Module, inductor: bool) -> type:
    kind: Any = type(model)
    tally = Tally(model)

    def change_class(twin: Any, new: type) -> None:
        """A parametrization does, and the attributes that both share then need the new class."""
        model.__class__ = new
        _set_class(twin, _twin_class(model, inductor))

    def attribute(twin: Any, name: str) -> Any:
        if type(model) is kind:
            return kind.__getattr__(twin, name)
        return getattr(model, name)

    def own_method(name: str, target: Callable[..., Any]) -> Callable[..., Any]:
        compiled, shared = CompiledFunction(target, inductor, tally), model.__dict__

        @functools.wraps(getattr(kind, name), updated=())
        def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
            # A replica, as DataParallel makes, has parameters of its own.
            if (way := route(arguments, model)) == "plain" or self.__dict__ is not shared:
                return getattr(kind, name)(self, *arguments, **options)
            return compiled.run(way, arguments, options)

        return with_own_code(method, target)

    members = {
        _TWIN_OF: [model],
        "__module__": __name__,
        "__class__": property(lambda _: type(model), change_class),
        "__getattr__": attribute,
        "__init__": _construct_original,
        "__copy__": lambda _: _twin(copy.copy(model), inductor),
        "__deepcopy__": lambda _, memo: _twin(copy.deepcopy(model, memo), inductor),
        "__reduce_ex__": lambda *_: pickled_as(model),
        "__prepare_scriptable__": lambda _: model,
        "__call__": own_method("__call__", model),
    }
    if inspect.isfunction(inspect.getattr_static(kind, "forward")):
        members["forward"] = own_method("forward", model.forward)
    for name in _added_methods(kind):
        members[name] = _method(kind, name, inductor, tally)
    return bare_subclass(kind, members)


def _construct_original(self: Any, *arguments: Any, **options: Any) -> None:
    """For `type(twin)(...)`."""
    _set_class(self, type(getattr(self, _TWIN_OF)[0]))
    self.__init__(*arguments, **options)


def _added_methods(kind: type) -> Iterator[str]:
    """The public methods that the model's authors added, such as `act`."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        is_added = name[0] != "_" and inspect.isfunction(member) and not hasattr(nn.Module, name)
        if is_added and not (member.__module__ or "").startswith("torch."):
            yield name


def _method(kind: type, name: str, inductor: bool, tally: Tally) -> Callable[..., Any]:
    """Its `self` is the compiled module, so that what it returns or hands to L-BFGS is as well."""
    function = getattr(kind, name)
    compiled = CompiledFunction(function, inductor, tally)

    @functools.wraps(function, updated=())
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if (present := getattr(kind, name)) is not function:  # it was replaced on the class
            bound = present.__get__(self) if hasattr(present, "__get__") else present
            return bound(*arguments, **options)
        if (way := route(arguments, self)) == "plain" or FUSED in self.__dict__:
            return function(self, *arguments, **options)
        return compiled.run(way, (self, *arguments), options)

    return with_own_code(method, function)
