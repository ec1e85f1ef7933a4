"""The first-use check of the kernels for higher derivatives, against autograd in float64."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedmlp.execution.autograd import flat_gradient, through_torch
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import Call
from fusedmlp.trust.checking import (
    Mismatch,
    PoisonedOutputs,
    clear_of_kinks,
    eager_dtype,
    imprecision,
    per_layer,
)
from fusedmlp.trust.samples import saturating_sample
from fusedmlp.wording import plural

if TYPE_CHECKING:
    from fusedmlp.kernels.derivative_program import DerivativeProgram

_NAMES = ("the input", "the upstream gradient", "the first direction", "the second direction")


def check_derivatives(
    program: "DerivativeProgram", *, rows: int | None = None, repeats: int = 1
) -> Mismatch | None:
    """As `checking.check`, for each number of directions that the program takes."""
    call, on_gpu = program.call, program.device.kind == "gpu"
    programs = None if rows else 1 + on_gpu
    rows = rows or (512 if on_gpu else max(program.configuration.forward.rows, 64)) + 3
    vectors, parameters = _sample(call, rows, program.device.tensors)
    for directions in program.directions:
        tensors = vectors[: 2 + directions]
        if mismatch := _check(program, tensors, parameters, programs, repeats):
            return replace(
                mismatch, message=f"with {plural(directions, 'direction')}, {mismatch.message}"
            )
    return None


def _check(
    program: "DerivativeProgram",
    tensors: Sequence[Tensor],
    parameters: Sequence[Tensor],
    programs: int | None,
    repeats: int,
) -> Mismatch | None:
    call, asked = program.call, (True,) * len(tensors)

    def run(learning: bool) -> list[Tensor]:
        with PoisonedOutputs():
            *own, flat = program.pull(tensors, parameters, (*asked, learning), programs)
        found = [each for each in own if each is not None]
        if flat is None:
            return found
        return found + per_layer(call, flat_gradient(call.generic).unpack(flat))

    got = run(any(call.wanted))
    for again in (run(False), *(run(any(call.wanted)) for _ in range(1, repeats))):
        for second, first in zip(again, got, strict=False):
            if not torch.allclose(second, first, rtol=0, atol=0, equal_nan=True):
                return Mismatch("a second run gave other bits than the first")
    eager, exact = (
        _by_torch(call, tensors, parameters, dtype) for dtype in (eager_dtype(call), torch.float64)
    )
    for index, results in enumerate(zip(got, eager, exact, strict=True)):
        name, slack = (_NAMES[index], 1) if index < len(tensors) else ("a layer", 2)
        split = program.configuration.split_fp32
        if mismatch := imprecision(f"the gradient of {name}", *results, call, split, slack):
            return mismatch
    return None


def _sample(call: Call, rows: int, device: torch.device) -> tuple[list[Tensor], Sequence[Tensor]]:
    """(x, upstream, two directions), and the parameters."""
    sample = saturating_sample(call, rows, device)
    x, z = sample.x, {torch.float64: list[Tensor](), eager_dtype(call): list[Tensor]()}
    for dtype, found in z.items():
        parameters = [each.to(dtype) for each in sample.parameters]
        Reference(call.chain.layers)(x.to(dtype), parameters, pre_activations=found)
    clear = clear_of_kinks(call, *z.values()).nonzero()[:, 0]
    chosen = torch.arange(rows, device=device)
    taken = sample.of_rows(clear[chosen % len(clear)] if len(clear) > rows / 10 else chosen)
    # Other rows' inputs serve as directions, with a mean for the same reason that dy has one.
    directions = [0.5 + 0.5 * x.roll(shift, 0) for shift in (1, 2)]
    return [taken.x, sample.dy, *directions], taken.parameters


def _by_torch(
    call: Call, tensors: Sequence[Tensor], parameters: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    call = replace(call, dtype=dtype, input_dtype=dtype, parameter_dtype=dtype)
    given = [each.to(dtype) for each in (*tensors, *parameters)]
    count, asked = len(tensors), (*[True] * len(tensors), *call.wanted)
    with torch.no_grad():
        found = through_torch(call, given[:count], given[count:], asked)
    filled = [
        torch.zeros_like(like) if own is None else own
        for own, like in zip(found, given, strict=True)
    ]
    learned = zip(filled[count:], call.wanted, strict=True)
    return filled[:count] + per_layer(call, [own if wanted else None for own, wanted in learned])
