"""Running a model without leaving a trace, also while another thread does the same."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp import compat

_lock = threading.Lock()
_open: dict[Hashable, tuple[int, ExitStack]] = {}  # with the number of blocks that are inside


@contextmanager
def shared(key: Hashable, make: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """The first block with this key enters the context, and the last to end leaves it.

    If each saved and restored for itself, the later one would restore what the earlier changed.
    """
    with _lock:
        users, stack = _open.get(key) or (0, ExitStack())
        if not users:
            stack.enter_context(make())
        _open[key] = users + 1, stack
    try:
        yield
    finally:
        with _lock:
            users, stack = _open.pop(key)
            if users > 1:
                _open[key] = users - 1, stack
            else:
                stack.close()


@contextmanager
def left_as_found(model: nn.Module, inputs: Sequence[Any]) -> Iterator[None]:
    """Afterwards the model's buffers, the inputs and the random state are as they were."""
    tensors = [each for each in (*inputs, *model.buffers()) if compat.is_plain(each)]
    places = {each.device for each in itertools.chain(tensors, model.parameters())}
    gpus = [torch.cuda.default_generators[each.index] for each in places if each.type == "cuda"]
    kept: list[tuple[Callable[[Any], Any], Any]] = [
        *((_state_kept, each) for each in (torch.default_generator, *gpus)),
        *((_values_kept, each) for each in tensors if not each.is_meta),
        *((_buffers_kept, each) for each in model.modules()),
    ]
    with ExitStack() as stack:
        for keep, what in kept:
            stack.enter_context(shared(id(what), partial(keep, what)))
        yield


@contextmanager
def _state_kept(generator: torch.Generator) -> Iterator[None]:
    before = generator.get_state()
    yield
    generator.set_state(before)


@contextmanager
def _buffers_kept(module: nn.Module) -> Iterator[None]:
    before = list(module.named_buffers(recurse=False))
    yield
    for name, buffer in before:
        if getattr(module, name) is not buffer:
            setattr(module, name, buffer)


@contextmanager
def _values_kept(tensor: Tensor) -> Iterator[None]:
    before = tensor.detach().clone()
    yield
    # Through .data, or a backward pass that is still to come would take this for a change.
    with torch.inference_mode(tensor.is_inference()):
        if tensor.shape != before.shape:  # a quantisation observer's, at first use
            tensor.data = before
        elif not ((tensor == before) | (before != before)).all():
            tensor.data.copy_(before)
