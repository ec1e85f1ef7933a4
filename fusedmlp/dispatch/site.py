"""Running one chain: plan it once, then check on each call that the plan still applies."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmlp.dispatch import planning
from fusedmlp.dispatch.backend import State, settings
from fusedmlp.dispatch.planning import Piece
from fusedmlp.dispatch.reports import note
from fusedmlp.execution import plain
from fusedmlp.execution.activations import apply
from fusedmlp.execution.autograd import FusedChain
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation
from fusedmlp.trust.choosing import ROW_BOUNDS, Choice, choose, row_class
from fusedmlp.trust.trust import device_for

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_MOST_ROUTES = 32
NO_ROWS = "there are no rows"
_address = Tensor.data_ptr
_deterministic = torch.are_deterministic_algorithms_enabled

Plan = list[tuple[Piece, Choice]]


def make_plan(
    x: planning.Facts,
    pairs: Sequence[Any],
    activations: Sequence[Activation],
    rows: int,
    autocast: torch.dtype | None,
    grad_mode: bool,
) -> Plan:
    """Arguments as for `planning.describe`. May compile, check and race."""
    state, found = settings.now, planning.describe(x, pairs, activations, autocast, grad_mode)
    if isinstance(found, str):
        return all_torch(len(activations), found)
    device = device_for(x[2], state)
    if isinstance(device, str):
        return all_torch(len(activations), device)
    return [
        (
            piece,
            choose(piece.call, device, rows, state) if piece.call else Choice(None, piece.reason),
        )
        for piece in planning.cut(found, autocast=bool(autocast), for_speed=state.name == "auto")
    ]


def all_torch(layers: int, reason: str) -> Plan:
    return [(Piece(0, layers, None), Choice(None, reason))]


def kernel_input(piece: Piece, x: Tensor) -> Tensor:
    assert piece.call
    if x.dtype != piece.call.input_dtype:
        return x.to(piece.call.input_dtype)
    # Backward recomputes from the input. PyTorch keeps it only for the weight's gradient, so
    # without one the caller is free to overwrite it.
    if piece.start == 0 and piece.call.training and not piece.call.wanted[0]:
        return x.clone()
    return x


@dataclass(frozen=True, slots=True)
class _Route:
    """A plan, and the calls that it is for."""

    conditions: tuple[Any, ...]
    guard: Callable[..., bool]
    least: int  # elements of the input
    most: int
    plan: Plan
    direct: "Program | None"  # set if one inference launch is all there is to do
    complete: bool  # every layer has a bias


class Site:
    """One place in a program where a chain is called. `pairs` is as in plain.py."""

    def __init__(self, activations: Sequence[Activation], *, frozen: bool = False) -> None:
        self.activations = tuple(activations)
        self._frozen = frozen  # the parameters never change, so they are not looked at again
        self._addresses: tuple[int, ...] = ()
        self._routes: list[_Route] = []

    def __call__(self, x: Tensor, pairs: list[Any]) -> Tensor:
        """`x` is a torch.Tensor, and nothing observes the call. Every line here costs latency."""
        state = settings.now
        if not (x.is_cuda or state.name == "triton" or state.stand_in):
            return self._without_kernels(x, pairs, state)
        conditions = (
            state,
            torch.is_grad_enabled(),
            compat.matmul_precision(),
            compat.any_autocast() and planning.autocast_dtype("cuda" if x.is_cuda else "cpu"),
            _deterministic(),
        )
        elements, watched = x.numel(), () if self._frozen else pairs
        for route in self._routes:
            if (
                route.least <= elements <= route.most
                and route.conditions == conditions
                and route.guard(x, *watched)
            ):
                break
        else:
            return self._run(self._plan(x, pairs, conditions), x, pairs)
        if route.direct and settings.recorder is None:
            present = pairs if route.complete else [each for each in pairs if each is not None]
            y = route.direct.infer(x, self._addresses or tuple(map(_address, present)))
            if y is not None:
                return y
        return self._run(route.plan, x, pairs)

    def _without_kernels(self, x: Tensor, pairs: list[Any], state: State) -> Tensor:
        rows = 0
        many = plain.LEAST_BLOCKED_ROWS
        if (
            x.numel() >= many
            and state.name == "auto"
            and not x.is_nested
            and x.numel() >= many * x.shape[-1]
        ):
            rows = plain.block_rows(x, pairs)
        if rows:
            note(pairs[::2], "cpu-blocked", f"blocks of {rows:,} rows stay in the CPU's cache")
            return plain.run_blocked(x, pairs, self.activations, rows)
        if settings.recorder is not None:
            note(pairs[::2], "torch", str(device_for(x.device, state)))
        return plain.run_plain(x, pairs, self.activations, in_place=not torch.is_grad_enabled())

    def _plan(self, x: Tensor, pairs: list[Any], conditions: tuple[Any, ...]) -> Plan:
        present = [each for each in pairs if each is not None]
        if not all(map(compat.is_plain, [x, *pairs[::2], *present])):
            return all_torch(
                len(self.activations), "the input or a parameter is no ordinary tensor"
            )
        if x.dim() and x.shape[-1] and not x.numel():
            return all_torch(len(self.activations), NO_ROWS)
        rows = x.shape[:-1].numel()
        plan = make_plan(
            planning.facts_of(x),
            [None if each is None else planning.facts_of(each) for each in pairs],
            self.activations,
            rows,
            planning.autocast_dtype(x.device.type),
            torch.is_grad_enabled(),
        )
        if x.dim() and x.numel() and all(choice.lasting for _, choice in plan):
            piece, choice = plan[0]
            direct = (
                len(plan) == 1
                and choice.program is not None
                and not choice.program.call.training
                and piece.after.name == "identity"
                and all(each.is_contiguous() for each in present)
            )
            if self._frozen:
                self._addresses = tuple(map(_address, present))
            bound, features = row_class(rows), x.shape[-1]
            route = _Route(
                conditions,
                _guard(x, [] if self._frozen else pairs),
                (ROW_BOUNDS[bound - 1] + 1) * features,
                ROW_BOUNDS[bound] * features,
                plan,
                choice.program if direct else None,
                len(present) == len(pairs),
            )
            self._routes = [route, *self._routes[: _MOST_ROUTES - 1]]
        return plan

    def _run(self, plan: Plan, x: Tensor, pairs: list[Any]) -> Tensor:
        for piece, choice in plan:
            own, program = pairs[2 * piece.start : 2 * piece.stop], choice.program
            if program is None:
                note(own[::2], "torch", choice.reason, excused=choice.reason is NO_ROWS)
                x = plain.run_plain(x, own, self.activations[piece.start : piece.stop])
                continue
            note(
                own[::2],
                "interpreter" if program.device.kind == "interpreter" else "triton",
                choice.reason,
            )
            x, present = kernel_input(piece, x), [each for each in own if each is not None]
            if program.call.training:
                x = FusedChain.apply(program, x, *present)
            else:
                x = program.forward(x, present)[0]
            x = apply(piece.after, x)
        return x


def _guard(x: Tensor, pairs: list[Any]) -> Callable[..., bool]:
    """The fast guard takes neither an absent bias nor a tied weight twice."""
    first: dict[int, int] = {}
    same_as = [first.setdefault(id(each), place) for place, each in enumerate(pairs)]
    distinct = [place for place in first.values() if pairs[place] is not None]
    guard = compat.tensor_guard(x, [pairs[place] for place in distinct])
    if len(distinct) == len(pairs):
        return guard
    absent = first.get(id(None))

    def guard_of_distinct(x: Tensor, *pairs: Any) -> bool:
        return (
            (absent is None or pairs[absent] is None)
            and all(map(operator.is_, pairs, [pairs[place] for place in same_as]))
            and guard(x, *[pairs[place] for place in distinct])
        )

    return guard_of_distinct
