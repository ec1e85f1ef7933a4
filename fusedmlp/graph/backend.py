"""The backends for Dynamo. All calls from this front end into dispatch are here."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from fusedmlp.compat import finds_chains
from fusedmlp.dispatch.reports import recorders
from fusedmlp.dispatch.site import Site
from fusedmlp.dispatch.tracing import emit_chain
from fusedmlp.graph import compat, survey
from fusedmlp.graph.rewriting import Runner, restore_checkpoints, rewrite
from fusedmlp.kernels.chain import Chain


@finds_chains
def fuse_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="fusedmlp")` finds.

    The graph then runs as ordinary PyTorch calls, without AOTAutograd, which would forbid a second
    backward pass. Each chain is dispatched when it is called, as a Sequential's is.
    """
    compat.leave_custom_functions_to_eager(module)
    compat.leave_inexact_numpy_to_eager(module)
    compat.notice_later_hooks()
    rewrite(module, _through_dispatch)
    restore_checkpoints(module)
    forward = compat.forward_of(module)

    def run(*inputs: Any) -> Any:
        if not recorders:
            return forward(*inputs)
        with survey.in_a_graph():
            return forward(*inputs)

    return run


def with_inductor() -> compat.Backend:
    """A backend that plans each chain while Inductor traces it. Each one has its own graphs."""

    @finds_chains
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compat.leave_inexact_numpy_to_eager(module)
        compat.notice_later_hooks()
        rewrite(module, _as_operators, settle=True)
        return compat.inductor(module, inputs)

    return backend


def _through_dispatch(chain: Chain) -> Runner:
    site = Site(chain)

    def fused_chain(x: Tensor, parameters: list[Tensor]) -> Tensor:
        return site.run(x, parameters)

    return fused_chain


def _as_operators(chain: Chain) -> Runner:
    def fused_chain(x: Tensor, parameters: list[Tensor]) -> Tensor:
        return emit_chain(chain, x, parameters)

    return fused_chain
