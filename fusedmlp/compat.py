"""PyTorch's private names. Triton's are in kernels/compat.py.

tests/test_compat.py runs them on the oldest and newest versions that are supported.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable[..., Any])
Step = TypeVar("Step", bound=type[torch.autograd.Function])
_C: Any = torch._C
LIBRARY: str = _C.__file__  # it leads to every library that PyTorch is linked with

# Modules. A module's own attributes are read directly, as `layer.weight` is slow.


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


def is_parameter(module: nn.Module, name: str) -> bool:
    """None counts, as for a Linear without a bias."""
    return name in module._parameters


class Watch:
    """`customised` and the parameters in one pass, as each call of a chain asks for both."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = [(module, type(module), self._holds(module)) for module in modules]

    @staticmethod
    def _holds(module: nn.Module) -> Any:
        """True for the usual weight and bias. Otherwise, which of the two are None."""
        held = module._parameters
        absent = [(name, held[name] is None) for name in ("weight", "bias") if name in held]
        return absent == [("weight", False), ("bias", False)] or absent

    def parameters(self) -> list[Any] | None:
        """The weights and biases. None if a module has been customised, or one has come or gone."""
        found: list[Any] = []
        try:
            for module, kind, holds in self._modules:
                own = module.__dict__
                if (
                    type(module) is not kind
                    or own["_forward_hooks"]
                    or own["_forward_pre_hooks"]
                    or own["_backward_hooks"]
                    or own["_backward_pre_hooks"]
                    or "forward" in own
                ):
                    return None
                if holds is True:
                    held = own["_parameters"]
                    weight, bias = held["weight"], held["bias"]
                    if weight is None or bias is None:
                        return None
                    found.append(weight)
                    found.append(bias)
                elif holds:
                    for name, absent in holds:
                        if (own["_parameters"][name] is None) is not absent:
                            return None
                        if not absent:
                            found.append(own["_parameters"][name])
        except KeyError:
            return None
        return found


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


# Who else is watching this call.


TRACED = "torch.jit or torch.fx is tracing"
# Function modes that need not see each operation. This one is torch.set_default_device.
HARMLESS_MODES: set[type] = {DeviceContext}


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
    if modes := _C._len_torch_function_stack():
        for place in range(modes):
            if type(_C._get_function_stack_at(place)) not in HARMLESS_MODES:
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


_OPERATORS = {
    name for name, each in vars(_C.TensorBase).items() if name[:2] == "__" and callable(each)
}
_OPERATORS |= {"__rsub__", "__rtruediv__", "__pow__", "__rpow__", "__neg__", "__rmatmul__"}
_OPERATORS -= {"__new__", "__getitem__"}


def only_labels(kind: Any) -> bool:
    """A subclass of Tensor whose operations are PyTorch's own, apart from the class they return."""
    if not issubclass(kind, Tensor):
        return False
    own = {name for each in kind.__mro__[: kind.__mro__.index(Tensor)] for name in vars(each)}
    if kind.__torch_function__ is _C._disabled_torch_function_impl:
        own.discard("__torch_function__")
    return own.isdisjoint({"__torch_function__", "__torch_dispatch__", *_OPERATORS})


