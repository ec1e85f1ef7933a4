"""`freeze(rows=)`: PyTorch's own torch.cuda.graph, on made-up streams and a made-up driver."""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch

from fusedmlp.nn import capturing

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA|cuda).*not available")


@pytest.fixture
def cuda(monkeypatch):
    cuda = SimpleNamespace(stream="the caller's", mode=None, fails=False, used=[], alive=set())
    handles = itertools.count(1)

    class Graph:
        def capture_begin(self, *pool, capture_error_mode, **options):
            cuda.mode = capture_error_mode

        def capture_end(self):
            cuda.mode = None
            if cuda.fails:
                raise RuntimeError("operation failed due to a previous error during capture")

    class Stream:  # not a generator, which would tidy up when it is dropped
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.earlier, cuda.stream = cuda.stream, self.stream

        def __exit__(self, *error):
            cuda.stream = self.earlier

    def create(pointer, flags):
        pointer._obj.value = next(handles)
        cuda.alive.add(pointer._obj.value)

    def model(x):
        cuda.used.append((cuda.stream, cuda.mode))
        return x + 1

    driver = SimpleNamespace(
        cuStreamCreate=create, cuStreamDestroy_v2=lambda handle: cuda.alive.remove(handle.value)
    )
    stand_ins = {
        "CUDAGraph": Graph,
        "stream": Stream,
        "ExternalStream": int,
        "current_stream": lambda: cuda.stream,
        "device": lambda device: contextlib.nullcontext(),
        "synchronize": lambda: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(capturing.ctypes, "CDLL", lambda name: driver)
    cuda.capture = lambda: capturing.Graph(model, torch.ones(2))
    return cuda


def test_a_failed_capture_leaves_the_caller_on_its_own_stream(cuda):
    cuda.fails = True
    with pytest.raises(RuntimeError, match="without rows="):
        cuda.capture()
    assert cuda.stream == "the caller's"


def test_other_threads_cannot_break_a_capture(cuda):
    cuda.capture()
    assert cuda.used[-1][1] == "thread_local"


def test_a_capture_is_the_only_use_of_its_stream(cuda):
    """So cuBLAS's workspace for that stream is allocated in the graph's own memory."""
    graphs = [cuda.capture(), cuda.capture()]
    warm_up = [("the caller's", None)] * 3
    assert cuda.used == [*warm_up, (1, "thread_local"), *warm_up, (2, "thread_local")]
    del graphs[0]
    gc.collect(0)
    assert cuda.alive == {2}
