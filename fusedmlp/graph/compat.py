"""The graph front end's uses of PyTorch's private names.

tests/graph/ runs them on the oldest and newest versions that are supported. Dynamo is imported
inside the functions, since that takes a second.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor

from fusedmlp.compat import backend_of, only_labels

# PyTorch tells the modules of these packages by their exact class.
FOUND_BY_CLASS = ("torch.ao.", "torch.jit.", "torch._dynamo.", "torch.nn.utils.")

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_C: Any = torch._C
BOUND_NAMESPACES = (_C._nn, _C._linalg, _C._special)


def is_ordinary(value: Any) -> bool:
    """A dense tensor, real or traced, with PyTorch's own operations, outside torch.func."""
    return (
        (type(value) is FakeTensor or only_labels(type(value)))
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


def leave_to_eager(module: fx.GraphModule) -> None:
    """What `compile` never traces, and `torch.compile` does with wrong results.

    It records an autograd.Function's backward without gradients, so a second derivative through it
    is wrong, and its NumPy gives `np.arange(n) / n` in float32. The frames that this one calls are
    still compiled.
    """
    from torch._dynamo.exc import SkipFrame

    def dtype(node: fx.Node) -> Any:
        return getattr(node.meta.get("example_value"), "dtype", None)

    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "__name__", "") == "autograd_function_apply":
            raise SkipFrame("fusedmlp runs a custom autograd.Function in eager")
        if numpy_operation(node) in ("truediv", "divide", "true_divide"):
            given = filter(None, map(dtype, node.all_input_nodes))
            if dtype(node) is torch.float32 and not any(each.is_floating_point for each in given):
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
