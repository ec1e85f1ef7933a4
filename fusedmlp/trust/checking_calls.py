"""Whether products that are scaled into fp16 suit one model and its data.

They have one scale for each row (kernels/jit/matmul.py), so a value far below its row's largest
loses bits. That shows only in a result that does not depend on the large value.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fusedmlp.execution.autograd import through_kernels
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import OPERANDS, Call, Chain

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_MOST_ROWS, _COPIES = 16, 32
_MOST_VALUES = 2**19  # in all layers of those rows, which bounds the memory
# About six times what one product rounds away.
_NOISE, _TF32_NOISE = 2.0**-20, 2.0**-9
_ULP = 2.0**-23
_NEGLIGIBLE = 2.0**-100  # scales end not far below it


def masked_layer(call: Call, parameters: Sequence[Tensor]) -> int | None:
    """The first whose weight has enough zeros to cut a unit off from the others.

    A weight of zeros alone does no harm, and nor does an input that nothing reads.
    """
    if call.chain.members:
        found = (masked_layer(*each) for each in _members(call, parameters))
        return min((index for index in found if index is not None), default=None)
    weights = [each.detach() for each in Reference(call.chain.layers).weights(parameters)]
    weights[0] = weights[0][:, weights[0].any(0)]
    counts = torch.stack([each.count_nonzero() for each in weights]).tolist()
    for index, (weight, count) in enumerate(zip(weights, counts, strict=True)):
        if count and weight.numel() - count >= min(weight.shape):
            return index
    return None


def imprecision(program: "Program", x: Tensor, parameters: Sequence[Tensor], seed: int) -> str:
    """Where a few rows of `x` come out further from float64 than rounding explains, if anywhere.

    Each value has its own bound, from copies of its row that PyTorch runs with added noise. So
    neither units, nor cancellation, nor a ReLU that rounding flips need a rule of their own.
    """
    call, generator = program.call, torch.Generator(x.device).manual_seed(seed)
    x, parameters = _some_rows(call, x, parameters, generator)
    dy = _upstream(len(x), call.chain.sizes[-1], generator)

    y, saved = program.forward(x, parameters, remember=False)
    found = {"the output": y}
    if call.input_gradient:
        backward = partial(program.backward, remember=False)
        dx, *_ = through_kernels(call, backward, (saved, x, *parameters), dy)
        assert dx is not None
        found["the input's gradient"] = dx

    members = _members(call, parameters) if call.chain.members else [(call, parameters)]
    shares = zip(*(each.chunk(len(members)) for each in (x, dy, *found.values())), strict=True)
    for member, (own_x, own_dy, *got) in zip(members, shares, strict=True):
        own = dict(zip(found, got, strict=True))
        if wrong := _beyond_rounding(*member, own_x, own_dy, own, generator):
            return wrong
    return ""


def _members(call: Call, parameters: Sequence[Tensor]) -> list[tuple[Call, Sequence[Tensor]]]:
    """Each as a plain chain. Its operands are right only if they have a row for every row."""
    layers, count = call.chain.layers, call.chain.members
    plain = Chain(tuple(replace(each, members=0, transposed=False) for each in layers))
    by_slot = []
    for slot, each in zip(call.chain.parameters, parameters, strict=True):
        if slot.role in OPERANDS:
            by_slot.append(torch.atleast_1d(each).tensor_split(count))
        else:
            transposed = slot.role == "weight" and layers[slot.layer].transposed
            by_slot.append((each.mT if transposed else each).unbind())
    return [(replace(call, chain=plain), own) for own in zip(*by_slot, strict=True)]


def _beyond_rounding(
    call: Call,
    parameters: Sequence[Tensor],
    x: Tensor,
    dy: Tensor,
    found: dict[str, Tensor],
    generator: torch.Generator,
) -> str:
    exact = _by_torch(call, x, parameters, dy, torch.float64)
    noise = _TF32_NOISE if call.tf32 else _NOISE
    with _Noisy(noise, generator):
        many_x, many_dy = (each.repeat(_COPIES, 1, 1) for each in (x, dy))
        noisy = _by_torch(call, many_x, parameters, many_dy, torch.float32)

    for (name, got), truth, others in zip(found.items(), exact, noisy, strict=True):
        allowed = 2 * (others - truth).abs().amax(0) + noise * truth.abs() + _NEGLIGIBLE
        error = (got - truth).abs()
        wrong = allowed.isfinite() & ~(error <= allowed)
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            ours, right = float(got[row, column]), float(truth[row, column])
            return f"column {column} of {name} had {ours:.7g} in place of {right:.7g}"
    return ""


def _some_rows(
    call: Call, x: Tensor, parameters: Sequence[Tensor], generator: torch.Generator
) -> tuple[Tensor, list[Tensor]]:
    """One from each equal share of a member's rows, and the one with its largest value."""
    leading, x = x.shape[:-1], x.detach().reshape(-1, x.shape[-1])
    members = call.chain.members or 1
    rows = len(x) // members
    count = min(rows, _MOST_ROWS, max(1, _MOST_VALUES // sum(call.chain.sizes)))
    offsets = torch.randint(rows, (members, count), generator=generator, device=x.device)
    chosen = (torch.arange(count, device=x.device) * rows + offsets) // count
    sizes = torch.linalg.vector_norm(x, torch.inf, 1).nan_to_num(0, 0).view(members, rows)
    chosen = torch.cat([chosen, sizes.argmax(1, keepdim=True)], 1)
    chosen = (chosen + torch.arange(members, device=x.device)[:, None] * rows).flatten()
    own = [each.detach() for each in parameters]
    for at in call.chain.operands:
        width = call.chain.parameters[at].shape[1]
        own[at] = own[at].expand(*leading, width).reshape(-1, width)[chosen].nan_to_num(0, 0, 0)
    # The copies are no inference tensors.
    return x[chosen].nan_to_num(0, 0, 0).to(call.input_dtype), [each.clone() for each in own]


def _upstream(rows: int, outputs: int, generator: torch.Generator) -> Tensor:
    """The real one is not known yet. In every other row one output outweighs the rest."""
    options: dict[str, Any] = {"generator": generator, "device": generator.device}
    dy = torch.randn(rows, outputs, dtype=torch.float32, **options)
    heavy = F.one_hot(torch.randint(outputs, (rows,), **options), outputs)
    dy[1::2] *= torch.where(heavy[1::2] > 0, 1.0, 2.0**-30)
    return dy


def _by_torch(
    call: Call, x: Tensor, parameters: Sequence[Tensor], dy: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    x = x.detach().to(dtype).requires_grad_(call.input_gradient)
    y = Reference(call.chain.layers)(x, [each.to(dtype) for each in parameters])
    return [y.detach(), *(torch.autograd.grad(y, x, dy.to(dtype)) if call.input_gradient else ())]


class _Noisy(TorchFunctionMode):
    """Disturbs what enters and what leaves each Linear, and so their gradients too."""

    def __init__(self, size: float, generator: torch.Generator) -> None:
        super().__init__()
        self._size, self._generator = size, generator

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            return self._disturbed(func(self._disturbed(args[0]), *args[1:]))
        result = func(*args, **(kwargs or {}))
        # Far out on these curves PyTorch's formulas cancel, in float64 too.
        if func in (torch.sigmoid, torch.tanh):  # only those for the slope
            return result + (args[0] - args[0].detach()) * self._normal(result, 0, _ULP)
        if func is F.gelu:
            return result + args[0] * self._normal(result, 0, _ULP)
        return result

    def _disturbed(self, x: Tensor) -> Tensor:
        return x * self._normal(x, 1, self._size)

    def _normal(self, like: Tensor, mean: float, deviation: float) -> Tensor:
        return like.new_empty(like.shape).normal_(mean, deviation, generator=self._generator)
