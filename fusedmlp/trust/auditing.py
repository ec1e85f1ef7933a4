"""When a model's real calls are compared with float64, and what has come of that.

One place in a program may serve many models, and one model be called from many places. So a model
is known by the address of its last Linear's bias or weight, for as long as that memory lives.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fusedmlp.shapes.shape import Shape
from fusedmlp.trust import checking_calls, isolation
from fusedmlp.trust.programs import Programs

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_LONGEST_INTERVAL = 2**16  # calls
# Weights that are computed for each call look like a new model each time. So one place takes on
# only so many models that have not yet stayed for a few calls.
_MOST_NEWCOMERS, _CALLS_TO_STAY = 64, 8


@dataclass(slots=True)
class _Audit:
    """Of one model."""

    objection: str = ""  # to scaled products
    final: bool = False  # a mask may go, but a failure stands
    calls: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # by kind


_audits: dict[int, _Audit] = {}


def is_due(call: int) -> bool:
    """The first, second, fourth, eighth and so on. A warm-up often has dummy data."""
    return not (call & (call - 1) and call % _LONGEST_INTERVAL)


def auditor_of(program: "Program", programs: Programs) -> "Auditor | None":
    """None if its products have their dtype's range."""
    scaled = program.call.tf32 or program.configuration.split_fp32
    return Auditor(program, programs) if scaled else None


class Auditor:
    """For the calls of one program from one place."""

    def __init__(self, program: "Program", programs: Programs) -> None:
        self._program, self._programs = program, programs
        self._kind = f"{program.configuration} {program.call.tf32} {program.call.input_gradient}"
        # The slots after it may hold an operand or a norm, which several models can share.
        roles = [slot.role for slot in program.call.chain.parameters]
        self.slot = max(at for at, role in enumerate(roles) if role in ("weight", "bias"))
        self._newcomers = 0
        # It stands in for weights that get no audit of their own.
        self._latest = _Audit("no warm-up call with these weights came before this capture")

    def lets_pass(self, address: int) -> bool:
        """Counts the call if nothing else is to be done. Every line here costs latency."""
        audit = _audits.get(address)
        if audit is None or audit.objection:
            return False
        call = audit.calls[self._kind] + 1
        if is_due(call):
            return False
        audit.calls[self._kind] = call
        return True

    def objection(self, x: Tensor, parameters: Sequence[Tensor]) -> str:
        """Why this call needs products with fp32's range, if it does."""
        address = parameters[self.slot].data_ptr()
        if self.lets_pass(address) or not address:  # the program reports missing memory
            return ""
        if self._programs.capturing():
            return self.last_objection(parameters)
        audit = self._latest = _audits.get(address) or self._admit(parameters[self.slot])
        call = audit.calls[self._kind] + 1
        if is_due(call) and not audit.final:
            self._newcomers -= call == _CALLS_TO_STAY
            self._examine(audit, x, parameters, call)
        audit.calls[self._kind] = call  # only now, so that other threads do not pass meanwhile
        return audit.objection

    def last_objection(self, parameters: Sequence[Tensor]) -> str:
        return _audits.get(parameters[self.slot].data_ptr(), self._latest).objection

    def _admit(self, parameter: Tensor) -> _Audit:
        computed = not isinstance(parameter, nn.Parameter)
        if self._newcomers >= _MOST_NEWCOMERS or (computed and self._latest.final):
            return self._latest
        self._newcomers += 1
        # A weak reference to the tensor itself would break torch.utils.swap_tensors.
        address = parameter.data_ptr()
        weakref.finalize(parameter.untyped_storage(), _audits.pop, address, None)
        return _audits.setdefault(address, _Audit())

    def _examine(self, audit: _Audit, x: Tensor, parameters: Sequence[Tensor], seed: int) -> None:
        call, device = self._program.call, self._program.device

        def look() -> tuple[str, bool]:
            if (layer := checking_calls.masked_layer(call, parameters)) is not None:
                return f"the weight of Linear {layer + 1} is masked or pruned", False
            if device.kind == "absent":
                return "", False
            found = checking_calls.imprecision(self._program, x, parameters, seed)
            return found, bool(found)

        isolation.wait_for(device)
        try:
            objection, final = isolation.isolated(device, look)
        except torch.OutOfMemoryError:  # the call itself may still fit
            return
        if audit.final:  # by another thread
            return
        audit.objection, audit.final = objection, final
        if final:
            warnings.warn(
                f"fusedmlp now runs {Shape(call.chain.sizes)} in plain fp32, which is slower. On "
                f"a few rows of this call, with products on the tensor cores, {objection}. The "
                "usual cause is values of very different sizes in one layer: normalise the "
                "inputs. FUSEDMLP_FP32=plain chooses plain fp32 from the start.",
                stacklevel=2,
            )


def switches(model: nn.Module, x: Tensor) -> bool:
    """Audits `model(x)` at once, if it has scaled products. True if any of them are switched."""
    audits = [audit for each in model.parameters() if (audit := _audits.get(each.data_ptr()))]
    before = [audit.objection for audit in audits]
    for audit in audits:
        audit.calls.clear()
    if not all(audit.final for audit in audits):
        with torch.no_grad():
            model(x)
    return before != [audit.objection for audit in audits]
