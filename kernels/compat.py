"""Every use of a private name of PyTorch or Triton.

tests/kernels/test_compat.py runs them on the oldest and newest versions that are supported.
Triton is imported inside the functions, since macOS and Windows have none.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C
_triton_lock = threading.Lock()

# PyTorch: modules. A module's own attributes are read directly, as `layer.weight` is slow.


class AwareOfMoves(nn.Module):
    """Calls `moved` after .to(), .half(), .cuda() and their like."""

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self.moved()
        return self

    def moved(self) -> None:
        raise NotImplementedError


def children(module: nn.Module) -> list[Any]:
    """In order and with repeats, which `children()` hides."""
    return list(module._modules.values())


def weights_and_biases(linears: Sequence[nn.Module]) -> list[Any]:
    """Two entries per layer, with None for no bias. KeyError if either is no longer a parameter."""
    found = []
    for linear in linears:
        own = linear._parameters
        found.append(own["weight"])
        found.append(own["bias"])
    return found


def owns_weight_and_bias(linear: nn.Module) -> bool:
    return "weight" in linear._parameters and "bias" in linear._parameters


def customised(modules: Sequence[nn.Module]) -> bool:
    """Whether any of them has a hook, or a `forward` set on the instance."""
    for module in modules:
        own = module.__dict__
        if (
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or "forward" in own
        ):
            return True
    return False


def has_global_hooks() -> bool:
    return bool(
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


# PyTorch: who else is watching this call.


TRACED = "torch.jit or torch.fx is tracing"


def transformed() -> bool:
    """Under torch.func or forward-mode AD. torch.compile can trace this."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def exporting() -> bool:
    """On torch 2.11, torch.compiler.is_exporting() is also true under torch.compile."""
    return torch.compiler._is_exporting_flag


def observer() -> str | None:
    """What needs to see each operation of this call, if anything does."""
    if _C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode AD is active"
    # torch.fx traces by replacing the call of every module.
    if _C._is_tracing() or nn.Module.__call__ is not nn.Module._wrapped_call_impl:
        return TRACED
    for place in range(_C._len_torch_function_stack()):
        # torch.set_default_device is such a mode, and a harmless one.
        if type(_C._get_function_stack_at(place)) is not DeviceContext:
            return "a function mode is active"
    return None


def is_plain(tensor: Any) -> bool:
    """A dense tensor whose values are the bytes at its address."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and _C._has_storage(tensor)  # batched tensors have none
        and not torch._is_functional_tensor(tensor)
    )


def tensor_guard(x: Tensor, others: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast check that later tensors are like these, and are used in the same state.

    It compares class, dtype, device, sizes, strides, requires_grad and the dispatch keys, which
    include autocast and inference mode. `x` may change its strides and all sizes but the last.
    It keeps no tensor alive.
    """
    tensors = [x, *others]
    sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
    strides: list[list[int | None]] = [list(tensor.stride()) for tensor in tensors]
    sizes[0][:-1] = [None] * (x.dim() - 1)
    strides[0] = [None] * x.dim()
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    return guards.check


def dynamo_is_loaded() -> bool:
    """If not, nothing is compiled, and the second that it takes to import can be saved."""
    return "torch._dynamo" in sys.modules


_disabled = functools.cache(torch.compiler.disable)


def hidden_from_dynamo(function: Function) -> Function:
    """Compiled autograd would otherwise trace into a launcher."""
    return _disabled(function) if dynamo_is_loaded() else function


def constant_when_traced(function: Function) -> Function:
    """torch.compiler.assume_constant_result, which would spend a second importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
# torch.backends.cuda.matmul.fp32_precision without its microsecond. It follows all three ways
# of allowing TF32, while the older getters raise once the newest way has been used.
matmul_precision: Callable[[], str] = functools.partial(
    _C._get_fp32_precision_getter, "cuda", "matmul"
)
# Builds without CUDA lack these two, and never call them.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)


# Triton.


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
    device function. For this package's functions that changes nothing and takes most of the time.
    Much of the rest goes to overflow checks whose results nothing reads.
    """
    from triton.runtime import interpreter

    with _triton_lock:
        prepare, prepared = interpreter._patch_lang, list[object]()

        def prepare_once(function: Any) -> Any:
            if prepared and function.__module__.startswith("fusedmlp."):
                return None
            prepared.append(function)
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


@contextlib.contextmanager
def quick_cache_key() -> Iterator[None]:
    """Identify Triton's build by its library's size and date, in keys of Triton's cache.

    Triton would hash the whole library in each process, which takes two seconds on some CPUs.
    """
    import triton
    from triton._C import libtriton
    from triton.runtime import cache

    library = os.stat(libtriton.__file__)
    with _triton_lock:
        thorough = cache.triton_key
        cache.triton_key = lambda: f"{triton.__version__}-{library.st_size}-{library.st_mtime_ns}"
        try:
            yield
        finally:
            cache.triton_key = thorough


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
