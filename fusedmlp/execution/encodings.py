"""The encodings in PyTorch's own operations: the fallback, and their kernels' measure."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.execution.autograd import by_autograd
from fusedmlp.kernels.encodings import Level, Part, Task

_WORD = 2**32 - 1
# For good, since a CUDA graph does not keep what it reads alive.
_kept_facts: dict[tuple[tuple[Level, ...], torch.device], list[Tensor]] = {}


def encode(parts: Sequence[Part], x: Tensor, params: Tensor) -> Tensor:
    """The parts' columns in fp32, with their padding."""
    found = []
    for part in parts:
        own = x[:, part.first_input : part.first_input + part.inputs]
        if part.kind == "grid":
            y = _grid(part, own, params)
        elif part.kind == "harmonics":
            y = _harmonics(part.group, own)
        else:
            y = _by_input(part, own[:, :, None]).flatten(1)
        sides = (part.padding, 0) if part.kind == "harmonics" else (0, part.padding)
        found.append(F.pad(y, sides, value=float(part.kind != "grid")) if part.padding else y)
    if params.requires_grad and not params.numel():  # DDP waits for an empty gradient too
        found.append(params.view(x.shape[0], 0))
    return torch.cat(found, 1) if len(found) > 1 else found[0]


def gradients(
    parts: Sequence[Part], tensors: Sequence[Tensor], asked: Sequence[bool]
) -> list[Tensor | None]:
    """Of ⟨upstream, Dᵏf(x)[direction]⟩, by those of (x, params, upstream, *direction) asked for."""
    (x, params, upstream, *direction), (of_x, of_params, of_upstream) = tensors, asked
    dx, d_upstream, *_, d_params = by_autograd(
        lambda x, own: encode(parts, x, *own).to(upstream.dtype),
        (x, upstream, *direction),
        [params],
        (of_x, of_upstream, *[False] * len(direction), of_params),
    )
    return [dx, d_params, d_upstream]


def perform(task: Task, tensors: Sequence[Tensor], out: Tensor, factor: float = 1.0) -> None:
    """What the task's kernel does to `out`. Call it without gradients."""
    part, (x, params, *rest) = task.part, tensors
    columns = slice(part.first_column, part.first_column + part.columns + part.padding)
    if task.result == "features" and not task.order:
        out[:, columns] = encode([part], x, params)
        return
    place = ("input", "table", "features").index(task.result)
    given = [x, params, rest[0][:, columns], *rest[1:]]
    found = gradients([part], given, [index == place for index in range(3)])[place]
    found = torch.zeros_like(given[place]) if found is None else found
    if task.result == "table":
        out.add_(found, alpha=factor)
    elif task.result == "features":
        out[:, columns] = found
    else:
        inputs = slice(part.first_input, part.first_input + part.inputs)
        out[:, inputs] = found[:, inputs]


def _facts(levels: tuple[Level, ...], device: torch.device) -> list[Tensor]:
    """Each is [levels, 1], but the steps [levels, inputs]."""
    compiling = torch.compiler.is_compiling()
    traced, capturing = compiling or compat.observer(), not compiling and _capturing(device)
    if not traced and (kept := _kept_facts.get((levels, device))):
        return kept

    def made(field: int, dtype: torch.dtype) -> Tensor:
        rows: list[Any] = [level[field] if field == 4 else (level[field],) for level in levels]
        if not capturing:
            return torch.tensor(rows, dtype=dtype, device=device)
        # A capture cannot copy from the host.
        each = [torch.full((), value, dtype=dtype, device=device) for row in rows for value in row]
        return torch.stack(each).view(len(levels), -1)

    dtypes = (torch.float64, torch.int64, torch.int64, torch.bool, torch.int64)
    if traced or capturing:
        return [made(field, dtype) for field, dtype in enumerate(dtypes)]
    with torch.inference_mode(False):
        return _kept_facts.setdefault((levels, device), [made(*x) for x in enumerate(dtypes)])


