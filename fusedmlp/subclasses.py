"""The classes that `fuse` and `compile` give a module, so that references to it stay valid."""

import copy
import copyreg
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

ORIGINAL = "_fusedmlp_original"  # on such a class: the one that it stands for
COMPILED = "_fusedmlp_compiled"  # on one that `compile` made
# On a forward: it runs its children as chains. On an instance, False switches all fusing off.
FUSED = "_fusedmlp_fused"
SCHEDULE = "_fusedmlp_schedule"  # on an instance: what a copy finds again for itself
_SHARED_WITH = "_fusedmlp_shared_with"  # on a class: the one that takes what is assigned to it
_SHARES = "_fusedmlp_shares"  # on its metaclass


class _Unannounced(nn.Module):
    """Comes first, as the model's own hook may need keywords, or register the class by name."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        pass


def subclass(original: Any, members: Mapping[str, Any], *below: type) -> type:
    """With the same name. Copies keep it, and pickles hold the original."""

    def reduce(self: Any, protocol: Any) -> Any:
        if original.__reduce_ex__ is not object.__reduce_ex__:
            return original.__reduce_ex__(self, protocol)
        if original.__init__ is nn.Sequential.__init__:
            return original, (), _state(self)
        # Without the constructor, `weights_only` loads nothing but `copyreg.__newobj__`, and
        # pickle takes that only with the object's present class. Pickle looks at the class, and
        # then at once asks for the list items, of which there are none.
        state, no_items = _state(self), _briefly_as(self, original)
        next(no_items)
        return copyreg.__newobj__, (original,), state, no_items  # type: ignore[attr-defined]

    def new(kind: type, *arguments: Any, **options: Any) -> Any:
        """FSDP's `__new__` counts the classes above the one that it is given."""
        made = original.__new__(original, *arguments, **options)
        if type(made) is original:
            made.__class__ = kind
        return made

    own = {ORIGINAL: original, "__module__": __name__, "__reduce_ex__": reduce}
    for name, method in (("__copy__", _copy), ("__deepcopy__", _deepcopy)):
        if not hasattr(original, name):
            own[name] = method
    if original.__new__ is not object.__new__:
        own["__new__"] = new
    return bare_subclass(original, {**own, **members}, *below)


def bare_subclass(original: Any, members: Mapping[str, Any], *below: type) -> type:
    hooked = any("__init_subclass__" in vars(each) for each in original.__mro__[:-1])
    first = (_Unannounced,) if hooked and not issubclass(original, _Unannounced) else ()
    meta: Any = type(original)
    if not original.__module__.startswith("torch.nn.") and not hasattr(meta, _SHARES):
        meta = _sharing(meta)
    return meta(original.__name__, (*first, original, *below), {**members, _SHARED_WITH: original})


@functools.cache
def _sharing(meta: Any) -> type:
    """So that `type(self).calls += 1` still counts on the model's own class."""

    def shared(usual: Any, on_original: Any) -> Any:
        def change(kind: Any, name: str, *value: Any) -> None:
            own = vars(kind)
            if _SHARED_WITH not in own or name in own or name.startswith(("__", "_abc_")):
                usual(kind, name, *value)
            else:
                on_original(own[_SHARED_WITH], name, *value)

        return change

    members = {
        "__setattr__": shared(meta.__setattr__, setattr),
        "__delattr__": shared(meta.__delattr__, delattr),
    }
    return type(meta.__name__, (meta,), {**members, _SHARES: True})


def _briefly_as(module: Any, kind: type) -> Iterator[None]:
    """From the first item until the second is asked for, or the iterator is dropped."""
    fused, module.__class__ = type(module), kind
    try:
        yield None
    finally:
        module.__class__ = fused


def _state(module: Any) -> Any:
    # A parametrized module refuses to be pickled, but may be copied.
    state = vars(module) if nn.utils.parametrize.is_parametrized(module) else module.__getstate__()
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name != SCHEDULE}
    return state


def _copy(module: Any) -> Any:
    twin = object.__new__(type(module))
    twin.__setstate__(_state(module))
    return twin


def _deepcopy(module: Any, memo: dict[int, Any]) -> Any:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(_state(module), memo))
    return twin
