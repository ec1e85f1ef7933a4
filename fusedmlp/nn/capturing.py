"""A frozen model's CUDA graph."""

import ctypes
import sys
import threading
import weakref

import torch
from torch import Tensor, nn

from fusedmlp.dispatch.planning import autocast_dtype

_WARM_UP_CALLS = 3  # checks and races must be over before the capture
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time in a process


class Graph:
    """`model`, captured for inputs like `x`."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self._lock, self.replays = threading.Lock(), 0
        dtype = autocast_dtype("cuda")
        # A cast that autocast has cached would be freed while the graph still reads it.
        uncached = torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.cuda.device(x.device), torch.inference_mode(False), torch.no_grad(), uncached:
            self._x = x.clone(memory_format=torch.contiguous_format)
            for _ in range(_WARM_UP_CALLS):
                y = model(self._x)
            if not isinstance(y, Tensor):
                raise TypeError(
                    f"rows= needs a model that returns a tensor, not {type(y).__name__}"
                )
            self._graph = torch.cuda.CUDAGraph()
            stream = _unused_stream(self._graph)
            # If a capture fails, torch.cuda.graph leaves the thread on the capture's stream. In
            # the default mode, a call of another thread would make it fail.
            capture = torch.cuda.graph(
                self._graph, stream=stream, capture_error_mode="thread_local"
            )
            try:
                with _capture_lock, torch.cuda.stream(stream), capture:
                    self._y: Tensor = model(self._x)
            except RuntimeError as error:
                error.add_note("A CUDA graph cannot capture this model: freeze it without rows=.")
                raise

    def replay(self, x: Tensor) -> Tensor:
        with self._lock:
            self.replays += 1
            self._x.copy_(x)
            self._graph.replay()
            return self._y.clone()  # or the next call would overwrite it


def _unused_stream(owner: object) -> torch.cuda.Stream:
    """A new stream on the current device, which lasts as long as `owner`.

    cuBLAS's workspace belongs to a stream, and a graph holds only its address. A workspace from
    before the capture can be freed by others (pytorch #193402), while one that is first needed
    during it lies in the graph's own memory. torch.cuda.Stream() hands out 32 streams in turn.
    """
    if torch.version.hip:
        return torch.cuda.Stream()
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    handle = ctypes.c_void_p()
    if status := driver.cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"CUDA could not create a stream (error {status})")
    weakref.finalize(owner, driver.cuStreamDestroy_v2, handle).atexit = False
    return torch.cuda.ExternalStream(handle.value or 0)
