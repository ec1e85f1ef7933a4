"""One specialisation of a kernel: compiled once, then launched with plain addresses.

Triton's own call inspects every argument on every launch, which costs more than a small network
does. Here the signature is stated once, so the compile tests also build exactly what runs.
"""

import contextlib
import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from fusedmlp import resources
from fusedmlp.kernels import compat
from fusedmlp.kernels.planning.devices import Device

# In a signature, a dtype is a 16-byte aligned pointer, and this is any 64-bit integer: it is too
# large for 32 bits and odd, so Triton assumes nothing about it.
INTEGER = 2**40 + 1
_COMPILER_BYTES = 2**30  # a generous estimate, for a thread with its ptxas


# Gives the block within which something is done to a launch.
Guard = Callable[["Launch"], contextlib.AbstractContextManager[object]]


class Work(NamedTuple):
    """What a launch does, so that its machine code can be counted per row and layer."""

    rows: int  # of a tile
    layers: float  # hidden layers' worth in one iteration of its busiest loop; 0 if it has none
    weight_bytes: Callable[[int, int], int]  # read in all, for (rows, multiprocessors)


@dataclass
class Launch:
    kernel: Any
    signature: tuple[Any, ...]
    constants: tuple[Any, ...]
    warps: int
    stages: int
    work: Work | None = None

    @property
    def name(self) -> str:
        return str(self.kernel.__name__).replace("_", " ")

    @property
    def recipe(self) -> str:
        """All that the compiler is given, apart from the source. It is the same in any process."""
        return repr((self.name, self.signature, self.constants, self.warps, self.stages))

    def compile(self) -> Any:
        arguments = _map(lambda dtype, _: compat.aligned_pointer(dtype), *[self.signature] * 2)
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return self.kernel.warmup(*arguments, *self.constants, grid=(1,), **options)

    def load(self, device: Device) -> None:
        """Raises whatever keeps it from compiling or from fitting on the current device."""
        self._handles: tuple[object, ...] = ()
        self._run: Callable[..., None]
        self.digest = ""  # of the machine code
        if device.kind == "gpu":
            self._compiled = self.compile()  # held, since it unloads its code when collected
            self._run, self._handles = compat.load(self._compiled)
            self.digest = hashlib.sha256(self._compiled.asm["cubin"]).hexdigest()
        elif device.kind == "interpreter":
            self._run = self._interpret
        else:
            self._run = lambda *arguments: None

    def __call__(self, x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        self._run(x, y, z, stream, *self._handles, *arguments, *self.constants)

    @contextlib.contextmanager
    def guarded(self, guard: Guard) -> Iterator[None]:
        """Meanwhile, each call runs within the guard. Ordinary calls pay nothing for this."""

        def run_guarded(*arguments: Any) -> None:
            with guard(self):
                run(*arguments)

        run, self._run = self._run, run_guarded
        try:
            yield
        finally:
            self._run = run

    def _interpret(self, x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        tensors = _map(_tensor_at, self.signature, arguments)
        with compat.quick_interpreter(), numpy.errstate(all="ignore"):
            self.kernel[x, y, z](
                *tensors, *self.constants, num_warps=self.warps, num_stages=self.stages
            )


def compile_together(launches: Sequence[Launch], device: Device, guard: Guard) -> None:
    """Most of compiling runs outside Python, so threads shorten it. `load` raises any errors."""
    places = threading.Semaphore(resources.workers(_COMPILER_BYTES))

    def attempt(launch: Launch) -> None:
        with places, guard(launch), contextlib.suppress(Exception), torch.cuda.device(device.index):
            launch.compile()

    for launch in launches:
        compat.hash_source(launch.kernel)
    # Not an executor: those refuse work once the main thread has ended, as a server's may have.
    threads = [threading.Thread(target=attempt, args=(launch,)) for launch in launches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _map(pointer: Callable[[torch.dtype, Any], Any], signature: Any, values: Any) -> Any:
    """`values`, with `pointer` applied wherever the signature has one."""
    if isinstance(signature, tuple):
        return tuple(_map(pointer, *pair) for pair in zip(signature, values, strict=False))
    return pointer(signature, values) if isinstance(signature, torch.dtype) else values


def _tensor_at(dtype: torch.dtype, address: int) -> torch.Tensor:
    """The interpreter takes only a tensor's address and dtype, so one element will do."""
    if address % 16:
        raise ValueError("a kernel was given an address that is not 16-byte aligned")
    if not address:  # an empty buffer, which no kernel touches
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)
