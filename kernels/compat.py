"""Triton's private names, and those of PyTorch's that launching and timing need.

tests/kernels/test_compat.py runs them on the oldest and newest versions that are supported.
Triton is imported inside the functions, since macOS and Windows have none.
"""

import contextlib
import dataclasses
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_triton_lock = threading.Lock()

# Builds without CUDA lack these two, and never call them.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
spin: Callable[[int], None] = torch.cuda._sleep  # keeps the stream busy for so many clock cycles

# Inductor's generated code uses these, which pass the dispatcher by.
_inductor = _C._dynamo.guards
# (tensor, sizes, strides, offset). Unlike a view, the result has a version counter of its own.
part_of: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor]
part_of = _inductor._reinterpret_tensor


def empty(
    like: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """`new_empty_strided`, usually in under half of the time."""
    if not _C._len_torch_function_stack():
        if like.is_cpu:
            return _inductor._empty_strided_cpu(sizes, strides, dtype)
        if like.is_cuda and like.get_device() == current_device():
            return _inductor._empty_strided_cuda(sizes, strides, dtype)
    return like.new_empty_strided(sizes, strides, dtype=dtype)


def empty_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor with `width` values for each of the `rows` of `like`."""
    if like.dim() == 2:
        return empty(like, (rows, width), (width, 1), dtype)
    return like.new_empty((*like.shape[:-1], width), dtype=dtype)


def interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def interpreter_arithmetic() -> object:
    """Changes when the interpreter's products or casts are patched, as tests do for bf16."""
    from triton.runtime.interpreter import InterpreterBuilder

    return InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """For one launch, and one thread at a time, as the interpreter keeps its state in globals.

    The interpreter prepares triton.language for a launch, and then again for every call of a
    device function. That takes most of the time, and once is enough for this package and for each
    of Triton's modules. Much of the rest goes to overflow checks whose results nothing reads.
    """
    from triton.runtime import interpreter

    with _triton_lock:
        prepare, prepared = interpreter._patch_lang, set[str]()

        def prepare_once(function: Any) -> Any:
            name = function.__module__
            if (owner := "fusedmlp" if name.startswith("fusedmlp.") else name) in prepared:
                return None
            prepared.add(owner)
            return prepare(function)

        builder, options = interpreter.interpreter_builder, interpreter.interpreter_builder.options
        interpreter._patch_lang = prepare_once
        builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)
        try:
            yield
        finally:
            interpreter._patch_lang, builder.options = prepare, options


def aligned_pointer(dtype: torch.dtype) -> object:
    """Stands for a 16-byte aligned tensor when a kernel is compiled."""
    from triton.runtime.jit import MockTensor

    return MockTensor(dtype)


def hash_source(kernel: Any) -> str:
    """Triton does this once, at first need, and keeps a wrong hash if it is interrupted."""
    from triton.runtime.cache import triton_key

    return str(triton_key() + kernel.cache_key)


def cache_folder(key: str) -> Any:
    """One of Triton's, with `get_file` and `put`."""
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(key)


def load(compiled: Any) -> tuple[Callable[..., None], tuple[object, ...]]:
    """Load onto the current device. Launch with `run(x, y, z, stream, *handles, *arguments)`.

    Pointers may then be plain addresses, and each constexpr needs a placeholder.
    """
    compiled._init_handles()
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def use_writable_cache() -> None:
    """Triton cannot compile without a folder to write to, and a home may be read-only."""
    import triton

    folder = Path(triton.knobs.cache.dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        triton.knobs.cache.dir = _private_folder().name


def pin_tools() -> None:
    """Inductor would switch the process to its own cache and ptxas, where none are named."""
    import triton

    use_writable_cache()
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    os.environ.setdefault("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas.path)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fusedmlp-")


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[None]:
    """Let `kernel.warmup` build for a GPU that is not here."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    class Absent:
        def get_current_target(self) -> GPUTarget:
            return GPUTarget("cuda", architecture, 32)

        def get_current_device(self) -> int:
            return -architecture  # Triton keeps one cache for each device

        def get_current_stream(self, device: int) -> int:
            return 0

    earlier = driver._active
    driver.set_active(Absent())
    try:
        yield
    finally:
        driver._active = earlier


def cuobjdump() -> tuple[str, dict[str, str]]:
    """The copy in Triton's wheel, and an environment in which it finds nvdisasm."""
    import triton

    tool = triton.knobs.nvidia.cuobjdump.path
    search = os.path.dirname(tool) + os.pathsep + os.environ.get("PATH", "")
    return tool, {**os.environ, "PATH": search}
