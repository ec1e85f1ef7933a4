"""Comparing a compiled kernel with PyTorch, since Triton has miscompiled chains of products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedmlp.execution.autograd import through_kernels
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import OPERANDS, Call
from fusedmlp.trust.samples import (
    Sample,
    integer_sample,
    is_exact_on_integers,
    sample_for_norms,
    saturating_sample,
)

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_EXACT_UP_TO = 256  # integers in bf16
_SPLIT_FACTOR = 4  # times eager's error, where products of parts stand in for one in fp32


@dataclass(frozen=True)
class Mismatch:
    message: str
    slight: bool = False  # too imprecise, as opposed to wrong


@dataclass(frozen=True)
class _Result:
    y: Tensor
    dx: Tensor | None
    gradients: list[Tensor]  # those asked for, one tensor per layer and per operand
    z: Sequence[Tensor] = ()  # pre-activations
    dz: Sequence[Tensor] = ()


class PoisonedOutputs(TorchFunctionMode):
    """Fresh buffers hold NaN. Recycled memory may hold the right answer from an earlier run."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.new_empty, Tensor.new_empty_strided) and result.is_floating_point():
            result.fill_(math.nan)
        return result


def check(program: "Program", *, rows: int | None = None, repeats: int = 1) -> Mismatch | None:
    """Exact integer data finds wrong results, and random data finds imprecise ones.

    Call it through `isolated`. By default there are just enough rows for a program to meet a
    second tile and a ragged one. Races need more rows, and repeats.
    """
    call, device = program.call, program.device
    if call.order:
        from fusedmlp.trust.checking_derivatives import check_derivatives

        return check_derivatives(program, rows=rows, repeats=repeats)  # type: ignore[arg-type]
    tilings = [program.configuration.forward, program.configuration.backward]
    tile = max(tiling.rows for tiling in tilings if tiling)
    on_gpu = device.kind == "gpu"
    members = call.chain.members or 1
    programs = None if rows else (1 + on_gpu) * members
    own = -(-rows // members) if rows else (max(4 * tile, 512) if on_gpu else max(tile, 64)) + 3
    rows = own * members

    def run(sample: Sample) -> _Result | Mismatch:
        first = _run_kernels(program, sample, programs)
        for repeat in range(1, repeats):
            if _difference(_run_kernels(program, sample, programs), first):
                return Mismatch(f"run {repeat + 1} gave other bits than the first")
        return first

    mismatch = None
    if all(map(is_exact_on_integers, call.chain.layers)):
        mismatch = _check_integers(call, integer_sample(call, rows, device.tensors), run)
    has_norm = any(layer.norm for layer in call.chain.layers)
    for draw in (saturating_sample, sample_for_norms)[: 1 + has_norm]:
        split_fp32 = program.configuration.split_fp32
        mismatch = mismatch or _check_random(
            call, draw(call, rows, device.tensors), run, split_fp32
        )
    return mismatch


def per_layer(call: Call, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    grouped = []
    for own in call.chain.by_layer(gradients):
        grouped += [part for role in OPERANDS if (part := own.pop(role, None)) is not None]
        if parts := [part.flatten() for part in own.values() if part is not None]:
            grouped.append(torch.cat(parts))
    return grouped


def _run_kernels(program: "Program", sample: Sample, programs: int | None) -> _Result:
    call = program.call
    with PoisonedOutputs():
        y, saved = program.forward(sample.x, sample.parameters, remember=False, programs=programs)
        if not call.training:
            return _Result(y, None, [])
        backward = partial(program.backward, remember=False, programs=programs)
        tensors = saved, sample.x, *sample.parameters
        dx, *gradients = through_kernels(call, backward, tensors, sample.dy)
    return _Result(y, dx, per_layer(call, gradients))


def _run_torch(call: Call, sample: Sample, dtype: torch.dtype) -> _Result:
    x, *parameters = (
        tensor.detach().to(dtype).requires_grad_(call.training)
        for tensor in (sample.x, *sample.parameters)
    )
    z: list[Tensor] = []
    h = Reference(call.chain.layers)(x, parameters, pre_activations=z)
    if not call.training:
        return _Result(h, None, [], [each.flatten(0, -2) for each in z])
    dx, *rest = torch.autograd.grad(h, [x, *parameters, *z], sample.dy.to(dtype), allow_unused=True)
    wanted = [g if asked else None for g, asked in zip(rest, call.wanted, strict=False)]
    return _Result(
        h.detach(),
        dx if call.input_gradient else None,
        per_layer(call, wanted),
        [each.detach().flatten(0, -2) for each in z],
        [each.flatten(0, -2) for each in (dx, *rest[len(parameters) :])],
    )


def _named(result: _Result) -> list[tuple[str, Tensor]]:
    named = [("the output", result.y), ("the input's gradient", result.dx)]
    named += [("a layer's gradient", gradient) for gradient in result.gradients]
    return [(name, tensor) for name, tensor in named if tensor is not None]


def _difference(result: _Result, expected: _Result) -> str | None:
    for (name, got), (_, wanted) in zip(_named(result), _named(expected), strict=True):
        if not torch.allclose(got, wanted.to(got.dtype), rtol=0, atol=0, equal_nan=True):
            return name
    return None


def _only(sample: Sample, usable: Tensor) -> Sample:
    """The same number of rows, with each member's usable ones standing in for its others."""
    places = torch.arange(usable.shape[-1], device=usable.device)
    good = [own.nonzero()[:, 0] for own in usable.view(-1, len(places))]
    chosen = [own[places % len(own)] + member * len(places) for member, own in enumerate(good)]
    return sample.of_rows(torch.cat(chosen))


def _check_integers(
    call: Call, sample: Sample, run: Callable[[Sample], _Result | Mismatch]
) -> Mismatch | None:
    truth = _run_torch(call, sample, torch.float64)
    largest = torch.stack([each.abs().amax(1) for each in (*truth.z, *truth.dz)]).amax(0)
    usable = largest.view(call.chain.members or 1, -1) <= _EXACT_UP_TO
    if not usable.any(1).all():
        return None
    if not usable.all():
        sample = _only(sample, usable)
        truth = _run_torch(call, sample, torch.float64)
    if isinstance(result := run(sample), Mismatch):
        return result
    name = _difference(result, truth)
    return Mismatch(f"{name} is wrong on exact integer data") if name else None


def clear_of_kinks(call: Call, true_z: Sequence[Tensor], eager_z: Sequence[Tensor]) -> Tensor:
    """Rows in which rounding cannot flip a unit. One flip outweighs a gradient's other errors."""
    clear = true_z[0].new_ones(len(true_z[0]), dtype=torch.bool)
    for layer, exact, rounded in zip(call.chain.layers, true_z, eager_z, strict=True):
        if kink_of := layer.activation.definition.kink:
            kink = kink_of(layer.activation.a, layer.activation.b)
            # Of the units that no sample saturates.
            noise = (rounded - exact)[:, ::2].square().mean(1, keepdim=True).sqrt()
            clear &= ((exact - kink).abs() >= 3 * (noise + noise.mean())).all(1)
    return clear


def _check_random(
    call: Call, sample: Sample, run: Callable[[Sample], _Result | Mismatch], split_fp32: bool
) -> Mismatch | None:
    dtype = eager_dtype(call)
    truth, eager = _run_torch(call, sample, torch.float64), _run_torch(call, sample, dtype)
    # Where most rows may flip, both sides have so many flips that they can be compared.
    clear = clear_of_kinks(call, truth.z, eager.z).view(call.chain.members or 1, -1)
    if 0.1 < clear.float().mean() < 1:
        clear |= ~clear.any(1, keepdim=True)
        sample = _only(sample, clear)
        truth, eager = _run_torch(call, sample, torch.float64), _run_torch(call, sample, dtype)
    if isinstance(result := run(sample), Mismatch):
        return result
    for (name, got), (_, theirs), (_, exact) in zip(
        *map(_named, (result, eager, truth)), strict=True
    ):
        # In one layer's gradient a few sums can dominate, which makes the ratio less steady.
        slack = 2 if name == "a layer's gradient" else 1
        if mismatch := imprecision(name, got, theirs, exact, call, split_fp32, slack):
            return mismatch
    return None


def eager_dtype(call: Call) -> torch.dtype:
    """cuBLAS is free to ignore the TF32 setting, so fp16, which keeps as many bits, stands in."""
    return torch.float16 if call.tf32 else call.dtype


def imprecision(
    name: str,
    got: Tensor,
    eager: Tensor,
    exact: Tensor,
    call: Call,
    split_fp32: bool,
    slack: float = 1,
) -> Mismatch | None:
    """The tolerance: a multiple of eager's error, and a floor for when that is small by luck."""
    factor = _SPLIT_FACTOR if split_fp32 else 2 * slack
    floor = torch.finfo(eager_dtype(call)).eps
    if eager_dtype(call) == torch.float32 and not split_fp32:
        # A plain fp32 sum loses more in order than cuBLAS may in a tree.
        floor *= 8 * max(1.0, math.sqrt(max(call.chain.sizes) / 256))
    size, error = float(exact.norm()), float((got - exact).norm())
    allowed = factor * float((eager - exact).norm()) + slack * floor * size
    if not math.isfinite(allowed):  # eager overflowed, so half of the digits must do
        allowed = math.sqrt(floor) * size
    allowed += torch.finfo(got.dtype).smallest_normal * floor * math.sqrt(got.numel())
    if error <= allowed:
        return None
    message = f"{name} is off by {error:.1e} on random data, where {allowed:.1e} is allowed"
    return Mismatch(message, slight=error <= 16 * allowed + 1e-4 * size)