def _capturing(device: torch.device) -> bool:
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()  # a fake tensor needs none
    return on_gpu and torch.cuda.is_current_stream_capturing()


def _grid(part: Part, x: Tensor, params: Tensor) -> Tensor:
    scale, start, size, hashed, steps = _facts(part.levels, x.device)
    # [rows, levels, inputs], with one rounding as in a fused multiply-add.
    place = (x.double()[:, None] * scale + 0.5).float()
    cell = place.detach().floor()
    t = place - cell
    t = t * t * (3 - 2 * t) if part.blend == "smoothstep" else t
    # A GPU's conversion to 32 bits saturates.
    terms = cell.nan_to_num(0).clamp(-(2**31), 2**31).long().clamp(max=2**31 - 1) * steps
    # [rows, levels, corners], where each input doubles the corners.
    mixed = summed = torch.zeros_like(terms[..., :1])
    share = torch.ones_like(t[..., :1])
    for axis in range(part.inputs):
        near, own = terms[..., axis, None], t[..., axis, None]
        if part.blend == "nearest":
            mixed, summed = mixed ^ near, summed + near
            share = share + own.nan_to_num(0) * 0  # the input has a gradient, which is zero
            continue
        far = near + steps[:, axis, None]
        mixed = torch.cat([mixed ^ near, mixed ^ far], 2)
        summed = torch.cat([summed + near, summed + far], 2)
        share = torch.cat([share * (1 - own), share * own], 2)
    index = (torch.where(hashed, mixed, summed) & _WORD) % size + start
    if part.parameters != len(params):  # a slice's gradient would be a second copy
        params = params[part.first_parameter : part.first_parameter + part.parameters]
    entries = params.view(-1, part.group).index_select(0, index.flatten())
    return (share[..., None] * entries.view(*index.shape, part.group)).sum(2).flatten(1)


def _harmonics(degree: int, point: Tensor) -> Tensor:
    """Real, with the Condon-Shortley sign, as polynomials that take z for cos θ anywhere."""
    x, y, z = (2 * point - 1).unbind(1)
    cos, sin = z.nan_to_num(0) * 0 + 1, torch.zeros_like(z)
    columns = [sin] * degree**2
    for m in range(degree):
        before, now = 0.0, (-1.0) ** m * math.prod(range(1, 2 * m, 2))
        for n in range(m, degree):
            ratio = math.factorial(n - m) / math.factorial(n + m)
            norm = math.sqrt((2 * n + 1) / (4 * math.pi) * ratio * (2 if m else 1))
            columns[n * n + n - m] = norm * now * sin
            columns[n * n + n + m] = norm * now * cos
            before, now = now, ((2 * n + 1) * z * now - (n + m) * before) / (n + 1 - m)  # type: ignore[assignment]
        cos, sin = x * cos - y * sin, x * sin + y * cos
    return torch.stack(columns, 1)


def _by_input(part: Part, x: Tensor) -> Tensor:
    """From [rows, inputs, 1] to [rows, inputs, group]."""
    if part.kind == "identity":
        return x * part.scale + part.offset
    k = torch.arange(part.group + (part.kind == "blob"), device=x.device)
    if part.kind == "frequency":
        half_turns = x * (1 << (k // 2))  # exact, and so is taking whole turns away
        angle = (half_turns - 2 * (half_turns.detach() / 2).round()) * math.pi
        return torch.where(k % 2 == 0, angle.sin(), angle.cos())
    if part.kind == "triangle":
        phase = x * (1 << k) / 2 + k / 4
        phase = phase - phase.detach().floor()
        return torch.where(phase < 0.5, 1 - 4 * phase, 4 * phase - 3)
    # A quartic kernel's integral over each bin. The unit interval wraps around.
    u = torch.stack([k + wrap * part.group - x * part.group for wrap in (-1, 0, 1)]).clamp(-1, 1)
    return (u * (15 / 16 + u * u * (u * u * 3 / 16 - 5 / 8))).diff().sum(0)
