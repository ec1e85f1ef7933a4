"""A plan: the pieces of a chain, each with the program that runs it or the reason for none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.dispatch import cutting, planning
from fusedmlp.dispatch.backend import State, settings
from fusedmlp.dispatch.reports import listening
from fusedmlp.errors import Refusal
from fusedmlp.execution.orders import Orders
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import IDENTITY, Activation, Call, Chain
from fusedmlp.kernels.planning import devices
from fusedmlp.trust.auditing import Auditor, auditor_of
from fusedmlp.trust.programs import Policy, Programs, programs_on

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program


@dataclass(frozen=True, slots=True)
class Step:
    """Layers `start` to `stop`, for `program` or, without one, for `reference`."""

    start: int
    stop: int
    slots: slice  # of the chain's parameters
    reference: Reference
    program: "Program | None"
    reason: str
    lasting: bool  # whether the same call will get the same answer
    after: Activation  # an output activation that the program leaves to PyTorch
    orders: Orders | None = None  # with a program for training
    # After a race, which has another winner for graphs. Outside a capture it gives None.
    if_captured: Callable[[], "Step | None"] | None = None
    # Where fp32 is scaled into fp16: who judges each call, and the step for those that fail.
    auditor: Auditor | None = None
    in_full_range: Callable[[], "Step"] | None = None

    def audited(self, x: Tensor, parameters: Sequence[Tensor]) -> "Step":
        """The step for these values."""
        assert self.auditor and self.in_full_range
        if not (objection := self.auditor.objection(x, parameters)):
            return self
        step = self.in_full_range()
        if listening():
            return replace(step, reason=f"{step.reason}; in plain fp32, since {objection}")
        return step

    def as_it_stands(self) -> "Step":
        """With what its backward passes have shown so far."""
        assert self.orders
        # Checkpointing runs a forward pass twice, and both times must take the same path.
        if self.orders.given_up and not compat.saving_through_hooks():
            return replace(self, program=None, reason=self.orders.given_up, orders=None)
        return replace(self, reason="; ".join([self.reason, *self.orders.summary()]))

    @property
    def tiles(self) -> str:
        own = [str(self.program.configuration)] if self.program else []
        return "; ".join(own + (self.orders.tiles() if self.orders else []))

    @property
    def path(self) -> str:
        if self.program is None:
            return "torch"
        return "interpreter" if self.program.device.kind == "interpreter" else "triton"


def programs_for(place: torch.device, state: State) -> Programs | Refusal:
    """The kernels for tensors at `place`, or why there are none."""
    if state.name == "torch":
        return Refusal("the backend is 'torch'")
    if place.type == "cuda":
        programs = programs_on(devices.gpu(place.index))
    elif place.type == "cpu" and state.cpu:
        programs = programs_on(state.cpu)
    else:
        return Refusal(f"the input is on the {place.type} device, and the kernels need CUDA")
    return programs.obstacle or programs


def make_plan(chain: Chain, facts: planning.CallFacts, rows: int) -> list[Step]:
    """May compile, check and race."""
    state, call = settings.now, planning.describe(chain, facts)
    if isinstance(call, Refusal):
        return all_torch(chain, call)
    programs = programs_for(facts.x.device, state)
    if isinstance(programs, Refusal):
        return all_torch(chain, programs)
    call = call.in_full_range() if state.plain_fp32 else call
    pieces = cutting.cut(call, autocast=bool(facts.autocast), for_speed=state.name == "auto")
    return [_step(chain, piece, programs, rows, state) for piece in pieces]


def _step(chain: Chain, piece: cutting.Piece, programs: Programs, rows: int, state: State) -> Step:
    part, lasting = piece.call, not programs.capturing()
    layers, orders = _layers(chain, piece.start, piece.stop), None
    if isinstance(part, Refusal):
        return Step(*layers, None, part.reason, lasting and part.lasting, IDENTITY)

    def if_captured() -> Step | None:
        if not programs.capturing() or (orders and orders.given_up):
            return None
        return _step(chain, piece, programs, rows, state)

    found = programs.get(part, rows, state.policy)
    again = if_captured if lasting and programs.races(state.policy) else None
    if isinstance(found, Refusal):
        return Step(*layers, None, found.reason, lasting and found.lasting, IDENTITY, None, again)
    reason, auditor = programs.standing(found, rows), auditor_of(found, programs)
    if found.call.training:
        # Other backward passes have programs of their own, which only an audited step may scale.
        call = found.call if auditor else found.call.in_full_range()
        orders = _orders(call, programs, rows, state)
    plain: dict[bool, Step] = {}

    def in_full_range() -> Step:
        # A checkpoint's two passes may lie on either side of the switch, and must save the same.
        racing = state.racing and not compat.saving_through_hooks()
        step = plain.get(racing)
        if step is None or not step.lasting:
            wider = replace(piece, call=part.in_full_range())
            unpinned = state._replace(racing=racing, pinned=None)
            step = plain[racing] = _step(chain, wider, programs, rows, unpinned)
        return step

    return Step(*layers, found, reason, lasting, piece.after, orders, again, auditor, in_full_range)


def _orders(call: Call, programs: Programs, rows: int, state: State) -> Orders:
    def find(variant: Call) -> "Program | Refusal":
        # Only a whole step can be raced, and the forward pass of this one has run already.
        return programs.get(variant, rows, Policy(state.policy.racing and variant.order > 0))

    return Orders(call, find, for_speed=state.name == "auto")


def all_torch(chain: Chain, refusal: Refusal) -> list[Step]:
    layers = _layers(chain, 0, len(chain.layers))
    return [Step(*layers, None, refusal.reason, refusal.lasting, IDENTITY)]


def _layers(chain: Chain, start: int, stop: int) -> tuple[int, int, slice, Reference]:
    return start, stop, chain.span(start, stop), Reference(chain.layers[start:stop])
