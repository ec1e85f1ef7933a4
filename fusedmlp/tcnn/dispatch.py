"""An encoding's work as tasks, each done by its kernel or else by PyTorch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedmlp.errors import Refusal
from fusedmlp.execution.encodings import perform
from fusedmlp.kernels.encodings import Layout, Part, Result, Task
from fusedmlp.trust.programs import Programs

if TYPE_CHECKING:
    from fusedmlp.kernels.encoder import Encoder

ATOMICS = Refusal("the kernel's atomics are not deterministic")
_FIRST_ORDER = Refusal("only grids have kernels for second derivatives")


class Kernels(NamedTuple):
    """`tensors` are (x, params, upstream, direction), up to the last that the order has."""

    programs: Programs
    layout: Layout
    size: int  # of the params
    dtype: torch.dtype  # of the features

    def refusal(self, *results: Result) -> Refusal | None:
        """Why one of these, at first order, has no kernel. May compile and check."""
        tasks = (task for result in results for task in self._tasks(result, 0))
        return next((x for x in map(self._encoder, tasks) if isinstance(x, Refusal)), None)

    def features(self, tensors: Sequence[Tensor]) -> Tensor:
        shape = len(tensors[0]), self.layout.columns
        return self._fill("features", tensors, tensors[0].new_empty(shape, dtype=self.dtype))

    def input_gradient(self, tensors: Sequence[Tensor]) -> Tensor:
        return self._fill("input", tensors, tensors[0].new_empty(tensors[0].shape))

    def add_table_gradient(self, tensors: Sequence[Tensor], sums: Tensor, factor: float) -> None:
        self._fill("table", tensors, sums, factor)

    def _fill(
        self, result: Result, tensors: Sequence[Tensor], out: Tensor, factor: float = 1.0
    ) -> Tensor:
        tasks = self._tasks(result, int(len(tensors) > 3))
        if result == "input":
            written = sum(task.part.inputs for task in tasks) == self.layout.inputs
        else:
            written = result == "table" or len(tasks) == len(self.layout.parts)
        if not written:
            out.zero_()
        for task in tasks:
            if isinstance(encoder := self._encoder(task), Refusal):
                perform(task, tensors, out, factor)
            else:
                encoder(tensors, out, factor)
        return out

    def _tasks(self, result: Result, order: int) -> list[Task]:
        inputs, columns, parts = self.layout
        return [
            Task(part, inputs, columns, self.dtype, result, order)
            for part in parts
            if not _is_zero(part, result, order)
        ]

    def _encoder(self, task: Task) -> "Encoder | Refusal":
        if task.order and not task.part.levels:
            return _FIRST_ORDER
        if task.result == "table" and torch.are_deterministic_algorithms_enabled():
            return ATOMICS
        return self.programs.encoder(task)


def _is_zero(part: Part, result: Result, order: int) -> bool:
    by_input = order + (result == "input")  # derivatives
    if result == "table" and not part.levels:
        return True
    straight = part.kind in ("identity", "triangle")
    return (part.blend == "nearest" and by_input > 0) or (straight and by_input > 1)