def under_labels(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For such a subclass. The result has the class that PyTorch's operations would give it."""
    y = run(x.as_subclass(Tensor))
    keeps_class = type(x).__torch_function__ is not _C._disabled_torch_function_impl
    return y.as_subclass(type(x)) if keeps_class and _C._is_torch_function_enabled() else y


def has_hooks(tensor: Tensor) -> bool:
    """Whether a hook waits for the gradient of this leaf, or of one that it was computed from."""
    if tensor.grad_fn is None:
        return bool(tensor._backward_hooks)
    seen: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return any(node.variable._backward_hooks for node in seen if hasattr(node, "variable"))


def tensor_guard(inputs: Sequence[Tensor], others: Sequence[Tensor] = ()) -> Callable[..., bool]:
    """A fast check that later tensors are like these, and are used in the same state.

    It compares class, dtype, device, sizes, strides, requires_grad and the dispatch keys, which
    include autocast and inference mode. `inputs` may change their strides and all sizes but the
    last. It keeps no tensor alive. Give it no nested tensor: that aborts the process.
    """
    tensors = [*inputs, *others]
    sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
    strides: list[list[int | None]] = [list(tensor.stride()) for tensor in tensors]
    for at, each in enumerate(inputs):
        sizes[at][:-1], strides[at] = [None] * (each.dim() - 1), [None] * each.dim()
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    return guards.check


def will_run(node: Any) -> bool:
    """Whether the backward pass under way needs this node, which must be no leaf's.

    A node that is called directly has no pass under way.
    """
    return backward_pass() < 0 or _C._will_engine_execute_node(node)


backward_pass: Callable[[], int] = _C._current_graph_task_id  # the one under way, or −1


def in_compiled_autograd() -> bool:
    """Its graph sums a tensor's gradients with `torch.add`, so none of several may be None."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def saving_through_hooks() -> bool:
    """As under activation checkpointing."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def dynamo_is_loaded() -> bool:
    """If not, nothing is compiled, and the second that it takes to import can be saved."""
    return "torch._dynamo" in sys.modules


_disabled = functools.cache(torch.compiler.disable)


def hidden_from_dynamo(function: Function) -> Function:
    """Compiled autograd would otherwise trace into a launcher."""
    return _disabled(function) if dynamo_is_loaded() else function


def direct(kind: Step) -> Step:
    """Takes PyTorch's Python wrappers off a Function that is never applied under torch.func.

    Its `backward` is hidden from Dynamo too, and again without a wrapper.
    """
    frames, own = _C._dynamo.eval_frame, cast(Any, kind)
    own.apply = vars(_C._FunctionBase)["apply"].__get__(None, kind)
    own._backward_cls.apply = own.backward
    own.backward._torchdynamo_disable = True
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(own.backward.__code__, frames._FrameExecStrategy(skip, skip))
    return kind


def constant_when_traced(function: Function) -> Function:
    """torch.compiler.assume_constant_result, which would spend a second importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def finds_chains(backend: Function) -> Function:
    """Marks a backend for torch.compile that wants to see each Linear, and fuses them itself."""
    backend.finds_chains = True  # type: ignore[attr-defined]
    return backend


def backend_of(callback: Any) -> Any:
    """The backend inside the wrappers that Dynamo and torch.compile put around it."""
    from torch._dynamo.eval_frame import innermost_backend

    backend = innermost_backend(callback)
    return getattr(backend, "compiler_fn", backend)


@constant_when_traced
def backend_finds_chains() -> bool:
    """While Dynamo traces. It needs no guard, as each backend has graphs of its own."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = backend_of(InstructionTranslator.current_tx().output.compiler_fn)
    return hasattr(backend, "finds_chains")


assert_in_graph: Callable[[Any, str], None] = torch._assert
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
# torch.backends.cuda.matmul.fp32_precision without its microsecond. It follows all three ways
# of allowing TF32, while the older getters raise once the newest way has been used.
matmul_precision: Callable[[], str] = functools.partial(
    _C._get_fp32_precision_getter, "cuda", "matmul"
)


def autocast_widens(operator: str, device_type: str) -> bool:
    """Whether autocast computes a norm or an activation in fp32. Versions of torch differ."""
    key = "AutocastCUDA" if device_type == "cuda" else "AutocastCPU"
    return _C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key)


def uses_tf32(device: torch.device | None = None) -> bool:
    """Whether fp32 products may be rounded to TF32: PyTorch's on `device`, or else the kernels'."""
    return (device is None or device.type == "cuda") and matmul_precision() == "tf32"


_CUDA_MEMORY_ALLOCATION = 2  # in cudaError_t
# The CPU allocator, cuBLAS, cuDNN and Triton's driver raise a RuntimeError with only a text.
_NO_MEMORY = re.compile("DefaultCPUAllocator: |_ALLOC_FAILED|out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_MEMORY_ALLOCATION
    untyped = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return untyped or isinstance(error, MemoryError | torch.OutOfMemoryError)
