"""What the backward passes of one planned call turn out to need.

A forward pass cannot know how its result will be differentiated. So the programs for anything but
an ordinary backward pass are found when autograd first asks for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fusedmlp.errors import Refusal
from fusedmlp.execution.autograd import Fit, FlatGradient, flat_gradient
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning import layerwise
from fusedmlp.kernels.planning.higher_order_buffers import HIGHEST_ORDER, obstacle

if TYPE_CHECKING:
    from fusedmlp.kernels.derivative_program import DerivativeProgram
    from fusedmlp.kernels.program import Program

_BEYOND = HIGHEST_ORDER + 1  # also stands for derivatives of the parameters' gradients


class Orders:
    """`find` gives the program for a variant of `call`, and may compile, check and race."""

    def __init__(self, call: Call, find: Callable[[Call], Any], *, for_speed: bool = False) -> None:
        self.call, self._find, self._for_speed = call, find, for_speed
        self.fit = Fit(call)
        self._found: dict[int, Any] = {}
        # Once PyTorch has had to run the chain again in backward, a fused forward only adds cost.
        self.given_up: str | None = None
        # Where first derivatives may take a launch for each layer: the columns of their link.
        self.link_columns: int | None = None
        first = replace(call, order=1)
        if call.input_gradient and layerwise.is_offered(first) and not obstacle(first):
            self.link_columns = sum(layerwise.curvature_columns(call))

    @classmethod
    def of(cls, programs: Sequence["Program"]) -> "Orders":
        """With a given program for each order from 0 on."""
        return cls(programs[0].call, lambda call: programs[call.order])

    @cached_property
    def flat(self) -> FlatGradient:
        return flat_gradient(self.call.generic)

    def input_only(self) -> "Program | None":
        """For an ordinary backward pass that wants no parameter's gradient."""
        return self._get(0)

    def program(self, directions: int) -> "DerivativeProgram | None":
        return self._get(_BEYOND if directions > _BEYOND else directions or 1)

    def note_no_kernel(self) -> None:
        self._get(_BEYOND)

    def _get(self, order: int) -> Any:
        if (found := self._found.get(order)) is None:
            if order:
                call = replace(self.call, order=order)
                found = Refusal(reason) if (reason := obstacle(call)) else self._find(call)
            else:
                found = self._find(replace(self.call, wanted=(False,) * len(self.call.wanted)))
            if isinstance(found, Refusal) and not found.lasting:
                return None
            self._found[order] = found
            if isinstance(found, Refusal) and order and self._for_speed:
                self.given_up = self._described(order)
        return None if isinstance(found, Refusal) else found

    def _described(self, order: int) -> str:
        found = self._found[order]
        if not isinstance(found, Refusal):
            return f"derivatives of order {order} are fused"
        if order == _BEYOND:
            return found.reason
        return f"derivatives of order {order} are not fused: {found}"

    def tiles(self) -> list[str]:
        fused = [(k, each) for k, each in self._found.items() if not isinstance(each, Refusal)]
        return [f"order {order}: {each.configuration}" for order, each in sorted(fused) if order]

    def summary(self) -> list[str]:
        """For `explain`."""
        if met := [self._described(order) for order in sorted(self._found) if order]:
            return met
        for order in range(HIGHEST_ORDER, 0, -1) if self.call.input_gradient else ():
            if not obstacle(replace(self.call, order=order)):
                return [f"has kernels for derivatives up to order {order}"]
        return []
