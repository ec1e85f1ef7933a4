"""The program of a call whose `order` is 1 or 2: tensors in, gradients out."""

from collections.abc import Sequence

from torch import Tensor

from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.launch import Launch
from fusedmlp.kernels.layerwise_program import LayerwiseDerivatives, LayerwiseProgram
from fusedmlp.kernels.ops.higher_order import HigherOrder
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.program import Program


class DerivativeProgram(Program):
    """It only pulls. The forward pass is that of the same call's ordinary program."""

    def _prepare(self, call: Call, configuration: Configuration, device: Device) -> list[Launch]:
        self.directions = (0, 1) if call.order == 1 else (call.order,)
        self._pulls = {k: HigherOrder(call.generic, configuration, k) for k in self.directions}
        return [each.launch for each in self._pulls.values()]

    def pull(
        self,
        tensors: Sequence[Tensor],
        parameters: Sequence[Tensor],
        asked: Sequence[bool],
        programs: int | None = None,
    ) -> list[Tensor | None]:
        """As `HigherOrder`. A check passes few `programs`, so that each meets several tiles."""
        if self._index >= 0 and compat.current_device() != self._index:
            with self._on_device():
                return self.pull(tensors, parameters, asked, programs)
        stream, binding, parameters = self._bound(tensors[0], parameters, True)
        programs = programs or self._forward_programs
        return self._pulls[len(tensors) - 2](tensors, asked, binding.entries, stream, programs)


def program_of(call: Call, configuration: Configuration, device: Device) -> Program:
    if configuration.forward.layerwise:
        kind = LayerwiseDerivatives if call.order else LayerwiseProgram
        return kind(call, configuration, device)
    return (DerivativeProgram if call.order else Program)(call, configuration, device)
