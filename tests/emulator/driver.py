"""A Triton driver whose GPU is the emulator. Everything before the launch is Triton's own."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tests.emulator import executor
from tests.emulator.allocations import LiveTensors
from tests.emulator.decoding import decode
from tests.emulator.errors import Unsupported
from tests.emulator.targets import TARGETS, Options

_FLOATS = {"fp32": "<f", "f32": "<f", "fp64": "<d", "fp16": "<e"}
_sources: dict[bytes, str] = {}  # PTX by machine code
_decoded = functools.lru_cache(32)(decode)  # more would slow every search for tensors


class Gpu:
    """`records` has one entry for each launch. `rewrite` may alter the PTX, to plant a fault."""

    def __init__(
        self, architecture: int, options: Options, rewrite: Callable[[str], str] | None
    ) -> None:
        self.architecture, self.target = architecture, TARGETS[architecture]
        self.options, self.rewrite = options, rewrite
        self.records: list[executor.Record] = []
        self.tensors = LiveTensors()
        self.utils, self.launcher_cls = self, _Launcher

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return 1000 + self.architecture  # Triton keeps one cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.target.shared_bytes, "multiprocessor_count": 1}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """No module, which Triton would unload through a driver that is gone by then."""
        return None, _sources[cubin], 0, 0, 1024


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._shared = tuple(source.signature.values()), metadata.shared
        if metadata.global_scratch_size or metadata.num_ctas != 1:
            raise Unsupported("global scratch memory, or clusters")

    def __call__(self, x: int, y: int, z: int, stream: int, ptx: str, *rest: Any) -> None:
        gpu = driver.active
        if not isinstance(gpu, Gpu):
            raise RuntimeError("this kernel was loaded in the emulator, and must run in it")
        _metadata, _launch_metadata, _enter_hook, _exit_hook, *arguments = rest
        typed = list(_flatten(self._signature, arguments))
        values = [_bits(kind, value) for kind, value in typed]
        pointers = [bits for bits, (kind, _) in zip(values, typed, strict=True) if kind[0] == "*"]
        spans = gpu.tensors.reachable(values, pointers)
        ptx = gpu.rewrite(ptx) if gpu.rewrite else ptx
        values += [0, 0]  # Triton's two scratch buffers
        gpu.records.append(
            executor.launch(
                _decoded(ptx), (x, y, z), values, spans, self._shared, gpu.target, gpu.options
            )
        )


def _flatten(signature: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(signature, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _bits(kind: str, value: Any) -> int:
    if kind.startswith("*"):
        return 0 if value is None else value if isinstance(value, int) else value.data_ptr()
    if kind in _FLOATS:
        return int.from_bytes(struct.pack(_FLOATS[kind], value), "little")
    if kind[0] not in "iu":
        raise Unsupported(f"an argument of type {kind}")
    return value.__index__()


@contextlib.contextmanager
def gpu(
    architecture: int, *, rewrite: Callable[[str], str] | None = None, **options: Any
) -> Iterator[Gpu]:
    """Within it, in every thread, `kernel[grid](...)` takes CPU tensors. See `Options`."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the emulator needs Triton's compiler: unset TRITON_INTERPRET")
    if architecture not in TARGETS:
        raise Unsupported(f"sm_{architecture}")

    def load(kernel: Any) -> None:
        if kernel.function is None:
            _sources[kernel.kernel] = kernel.asm["ptx"]
            original(kernel)

    stand_in = Gpu(architecture, Options(**options), rewrite)
    earlier, original = driver._active, CompiledKernel._init_handles
    driver.set_active(stand_in)
    CompiledKernel._init_handles = load
    try:
        yield stand_in
    finally:
        driver._active, CompiledKernel._init_handles = earlier, original
