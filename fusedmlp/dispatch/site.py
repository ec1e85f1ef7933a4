"""Running one chain in eager code: plan it once, then check on each call that the plan applies."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch import ensembles, planning
from fusedmlp.dispatch.backend import State, settings
from fusedmlp.dispatch.plans import Step, all_torch, make_plan, programs_for
from fusedmlp.dispatch.reports import is_traced, listening_here, note, note_launching, recorders
from fusedmlp.errors import Refusal
from fusedmlp.execution import blocked
from fusedmlp.execution.activations import apply
from fusedmlp.execution.derivatives import differentiable
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import IDENTITY, Chain
from fusedmlp.trust.auditing import Auditor
from fusedmlp.trust.programs import ROW_BOUNDS, row_class

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

ORDINARY = (Tensor, nn.Parameter)
_MOST_ROUTES = 32
_NO_ROWS = Refusal("there are no rows")
_address = Tensor.data_ptr
_is_nested = operator.attrgetter("is_nested")
_deterministic = torch.are_deterministic_algorithms_enabled


@dataclass(frozen=True, slots=True)
class _Route:
    """A plan, and the calls that it is for."""

    conditions: tuple[Any, ...]
    guard: Callable[..., bool]
    least: int  # elements of the input
    most: int
    plan: list[Step]
    direct: "Program | None"  # set if one inference launch is all there is to do
    auditor: Auditor | None  # of that launch


class Site:
    """One place in a program where a chain is called.

    Parameters come in the order of `chain.parameters`. The chain's sizes are not read: the
    weights have the say, and may change from call to call.
    """

    def __init__(self, chain: Chain, *, frozen: bool = False) -> None:
        self.chain, self._reference = chain, Reference(chain.layers)
        self._frozen = frozen  # the parameters never change, so they are not looked at again
        self._addresses: tuple[int, ...] = ()  # of parameters that were seen not to be nested
        self._routes: list[_Route] = []
        self._stacked: Site | None = None  # for calls under vmap

    def run(self, x: Any, parameters: Sequence[Tensor]) -> Tensor:
        """For any input, in any state but under torch.compile, which tracing.py serves."""
        if not (reason := compat.observer()):
            if type(x) in ORDINARY:
                return self(x, parameters)
            if compat.only_labels(type(x)):
                return compat.under_labels(lambda plain: self(plain, parameters), x)
            reason = "the input is no ordinary tensor"
        elif ensembles.is_mapped(x, parameters[0]) and not self.chain.members:
            self._stacked = self._stacked or Site(ensembles.stacked(self.chain))
            if (y := ensembles.run_mapped(self._stacked, self.chain, x, parameters)) is not None:
                return y
        note(self._reference.weights(parameters), "torch", reason, excused=is_traced(x))
        return self._reference(x, parameters)

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """`x` is ORDINARY, and nothing observes the call. Every line here costs latency."""
        state = settings.now
        if not (x.is_cuda or state.cpu):
            return self._without_kernels(x, parameters, state)
        conditions = (
            state,
            torch.is_grad_enabled(),
            compat.matmul_precision(),
            compat.any_autocast() and planning.autocast_dtype("cuda" if x.is_cuda else "cpu"),
            _deterministic(),
        )
        # A nested tensor would make the guard abort the process.
        elements, routes = x.numel(), () if x.is_nested else self._routes
        watched, addresses = () if self._frozen else parameters, self._addresses
        try:
            if watched and addresses != (addresses := tuple(map(_address, watched))):
                if any(map(_is_nested, watched)):
                    routes = ()
                else:
                    self._addresses = addresses
        except (TypeError, RuntimeError):  # no tensor, or one without memory of its own
            routes = ()
        for route in routes:
            if (
                route.least <= elements <= route.most
                and route.conditions == conditions
                and route.guard(x, *watched)
            ):
                break
        else:
            return _follow(self._plan(x, parameters, conditions), x, parameters)
        auditor = route.auditor
        if (
            route.direct
            and not recorders
            and (not auditor or auditor.lets_pass(addresses[auditor.slot]))
        ):
            y = route.direct.infer(x, addresses)
            if y is not None:
                return y
        return _follow(route.plan, x, parameters)

    def _without_kernels(self, x: Tensor, parameters: Sequence[Tensor], state: State) -> Tensor:
        reference, many = self._reference, blocked.LEAST_ROWS
        if (
            x.numel() >= many
            and state.name == "auto"
            and not x.is_nested
            and x.numel() >= many * x.shape[-1]
            and (rows := blocked.block_rows(reference, x, parameters))
        ):
            reason = f"blocks of {rows:,} rows stay in the CPU's cache"
            note(reference.weights(parameters), "cpu-blocked", reason)
            if not listening_here():  # `explain` would write down hundreds of blocks, all alike
                return blocked.run_blocked(reference, x, parameters, rows)
        elif recorders:
            note(reference.weights(parameters), "torch", str(programs_for(x.device, state)))
        return reference(x, parameters, in_place=not torch.is_grad_enabled())

    def _plan(
        self, x: Tensor, parameters: Sequence[Tensor], conditions: tuple[Any, ...]
    ) -> list[Step]:
        if not all(map(compat.is_plain, [x, *parameters])):
            return all_torch(self.chain, Refusal("the input or a parameter is no ordinary tensor"))
        if x.dim() and x.shape[-1] and not x.numel():
            return all_torch(self.chain, _NO_ROWS)
        rows = x.shape[:-1].numel()
        plan = make_plan(self.chain, planning.facts_of_call(x, parameters), rows)
        if x.dim() and x.numel() and all(step.lasting for step in plan):
            first = plan[0]
            direct = (
                len(plan) == 1
                and first.program is not None
                and not first.program.call.training
                and first.after.name == "identity"
                and not self.chain.operands
                and all(each.is_contiguous() for each in parameters)
            )
            self._addresses = tuple(map(_address, parameters))
            bound, features = row_class(rows), x.shape[-1]
            route = _Route(
                conditions,
                _guard(x, []) if self._frozen else _guard(x, parameters, self.chain.operands),
                (ROW_BOUNDS[bound - 1] + 1) * features,
                ROW_BOUNDS[bound] * features,
                plan,
                first.program if direct else None,
                first.auditor,
            )
            self._routes = [route, *self._routes[: _MOST_ROUTES - 1]]
        return plan


def _follow(plan: list[Step], x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    for step in plan:
        own = parameters[step.slots]
        if (auditor := step.auditor) and not auditor.lets_pass(_address(own[auditor.slot])):
            step = step.audited(x, own)
        if step.if_captured:
            step = step.if_captured() or step
        if step.orders and (recorders or step.orders.given_up):
            step = step.as_it_stands()
        program = step.program
        if recorders or (program is None and settings.now.strict):
            weights, excused = step.reference.weights(own), step.reason is _NO_ROWS.reason
            note(weights, step.path, step.reason, step.tiles, excused=excused)
        # An absent device writes no output, and `explain` must not hand that to the user's code.
        if program is None or (recorders and program.device.kind == "absent"):
            x = step.reference(x, own)
            continue
        call = program.call
        if x.dtype is not call.input_dtype:
            x = x.to(call.input_dtype)
        elif step.orders and not step.start and not call.wanted[0]:
            # Backward recomputes from the input. PyTorch keeps it only for the first weight's
            # gradient, so without one the caller is free to overwrite it.
            x = x.clone()
        if recorders:
            note_launching(True)
        if step.orders:
            x = differentiable(program, step.orders, x, own)
        else:
            x = program.forward(x, own)[0]
        if recorders:
            note_launching(False)
        if step.after is not IDENTITY:
            x = apply(step.after, x)
    return x


def _guard(
    x: Tensor, parameters: Sequence[Tensor], operands: Sequence[int] = ()
) -> Callable[..., bool]:
    """The fast guard does not take a tied weight twice. An operand's rows vary, as those of x."""
    if operands:
        others = [at for at in range(len(parameters)) if at not in operands]
        of_others = _guard(x, [parameters[at] for at in others])
        of_each = [(at, compat.tensor_guard([parameters[at]])) for at in operands]

        def guard_with_operands(x: Tensor, *given: Tensor) -> bool:
            alike = all(own(given[at]) for at, own in of_each)
            return alike and of_others(x, *[given[at] for at in others])

        return guard_with_operands
    first: dict[int, int] = {}
    same_as = [first.setdefault(id(each), index) for index, each in enumerate(parameters)]
    distinct = list(first.values())
    guard = compat.tensor_guard([x], [parameters[index] for index in distinct])
    if len(distinct) == len(parameters):
        return guard

    def guard_of_distinct(x: Tensor, *parameters: Tensor) -> bool:
        tied = all(map(operator.is_, parameters, [parameters[index] for index in same_as]))
        return tied and guard(x, *[parameters[index] for index in distinct])

    return guard_of_distinct
