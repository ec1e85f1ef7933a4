"""The backends for Dynamo. All calls from this front end into dispatch are here."""

import contextlib
import itertools
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedmlp.compat import finds_chains, transformed
from fusedmlp.dispatch.reports import graph_watchers, recorders
from fusedmlp.dispatch.site import Site
from fusedmlp.dispatch.tracing import emit_chain
from fusedmlp.execution.reference import Reference
from fusedmlp.graph import compat
from fusedmlp.graph.nodes import value
from fusedmlp.graph.rewriting import Runner, restore_checkpoints, rewrite
from fusedmlp.kernels.chain import Chain


@finds_chains
def fuse_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="fusedmlp")` finds.

    The graph then runs as ordinary PyTorch calls, without AOTAutograd, which would forbid a second
    backward pass. Each chain is dispatched when it is called, as a Sequential's is.
    """
    compat.leave_to_eager(module)
    compat.notice_later_hooks()
    rewrite(module, inputs, _through_dispatch)
    restore_checkpoints(module)
    forward, grad_mode = compat.forward_of(module), torch.is_grad_enabled()

    def run(*inputs: Any) -> Any:
        try:
            if not recorders:
                return forward(*inputs)
            with graph_watchers.get(threading.get_ident()) or contextlib.nullcontext():
                return forward(*inputs)
        except BaseException as error:
            _leave_blocks(error)
            torch.set_grad_enabled(grad_mode)
            raise

    return run


def _leave_blocks(error: BaseException) -> None:
    """In a graph, a `with` is two calls, and its variable is cleared at the second."""
    for frame, _ in itertools.islice(traceback.walk_tb(error.__traceback__), 1, 2):
        for each in reversed(list(frame.f_locals.values())):
            if isinstance(each, torch.autocast | torch.inference_mode):
                each.__exit__(None, None, None)


@finds_chains
def fuse_plain_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """For `compile`. Dynamo keeps graphs by backend, and torch.compile's need not be plain."""
    return fuse_graph(module, inputs)


@finds_chains
def fuse_mapped_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """For a module that is called under vmap."""
    return fuse_graph(module, inputs)


def with_inductor() -> compat.Backend:
    """A backend that plans each chain while Inductor traces it. Each one has its own graphs."""

    @finds_chains
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not _results_learn_alike(module.graph):
            return fuse_graph(module, inputs)
        compat.leave_to_eager(module)
        compat.notice_later_hooks()
        rewrite(module, inputs, _as_operators, settle=True)
        return compat.inductor(module, inputs)

    return backend


def _results_learn_alike(graph: fx.Graph) -> bool:
    """Whether all results with a gradient come from the same inputs with one.

    Inductor's graph is one step for autograd. It hands zeros to the parameters of a result that no
    loss reads, and momentum or weight decay would then move them.
    """
    sources: dict[fx.Node, frozenset[fx.Node]] = {}
    for node in graph.nodes:
        learns = getattr(value(node), "requires_grad", isinstance(value(node), tuple | list))
        own = [node] if node.op == "placeholder" else []
        found = frozenset(own).union(*(sources[each] for each in node.all_input_nodes))
        sources[node] = found if learns else frozenset()
    return len({sources[each] for each in graph.output_node().all_input_nodes} - {frozenset()}) < 2


def _through_dispatch(chain: Chain) -> Runner:
    site = Site(chain)

    def fused_chain(x: Tensor, parameters: list[Tensor]) -> Tensor:
        return site.run(x, parameters)

    return fused_chain


def _as_operators(chain: Chain) -> Runner:
    def fused_chain(x: Tensor, parameters: list[Tensor]) -> Tensor:
        if transformed():  # the operators have no rule for vmap
            return Reference(chain.layers)(x, parameters)
        return emit_chain(chain, x, parameters)

    return fused_chain
