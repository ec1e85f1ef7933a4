"""The kernels as registered operators, for torch.compile alone: a call costs tens of microseconds.

They are opaque, since `triton_op` loses tuples of tensors. They keep no allocation, since a
CUDA graph's memory pool must account for every one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.dispatch.backend import State, settings
from fusedmlp.dispatch.encoding import decode
from fusedmlp.dispatch.plans import programs_for
from fusedmlp.errors import Refusal
from fusedmlp.execution import autograd
from fusedmlp.kernels.planning.buffers import training_layout
from fusedmlp.kernels.planning.devices import INTERPRETER
from fusedmlp.trust.auditing import Auditor, auditor_of
from fusedmlp.trust.programs import Policy, Programs, row_class

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_MOST_REMEMBERED = 1024


class _Choice(NamedTuple):
    programs: Programs
    program: "Program"
    auditor: Auditor | None


remembered: dict[tuple[Any, ...], _Choice] = {}


def _choice(description: str, x: Tensor, *, full_range: bool = False) -> _Choice:
    rows, state, tf32 = x.numel() // x.shape[-1], settings.now, compat.uses_tf32()
    deterministic = torch.are_deterministic_algorithms_enabled()
    key = description, x.device, row_class(rows), state, tf32, deterministic, full_range
    if (known := remembered.get(key)) and not known.programs.capturing():
        return known

    # The graph is committed to the kernels, whatever the backend has become or a race finds.
    call = decode(description)
    call = replace(call, tf32=tf32 and call.dtype == torch.float32)
    if full_range or call.full_range or state.plain_fp32:
        call = call.in_full_range()
    programs = programs_for(x.device, State("triton", cpu=state.cpu or INTERPRETER))
    if isinstance(programs, Refusal):
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {programs}")
    no_race = Policy(pinned=state.pinned)
    found = programs.get(call, rows, state.policy if x.is_cuda else no_race)
    lasting = not programs.capturing()
    if isinstance(found, Refusal):
        lasting, found = lasting and found.lasting, programs.get(call, rows, no_race)
    if isinstance(found, Refusal):
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {found}")
    choice = _Choice(programs, found, known.auditor if known else auditor_of(found, programs))
    if lasting:
        if len(remembered) >= _MOST_REMEMBERED:
            remembered.clear()
        remembered[key] = choice
    return choice


def _forward_results(
    x: Tensor, parameters: Sequence[Tensor], description: str
) -> tuple[Tensor, Tensor]:
    call = decode(description)
    y = x.new_empty((*x.shape[:-1], call.chain.sizes[-1]), dtype=call.output_dtype)
    columns = training_layout(call.generic).saved_columns if call.training else 0
    return y, y.new_empty(y.numel() // call.chain.sizes[-1] * columns, dtype=call.dtype)


def _backward_results(
    x: Tensor, parameters: Sequence[Tensor], saved: Tensor, dy: Tensor, description: str
) -> tuple[Tensor, Tensor]:
    call = decode(description)
    layout = training_layout(call.generic)
    size = sum(size for _, size in layout.gradients)
    dx = x.new_empty(x.shape if call.input_gradient else 0)
    if layout.operands:
        dx = x.new_empty(x.numel() // x.shape[-1] * layout.scratch_columns + x.numel())
    return dx, x.new_zeros(size, dtype=call.parameter_dtype)


@torch.library.custom_op("fusedmlp::forward", mutates_args=())
def forward(x: Tensor, parameters: Sequence[Tensor], description: str) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _forward_results(x, parameters, description)
    _, program, auditor = _choice(description, x)
    if auditor and auditor.objection(x, parameters):
        program = _choice(description, x, full_range=True).program
    return program.forward(x, parameters, remember=False)


@torch.library.custom_op("fusedmlp::backward", mutates_args=())
def backward(
    x: Tensor, parameters: Sequence[Tensor], saved: Tensor, dy: Tensor, description: str
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _backward_results(x, parameters, saved, dy, description)
    _, program, auditor = _choice(description, x)
    if auditor and auditor.last_objection(parameters):
        program = _choice(description, x, full_range=True).program
    dx, flat = program.backward(x, parameters, saved, dy, remember=False)
    return x.new_empty(0) if dx is None else dx, flat


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, parameters, ctx.description = inputs
    ctx.save_for_backward(output[1], x, *parameters)
    ctx.asked = [each.requires_grad for each in (x, *parameters)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    call, tensors = decode(ctx.description), ctx.saved_tensors
    if dy is None:
        return None, [None] * len(call.wanted), None
    # A graph may be differentiated for more than it was traced for, as the body of a scan is.
    planned = (call.input_gradient, *call.wanted)
    unplanned = any(asked > was for asked, was in zip(ctx.asked, planned, strict=True))
    # The other two need a compiler backend that leaves autograd to run eagerly.
    if unplanned or torch.is_grad_enabled() or (type(dy) is Tensor and not compat.is_plain(dy)):
        asked = (ctx.asked[0], False, *ctx.asked[1:])
        dx, _upstream, *rest = autograd.through_torch(call, (tensors[1], dy), tensors[2:], asked)
    else:
        dx, *rest = autograd.through_kernels(
            call, lambda *given: backward(*given, ctx.description), tensors, dy
        )
    return dx, rest, None


forward.register_fake(_forward_results)
backward.register_fake(_backward_results)
forward.register_autograd(_differentiate, setup_context=_keep)
