"""One task of an encoding on one device: tensors in, and one of them written."""

import contextlib
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from triton import next_power_of_2

from fusedmlp.kernels import compat
from fusedmlp.kernels.encodings import Part, Task
from fusedmlp.kernels.launch import INTEGER, Guard, Launch
from fusedmlp.kernels.ops.encodings import by_input_kernel, harmonics_kernel
from fusedmlp.kernels.ops.grid import grid_kernel
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.program import operand

# No measurement lies behind these.
_WARPS = 8
_THREADS = 32 * _WARPS
_TILE = 8 * _THREADS  # elements, where there is no table


@dataclass(frozen=True)
class _Spec:
    """What a kernel is compiled for. A grid's levels are not among it."""

    kind: str
    inputs: int
    group: int
    blend: str
    scale: float
    offset: float
    first_input: int
    first_column: int
    first_parameter: int  # from the last 16-byte boundary
    padding: int
    x_width: int
    y_width: int
    result: str
    order: int
    rows: int  # of a tile
    tile_inputs: int
    tile_group: int


def _spec(task: Task, device: Device) -> _Spec:
    part, inputs = task.part, 1
    group = next_power_of_2(part.columns if part.kind == "harmonics" else part.group)
    if part.kind == "grid":
        # One access for each thread and corner. Before sm_90 an atomic takes one float, and an
        # entry's features go to neighbouring lanes, so that they reach the cache together.
        alone = task.result == "table" and device.architecture < 90
        rows = _THREADS * (1 if alone else min(group, 4)) // group
    elif part.kind == "harmonics":
        rows = min(_TILE // group, _THREADS)
    else:
        inputs = min(next_power_of_2(part.inputs), max(256 // group, 1))
        rows = min(max(_TILE // (inputs * group), 1), _THREADS)
    own: dict[str, Any] = part._replace(first_parameter=part.first_parameter % 4)._asdict()
    del own["levels"]
    return _Spec(
        **own,
        x_width=task.inputs,
        y_width=task.columns,
        result=task.result,
        order=task.order,
        rows=rows,
        tile_inputs=inputs,
        tile_group=group,
    )


def _bits(values: Any) -> Any:
    return numpy.asarray(values, numpy.float32).view(numpy.uint32)


def _facts(part: Part, device: Device) -> Tensor:
    """What the kernels describe at their `facts_ptr`."""
    facts = numpy.zeros((len(part.levels), 8) if part.levels else (9, 64), numpy.uint32)
    for row, (scale, start, size, hashed, steps) in zip(facts, part.levels, strict=False):
        inverse = 0 if hashed else (2**32 - 1) // size
        row[: 4 + len(steps)] = _bits(scale), start, size, inverse, *steps
    for column in range(part.columns if part.kind == "harmonics" else 0):
        n = math.isqrt(column)
        m = abs(signed := column - n * n - n)
        ratio = math.factorial(n - m) / math.factorial(n + m)
        norm = (-1) ** m * math.sqrt((2 * n + 1) / (4 * math.pi) * ratio * (2 if m else 1))
        legendre = numpy.polynomial.Legendre.basis(n).convert(kind=numpy.polynomial.Polynomial)
        facts[: 2 + n - m, column] = signed % 2**32, *_bits(norm * legendre.deriv(m).coef)
    return torch.tensor(facts.view(numpy.int32), device=device.tensors)


class Encoder:
    """Callers see to it that tensors match the task and the device, and that there are rows."""

    def __init__(self, task: Task, device: Device) -> None:
        self.task, self.device, self._facts = task, device, _facts(task.part, device)
        self._spec = _spec(task, device)
        self.tile_rows = self._spec.rows
        kernel = {"grid": grid_kernel, "harmonics": harmonics_kernel}.get(task.part.kind)
        single, out = torch.float32, task.dtype if task.result == "features" else torch.float32
        signature = (single, single, torch.int32, task.dtype, single, out, 0.5, INTEGER)
        self.launches = [Launch(kernel or by_input_kernel, signature, (self._spec,), _WARPS, 1)]

    def with_part(self, part: Part) -> "Encoder":
        """The same kernel, for other levels of a table that starts elsewhere."""
        twin = copy.copy(self)
        twin.task, twin._facts = self.task._replace(part=part), _facts(part, self.device)
        return twin

    def load(self, guard: Guard = contextlib.nullcontext) -> None:
        with torch.cuda.device(self.device.index), guard(self.launches[0]):
            if self.device.kind == "gpu":
                compat.use_writable_cache()
            self.launches[0].load(self.device)

    def __call__(self, tensors: Sequence[Tensor], out: Tensor, factor: float = 1.0) -> None:
        """Of (x, params, upstream, direction), `tensors` has as many as the task reads.

        The part's columns of `out` are written. To a table's gradient, `factor` times it is added.
        """
        index, part, result = self.device.index, self.task.part, self.task.result
        if index >= 0 and compat.current_device() != index:
            with torch.cuda.device(index):
                return self(tensors, out, factor)
        tensors = [operand(each) for each in tensors]
        x, params, upstream, direction = [*(each.data_ptr() for each in tensors), 0, 0][:4]
        rows, target = len(tensors[0]), out
        if part.levels and result == "input":
            target = out.new_empty((len(part.levels), rows, part.inputs))
        table = 16 * (part.first_parameter // 4)
        across = 1 if part.kind == "harmonics" else -(-part.inputs // self._spec.tile_inputs)
        self.launches[0](
            -(-rows // self.tile_rows), len(part.levels) or across, 1,
            compat.current_stream(index) if index >= 0 else 0,
            x, params + table if part.levels else 0, self._facts.data_ptr(), upstream, direction,
            target.data_ptr() + (table if result == "table" else 0), factor, rows,
        )  # fmt: skip
        if target is not out:
            torch.sum(target, 0, out=out.narrow(1, part.first_input, part.inputs))
