"""Running one chain under torch.compile, which traces this file.

Exports get the plain chain, so that they load without this package.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.dispatch import encoding, ops, planning
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.plans import make_plan
from fusedmlp.dispatch.reports import strict_error
from fusedmlp.dispatch.site import ORDINARY
from fusedmlp.execution.activations import apply
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import OPERANDS, Chain
from fusedmlp.trust.programs import ROW_BOUNDS


def wants_plain_chain() -> bool:
    return (
        compat.exporting()
        or not torch.compiler.is_dynamo_compiling()
        or compat.backend_finds_chains()
        or settings.now.name == "torch"
    )


def run_chain(chain: Chain, x: Any, parameters: Sequence[Tensor]) -> Any:
    """What `Site(chain).run(x, parameters)` is in eager code."""
    if wants_plain_chain():
        return Reference(chain.layers)(x, parameters)
    if compat.transformed() or not all(_is_ordinary(each) for each in [x, *parameters]):
        if settings.now.strict:
            raise strict_error("torch.func is active, or a tensor is no ordinary one")
        return Reference(chain.layers)(x, parameters)
    return emit_chain(chain, x, parameters)


def emit_chain(chain: Chain, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """The operators, and PyTorch's own for the rest. Tensors may be fake, and rows symbolic."""
    if not x.is_cuda and settings.now.cpu is None:
        return Reference(chain.layers)(x, parameters)

    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    def facts(tensor: Tensor, sizes: Sequence[int]) -> tuple[Any, ...]:
        shape = tuple([guard_scalar(size) for size in sizes])
        return shape, tensor.dtype, tensor.device, tensor.requires_grad

    roles = [role for layer in chain.layers for role in layer.shapes]
    fixed = [
        (each, each.shape[-1:] if role in OPERANDS else each.shape)
        for role, each in zip(roles, parameters, strict=True)
    ]
    rows = 1
    for size in x.shape[:-1]:
        rows *= size
    steps = _plan(
        encoding.flattened(chain),
        tuple([facts(x, x.shape[-1:])] + [facts(*each) for each in fixed]),
        guard_scalar(rows) if has_static_value(rows) else ROW_BOUNDS[-2] + 1,
        planning.autocast_dtype(x.device.type),
        torch.is_grad_enabled(),
    )
    for start, stop, first_slot, last_slot, description, dtype, ends_in_torch, reason in steps:
        own = list(parameters[first_slot:last_slot])
        if description:
            x = ops.forward(x.to(dtype), own, description)[0]
            x = apply(chain.layers[stop - 1].activation, x) if ends_in_torch else x
        elif settings.now.strict:
            raise strict_error(reason)
        else:
            x = Reference(chain.layers[start:stop])(x, own)
    return x


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) in ORDINARY and tensor.layout == torch.strided and not tensor.is_nested


@compat.constant_when_traced
def _plan(
    chain: Any, tensors: Any, rows: Any, autocast: Any, grad_mode: bool
) -> tuple[tuple[Any, ...], ...]:
    """Really runs while the graph is traced, so what the kernels do not take can be compiled."""
    x, *parameters = (planning.Facts(*each) for each in tensors)
    facts = planning.CallFacts(x, parameters, autocast, grad_mode)
    return tuple(
        (
            step.start,
            step.stop,
            step.slots.start,
            step.slots.stop,
            encoding.encode(step.program.call) if step.program else "",
            step.program.call.input_dtype if step.program else torch.float32,
            step.after.name != "identity",
            step.reason,
        )
        for step in make_plan(encoding.rebuilt(chain), facts, max(rows, 1))
    )
