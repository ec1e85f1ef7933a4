"""Sharing out work among PyTorch's own threads, in one parallel region.

Each of PyTorch's operations is such a region, and ends by waiting for every thread. Where other
processes use the cores too, that wait is a time slice. Within a region, operations open none.
"""

import ctypes
import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fusedmlp import compat

_Member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _parallel() -> Any:
    """The entry to the OpenMP that PyTorch is linked with, if it is."""
    try:
        enter = ctypes.CDLL(compat.LIBRARY).GOMP_parallel
    except (OSError, AttributeError):
        return None
    enter.argtypes, enter.restype = (_Member, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return enter


def is_available() -> bool:
    return torch.get_num_threads() == 1 or _parallel() is not None


def share_out(task: Callable[..., object], arguments: Iterable[tuple[Any, ...]]) -> None:
    """Without gradients. A thread takes the next arguments when it is free."""
    waiting, errors = deque(arguments), list[BaseException]()
    threads, inference = torch.get_num_threads(), torch.is_inference_mode_enabled()

    def member(_: object = None) -> None:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                while not errors:
                    try:
                        own = waiting.popleft()
                    except IndexError:
                        return
                    task(*own)
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    if threads > 1:
        _parallel()(_Member(member), None, threads, 0)
    member()  # an interrupt can end a member before it has begun
    if errors:
        raise errors.pop()
