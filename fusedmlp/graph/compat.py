"""The graph front end's uses of PyTorch's private names.

tests/graph/ runs them on the oldest and newest versions that are supported. Dynamo is imported
inside the functions, since that takes a second.
"""

import collections
import contextlib
import importlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor

from fusedmlp.compat import backend_of

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_C: Any = torch._C
BOUND_NAMESPACES = (_C._nn, _C._linalg, _C._special)
# Dynamo allows 8 for all instances of a class together. Row counts, grad mode, autocast and
# `training` each double what one model needs.
MOST_VARIANTS = 64


def is_ordinary(value: Any) -> bool:
    """A dense tensor, real or traced, that is no subclass and not inside torch.func."""
    return (
        type(value) in (FakeTensor, Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
        and _C._has_storage(value)
        and not _C._functorch.is_functorch_wrapped_tensor(value)
    )


def outside_torch_func() -> contextlib.AbstractContextManager[None]:
    return _C._DisableFuncTorch()


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def changes_shape_in_place(method: str) -> bool:
    packet = getattr(torch.ops.aten, method, None) if method.endswith("_") else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def checkpoints(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    """Each call of torch.utils.checkpoint, and the graph of its region."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            yield node, getattr(module, node.args[0].target)


def checkpoint_options(body: fx.GraphModule) -> dict[str, Any]:
    """Those that Dynamo took off the call."""
    context = body.meta.get("_checkpoint_context_fn")
    return {"context_fn": context} if context else {}


def leave_custom_functions_to_eager(module: fx.GraphModule) -> None:
    """Dynamo records an autograd.Function's backward without gradients, so a second derivative
    through it is silently wrong. The frames that this one calls are still compiled."""
    from torch._dynamo.exc import SkipFrame

    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "__name__", "") == "autograd_function_apply":
            raise SkipFrame("fusedmlp runs a custom autograd.Function in eager")


def leave_inexact_numpy_to_eager(module: fx.GraphModule) -> None:
    """Dynamo's NumPy gives `np.arange(n) / n` in float32, where NumPy has float64."""
    from torch._dynamo.exc import SkipFrame

    def dtype(node: fx.Node) -> Any:
        return getattr(node.meta.get("example_value"), "dtype", None)

    for node in module.graph.nodes:
        given = [each for each in map(dtype, node.all_input_nodes) if each]
        from_integers = not any(each.is_floating_point for each in given)
        divides = numpy_operation(node) in ("truediv", "divide", "true_divide")
        if divides and from_integers and dtype(node) is torch.float32:
            raise SkipFrame("fusedmlp leaves a division of integer arrays to NumPy")


def notice_later_hooks() -> None:
    """Dynamo would not look again whether a module that had no hooks has one now."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    context = torch._guards.TracingContext.try_get()
    for guard in list(context.guards_context.dynamo_guards) if context else ():
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def numpy_operation(node: fx.Node) -> str:
    """The name of a NumPy function or operator that Dynamo has turned into one on tensors."""
    wrapped = type(node.target).__name__ in ("numpy_to_tensor_wrapper", "numpy_operator_wrapper")
    return getattr(node.target, "__name__", "").removeprefix("wrapped_") if wrapped else ""


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's module writes its code on first use, and until then `forward` is a detour."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    _LazyGraphModule.force_recompile(module)
    return module.forward


def inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend("inductor")(module, list(inputs))


def load_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def traced(function: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    """As torch.compile, with Dynamo set up so that the function behaves as it does in eager."""
    context: Any = torch._dynamo.optimize(backend)
    if hasattr(context, "callback"):  # it has none if Dynamo is switched off
        context.callback = _careful(context.callback)
    return context(function)


def _careful(convert: Any) -> Any:
    """Dynamo calls this only for a frame that it has no graph for, so it costs a call nothing."""
    from torch._dynamo.exc import TorchRuntimeError
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    variants = collections.Counter[CodeType]()
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)

    def convert_carefully(frame: Any, *arguments: Any) -> Any:
        # Dynamo would swap an optimizer's step for another, and on a GPU change its settings.
        if frame.f_globals.get("__name__", "").startswith("torch.optim."):
            return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)
        variants[frame.f_code] += 1
        if variants[frame.f_code] <= MOST_VARIANTS:
            # A call that fails runs in eager, which raises the error that the user knows.
            with _like_eager(frame.f_code), contextlib.suppress(TorchRuntimeError):
                return convert(frame, *arguments)
        elif variants[frame.f_code] == MOST_VARIANTS + 1:
            warnings.warn(
                f"fusedmlp.compile has traced {frame.f_code.co_name} {MOST_VARIANTS} times, and "
                "runs further variants unfused. TORCH_LOGS=recompiles shows what keeps changing.",
                stacklevel=2,
            )
        return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)

    convert_carefully._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    return convert_carefully


@contextlib.contextmanager
def _like_eager(code: CodeType) -> Iterator[None]:
    """Dynamo's settings while it traces one frame."""
    from torch._dynamo import config, trace_rules
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    with (
        compile_lock,  # first, or two threads could undo each other's patches out of order
        config.patch(
            recompile_limit=2**30,
            accumulated_recompile_limit=2**30,
            allow_rnn=True,  # or a recurrent policy's whole forward is left to eager
            allow_unspec_int_on_nn_module=True,  # or a step counter makes each call a variant
            use_numpy_random_stream=True,  # or NumPy's numbers come from PyTorch's generator
            record_runtime_overhead=False,  # marks for the profiler, at 3 µs a call
        ),
        mock.patch.object(trace_rules, "check", partial(_skips, code, trace_rules.check)),
        mock.patch.object(AutogradFunctionVariable, "call_apply", _break_the_graph),
        mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True),
    ):
        yield


def _skips(first: CodeType, usual: Any, code: Any, *arguments: Any, **options: Any) -> bool:
    """Dynamo would not start at a Sequential, such as one under DDP or after a graph break."""
    starts_at_sequential = code is first is nn.Sequential.forward.__code__
    return not starts_at_sequential and usual(code, *arguments, **options)


def _break_the_graph(*_: Any, **__: Any) -> None:
    from torch._dynamo.exc import unimplemented

    unimplemented(
        gb_type="custom autograd.Function",
        context="",
        explanation="fusedmlp runs it in eager, where its second derivatives are right.",
        hints=[],
    )


@contextlib.contextmanager
def compiling_only_for(wanted: Callable[[Any], bool]) -> Iterator[None]:
    """Compiled functions run in eager, unless `wanted` accepts their backend."""
    from torch._dynamo import eval_frame

    switched_off = eval_frame._stance.stance == "force_eager"

    def filtered(callback: Any) -> Any:
        return None if switched_off or (callback and not wanted(backend_of(callback))) else callback

    # The stance is what keeps `fullgraph=True` from objecting that nothing was compiled.
    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(eval_frame, "_callback_from_stance", filtered),
    ):
        yield


def called_module(frame: FrameType) -> nn.Module | None:
    """The module, if this is the frame in which PyTorch calls one."""
    return frame.f_locals["self"] if frame.f_code is nn.Module._call_impl.__code__ else None
