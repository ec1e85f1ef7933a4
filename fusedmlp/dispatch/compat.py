"""The private names of torch.vmap. tests/dispatch/test_ensembles.py runs them."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import pyfunctorch

_functorch: Any = torch._C._functorch


class Vmap(NamedTuple):
    level: int
    size: int

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """With whether it is batched. That axis then comes first."""
        whole, axis = _functorch._unwrap_batched(tensor, self.level)
        return whole.movedim(axis, 0) if axis else whole, axis is not None

    def wrap(self, whole: Tensor) -> Tensor:
        return _functorch._add_batch_dim(whole, 0, self.level)

    def suspended(self) -> AbstractContextManager[object]:
        return pyfunctorch.temporarily_pop_interpreter_stack()


def lone_vmap() -> Vmap | None:
    """The transform that is active, if that is one vmap and nothing else."""
    stack = _functorch.get_interpreter_stack()
    if not stack or len(stack) > 1 or stack[0].key() != _functorch.TransformType.Vmap:
        return None
    return Vmap(stack[0].level(), _functorch.CVmapInterpreterPtr(stack[0]).batchSize())


def is_batched(value: Any) -> bool:
    return isinstance(value, Tensor) and _functorch.is_batchedtensor(value)


def unbatched(value: Any) -> Any:
    """What a batched tensor wraps, and anything else as it is."""
    return _functorch.get_unwrapped(value) if is_batched(value) else value
