"""The program of a call whose `order` is 1 or 2: tensors in, gradients out."""

import math
from collections.abc import Sequence

from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.ops.higher_order import Pull
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.program import Program, entries_of, operand


class DerivativeProgram(Program):
    """It only pulls. The forward pass is that of the same call's ordinary program."""

    def __init__(self, call: Call, configuration: Configuration, device: Device) -> None:
        self.call, self.configuration, self.device = call, configuration, device
        self.directions = (0, 1) if call.order == 1 else (call.order,)
        self._pulls = {each: Pull(call.generic, configuration, each) for each in self.directions}
        self.launches = [each.launch for each in self._pulls.values()]
        self._programs = device.multiprocessors * configuration.forward.programs
        self._index = device.index
        self._latest: tuple[Call | None, tuple[int, ...], tuple[int, ...]] = None, (), ()

    def pull(
        self,
        tensors: Sequence[Tensor],
        parameters: Sequence[Tensor],
        asked: Sequence[bool],
        programs: int | None = None,
    ) -> list[Tensor | None]:
        """As `Pull`. A check passes few `programs`, so that each meets several tiles."""
        with self._on_device():
            addresses = tuple(map(Tensor.data_ptr, parameters))
            if math.gcd(*addresses) % 16 or not all(map(Tensor.is_contiguous, parameters)):
                parameters = [operand(parameter) for parameter in parameters]
                addresses = tuple(map(Tensor.data_ptr, parameters))
            call, known, entries = self._latest
            if call is not self.call or known != addresses:
                entries = entries_of(self.call, addresses)
                self._latest = self.call, addresses, entries
            launcher = self._pulls[len(tensors) - 2]
            return launcher(tensors, asked, entries, self._stream(), programs or self._programs)


def program_of(call: Call, configuration: Configuration, device: Device) -> Program:
    return (DerivativeProgram if call.order else Program)(call, configuration, device)
